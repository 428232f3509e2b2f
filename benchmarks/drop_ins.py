"""What a FastDeploy server runs once it is swapped: the sampler's step, and the MoE layers' ops."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache
from itertools import product
from typing import Any

import torch

import paddle_fused
from paddle_fused import fastdeploy

from . import moe_peers
from .harness import Case, Deferred, Shared, as_torch, defer, normal_sets, within_stream
from .logit_sets import size_of
from .moe import MODELS, TOKENS
from .native import Native
from .rows import VOCAB
from .sampling_checks import CHECKED_ROWS, check_support
from .server import BATCHES, LONG_BUFFER, PLAIN, step_of, within_plain
from .stand_in import TEMPERATURE, swapped_sampler

NEAR_STREAM = [within_stream(1.15, 6)]
ONE_ROUNDING: dict[str, Any] = {"rtol": 2**-8 + 1e-5, "atol": 1e-5}
_server = cache(swapped_sampler)


def step_case(table: str, name: str, batch: int) -> Case:
    step, (sampler, metadata) = step_of("real", batch), _server(max(BATCHES), VOCAB, LONG_BUFFER)

    def ours(i: int) -> Any:
        return sampler(step.xs[i].paddle, metadata, []).sampled_token_ids

    def check() -> None:
        rows = {name: values.torch[:CHECKED_ROWS] for name, values in step.columns(PLAIN).items()}
        del rows["temperature"]
        probs = (step.xs[0].torch[:CHECKED_ROWS].double() / TEMPERATURE).softmax(1)
        check_support(ours(0).reshape([-1]), probs, **rows)

    size, targets = size_of(step.xs), within_plain(1.15, 4)
    return Case(table, name, size, 0, ours, check, step.plain_routes, targets, step.plain)


def dispatch_case(table: str, name: str, model: str, tokens: int) -> Case:
    experts, top_k, hidden = MODELS[model]
    size = 2 * tokens * hidden
    xs, gating = normal_sets(size, tokens, hidden), Shared(torch.randn(tokens, experts))

    def ours(i: int) -> Any:
        options: Any = None, None, top_k, False, "w16a16", False
        return fastdeploy.moe_expert_dispatch(xs[i].paddle, gating.paddle, *options)

    def check() -> None:
        rows, _, row_map, weights, *_ = map(as_torch, ours(0))
        assert torch.equal(rows[row_map[-1].long()], xs[0].torch)
        torch.testing.assert_close(weights, gating.torch.softmax(1).topk(top_k).values)

    return Case(table, name, size + gating.torch.nbytes, top_k * size, ours, check, {}, NEAR_STREAM)


def reduce_case(table: str, name: str, model: str, tokens: int) -> Case:
    experts, top_k, hidden = MODELS[model]
    size, gating = 2 * tokens * hidden, Shared(torch.randn(tokens, experts)).paddle
    _, _, row_map, weights, ids, *_ = fastdeploy.moe_expert_dispatch(
        gating, gating, None, None, top_k, False, "w16a16", False
    )
    ys = normal_sets(top_k * size, tokens * top_k, hidden)

    def ours(i: int) -> Any:
        return fastdeploy.moe_expert_reduce(ys[i].paddle, weights, row_map, ids, None, True, 1.0)

    def check() -> None:
        shares = as_torch(weights) / as_torch(weights).sum(1, keepdim=True)
        expected = (ys[0].torch[as_torch(row_map).long()] * shares.T[..., None]).sum(0)
        torch.testing.assert_close(as_torch(ours(0)).float(), expected, **ONE_ROUNDING)

    peers = moe_peers.combine(ys, as_torch(row_map).T, as_torch(ids), as_torch(weights))
    return Case(table, name, top_k * size, size, ours, check, peers, NEAR_STREAM)


def deepgemm_case(table: str, name: str, tokens: int, combines: bool) -> Case:
    experts, top_k, hidden = MODELS["DeepSeek-V3"]
    ids, weights = (
        Shared(torch.rand(tokens, experts).topk(top_k).indices),
        Shared(torch.rand(tokens, top_k)),
    )
    counts = fastdeploy.count_tokens_per_expert_func(ids.paddle, experts)
    rest = ids.paddle, weights.paddle, counts[0], counts[1], False, -1
    size = tokens * hidden
    xs = [paddle_fused.quantize(x.paddle, "fp8_block") for x in normal_sets(size, tokens, hidden)]

    def dispatch(i: int) -> Any:
        return fastdeploy.ep_moe_expert_dispatch_fp8(*xs[i], *rest)

    rows, _, row_map, _, _, row_weights, chosen, *_ = dispatch(0)
    slots = as_torch(row_map).T.gather(1, ids.torch).long()
    if not combines:

        def check_rows() -> None:
            assert torch.equal(as_torch(rows)[slots[:, 0]], as_torch(xs[0][0]))

        size += size // 32
        maps = 8 * tokens * experts
        return Case(table, name, size, top_k * size + maps, dispatch, check_rows, {}, NEAR_STREAM)

    ys = normal_sets(2 * top_k * size, *rows.shape)

    def combine(i: int) -> Any:
        return fastdeploy.ep_moe_expert_combine(
            ys[i].paddle, row_weights, row_map, chosen, None, False, 1.0
        )

    def check() -> None:
        expected = (ys[0].torch[slots] * weights.torch[..., None]).sum(1)
        torch.testing.assert_close(as_torch(combine(0)).float(), expected, **ONE_ROUNDING)

    return Case(
        table,
        name,
        2 * top_k * size + 4 * tokens * experts,
        2 * size,
        combine,
        check,
        {},
        NEAR_STREAM,
    )


def bias_act_case(table: str, name: str, tokens: int, width: int) -> Case:
    size = 2 * tokens * width
    xs = normal_sets(2 * size, tokens, 2 * width)

    def ours(i: int) -> Any:
        return fastdeploy.fused_bias_act(xs[i].paddle, act_method="swiglu")

    def check() -> None:
        g, u = xs[0].torch.chunk(2, -1)
        torch.testing.assert_close(as_torch(ours(0)), torch.nn.functional.silu(g) * u)

    return Case(table, name, 2 * size, size, ours, check)


def blockwise_case(table: str, name: str, tokens: int, width: int) -> Case:
    size = tokens * width
    xs = normal_sets(2 * size, tokens, width)

    def ours(i: int) -> Any:
        return fastdeploy.fp8_quant_blockwise(xs[i].paddle, using_pow2_scale=False)

    def check() -> None:
        ranges = xs[0].torch.float().view(tokens, -1, 128).abs().amax(2)
        torch.testing.assert_close(as_torch(ours(0)[1]).T[:tokens], ranges / 448)

    return Case(table, name, 2 * size, size + size // 32, ours, check)


def cases(native: Native) -> Iterator[Deferred]:
    for batch in BATCHES:
        yield defer(step_case, "FastDeploy's swapped Sampler", f"batch {batch}", batch)
    for table, build in ("moe_expert_dispatch", dispatch_case), ("moe_expert_reduce", reduce_case):
        for model, tokens in product(MODELS, TOKENS):
            yield defer(build, table, f"{model}, {tokens} tokens", model, tokens)
    for table, tokens in product(
        ("ep_moe_expert_dispatch_fp8", "ep_moe_expert_combine"), (1, 128, 4096)
    ):
        name = f"DeepSeek-V3, {tokens} tokens"
        yield defer(deepgemm_case, table, name, tokens, table.endswith("combine"))
    for tokens in 128, 8192:
        yield defer(bias_act_case, "fused_bias_act, SwiGLU", f"{tokens} x 3584", tokens, 3584)
        yield defer(blockwise_case, "fp8_quant_blockwise", f"{tokens} x 7168", tokens, 7168)
