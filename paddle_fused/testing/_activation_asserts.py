"""How close an activation or its quantisation must be to the reference."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from numpy.typing import NDArray

from ._compare import EPSILON, as_array, assert_equal, assert_rounded, assert_shape
from .activation import Floats

# About 16 float32 roundings: 4 to 8 in exp or erfc, and one for each other step.
ACTIVATION_ERROR = 16 * EPSILON


def assert_activation(
    actual: Any, expected: Floats, dtype: str, what: str = "the activation"
) -> None:
    """A rounded logit moves the far tail by more than the error's share, but not by its amount."""
    assert_rounded(actual, expected, dtype, ACTIVATION_ERROR * (abs(expected) + 1), what)


def assert_gradient(
    actual: Any, expected: Floats, dtype: str, input_bound: float, what: str = "the gradient"
) -> None:
    """The terms of a derivative can cancel, and each is as large as an input."""
    assert_rounded(actual, expected, dtype, ACTIVATION_ERROR * (abs(expected) + input_bound), what)


def assert_quantized(
    outputs: Sequence[Any], expected: Sequence[NDArray[Any]], rows: Any = ..., name: str = "the op"
) -> None:
    """`(q, scale)` has exactly the expected shapes, and the expected bits in `rows`."""
    for part, actual, wanted in zip(("bytes", "scales"), outputs, expected):
        assert_shape(actual, wanted, f"the {part} of {name}")
        assert_equal(as_array(actual)[rows], wanted[rows], f"the {part} of {name}")
