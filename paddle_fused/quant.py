"""Quantisation to FP8, int8 and FP4, alone or fused with SwiGLU."""

from __future__ import annotations

from typing import Any, Literal

from paddle import Tensor

from ._options import is_text
from ._paddle import require_strides, run_padded
from .activation import _check_swiglu_options

__all__ = ["quantize", "swiglu_quantize"]

Format = Literal[
    "fp8_block", "fp8_block_ue8m0", "fp8_token", "int8_token", "mxfp8", "mxfp4", "nvfp4"
]
ScaleLayout = Literal["row_major", "column_major", "swizzled"]


def quantize(
    x: Tensor,
    format: Format,
    *,
    counts: Tensor | None = None,
    offsets: Tensor | None = None,
    scale_layout: ScaleLayout = "row_major",
    global_scale: Tensor | float | None = None,
    zero_padding: bool | None = None,
) -> tuple[Tensor, Tensor]:
    """Quantises the last axis for a GEMM, so that `x ≈ q * scale / global_scale`.

    Args:
        format: "fp8_block", "fp8_block_ue8m0", "fp8_token", "int8_token", "mxfp8", "mxfp4" or
            "nvfp4". See docs/formats.md#formats.
        counts, offsets, zero_padding: see docs/guarantees.md#masked-rows.
        scale_layout: "row_major", "column_major" or "swizzled". See docs/formats.md#scale-layouts.
        global_scale: required for "nvfp4": a number, or float32 with one value or one for each
            expert. The usual one is `448 * 6 / max(abs(x))`, the reciprocal of a checkpoint's
            `input_scale`.

    Returns:
        `q`, of the shape of `x` with two FP4 values to a byte, and `scale`. Neither has a gradient.

    >>> q, scale = quantize(paddle.to_tensor([[254.0, -6.0]]), "int8_token")
    >>> q.tolist(), scale.tolist()
    ([[127, -3]], [[2.0]])
    """
    return _quantize(
        "quantize", x, format, counts, offsets, scale_layout, global_scale, zero_padding
    )


def swiglu_quantize(
    x: Tensor,
    format: Format,
    *,
    counts: Tensor | None = None,
    offsets: Tensor | None = None,
    scale_layout: ScaleLayout = "row_major",
    global_scale: Tensor | float | None = None,
    zero_padding: bool | None = None,
    **swiglu_options: Any,
) -> tuple[Tensor, Tensor]:
    """`quantize(swiglu(x), format)` in one pass, and equal to it bit for bit."""
    return _quantize(
        "swiglu_quantize",
        x,
        format,
        counts,
        offsets,
        scale_layout,
        global_scale,
        zero_padding,
        swiglu_options,
    )


def _quantize(
    op: str,
    x: Tensor,
    format: Format,
    counts: Tensor | None,
    offsets: Tensor | None,
    scale_layout: ScaleLayout,
    global_scale: Tensor | float | None,
    zero_padding: bool | None,
    swiglu_options: dict[str, Any] | None = None,
) -> tuple[Tensor, Tensor]:
    if is_text(scale_layout, "column_major"):
        require_strides(op)
    arguments = {
        "x": x,
        "format": format,
        "counts": counts,
        "offsets": offsets,
        "scale_layout": scale_layout,
        "global_scale": global_scale,
        "zero_padding": zero_padding,
    }
    if swiglu_options:
        _check_swiglu_options(op, swiglu_options)
        arguments.update(swiglu_options)
    q, scale = run_padded(op, arguments, ("global_scale",))
    return q, scale
