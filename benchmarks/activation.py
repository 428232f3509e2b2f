"""Gated activations and FP8 quantisation, in bfloat16."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from itertools import product
from typing import Any

import torch
from torch.nn import functional

import paddle_fused
from paddle_fused._paddle import run
from paddle_fused.quant import Format

from . import activation_peers as peers
from .activation_checks import ONE_ROUNDING, check_fp8, check_swiglu, some_rows, swiglu_reference
from .harness import (
    Case,
    Deferred,
    Peer,
    Shared,
    as_torch,
    defer,
    faster_than_peer,
    normal_sets,
    within_stream,
)
from .masked_shapes import MASKED, OFF_GRID, Masked, masked_inputs
from .models import HIDDEN_SIZES, INNER_SIZES
from .native import Native

BLOCK_FORMATS: dict[str, Format] = {"float": "fp8_block", "UE8M0": "fp8_block_ue8m0"}
NEAR_STREAM = within_stream(1.1, 1)
GLU = {
    "first axis": ((512, 256, 512), 0),
    "middle axis": ((256, 512, 512), 1),
    "last axis": ((256, 512, 512), 2),
    "one element wide": ((32 << 20, 2), 1),
    "odd inner size, 1001": ((32768, 2, 1001), 1),
    "odd inner size, 7": ((4 << 20, 2, 7), 1),
}


def masked_case(table: str, name: str, shape: Masked) -> Case:
    xs, counts, values = masked_inputs(shape, True)

    def ours(i: int) -> Any:
        return paddle_fused.group_swiglu_with_masked(xs[i].paddle, counts.paddle)

    def check() -> None:
        check_swiglu(ours(0), xs[0].torch, some_rows(xs[0].torch, counts.torch), ONE_ROUNDING)

    rivals, targets = peers.masked_swiglu(xs, counts.torch), [NEAR_STREAM, faster_than_peer(1)]
    return Case(table, name, 4 * values, 2 * values, ours, check, rivals, targets)


def masked_fp8_case(table: str, name: str, shape: Masked, format: Format) -> Case:
    xs, counts, values = masked_inputs(shape, True)

    def ours(i: int) -> Any:
        return paddle_fused.swiglu_quantize(
            xs[i].paddle, format, counts=counts.paddle, scale_layout="column_major"
        )

    def check() -> None:
        rows = some_rows(xs[0].torch, counts.torch)
        check_fp8(ours(0), swiglu_reference(xs[0].torch[rows]), rows)

    is_raced = format == "fp8_block" and shape.width % 128 == 0
    rivals = peers.masked_swiglu_fp8(xs, counts.torch) if is_raced else {}
    target = faster_than_peer(0.98) if is_raced else within_stream(1.15, 1.5)
    return Case(table, name, 4 * values, values + values // 32, ours, check, rivals, [target])


def dense_case(table: str, name: str, tokens: int, width: int) -> Case:
    values = tokens * width
    xs = normal_sets(4 * values, tokens, 2 * width)

    def ours(i: int) -> Any:
        return paddle_fused.swiglu(xs[i].paddle)

    def check() -> None:
        check_swiglu(ours(0), xs[0].torch, some_rows(xs[0].torch), ONE_ROUNDING)

    rivals, targets = peers.dense_swiglu(xs), [faster_than_peer(0.98)]
    return Case(table, name, 4 * values, 2 * values, ours, check, rivals, targets)


def glu_case(table: str, name: str, shape: tuple[int, ...], axis: int) -> Case:
    size = 2 * torch.Size(shape).numel()
    xs = normal_sets(size, *shape)

    def ours(i: int) -> Any:
        return paddle_fused.glu(xs[i].paddle, axis)

    def check(out: Any) -> None:
        expected = functional.glu(xs[0].torch.float(), axis)
        torch.testing.assert_close(as_torch(out).float(), expected, **ONE_ROUNDING)

    rivals = {"PyTorch": Peer(lambda i: functional.glu(xs[i].torch, axis), check)}
    return Case(table, name, size, size // 2, ours, lambda: check(ours(0)), rivals, [NEAR_STREAM])


def quantize_case(table: str, name: str, tokens: int, width: int, format: Format) -> Case:
    values = tokens * width
    xs = normal_sets(2 * values, tokens, width)

    def ours(i: int) -> Any:
        return paddle_fused.quantize(xs[i].paddle, format, scale_layout="column_major")

    def check() -> None:
        rows = some_rows(xs[0].torch)
        check_fp8(ours(0), xs[0].torch[rows].float(), rows)

    written = values + values // (32 if format == "fp8_block" else 128)
    return Case(table, name, 2 * values, written, ours, check, {}, [NEAR_STREAM])


def backward_case(
    table: str,
    name: str,
    activation: str,
    forward: Callable[[torch.Tensor], torch.Tensor],
    tokens: int,
    width: int,
    masked: bool = False,
) -> Case:
    leading, live = ((32, tokens // 32), tokens // 64) if masked else ((tokens,), tokens)
    counts = Shared(torch.full([32], live, dtype=torch.int32)).paddle if masked else None
    read_bytes = (3 if masked else 6) * tokens * width
    xs, d_outs = (
        normal_sets(read_bytes, *leading, 2 * width),
        normal_sets(read_bytes, *leading, width),
    )

    # The gradient op itself, without the graph walk around it.
    def ours(i: int) -> Any:
        arguments = {"x": xs[i].paddle, "counts": counts, "out@GRAD": d_outs[i].paddle}
        return run(f"{activation}_grad", arguments)[0]

    def check() -> None:
        x = xs[0].torch.float().requires_grad_()
        (expected,) = torch.autograd.grad(forward(x), x, d_outs[0].torch.float())
        if masked:
            expected[:, live:] = 0
        torch.testing.assert_close(
            as_torch(ours(0)).float(), expected, rtol=ONE_ROUNDING["rtol"], atol=1e-5
        )

    return Case(table, name, read_bytes, 4 * tokens * width, ours, check, {}, [NEAR_STREAM])


def geglu_reference(x: torch.Tensor) -> torch.Tensor:
    g, u = x.chunk(2, -1)
    return functional.gelu(g) * u


def backward_cases() -> Iterator[Deferred]:
    def case(
        activation: str, forward: Any, tokens: int, width: int, masked: bool = False
    ) -> Deferred:
        form = ", masked, half live" if masked else ""
        name = f"{activation}, {tokens} x {width}{form} ({INNER_SIZES[width]})"
        return defer(backward_case, "Backward", name, activation, forward, tokens, width, masked)

    for width, tokens in product(INNER_SIZES, [256, 8192]):
        yield case("swiglu", swiglu_reference, tokens, width)
    yield case("swiglu", swiglu_reference, 8192, 3584, masked=True)
    yield case("geglu", geglu_reference, 8192, 3584)
    yield case("glu", functional.glu, 8192, 3584)


def cases(native: Native) -> Iterator[Deferred]:
    for name, shape in (MASKED | OFF_GRID).items():
        suffix = ", off the grid" if name in OFF_GRID else ""
        yield defer(masked_case, f"Masked SwiGLU{suffix}", name, shape)
        for scales, format in BLOCK_FORMATS.items():
            table = f"Masked SwiGLU with FP8, {scales} scales{suffix}"
            yield defer(masked_fp8_case, table, name, shape, format)
    masked_inputs.cache_clear()  # it may hold gigabytes
    for (width, label), tokens in product(INNER_SIZES.items(), [1, 32, 256, 8192]):
        yield defer(dense_case, "Dense SwiGLU", f"{tokens} x {width} ({label})", tokens, width)
    yield from (defer(glu_case, "glu", name, *layout) for name, layout in GLU.items())
    for width, tokens, scales in product(HIDDEN_SIZES, [128, 8192], BLOCK_FORMATS):
        table, name = (
            "quantize, FP8 blocks",
            f"{tokens} x {width}, {scales} ({HIDDEN_SIZES[width]})",
        )
        yield defer(quantize_case, table, name, tokens, width, BLOCK_FORMATS[scales])
    yield from backward_cases()
