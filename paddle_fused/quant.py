"""Quantisation to FP8, int8 and FP4, alone or fused with SwiGLU."""

from __future__ import annotations

from typing import Any

from paddle import Tensor

from ._paddle import require_strides, run
from .activation import _check_swiglu_options

__all__ = ["quantize", "quantize_fp8", "swiglu_fp8", "swiglu_quantize"]


def quantize(
    x: Tensor,
    format: str,
    *,
    counts: Tensor | None = None,
    scale_layout: str = "row_major",
    global_scale: Tensor | float | None = None,
    zero_padding: bool = False,
) -> tuple[Tensor, Tensor]:
    """Quantises the last axis for a GEMM, so that `x ≈ q * scale / global_scale`.

    Args:
        x: `[..., H]`; or `[E, M, H]` with `counts`, as in `group_swiglu_with_masked`.
        format: "fp8_block", "fp8_block_ue8m0", "fp8_token", "int8_token", "mxfp8", "mxfp4" or
            "nvfp4".
        scale_layout: "row_major", "column_major" or "swizzled".
        global_scale: for "nvfp4": a number, or float32 with one value or one for each expert.

    Returns:
        `q`, of the shape of `x` with two FP4 values to a byte, and `scale`.

    >>> q, scale = quantize(paddle.to_tensor([[254.0, -6.0]]), "int8_token")
    >>> q.tolist(), scale.tolist()
    ([[127, -3]], [[2.0]])
    """
    return _quantize("quantize", x, format, counts, scale_layout, global_scale, zero_padding)


def swiglu_quantize(
    x: Tensor,
    format: str,
    *,
    counts: Tensor | None = None,
    scale_layout: str = "row_major",
    global_scale: Tensor | float | None = None,
    zero_padding: bool = False,
    **swiglu_options: Any,
) -> tuple[Tensor, Tensor]:
    """`quantize(swiglu(x), format)` in one pass, and equal to it bit for bit."""
    return _quantize(
        "swiglu_quantize",
        x,
        format,
        counts,
        scale_layout,
        global_scale,
        zero_padding,
        swiglu_options,
    )


def _quantize(
    op: str,
    x: Tensor,
    format: str,
    counts: Tensor | None,
    scale_layout: str,
    global_scale: Tensor | float | None,
    zero_padding: bool,
    swiglu_options: dict[str, Any] | None = None,
) -> tuple[Tensor, Tensor]:
    if scale_layout == "column_major":
        require_strides(op)
    arguments = {
        "x": x,
        "format": format,
        "counts": counts,
        "scale_layout": scale_layout,
        "global_scale": global_scale,
        "zero_padding": zero_padding,
    }
    if swiglu_options:
        _check_swiglu_options(op, swiglu_options)
        arguments.update(swiglu_options)
    q, scale = run(op, arguments)
    return q, scale


def quantize_fp8(
    x: Tensor, counts: Tensor | None = None, *, ue8m0: bool = False, zero_padding: bool = False
) -> tuple[Tensor, Tensor]:
    """Quantises each block of 128 values of the last axis to e4m3fn, so that `x ≈ q * scale`.

    A NaN stays NaN and does not count towards its block's scale. An infinity makes that scale
    infinite. Neither affects another block.

    Args:
        x: `[..., H]`; or `[E, M, H]` with `counts`, as in `group_swiglu_with_masked`.
        ue8m0: round scales up to powers of two, and pack four exponents into each int32.

    Returns:
        `q`, of the shape of `x`, and `scale`, in the column-major layout that DeepGEMM reads.

    >>> q, scale = quantize_fp8(paddle.full([1, 200], 896.0))
    >>> q.shape, scale.shape, scale.strides
    ([1, 200], [4, 2], [1, 4])
    """
    require_strides("quantize_fp8")
    arguments = {"x": x, "counts": counts, "ue8m0": ue8m0, "zero_padding": zero_padding}
    q, scale = run("quantize_fp8_v2", arguments)
    return q, scale


def swiglu_fp8(
    x: Tensor,
    counts: Tensor | None = None,
    *,
    ue8m0: bool = False,
    zero_padding: bool = False,
    **swiglu_options: Any,
) -> tuple[Tensor, Tensor]:
    """`quantize_fp8(swiglu(x))` in one pass, and equal to it bit for bit."""
    require_strides("swiglu_fp8")
    arguments = {"x": x, "counts": counts, "ue8m0": ue8m0, "zero_padding": zero_padding}
    if swiglu_options:
        _check_swiglu_options("swiglu_fp8", swiglu_options)
        arguments.update(swiglu_options)
    q, scale = run("swiglu_fp8", arguments)
    return q, scale
