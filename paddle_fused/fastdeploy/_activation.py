"""FastDeploy's activation and quantisation ops."""

from __future__ import annotations

import os
import re
from typing import Any

from paddle import Tensor

from ..activation import _gate, _gated, swiglu
from ..quant import _quantize

# Upstream's dense ops add this before they round a UE8M0 scale up; its masked ops do not.
_DENSE_UE8M0_OFFSET = 5e-7


def swigluoai(fc1_out_tensor: Tensor, alpha: float, limit: float, type: str) -> Tensor:
    """gpt-oss's activation if `type` is "interleave". Otherwise, on the two halves, a different
    function: `u * g * sigmoid(clip(alpha * g, -limit, limit))`."""
    if type == "interleave":
        return swiglu(fc1_out_tensor, beta=alpha, limit=limit, up_bias=1.0, interleaved=True)
    return _gated(
        fc1_out_tensor, None, None, _gate("swiglu_clamped_logit", beta=alpha, limit=limit), False
    )


def gelu_tanh(input: Tensor) -> Tensor:
    """gelu in its tanh form, on any shape."""
    return _gated(input, None, None, _gate("gelu_tanh"), False)


def _quantize_as_upstream(
    function: str,
    x: Tensor,
    counts: Tensor | None,
    activation: str,
    block_size: int,
    ue8m0: bool,
    **layout: Any,
) -> list[Tensor]:
    if counts is None and "mask" in function:
        raise TypeError(f"{function}: the expert counts must be a paddle.Tensor, got None")
    if block_size != 128:
        raise ValueError(f"{function}: block_size must be 128, got {block_size}")
    wide = re.match(
        r"\s*[+-]?0*[1-9]", os.environ.get("PER_TOKEN_QUANT_FP8_USE_FINEGRAINED_RANGE", "")
    )
    offset = _DENSE_UE8M0_OFFSET if counts is None else 0.0
    return list(
        _quantize(
            function,
            x,
            counts,
            _gate(activation),
            ue8m0,
            range_factor=7.0 if wide else 1.0,
            ue8m0_offset=offset,
            **layout,
        )
    )


def per_token_quant(input: Tensor, block_size: int, use_ue8m0: bool = False) -> list[Tensor]:
    """`[q, scale]`, with row-major scales."""
    return _quantize_as_upstream(
        "per_token_quant", input, None, "identity", block_size, use_ue8m0, row_major_scales=True
    )


def per_token_quant_padding(
    input: Tensor, block_size: int, use_ue8m0: bool = False
) -> list[Tensor]:
    """`[q, scale]`, with column-major scales whose rows are padded to a multiple of 4."""
    return _quantize_as_upstream(
        "per_token_quant_padding", input, None, "identity", block_size, use_ue8m0
    )


def masked_per_token_quant(
    input: Tensor, recv_expert_count: Tensor, block_size: int, use_ue8m0: bool = False
) -> list[Tensor]:
    """`[q, scale]` for the live rows of `[E, M, H]`."""
    return _quantize_as_upstream(
        "masked_per_token_quant", input, recv_expert_count, "identity", block_size, use_ue8m0
    )


def fused_mask_swiglu_fp8_quant(
    input: Tensor, token_nums_per_expert: Tensor, block_size: int, use_ue8m0: bool = False
) -> list[Tensor]:
    """`[q, scale]` of the SwiGLU of the live rows of `[E, M, 2H]`."""
    return _quantize_as_upstream(
        "fused_mask_swiglu_fp8_quant", input, token_nums_per_expert, "swiglu", block_size, use_ue8m0
    )
