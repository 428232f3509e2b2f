"""The fused steps of an expert layer, alone and between DeepGEMM's GEMMs."""

from __future__ import annotations

from collections.abc import Iterator
from functools import lru_cache
from itertools import product
from typing import Any

import torch

import paddle_fused
from paddle_fused._fp8_experts import BLOCK, Fp8Experts
from paddle_fused.quant import Format

from . import gemms
from .activation_checks import ONE_ROUNDING, check_fp8, some_rows, swiglu_reference
from .harness import (
    LEVEL,
    Case,
    Deferred,
    Peers,
    Shared,
    as_torch,
    checked,
    defer,
    normal_sets,
    optional,
    over_baseline,
    spread,
    within_stream,
)
from .masked_shapes import OF_MODELS, VARIANTS, Masked, masked_inputs
from .models import BY_NAME, MODELS, Model
from .moe import Batch
from .native import Native

SITU = {"gate_cap": 4.0, "up_cap": 25.0}
FP8: dict[str, Any] = {"scale_layout": "column_major"}

# The models of the whole layer, with their experts on this rank; and what we may add to the GEMMs.
LAYERS = {"Qwen3-30B": 128, "DeepSeek-V3": 32, "ERNIE-4.5-21B": 64}
MOST_ADDED = {1: 10, 16: 15, 128: 19}


def router_of(model: Model) -> dict[str, Any]:
    bias = Shared(model.bias_scale() * torch.randn(model.experts, device="cuda"))
    return {**model.router(), "bias": bias.paddle if model.has_bias else None}


