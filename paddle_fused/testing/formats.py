"""What `quantize` means in each format and layout. FP8 and FP4 values are their bytes, as uint8.

Each step is rounded as the format prescribes, so `quantize` gives the op's exact bits. Padded rows
are always zero here.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from .activation import Floats, _zero_padded, row_experts, swiglu
from .tensors import round_to

__all__ = [
    "decode_fp4",
    "decode_fp8",
    "dequantize",
    "encode_fp4",
    "encode_fp8",
    "quantize",
    "swiglu_quantize",
    "swizzle",
    "unswizzle",
]

Bytes = NDArray[np.uint8]

_BLOCK, _FLOOR = 128, float(np.float32(1e-10))  # of the two fp8_block formats
_NAN = 0x7F
_FP4_LEVELS = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])
_FLOAT32 = np.finfo(np.float32)

# The values that share a scale, with None for a row, and the largest code.
_FORMATS = {
    "fp8_token": (None, 448),
    "int8_token": (None, 127),
    "mxfp8": (32, 448),
    "mxfp4": (32, 6),
    "nvfp4": (16, 6),
}


def _single(values: Floats) -> Floats:
    """Rounds to float32's precision, without its overflow."""
    fraction, exponent = np.frexp(values)
    return np.ldexp(round_to(fraction, "float32"), exponent)


def _pad(array: NDArray[Any], axis: int, multiple: int) -> NDArray[Any]:
    widths = [(0, 0)] * array.ndim
    widths[axis] = (0, -array.shape[axis] % multiple)
    return np.pad(array, widths)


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


def encode_fp4(values: ArrayLike) -> Bytes:
    """The nearest E2M1 value, ties to the even code. Even columns take the low half of a byte."""
    x = np.asarray(values, np.float64)
    midpoints = (_FP4_LEVELS[:-1] + _FP4_LEVELS[1:]) / 2
    down, up = np.searchsorted(midpoints, abs(x)), np.searchsorted(midpoints, abs(x), "right")
    codes = np.where(down % 2, up, down) + 8 * np.signbit(x)
    return (codes[..., ::2] + 16 * codes[..., 1::2]).astype(np.uint8)


def decode_fp4(packed: ArrayLike) -> Floats:
    pairs = np.asarray(packed, np.uint8)
    codes = np.stack([pairs & 15, pairs >> 4], -1).reshape(*pairs.shape[:-1], 2 * pairs.shape[-1])
    return np.concatenate([_FP4_LEVELS, -_FP4_LEVELS])[codes]


