"""Values and tensors for the tests of any family."""

import numpy as np
import paddle
import pytest
from backend import HAS_FP8

from paddle_fused.testing import round_to, to_tensor
from paddle_fused.testing.activation import live_rows

DTYPES = ["float32", "float16", "bfloat16"]
INPUT_BOUND = 6

each_dtype = pytest.mark.parametrize("dtype", DTYPES)


def uniform(shape, dtype="float32", seed=0, bound=INPUT_BOUND):
    """Random values that `dtype` holds exactly."""
    return round_to(np.random.default_rng(seed).uniform(-bound, bound, shape), dtype)


def normal(rng, *shape, dtype="float32", scale=1.0):
    return round_to(scale * rng.standard_normal(shape), dtype)


def every_value(dtype):
    """All 65,536 values of a 16-bit type."""
    bits = np.arange(2**16, dtype=np.uint32)
    if dtype == "bfloat16":
        return round_to((bits << 16).view(np.float32), "float32")
    return round_to(bits.astype(np.uint16).view(np.float16), "float32")


def blocks_of_all_sizes(shape, dtype, seed=0):
    """Random values whose blocks of 128 differ in size, so that a misplaced scale shows."""
    *leading, width = shape
    exponents = np.random.default_rng(seed).uniform(-12, 8, (*leading, width // 128 + 1))
    sizes = np.repeat(np.exp2(exponents), 128, -1)[..., :width]
    return round_to(uniform(shape, seed=seed) * sizes, dtype)


def poison_padding(rows, counts):
    return np.where(live_rows(counts, rows.shape[1])[..., None], rows, np.nan)


def zeros(*shape, dtype="float32"):
    return to_tensor(np.zeros(shape), dtype)


def stored(values, dtype):
    """A tensor of any dtype that the ops move. FP8 is given as its bytes."""
    if dtype != "fp8":
        return to_tensor(values, dtype)
    tensor = to_tensor(values, "uint8")
    return tensor.view(paddle.float8_e4m3fn) if HAS_FP8 else tensor


def offset_view(values, dtype, offset):
    """A contiguous tensor that starts `offset` elements into its allocation."""
    if offset == 0:
        return to_tensor(values, dtype)
    whole = to_tensor(np.concatenate([np.ones(offset), np.ravel(values)]), dtype)
    view = whole[offset:].reshape(np.shape(values))
    assert view.data_ptr() - whole.data_ptr() == offset * whole.element_size()
    return view


def block_format(ue8m0):
    return "fp8_block_ue8m0" if ue8m0 else "fp8_block"
