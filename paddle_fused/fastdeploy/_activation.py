"""FastDeploy's activation and quantisation ops."""

from __future__ import annotations

import os
import re
from typing import Any

from paddle import Tensor

from .._paddle import caller, is_tensor, require_strides, run

# Upstream's dense ops add this before they round a UE8M0 scale up; its masked ops do not.
_DENSE_UE8M0_OFFSET = 5e-7

_NONZERO_INTEGER = re.compile(r"\s*[+-]?0*[1-9]")

_CALLERS = {
    function: caller(function, x="input", ue8m0="use_ue8m0", counts=counts)
    for function, counts in [
        ("per_token_quant", "counts"),
        ("per_token_quant_padding", "counts"),
        ("masked_per_token_quant", "recv_expert_count"),
        ("fused_mask_swiglu_fp8_quant", "token_nums_per_expert"),
    ]
}


def swigluoai(fc1_out_tensor: Tensor, alpha: float, limit: float, type: str) -> Tensor:
    """gpt-oss's activation if `type` is "interleave". Otherwise, on the two halves, a different
    function: `u * g * sigmoid(clip(alpha * g, -limit, limit))`."""
    arguments = {"fc1_out_tensor": fc1_out_tensor, "alpha": alpha, "limit": limit, "type": type}
    return run("swigluoai", arguments)[0]


def gelu_tanh(input: Tensor) -> Tensor:
    """gelu in its tanh form, on any shape."""
    return run("gelu_tanh", {"input": input})[0]


def _quantize(
    function: str, op: str, x: Tensor, block_size: int, ue8m0: bool, **layout: Any
) -> list[Tensor]:
    if is_tensor(block_size) or block_size != 128:
        raise ValueError(f"{function}: block_size must be 128, got {block_size!r}")
    if "row_major_scales" not in layout:
        require_strides(function)
    if "counts" in layout and layout["counts"] is None:
        name = _CALLERS[function].rpartition("=")[2]
        raise TypeError(f"{function}: {name} must be a paddle.Tensor, got None")
    wide = _NONZERO_INTEGER.match(os.environ.get("PER_TOKEN_QUANT_FP8_USE_FINEGRAINED_RANGE", ""))
    arguments = {
        "caller": _CALLERS[function],
        "x": x,
        "ue8m0": ue8m0,
        "range_factor": 7.0 if wide else 1.0,
        "ue8m0_offset": 0.0 if "counts" in layout else _DENSE_UE8M0_OFFSET,
        **layout,
    }
    return list(run(op, arguments))


def per_token_quant(input: Tensor, block_size: int, use_ue8m0: bool = False) -> list[Tensor]:
    """`[q, scale]`, with row-major scales."""
    return _quantize(
        "per_token_quant", "quantize_fp8_v2", input, block_size, use_ue8m0, row_major_scales=True
    )


def per_token_quant_padding(
    input: Tensor, block_size: int, use_ue8m0: bool = False
) -> list[Tensor]:
    """`[q, scale]`, with column-major scales whose rows are padded to a multiple of 4."""
    return _quantize("per_token_quant_padding", "quantize_fp8_v2", input, block_size, use_ue8m0)


def masked_per_token_quant(
    input: Tensor, recv_expert_count: Tensor, block_size: int, use_ue8m0: bool = False
) -> list[Tensor]:
    """`[q, scale]` for the live rows of `[E, M, H]`."""
    return _quantize(
        "masked_per_token_quant",
        "quantize_fp8_v2",
        input,
        block_size,
        use_ue8m0,
        counts=recv_expert_count,
    )


def fused_mask_swiglu_fp8_quant(
    input: Tensor, token_nums_per_expert: Tensor, block_size: int, use_ue8m0: bool = False
) -> list[Tensor]:
    """`[q, scale]` of the SwiGLU of the live rows of `[E, M, 2H]`."""
    return _quantize(
        "fused_mask_swiglu_fp8_quant",
        "swiglu_fp8",
        input,
        block_size,
        use_ue8m0,
        counts=token_nums_per_expert,
    )