def swizzle(scales: NDArray[Any]) -> NDArray[Any]:
    """`[..., T, C]` as `[..., up128(T), up4(C)]`, in tiles of 128 rows and 4 columns."""
    padded = _pad(_pad(scales, -2, 128), -1, 4)
    *experts, rows, columns = padded.shape
    tiles = padded.reshape(*experts, rows // 128, 4, 32, columns // 4, 4)
    return tiles.swapaxes(-4, -2).reshape(padded.shape)


def unswizzle(scales: NDArray[Any]) -> NDArray[Any]:
    """Undoes `swizzle`, but keeps its padding."""
    *experts, rows, columns = scales.shape
    tiles = scales.reshape(*experts, rows // 128, columns // 4, 32, 4, 4)
    return tiles.swapaxes(-4, -2).reshape(scales.shape)


def _global_scales(global_scale: ArrayLike | None, ndim: int) -> Floats:
    values = round_to(1 if global_scale is None else global_scale, "float32")
    return values.reshape(-1, *[1] * (ndim - 1))


def _scales_and_gains(largest: Floats, format: str, g: Floats) -> tuple[NDArray[Any], Floats]:
    """What each block stores, and what multiplies its values: NaN where its codes are all 0."""
    block, top = _FORMATS[format]
    is_finite = np.isfinite(largest)
    if block is None:
        floored = np.maximum(largest, top * float(_FLOAT32.tiny))
        scale = _single(floored / top)
        gain = _single(top / floored if format == "int8_token" else 1 / scale)
        stored = np.where(is_finite, scale * (largest > 0), np.nan)
        return stored, np.where(is_finite, gain, np.nan)
    if format == "nvfp4":
        is_sound = is_finite & (_FLOAT32.tiny <= g) & (g <= _FLOAT32.max)
        byte = encode_fp8(_single(largest * round_to(g * round_to(1 / 6, "float32"), "float32")))
        byte = np.where(largest == 0, 0, np.where(is_sound, byte, 0x7F)).astype(np.uint8)
        step = round_to(decode_fp8(byte) * round_to(1 / g, "float32"), "float32")
        gain = np.minimum(round_to(1 / step, "float32"), float(_FLOAT32.max))
        return byte, np.where(is_sound & (byte > 0), gain, np.nan)
    power = np.maximum(np.ceil(np.log2(largest / top)), -127)
    byte = np.where(is_finite, power + 127, 255).astype(np.uint8)
    return byte, np.where(is_finite, np.exp2(-power), np.nan)


def _quantize_blocks(
    x: ArrayLike,
    counts: ArrayLike | None,
    ue8m0: bool,
    range_factor: float = 1.0,
    ue8m0_offset: float = 0.0,
) -> tuple[Bytes, NDArray[Any]]:
    """A NaN does not count towards its block's scale. An infinity makes that scale infinite."""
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
        words = words.reshape(math.prod(leading), words.shape[-1])
    return encode_fp8(scaled.reshape(padded.shape)[..., :width]), words


def quantize(
    x: ArrayLike,
    format: str,
    *,
    counts: ArrayLike | None = None,
    offsets: ArrayLike | None = None,
    scale_layout: str = "row_major",
    global_scale: ArrayLike | None = None,
    zero_padding: bool | None = None,
) -> tuple[NDArray[Any], NDArray[Any]]:
    """`q` and `scale`, with the op's shapes. NumPy arrays stand in place of tensors."""
    values = _zero_padded(np.asarray(x, np.float64), counts, offsets)
    if offsets is not None:
        experts, counts = row_experts(counts, offsets, len(values)), None
        if format in ("fp8_block", "fp8_block_ue8m0"):  # whose zeros would not get a scale of 0
            q, scale = quantize(values[:, None], format, counts=experts >= 0)
            return q[:, 0], scale[:, 0]
        if global_scale is not None and np.size(global_scale) > 1:
            global_scale = np.ravel(global_scale)[experts]
    *leading, width = values.shape
    rows = [math.prod(leading)] if counts is None else leading
    if format in ("fp8_block", "fp8_block_ue8m0"):
        return _quantize_blocks(values, counts, format == "fp8_block_ue8m0")

    block, top = _FORMATS[format]
    blocks = values.reshape(*rows, width // (block or width), block or width)
    with np.errstate(all="ignore"):
        g = _global_scales(global_scale, len(rows) + 1)
        scale, gain = _scales_and_gains(abs(blocks).max(axis=-1), format, g)
        scaled = np.where(np.isnan(gain)[..., None], 0, _single(blocks * gain[..., None]))
    scaled = scaled.reshape(values.shape)
    encode: Any = {448: encode_fp8, 6: encode_fp4, 127: lambda v: np.rint(v).astype(np.int8)}[top]

    if scale_layout == "swizzled":
        scale = swizzle(scale)
    elif scale_layout == "column_major":
        scale = _pad(scale, -1, 4).view("<i4")
    return encode(scaled), scale


def swiglu_quantize(
    x: ArrayLike,
    format: str,
    *,
    counts: ArrayLike | None = None,
    offsets: ArrayLike | None = None,
    scale_layout: str = "row_major",
    global_scale: ArrayLike | None = None,
    zero_padding: bool | None = None,
    dtype: str = "float32",
    **swiglu_options: Any,
) -> tuple[NDArray[Any], NDArray[Any]]:
    """`dtype` is that of the op's input, to which SwiGLU is rounded before it is quantised."""
    hidden = round_to(swiglu(x, **swiglu_options), dtype)
    return quantize(
        hidden,
        format,
        counts=counts,
        offsets=offsets,
        scale_layout=scale_layout,
        global_scale=global_scale,
    )


def _dequantize_blocks(q: ArrayLike, scale: ArrayLike) -> Floats:
    """Integer scales are read as packed UE8M0."""
    values, scales = decode_fp8(q), np.asarray(scale)
    if scales.dtype.kind == "i":
        exponents = np.ascontiguousarray(scales, "<i4").view(np.uint8)
        scales = np.where(exponents == 255, np.inf, np.exp2(exponents - 127.0))
    *leading, width = values.shape
    if scales.ndim == 2:
        scales = scales[: math.prod(leading)].reshape(*leading, scales.shape[-1])
    with np.errstate(invalid="ignore"):
        return values * np.repeat(scales, _BLOCK, -1)[..., :width]


def dequantize(
    q: ArrayLike,
    scale: ArrayLike,
    format: str,
    *,
    scale_layout: str = "row_major",
    global_scale: ArrayLike | None = None,
) -> Floats:
    """The values that a GEMM sees, from dense or masked results."""
    if format in ("fp8_block", "fp8_block_ue8m0"):
        return _dequantize_blocks(q, scale)

    block, top = _FORMATS[format]
    decode: Any = {448: decode_fp8, 6: decode_fp4, 127: np.asarray}[top]
    values, scales = decode(q), np.asarray(scale)
    if scale_layout == "swizzled":
        scales = unswizzle(scales)
    elif scale_layout == "column_major":
        scales = np.ascontiguousarray(scales, "<i4").view(np.uint8)

    *leading, width = values.shape
    rows, block = math.prod(leading) if scales.ndim == 2 else leading[1], block or width
    scales = scales[..., :rows, : width // block]
    if format == "nvfp4":
        scales = decode_fp8(scales) / _global_scales(global_scale, scales.ndim)
    elif format.startswith("mx"):
        scales = np.where(scales == 255, np.nan, np.exp2(scales - 127.0))
    return values * np.repeat(scales, block, -1).reshape(values.shape)
