"""What the activation, FP8 and dropout tests share."""

import numpy as np
import paddle
import pytest

from paddle_fused._library import library
from paddle_fused.testing import round_to, to_numpy, to_tensor
from paddle_fused.testing.activation import live_rows

DTYPES = ["float32", "float16", "bfloat16"]
EPSILON = 2.0**-24  # the relative error of one float32 rounding
INPUT_BOUND = 6

# Paddle 2.6 reports every error that passes through its own dispatch as a ValueError.
TYPE_ERRORS = (TypeError, ValueError) if paddle.__version__.startswith("2.") else TypeError

each_dtype = pytest.mark.parametrize("dtype", DTYPES)
emulator_only = pytest.mark.skipif(
    not library.kernels.startswith("emulator"), reason="only the emulator poisons fresh outputs"
)


def uniform(shape, dtype="float32", seed=0, bound=INPUT_BOUND):
    """Random values that `dtype` holds exactly."""
    return round_to(np.random.default_rng(seed).uniform(-bound, bound, shape), dtype)


def every_value(dtype):
    """All 65,536 values of a 16-bit type."""
    bits = np.arange(2**16, dtype=np.uint32)
    if dtype == "bfloat16":
        return round_to((bits << 16).view(np.float32), "float32")
    return round_to(bits.astype(np.uint16).view(np.float16), "float32")


def poison_padding(rows, counts):
    return np.where(live_rows(counts, rows.shape[1])[..., None], rows, np.nan)


def offset_view(values, dtype, offset):
    """A contiguous tensor that starts `offset` elements into its allocation."""
    if offset == 0:
        return to_tensor(values, dtype)
    whole = to_tensor(np.concatenate([np.ones(offset), np.ravel(values)]), dtype)
    view = whole[offset:].reshape(np.shape(values))
    assert view.data_ptr() - whole.data_ptr() == offset * whole.element_size()
    return view


def dtype_name(tensor):
    return str(tensor.dtype).split(".")[-1].lower()


def assert_same(actual, expected):
    """Equal shapes and values, with NaN equal to NaN and no broadcasting."""
    actual = to_numpy(actual) if isinstance(actual, paddle.Tensor) else actual
    assert actual.shape == np.shape(expected)
    np.testing.assert_array_equal(actual, expected)


def assert_rounded(actual, expected, dtype, slack):
    """`actual` is one rounding to `dtype` of a float32 result within `slack` of `expected`."""
    actual = to_numpy(actual) if isinstance(actual, paddle.Tensor) else actual
    assert actual.shape == expected.shape
    slack = np.where(np.isfinite(expected), slack, 0)
    low, high = (round_to(round_to(expected + s, "float32"), dtype) for s in (-slack, slack))
    right = (low <= actual) & (actual <= high) | np.isnan(actual) & np.isnan(expected)
    assert right.all(), (
        f"{np.sum(~right)} of {right.size} wrong, first at {np.argwhere(~right)[0]}: "
        f"{actual[~right][0]} for {expected[~right][0]}"
    )


def assert_activation(actual, expected, dtype):
    """Allows for about 16 float32 roundings: 4 to 8 in exp or erfc, and one for each other step.

    A rounded logit moves the far tail by more than that share, but by less than that amount.
    """
    assert_rounded(actual, expected, dtype, 16 * EPSILON * (abs(expected) + 1))


def assert_gradient(actual, expected, dtype):
    """As above, but the terms of a derivative can cancel, and each is as large as an input."""
    assert_rounded(actual, expected, dtype, 16 * EPSILON * (abs(expected) + INPUT_BOUND))


def finite_differences(function, operands, d_out, step=1e-6):
    """The gradient for each operand of a float64 function that works value by value."""

    def moved(index, by):
        return function(*(x + by if i == index else x for i, x in enumerate(operands)))

    return [d_out * (moved(i, step) - moved(i, -step)) / (2 * step) for i in range(len(operands))]


def forward_and_backward(function, inputs, d_out):
    """The output and the inputs' gradients, as arrays."""
    for tensor in inputs:
        tensor.stop_gradient = False
    out = function(*inputs)
    return to_numpy(out), [to_numpy(grad) for grad in paddle.grad(out, inputs, d_out)]


def blocks_of_all_sizes(shape, dtype, seed=0):
    """Random values whose blocks of 128 differ in size, so that a misplaced scale shows."""
    *leading, width = shape
    exponents = np.random.default_rng(seed).uniform(-12, 8, (*leading, width // 128 + 1))
    sizes = np.repeat(np.exp2(exponents), 128, -1)[..., :width]
    return round_to(uniform(shape, seed=seed) * sizes, dtype)


def assert_quantized(outputs, expected, rows=...):
    """`(q, scale)` has exactly the expected shapes, and the expected bits in `rows`."""
    for tensor, array in zip(outputs, expected):
        assert tensor.shape == list(array.shape)
        assert_same(to_numpy(tensor)[rows], array[rows])