def fused_dispatch_case(table: str, name: str, model: Model, tokens: int) -> Case:
    size, router = 2 * tokens * model.hidden, router_of(model)
    xs = normal_sets(size, tokens, model.hidden)
    logits = normal_sets(size, tokens, model.experts, dtype=torch.float32)

    def ours(i: int) -> Any:
        return paddle_fused.route_and_dispatch(
            xs[i].paddle,
            logits[i].paddle,
            model.top_k,
            format="fp8_block",
            capacity=tokens,
            **FP8,
            **router,
        )

    def parts(i: int) -> Any:
        weights, ids = paddle_fused.route(logits[i].paddle, model.top_k, **router)
        q, scale = paddle_fused.quantize(xs[i].paddle, "fp8_block")
        return (
            weights,
            ids,
            paddle_fused.dispatch(q, ids, model.experts, tokens, x_scale=scale, **FP8),
        )

    def check() -> None:
        def live(weights: Any, ids: Any, sent: Any) -> list[torch.Tensor]:
            slots = as_torch(sent.slots).long()
            rows = (as_torch(part).flatten(0, 1)[slots] for part in (sent.x, sent.x_scale))
            return [as_torch(weights), as_torch(ids), slots, *rows]

        assert all(map(torch.equal, live(*ours(0)), live(*parts(0)))), "it is not its parts"

    target = over_baseline("its three parts", 1, 0)
    return Case(table, name, size, model.top_k * size // 2, ours, check, {}, [target], parts)


def combine_case(table: str, name: str, batch: Batch, num_addends: int) -> Case:
    model, size, choices = batch.model, batch.row_bytes(), batch.choices()
    read = (model.top_k + num_addends) * size
    slots = Shared(choices.flatten().argsort(stable=True).argsort().view_as(choices).int())
    weights = Shared(torch.rand(choices.shape, device="cuda"))
    rows = normal_sets(read, choices.numel(), model.hidden)
    addends = [normal_sets(read, batch.tokens, model.hidden) for _ in range(num_addends)]

    def ours(i: int) -> Any:
        add = [each[i].paddle for each in addends]
        return paddle_fused.combine(rows[i].paddle, slots.paddle, weights.paddle, add=add)

    def check(out: Any) -> None:
        t = spread(torch.arange(batch.tokens, device="cuda"))
        terms = rows[0].torch[slots.torch[t].long()].double() * weights.torch[t, :, None]
        expected = terms.sum(1) + sum(each[0].torch[t].double() for each in addends)
        torch.testing.assert_close(
            as_torch(out)[t].double(), expected, rtol=2**-8 + 1e-5, atol=1e-5
        )

    fused: Any = optional("sglang.kernels.ops.moe.moe_finalize_fuse_shared")

    def finalize(i: int) -> torch.Tensor:
        inputs = rows[i].torch, slots.torch.view(-1), weights.torch, addends[0][i].torch
        return fused.moe_finalize_fuse_shared(
            *inputs, model.top_k, enable_pdl=True, routing_ready=False
        )

    peers: Peers = (
        checked({"SGLang finalize": finalize}, check) if fused and num_addends == 1 else {}
    )
    targets = [LEVEL, within_stream(1.1, 1.5)]
    return Case(table, name, read, size, ours, lambda: check(ours(0)), peers, targets)


def contiguous_case(table: str, name: str, model: Model, tokens: int) -> Case:
    ids, values = Shared(Batch(model, tokens).choices()), tokens * model.top_k * model.inner
    marks = Shared(torch.zeros(tokens, 1, device="cuda")).paddle
    sent = paddle_fused.dispatch(marks, ids.paddle, model.experts, align=BLOCK)
    capacity = -(-int(as_torch(sent.counts).max()) // BLOCK) * BLOCK
    sets = 4 if tokens < 4096 else 1  # of buffers that are mostly padding
    xs = normal_sets(4 * values, sent.x.shape[0], 2 * model.inner, sets=sets)
    padded = normal_sets(4 * values, model.experts, capacity, 2 * model.inner, sets=sets)
    options = {"counts": sent.counts, **FP8}

    def ours(i: int) -> Any:
        return paddle_fused.swiglu_quantize(
            xs[i].paddle, "fp8_block", offsets=sent.offsets, **options
        )

    def masked(i: int) -> Any:
        return paddle_fused.swiglu_quantize(padded[i].paddle, "fp8_block", **options)

    def check() -> None:
        rows = (spread(as_torch(sent.slots).flatten().long()),)
        check_fp8(ours(0), swiglu_reference(xs[0].torch[rows]), rows)

    target = over_baseline("1.3x masked + 2", 1.3, 2)
    written = values + values // 32
    return Case(table, name, 4 * values, written, ours, check, {}, [target], masked, sets=sets)


def situ_case(table: str, name: str, shape: Masked, format: Format | None) -> Case:
    xs, counts, values = masked_inputs(shape, True)
    options: dict[str, Any] = {"counts": counts.paddle, **SITU}

    def ours(i: int) -> Any:
        if format is None:
            return paddle_fused.swiglu(xs[i].paddle, **options)
        return paddle_fused.swiglu_quantize(xs[i].paddle, format, **FP8, **options)

    def check() -> None:
        rows = some_rows(xs[0].torch, counts.torch)
        g, u = xs[0].torch[rows].float().chunk(2, -1)
        gate, up = (cap * torch.tanh(x / cap) for x, cap in zip((g, u), SITU.values()))
        if format is not None:
            return check_fp8(ours(0), gate * g.sigmoid() * up, rows)
        actual = as_torch(ours(0))[rows].float()
        return torch.testing.assert_close(actual, gate * g.sigmoid() * up, **ONE_ROUNDING)

    written = 2 * values if format is None else values + values // 32
    return Case(table, name, 4 * values, written, ours, check, {}, [within_stream(1.15, 1.5)])


@lru_cache(maxsize=1)
def weights_of(model: Model) -> list[Shared]:
    shapes = (model.hidden, 2 * model.inner), (model.inner, model.hidden)
    weights = [Shared.normal([LAYERS[model.name], *shape], torch.bfloat16) for shape in shapes]
    for weight in weights:
        weight.torch.mul_(weight.torch.shape[1] ** -0.5)
    torch.cuda.synchronize()
    return weights


def layer_case(table: str, name: str, model: Model, tokens: int) -> Case:
    """The steps of `MoELayer` after its gate, with a shared expert's result and a residual."""
    real, local, router = (
        gemms.of_deep_gemm(optional("deep_gemm")),
        LAYERS[model.name],
        router_of(model),
    )
    up_gate, down = weights_of(model)
    x, shared, residual = (Shared.normal([tokens, model.hidden], torch.bfloat16) for _ in range(3))
    logits = torch.randn(tokens, model.experts, device="cuda")
    logits[0, :2] = 9  # so that this rank has work for a single token
    scores, usual_rows = Shared(logits), -(-tokens * model.top_k // model.experts)
    first_calls: list[Any] = []

    def masked(*arguments: Any) -> None:
        if len(first_calls) < 2:
            first_calls.append(arguments)
        real["masked"](*arguments)

    experts = Fp8Experts(up_gate.paddle, down.paddle, masked, real["contiguous"], True)
    options = {"num_experts": local, **router, **experts.dispatch_options(tokens)}

    def ours(i: int) -> Any:
        weights, _, sent = paddle_fused.route_and_dispatch(
            x.paddle, scores.paddle, model.top_k, **options
        )
        rows = experts(sent, usual_rows, {})
        return paddle_fused.combine(rows, sent.slots, weights, add=[shared.paddle, residual.paddle])

    def gemms_alone(i: int) -> None:
        for arguments in first_calls:
            real["masked"](*arguments)

    def check() -> None:
        weights, ids = map(as_torch, paddle_fused.route(scores.paddle, model.top_k, **router))
        expected = torch.zeros(model.hidden, device="cuda")
        for weight, e in zip(weights[0], ids[0].tolist()):
            if e < local:
                hidden = swiglu_reference(x.torch[0].float() @ up_gate.torch[e].float())
                expected += weight * (hidden @ down.torch[e].float())
        actual = as_torch(ours(0))[0].float() - shared.torch[0] - residual.torch[0]
        assert (actual - expected).norm() < 0.1 * expected.norm(), "it is beyond FP8's error"

    ids = as_torch(paddle_fused.route(scores.paddle, model.top_k, **router)[1])
    read = len(ids[ids < local].unique()) * 3 * model.hidden * model.inner
    target = over_baseline(f"the GEMMs + {MOST_ADDED[tokens]}", 1, MOST_ADDED[tokens])
    return Case(table, name, read, 0, ours, check, {}, [target], gemms_alone, sets=1)


def cases(native: Native) -> Iterator[Deferred]:
    for model, tokens in product(MODELS, [1, 16, 128]):
        name = f"{model.name}, {tokens} tokens"
        yield defer(fused_dispatch_case, "route_and_dispatch, masked FP8", name, model, tokens)
    for batch in (Batch(*each) for each in product(MODELS, [1, 16, 128, 4096])):
        yield defer(combine_case, "combine with one addend", str(batch), batch, 1)
        yield defer(combine_case, "combine with two addends", str(batch), batch, 2)
    for model, tokens in product(MODELS, [16, 128, 4096]):
        name = f"{model.name}, {tokens} tokens"
        yield defer(contiguous_case, "swiglu_quantize, contiguous FP8", name, model, tokens)
    for name, shape in (OF_MODELS | VARIANTS).items():
        yield defer(situ_case, "Masked SiTU", name, shape, None)
        yield defer(situ_case, "Masked SiTU with FP8", name, shape, "fp8_block")
    masked_inputs.cache_clear()
    if optional("deep_gemm") is None:
        return
    for name, tokens in product(LAYERS, MOST_ADDED):
        label = f"{name}, {LAYERS[name]} experts, {tokens} tokens"
        yield defer(layer_case, "An FP8 layer on DeepGEMM", label, BY_NAME[name], tokens)
    weights_of.cache_clear()
