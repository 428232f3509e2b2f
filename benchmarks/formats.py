"""`quantize` and `swiglu_quantize` in bfloat16, beside SGLang's and vLLM's per-token kernels."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import product
from typing import Any

import numpy as np

import paddle_fused
from paddle_fused.testing import formats as reference

from .activation_peers import per_token
from .harness import Case, Deferred, as_torch, defer, faster_than_peer, normal_sets, within_stream
from .masked_shapes import MASKED, Masked, masked_inputs
from .models import HIDDEN_SIZES
from .native import Native

NEAR_STREAM = within_stream(1.15, 1.5)
CHECKED_ROWS = 4

# The layout that the format's GEMMs read, and the bytes written for each value.
FORMATS = {
    "fp8_token": ("row_major", 1),
    "int8_token": ("row_major", 1),
    "mxfp8": ("swizzled", 1 + 1 / 32),
    "mxfp4": ("swizzled", 1 / 2 + 1 / 32),
    "nvfp4": ("swizzled", 1 / 2 + 1 / 16),
}


def format_case(
    table: str, name: str, format: str, fused: bool, shape: Masked | tuple[int, int]
) -> Case:
    """`shape` is that of the values that are quantised."""
    halves, (layout, bytes_per_value) = 2 if fused else 1, FORMATS[format]
    if isinstance(shape, Masked):
        xs, counts, values = masked_inputs(shape, fused)
    else:
        counts, values = None, shape[0] * shape[1]
        xs = normal_sets(2 * halves * values, shape[0], halves * shape[1])
    op: Any = paddle_fused.swiglu_quantize if fused else paddle_fused.quantize

    def ours(i: int) -> Any:
        options = {"scale_layout": layout, "global_scale": 1.0 if format == "nvfp4" else None}
        return op(xs[i].paddle, format, counts=counts and counts.paddle, **options)

    def check() -> None:
        rows: Any = slice(CHECKED_ROWS)
        if counts:
            rows = int(counts.torch.argmax()), slice(min(CHECKED_ROWS, int(counts.torch.max())))
        x = as_torch(paddle_fused.swiglu(xs[0].paddle)) if fused else xs[0].torch
        expected, _ = reference.quantize(x[rows].double().cpu().numpy(), format)
        np.testing.assert_array_equal(as_torch(ours(0)[0])[rows].cpu().numpy(), expected)

    has_peers = format.endswith("token") and not (fused or counts)
    peers = per_token(xs, format) if has_peers else {}
    target = faster_than_peer(0.98) if has_peers else NEAR_STREAM
    read, written = 2 * halves * values, int(values * bytes_per_value)
    return Case(table, name, read, written, ours, check, peers, [target])


def cases(native: Native) -> Iterator[Deferred]:
    def case(format: str, fused: bool, name: str, shape: Any) -> Deferred:
        table = f"{'swiglu_quantize' if fused else 'quantize'}: {format}"
        return defer(format_case, table, name, format, fused, shape)

    for format, fused, (width, label) in product(FORMATS, (False, True), HIDDEN_SIZES.items()):
        for tokens in [1, 128, 4096, 16384] if format.endswith("token") and not fused else [4096]:
            yield case(format, fused, f"{tokens} x {width} ({label})", (tokens, width))
    for (name, shape), fused, format in product(MASKED.items(), (False, True), FORMATS):
        yield case(format, fused, name, shape)
    masked_inputs.cache_clear()  # it may hold gigabytes
