"""The activations' drop-ins."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch.nn.functional import gelu, silu

from paddle_fused import fastdeploy

from ..harness import Case, Deferred, Shared, as_torch, defer
from ..models import MODELS, Model
from .checks import check_fp8, check_rounded, sample_of
from .inputs import BLOCK, Routing, bfloat16_sets
from .race import TOKENS, by_tokens, every_size, race, some_sizes

LEAST_CAPACITY = 256
ALPHA, LIMIT = 1.702, 7.0  # gpt-oss's
VISION_WIDTH = 4304  # of PaddleOCR-VL's encoder, the only caller of `gelu_tanh`


def masked_case(table: str, name: str, model: Model, tokens: int, to_fp8: bool) -> Case:
    """The rows that these tokens bring to one rank."""
    routing = Routing(model, tokens, on_rank=True)
    capacity, values = routing.capacity(LEAST_CAPACITY), routing.rows * model.inner
    xs = bfloat16_sets(4 * values, routing.experts, capacity, 2 * model.inner)
    rest = Shared(routing.counts.int()).paddle, *((BLOCK, False) if to_fp8 else ())

    def check(outputs: Any) -> None:
        is_live = torch.arange(capacity, device="cuda") < routing.counts[:, None]
        some = is_live.nonzero()[sample_of(routing.rows)].unbind(1)
        gate, up = xs[0].torch[some].float().chunk(2, 1)
        if to_fp8:
            codes, scales = map(as_torch, outputs)
            check_fp8(codes[some], scales[some], silu(gate) * up)
        else:
            check_rounded(as_torch(outputs)[some], silu(gate) * up)

    written = values + values // 32 if to_fp8 else 2 * values
    return race(table, name, lambda i: (xs[i].paddle, *rest), check, 4 * values, written)


def swigluoai_case(table: str, name: str, model: Model, tokens: int) -> Case:
    rows = tokens * model.top_k
    size, some = 2 * rows * model.inner, sample_of(rows)
    xs = bfloat16_sets(2 * size, rows, 2 * model.inner)

    def arguments(i: int) -> Any:
        return xs[i].paddle, ALPHA, LIMIT, "interleave"

    def check(out: Any) -> None:
        x = xs[0].torch[some].float()
        gate, up = x[:, ::2].clamp(max=LIMIT), x[:, 1::2].clamp(-LIMIT, LIMIT)
        check_rounded(as_torch(out)[some], (up + 1) * gate * (ALPHA * gate).sigmoid())

    return race(table, name, arguments, check, 2 * size, size)


def gelu_case(table: str, name: str, tokens: int) -> Case:
    size, some = 2 * tokens * VISION_WIDTH, sample_of(tokens)
    xs = bfloat16_sets(size, tokens, VISION_WIDTH)

    def check(out: Any) -> None:
        expected = gelu(xs[0].torch[some].float(), approximate="tanh")
        check_rounded(as_torch(out)[some], expected, slack=2e-3)  # for the hardware's tanh

    return race(table, name, lambda i: (xs[i].paddle,), check, size, size)


def bias_act_case(table: str, name: str, tokens: int, width: int) -> Case:
    """The original is Paddle's op, so FastDeploy has no kernel to race."""
    size = 2 * tokens * width
    xs = bfloat16_sets(2 * size, tokens, 2 * width)

    def ours(i: int) -> Any:
        return fastdeploy.fused_bias_act(xs[i].paddle, act_method="swiglu")

    def check() -> None:
        gate, up = xs[0].torch.chunk(2, -1)
        torch.testing.assert_close(as_torch(ours(0)), silu(gate) * up)

    return Case(table, name, 2 * size, size, ours, check)


def cases() -> Iterator[Deferred]:
    in_fp8 = every_size(model for model in MODELS if model.inner % BLOCK == 0)
    gpt_oss = every_size(model for model in MODELS if model.name.startswith("gpt-oss"))
    yield from by_tokens(masked_case, "group_swiglu_with_masked", some_sizes(MODELS), to_fp8=False)
    yield from by_tokens(masked_case, "fused_mask_swiglu_fp8_quant", in_fp8, to_fp8=True)
    yield from by_tokens(swigluoai_case, "swigluoai", gpt_oss)
    for tokens in TOKENS:
        yield defer(gelu_case, "gelu_tanh", f"PaddleOCR-VL, {tokens} tokens", tokens)
    for tokens in 128, 8192:
        yield defer(bias_act_case, "fused_bias_act, SwiGLU", f"{tokens} x 3584", tokens, 3584)
