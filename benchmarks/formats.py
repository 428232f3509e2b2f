"""`quantize` and `swiglu_quantize` in bfloat16, beside SGLang's and vLLM's per-token kernels."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import product
from typing import Any

import numpy as np
import torch

import paddle_fused
from paddle_fused.testing import formats as reference

from .activation import MASKED, expert_counts
from .harness import (
    Case,
    Contender,
    Deferred,
    Shared,
    as_torch,
    defer,
    faster_than_peer,
    normal_sets,
    optional,
    within_stream,
)
from .native import Native

NEAR_STREAM = within_stream(1.15, 1.5)
HIDDEN = 7168
CHECKED_ROWS = 4

# The layout that the format's GEMMs read, and the bytes written for each value.
FORMATS = {
    "fp8_token": ("row_major", 1),
    "int8_token": ("row_major", 1),
    "mxfp8": ("swizzled", 1 + 1 / 32),
    "mxfp4": ("swizzled", 1 / 2 + 1 / 32),
    "nvfp4": ("swizzled", 1 / 2 + 1 / 16),
}


def per_token_peers(xs: Sequence[Shared], format: str) -> dict[str, Contender]:
    is_int8 = format == "int8_token"

    def filling(kernel: Any) -> Contender:
        def call(i: int) -> Any:
            x = xs[i].torch
            q = torch.empty_like(x, dtype=torch.int8 if is_int8 else torch.float8_e4m3fn)
            scale = x.new_empty(len(x), 1, dtype=torch.float32)
            kernel(x, q, scale)
            return q, scale

        return call

    peers: dict[str, Contender] = {}
    module = "int8_kernel" if is_int8 else "per_token_quant_fp8"
    sglang: Any = optional(f"sglang.kernels.ops.quantization.{module}")
    if sglang and is_int8:
        peers["SGLang"] = lambda i: sglang.per_token_quant_int8(xs[i].torch)
    elif sglang:
        peers["SGLang"] = filling(sglang.per_token_quant_fp8)
    if optional("vllm._C"):
        name = "dynamic_scaled_int8_quant" if is_int8 else "dynamic_per_token_scaled_fp8_quant"
        vllm = getattr(torch.ops._C, name)
        peers["vLLM"] = filling(lambda x, q, scale: vllm(q, x, scale, None))
    return peers


def format_case(
    table: str, name: str, format: str, fused: bool, shape: Sequence[int], num_live: int = 0
) -> Case:
    """`shape` is that of the values that are quantised. With three axes it is masked."""
    *leading, width = shape
    counts = expert_counts(name, leading[0], leading[1], num_live) if num_live else None
    values = width * (int(counts.torch.sum()) if counts else leading[0])
    read_bytes, (layout, bytes_per_value) = values * (4 if fused else 2), FORMATS[format]
    xs = normal_sets(read_bytes, *leading, width * (2 if fused else 1))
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
    peers = per_token_peers(xs, format) if has_peers else {}
    target = faster_than_peer(0.98) if has_peers else NEAR_STREAM
    return Case(
        table, name, read_bytes, int(values * bytes_per_value), ours, check, peers, [target]
    )


def cases(native: Native) -> Iterator[Deferred]:
    for format, fused in product(FORMATS, (False, True)):
        table = f"{'swiglu_quantize' if fused else 'quantize'}: {format}"
        for tokens in [1, 128, 4096, 16384] if format.endswith("token") and not fused else [4096]:
            yield defer(format_case, table, f"{tokens} x {HIDDEN}", format, fused, (tokens, HIDDEN))
        for name, (*shape, num_live) in MASKED.items():
            yield defer(format_case, table, name, format, fused, shape, num_live)
