"""What the checks share: random inputs, gradients and comparisons."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import paddle
from numpy.typing import ArrayLike, NDArray

from .activation import Floats
from .quant import decode_fp8, encode_fp8
from .tensors import round_to, to_numpy, to_tensor

EPSILON = 2.0**-24  # the relative error of one float32 rounding
FP8 = "float8_e4m3fn"


class Checks:
    seed = 0

    def _random(self) -> np.random.Generator:
        return np.random.default_rng(self.seed)


def on_device(value: Any) -> Any:
    """Options with a tensor for each array."""
    if isinstance(value, dict):
        return {name: on_device(item) for name, item in value.items()}
    if isinstance(value, tuple):
        return tuple(map(on_device, value))
    if isinstance(value, (list, np.ndarray)):
        array = np.asarray(value)
        return to_tensor(array, "float32" if array.dtype.kind == "f" else array.dtype.name)
    return value


def gradients(
    out: paddle.Tensor, inputs: Sequence[paddle.Tensor], d_out: ArrayLike, dtype: str
) -> list[Floats]:
    return [to_numpy(grad) for grad in paddle.grad(out, inputs, to_tensor(d_out, dtype))]


def require(what: str, holds: ArrayLike) -> None:
    wrong = np.argwhere(~np.atleast_1d(holds))
    if len(wrong):
        raise AssertionError(f"{what}: fails at {len(wrong)} places, first {wrong[0].tolist()}")


def assert_between(what: str, actual: NDArray[Any], low: NDArray[Any], high: NDArray[Any]) -> None:
    if actual.shape != low.shape:
        raise AssertionError(f"{what}: has shape {actual.shape}, expected {low.shape}")
    wrong = np.argwhere(~((low <= actual) & (actual <= high)))
    if len(wrong):
        at = tuple(wrong[0])
        expected = low[at] if low[at] == high[at] else f"{low[at]} to {high[at]}"
        raise AssertionError(
            f"{what}: {len(wrong)} of {actual.size} values are wrong, "
            f"first {wrong[0].tolist()}: got {actual[at]}, expected {expected}"
        )


def assert_equal(what: str, actual: NDArray[Any], expected: NDArray[Any]) -> None:
    assert_between(what, actual, expected, expected)


def assert_rounded(
    what: str, actual: Floats, expected: Floats, dtype: str, error: Floats | float
) -> None:
    """`actual` is one rounding to `dtype` of a float32 result within `error` of `expected`."""
    error = np.where(np.isfinite(expected), error, 0)
    low, high = (
        decode_fp8(encode_fp8(end)) if dtype == FP8 else round_to(end, dtype)
        for end in (round_to(expected - error, "float32"), round_to(expected + error, "float32"))
    )
    assert_between(what, actual, low, high)
