"""What FP8 block quantisation means. FP8 values are their e4m3fn bytes, as uint8.

The options are those of the ops, with NumPy arrays in place of tensors, and scales have the ops'
shapes. Padded rows are always zero here. Each step is rounded as the format prescribes, so
`quantize_fp8` gives the op's exact bits.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from .activation import Floats, _zero_padded, swiglu
from .tensors import round_to

__all__ = ["decode_fp8", "dequantize_fp8", "encode_fp8", "quantize_fp8", "swiglu_fp8"]

Bytes = NDArray[np.uint8]

_BLOCK = 128
_FLOOR = float(np.float32(1e-10))
_NAN = 0x7F


def decode_fp8(codes: ArrayLike) -> Floats:
    byte = np.asarray(codes).astype(np.int64)
    exponent, mantissa = byte >> 3 & 15, byte & 7
    magnitude = np.ldexp((exponent > 0) + mantissa / 8, np.maximum(exponent, 1) - 7)
    return np.where(byte & _NAN == _NAN, np.nan, np.where(byte & 0x80, -magnitude, magnitude))


def encode_fp8(values: ArrayLike) -> Bytes:
    """The nearest value, ties to the even code, saturating at ±448. Every NaN is 0x7F."""
    x = np.asarray(values, np.float64)
    levels = decode_fp8(np.arange(_NAN))
    midpoints = (levels[:-1] + levels[1:]) / 2
    down, up = np.searchsorted(midpoints, abs(x)), np.searchsorted(midpoints, abs(x), "right")
    codes = np.where(down % 2, up, down) + 0x80 * np.signbit(x)
    return np.where(np.isnan(x), _NAN, codes).astype(np.uint8)


def _single(values: Floats) -> Floats:
    """Rounds to float32's precision, without its overflow."""
    fraction, exponent = np.frexp(values)
    return np.ldexp(round_to(fraction, "float32"), exponent)


def _pad(array: NDArray[Any], axis: int, multiple: int) -> NDArray[Any]:
    widths = [(0, 0)] * array.ndim
    widths[axis] = (0, -array.shape[axis] % multiple)
    return np.pad(array, widths)


def _quantize(
    x: ArrayLike,
    counts: ArrayLike | None,
    ue8m0: bool,
    range_factor: float = 1.0,
    ue8m0_offset: float = 0.0,
) -> tuple[Bytes, NDArray[Any]]:
    values = _zero_padded(np.asarray(x, np.float64), counts)
    *leading, width = values.shape
    padded = _pad(values, -1, _BLOCK)
    blocks = padded.reshape(*leading, padded.shape[-1] // _BLOCK, _BLOCK)
    largest = _single(np.fmax.reduce(abs(blocks), axis=-1, initial=_FLOOR) * range_factor)
    scale = _single(largest / 448)

    with np.errstate(invalid="ignore"):
        if ue8m0:
            power = np.ceil(np.log2(_single(np.maximum(scale, _FLOOR) + ue8m0_offset)))
            scaled = blocks / np.exp2(power)[..., None]
            exponents = _zero_padded(np.minimum(power + 127, 255), counts)
            words = _pad(exponents.astype(np.uint8), -1, 4).view("<i4")
        else:
            scaled = _single(_single(blocks * 448) / largest[..., None])
            words = _zero_padded(scale, counts)

    if counts is None:
        words = _pad(words.reshape(math.prod(leading), words.shape[-1]), 0, 4)
    return encode_fp8(scaled.reshape(padded.shape)[..., :width]), words


def quantize_fp8(
    x: ArrayLike,
    counts: ArrayLike | None = None,
    *,
    ue8m0: bool = False,
    zero_padding: bool = False,
) -> tuple[Bytes, NDArray[Any]]:
    """A NaN does not count towards its block's scale. An infinity makes that scale infinite."""
    return _quantize(x, counts, ue8m0)


def swiglu_fp8(
    x: ArrayLike,
    counts: ArrayLike | None = None,
    *,
    ue8m0: bool = False,
    zero_padding: bool = False,
    dtype: str = "float32",
    **swiglu_options: Any,
) -> tuple[Bytes, NDArray[Any]]:
    """`dtype` is that of the op's input, to which SwiGLU is rounded before it is quantised.

    The op computes SwiGLU in float32, so it may round the other way near a tie.
    """
    return _quantize(round_to(swiglu(x, **swiglu_options), dtype), counts, ue8m0)


def dequantize_fp8(q: ArrayLike, scale: ArrayLike) -> Floats:
    """`q * scale`, for dense or masked scales. Integer scales are read as packed UE8M0."""
    values, scales = decode_fp8(q), np.asarray(scale)
    if scales.dtype.kind == "i":
        exponents = np.ascontiguousarray(scales, "<i4").view(np.uint8)
        scales = np.where(exponents == 255, np.inf, np.exp2(exponents - 127.0))
    *leading, width = values.shape
    if scales.ndim == 2:
        scales = scales[: math.prod(leading)].reshape(*leading, scales.shape[-1])
    with np.errstate(invalid="ignore"):
        return values * np.repeat(scales, _BLOCK, -1)[..., :width]
