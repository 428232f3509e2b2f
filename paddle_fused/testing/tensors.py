"""Moves values between NumPy and Paddle without running a Paddle kernel or trusting its casts."""

from __future__ import annotations

from typing import Any

import numpy as np
import paddle
from numpy.typing import ArrayLike, NDArray

__all__ = ["round_to", "to_numpy", "to_tensor"]


def round_to(values: ArrayLike, dtype: str) -> NDArray[np.float64]:
    """The float64 values that a tensor of a floating `dtype` would hold."""
    with np.errstate(over="ignore", invalid="ignore"):
        if dtype != "bfloat16":
            return np.asarray(values).astype(dtype).astype(np.float64)
        single = np.asarray(values, np.float32).ravel()  # NumPy 1 widens the type of a scalar
        bits = single.view(np.uint32).astype(np.uint64)
        rounded = ((bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000).astype(np.uint32)
        exact = np.where(np.isnan(single), np.nan, rounded.view(np.float32))
        return exact.astype(np.float64).reshape(np.shape(values))


def to_tensor(
    values: ArrayLike, dtype: str = "float32", *, stop_gradient: bool = True
) -> paddle.Tensor:
    """A tensor on the current device."""
    if dtype == "bfloat16":  # Paddle reads uint16 as bfloat16
        array = np.asarray(
            round_to(values, dtype).astype(np.float32).view(np.uint32) >> 16, np.uint16
        )
    else:
        with np.errstate(over="ignore"):
            array = np.asarray(values).astype(dtype)
    return paddle.to_tensor(np.array(array, order="C"), stop_gradient=stop_gradient)


def to_numpy(tensor: paddle.Tensor) -> NDArray[Any]:
    """Floats come back as float64, FP8 as its uint8 bytes, and everything else as it is."""
    array = np.asarray(tensor.numpy())
    if array.dtype == np.uint16:
        array = np.asarray(array.astype(np.uint32) << 16, np.uint32).view(np.float32)
    if array.dtype == np.int8 and "FLOAT8" in str(tensor.dtype).upper():
        return array.view(np.uint8)
    with np.errstate(invalid="ignore"):
        return array.astype(np.float64) if array.dtype.kind == "f" else array
