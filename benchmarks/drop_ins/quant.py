"""The FP8 quantisers' drop-ins."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

from paddle_fused import fastdeploy

from ..harness import Case, Deferred, as_torch, defer
from ..models import Model
from .checks import check_fp8, sample_of
from .inputs import BLOCK, FP8, Blank, bfloat16_sets
from .race import by_tokens, distinct, race, some_sizes


def blocks_case(table: str, name: str, model: Model, tokens: int) -> Case:
    size, some = tokens * model.hidden, sample_of(tokens)
    xs = bfloat16_sets(2 * size, tokens, model.hidden)

    def arguments(i: int) -> Any:
        return xs[i].paddle, BLOCK, False

    def check(outputs: Any) -> None:
        codes, scales = map(as_torch, outputs)
        check_fp8(codes[some], scales[some], xs[0].torch[some])

    return race(table, name, arguments, check, 2 * size, size + size // 32)


def token_case(table: str, name: str, model: Model, tokens: int) -> Case:
    size, some = tokens * model.hidden, sample_of(tokens)
    xs = bfloat16_sets(2 * size, tokens, model.hidden)
    codes, scales = [Blank((tokens, model.hidden), FP8) for _ in xs], Blank((tokens, 1), "float32")

    def arguments(i: int) -> Any:
        return codes[i].paddle, xs[i].paddle, scales.paddle, 0.0

    def check(nothing: None) -> None:
        torch.cuda.synchronize()
        check_fp8(codes[0].torch[some], scales.torch[some], xs[0].torch[some])

    def restore() -> None:  # or a peer that wrote nothing would pass on our output
        codes[0].torch.zero_()
        scales.torch.zero_()
        torch.cuda.synchronize()

    case = race(table, name, arguments, check, 2 * size, size + 4 * tokens)
    case.restore = restore
    return case


def blockwise_case(table: str, name: str, tokens: int, width: int) -> Case:
    """The original is Paddle's op, so FastDeploy has no kernel to race."""
    size = tokens * width
    xs = bfloat16_sets(2 * size, tokens, width)

    def ours(i: int) -> Any:
        return fastdeploy.fp8_quant_blockwise(xs[i].paddle, using_pow2_scale=False)

    def check() -> None:
        ranges = xs[0].torch.float().view(tokens, -1, BLOCK).abs().amax(2)
        torch.testing.assert_close(as_torch(ours(0)[1]).T[:tokens], ranges / 448)

    return Case(table, name, 2 * size, size + size // 32, ours, check)


def cases() -> Iterator[Deferred]:
    models = distinct("hidden")
    in_blocks = some_sizes(model for model in models if model.hidden % BLOCK == 0)
    for table in "per_token_quant", "per_token_quant_padding":
        yield from by_tokens(blocks_case, table, in_blocks)
    yield from by_tokens(token_case, "dynamic_per_token_scaled_fp8_quant", some_sizes(models))
    for tokens in 128, 8192:
        yield defer(blockwise_case, "fp8_quant_blockwise", f"{tokens} x 7168", tokens, 7168)
