"""The comparisons that every family shares. `what` names the value in a failure."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import paddle
from numpy.typing import ArrayLike, NDArray

from .activation import Floats
from .formats import decode_fp8, encode_fp8
from .tensors import round_to, to_numpy

EPSILON = 2.0**-24  # the relative error of one float32 rounding
UNDERFLOW = 2e-38  # a GPU may flush what lies under the least normal float32
FP8 = "float8_e4m3fn"


def dtype_name(tensor: paddle.Tensor) -> str:
    return str(tensor.dtype).split(".")[-1].lower()


def as_array(values: Any) -> NDArray[Any]:
    return to_numpy(values) if isinstance(values, paddle.Tensor) else np.asarray(values)


@contextlib.contextmanager
def on_probe(subject: str) -> Iterator[None]:
    """Adds to a failure what its inputs were built to show."""
    try:
        yield
    except AssertionError as failure:
        raise AssertionError(f"on a probe of {subject}: {failure}") from None


def require(holds: ArrayLike, what: str) -> None:
    wrong = np.argwhere(~np.atleast_1d(holds))
    if len(wrong):
        raise AssertionError(f"{what}: fails at {len(wrong)} places, first {wrong[0].tolist()}")


def assert_dtype(tensor: paddle.Tensor, dtype: str, what: str = "the result") -> None:
    if dtype_name(tensor) != dtype:
        raise AssertionError(f"{what}: has dtype {dtype_name(tensor)}, expected {dtype}")


def assert_shape(actual: Any, expected: ArrayLike, what: str = "the result") -> None:
    if tuple(actual.shape) != np.shape(expected):
        raise AssertionError(f"{what}: has shape {actual.shape}, expected {np.shape(expected)}")


def assert_between(actual: Any, low: ArrayLike, high: ArrayLike, what: str = "the result") -> None:
    """Nothing is broadcast, and a NaN is right exactly where `low` has one."""
    actual, low, high = as_array(actual), np.asarray(low), np.asarray(high)
    assert_shape(actual, low, what)
    wrong = ~((low <= actual) & (actual <= high) | np.isnan(actual) & np.isnan(low))
    if wrong.any():
        at = tuple(np.argwhere(wrong)[0].tolist())
        expected = low[at] if low[at] == high[at] else f"{low[at]} to {high[at]}"
        raise AssertionError(
            f"{what}: {wrong.sum()} of {actual.size} values are wrong, "
            f"first {list(at)}: got {actual[at]}, expected {expected}"
        )


def assert_equal(actual: Any, expected: ArrayLike, what: str = "the result") -> None:
    assert_between(actual, expected, expected, what)


def assert_rounded(
    actual: Any, expected: Floats, dtype: str, error: Floats | float = 0.0, what: str = "the result"
) -> None:
    """`actual` is one rounding to `dtype` of a float32 result within `error` of `expected`.

    A tensor must have that dtype. FP8 is given as decoded values.
    """
    if isinstance(actual, paddle.Tensor):
        assert_dtype(actual, dtype, what)
    error = np.where(np.isfinite(expected), error, 0)
    low, high = (
        decode_fp8(encode_fp8(end)) if dtype == FP8 else round_to(end, dtype)
        for end in (round_to(expected - error, "float32"), round_to(expected + error, "float32"))
    )
    assert_between(actual, low, high, what)
