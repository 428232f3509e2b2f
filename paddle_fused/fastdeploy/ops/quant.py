"""FastDeploy's and Paddle's FP8 quantisers."""

from __future__ import annotations

import numbers
import os
import re
from typing import Any

from paddle import Tensor

from ..._options import choice, flag
from ..._paddle import dtype_name, require_eager_mode, require_strides, run

# Upstream's dense ops add this before they round a UE8M0 scale up; its masked ops do not.
_DENSE_UE8M0_OFFSET = 5e-7

_NONZERO_INTEGER = re.compile(r"\s*[+-]?0*[1-9]")

_COUNTS = {
    "masked_per_token_quant": "recv_expert_count",
    "fused_mask_swiglu_fp8_quant": "token_nums_per_expert",
}


def fp8_quant_blockwise(
    x: Tensor,
    epsilon: float = 0.0,
    input_transpose: bool = False,
    output_scale_transpose: bool = True,
    return_transpose_only: bool = False,
    using_pow2_scale: bool = True,
    using_ue8m0_scale: bool = False,
    quant_method: str = "1x128",
    output_type: str = "e4m3",
    name: str | None = None,
) -> tuple[Tensor, Tensor]:
    """Paddle's op for blocks of 1x128. Scales are `[S, up4(T)]`, or `[up4(T), S]` untransposed."""
    if flag("fp8_quant_blockwise", "input_transpose", input_transpose):
        raise ValueError("fp8_quant_blockwise: only untransposed blocks work here")
    choice("fp8_quant_blockwise", "quant_method", quant_method, "1x128")
    choice("fp8_quant_blockwise", "output_type", output_type, "e4m3")
    if dtype_name(x) not in ("float16", "bfloat16"):
        raise TypeError("fp8_quant_blockwise: x must be a float16 or bfloat16 tensor")
    arguments = {
        "x": x,
        "epsilon": epsilon,
        "output_scale_transpose": output_scale_transpose,
        "using_pow2_scale": using_pow2_scale,
        "using_ue8m0_scale": using_ue8m0_scale,
    }
    q, scale = run("fp8_quant_blockwise", arguments)
    return q, scale


def dynamic_per_token_scaled_fp8_quant(
    out: Tensor, input: Tensor, scales: Tensor, scale_ub: float
) -> None:
    """`quantize(input, "fp8_token")` into `out` and `scales`. A positive `scale_ub` caps a row's
    range."""
    function = "dynamic_per_token_scaled_fp8_quant"
    require_eager_mode(function, "it returns nothing, so a saved graph would drop it")
    arguments = {"out": out, "input": input, "scales": scales, "scale_ub": scale_ub}
    run(function, arguments)


def _quantize(
    function: str, op: str, x: Tensor, block_size: int, ue8m0: bool, **layout: Any
) -> list[Tensor]:
    if not isinstance(block_size, numbers.Real) or block_size != 128:
        raise ValueError(f"{function}: block_size must be 128, got {block_size!r}")
    if "row_major_scales" not in layout:
        require_strides(function)
    if "counts" in layout and layout["counts"] is None:
        raise TypeError(f"{function}: {_COUNTS[function]} must be a paddle.Tensor, got None")
    wide = _NONZERO_INTEGER.match(os.environ.get("PER_TOKEN_QUANT_FP8_USE_FINEGRAINED_RANGE", ""))
    arguments = {
        "caller": function,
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
        "per_token_quant", "quantize_fp8", input, block_size, use_ue8m0, row_major_scales=True
    )


def per_token_quant_padding(
    input: Tensor, block_size: int, use_ue8m0: bool = False
) -> list[Tensor]:
    """`[q, scale]`, with column-major scales whose rows are padded to a multiple of 4."""
    return _quantize("per_token_quant_padding", "quantize_fp8", input, block_size, use_ue8m0)


def masked_per_token_quant(
    input: Tensor, recv_expert_count: Tensor, block_size: int
) -> list[Tensor]:
    """`[q, scale]` for the live rows of `[E, M, H]`."""
    return _quantize(
        "masked_per_token_quant",
        "quantize_fp8",
        input,
        block_size,
        False,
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
