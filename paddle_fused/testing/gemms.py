"""What DeepGEMM's grouped FP8 GEMMs mean, in float64. They take and write Paddle tensors.

`a` and `b` are each a pair of codes and float32 scales: one for 128 values of a row of `a`, and one
for 128 x 128 of `b`, which is `[E, N, K]`. Rows of `d` that belong to no expert get NaN.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from paddle import Tensor

from .activation import Floats
from .formats import decode_fp8
from .tensors import to_numpy, to_tensor

__all__ = ["contiguous", "dequantize_weight", "masked"]

Quantized = tuple[Tensor, Tensor]
_BLOCK = 128


def dequantize_weight(codes: Any, scales: Any) -> Floats:
    """Of arrays `[..., N, K]` and `[..., N / 128, K / 128]`."""
    return decode_fp8(codes) * np.repeat(np.repeat(scales, _BLOCK, -1), _BLOCK, -2)


def _multiply(a: Quantized, b: Quantized, d: Tensor, rows_of_experts: list[Any]) -> None:
    codes, scales, weight_codes, weight_scales = map(to_numpy, (*a, *b))
    out = np.full(d.shape, np.nan)
    for expert, rows in enumerate(rows_of_experts):
        values = decode_fp8(codes[rows]) * np.repeat(scales[rows], _BLOCK, -1)
        if values.size:
            out[rows] = values @ dequantize_weight(weight_codes[expert], weight_scales[expert]).T
    if out.size:  # Paddle 2 gives an empty tensor no memory to share
        to_tensor(out, "bfloat16")._copy_to(d.place, True)._share_underline_tensor_to(d)


def masked(a: Quantized, b: Quantized, d: Tensor, masked_m: Tensor, expected_m: int) -> None:
    """`a` is `[E, M, K]`, of which expert e has the first `masked_m[e]` rows."""
    _multiply(a, b, d, [np.s_[e, :count] for e, count in enumerate(to_numpy(masked_m))])


def contiguous(
    a: Quantized, b: Quantized, d: Tensor, grouped_layout: Tensor, use_psum_layout: bool = False
) -> None:
    """`a` is `[R, K]`. The layout has each row's expert, or else where each expert's rows end. They
    then start at the first multiple of 128 from the end before."""
    layout = to_numpy(grouped_layout)
    if not use_psum_layout:
        return _multiply(a, b, d, [layout == expert for expert in range(b[0].shape[0])])
    starts = np.r_[0, layout[:-1] + -layout[:-1] % _BLOCK]
    return _multiply(a, b, d, [np.s_[start:end] for start, end in zip(starts, layout)])
