"""`combine(add=)`."""

import numpy as np
import pytest
from backend import TYPE_ERRORS
from inputs import each_dtype

from paddle_fused import combine
from paddle_fused.testing import OpChecks, to_tensor

SLOTS = [[0], [-1]]


def call(add, dtype="bfloat16", **options):
    rows, weights = to_tensor([[256] * 8], dtype), to_tensor([[1], [1]])
    return combine(rows, to_tensor(SLOTS, "int32"), weights, add=add, **options)


@pytest.mark.parametrize("addends", [1, 2])
@pytest.mark.parametrize("top_k", [1, 4, 6, 8, 10, 16, 17])
@pytest.mark.parametrize("width, dtype", [(7, "float32"), (264, "float16"), (1032, "bfloat16")])
def test_values_and_gradients(addends, top_k, width, dtype):
    OpChecks().check_combine([5, width], top_k, dtype=dtype, addends=addends)


@each_dtype
@pytest.mark.parametrize("top_k", [2, 4, 6, 8, 10, 16])
def test_few_tokens_and_enough_to_fill_the_card(place, top_k, dtype):
    for tokens in 3, 600 if place == "gpu" else 12:
        OpChecks().check_combine([tokens, 64], top_k, dtype=dtype, addends=2)


@pytest.mark.large
@pytest.mark.parametrize("shape", [[128, 7168], [40_000, 16]])
def test_many_tokens(shape):
    OpChecks().check_combine(shape, 2, addends=2, zero_padding=False)


@pytest.mark.parametrize("zero_padding", [True, False])
def test_the_sum_is_rounded_once_and_a_token_with_no_slot_gets_its_addends(zero_padding):
    ones = to_tensor(np.ones((2, 8)), "bfloat16")
    out = call([ones, ones], zero_padding=zero_padding)
    assert out.numpy().tolist() == to_tensor([[258] * 8, [2] * 8], "bfloat16").numpy().tolist()


def test_bad_addends_are_refused():
    right = to_tensor(np.ones((2, 8)), "bfloat16")
    with pytest.raises(ValueError, match=r"combine: add must have shape \[2, 8\]"):
        call([right, to_tensor(np.ones((1, 8)), "bfloat16")])
    with pytest.raises(TYPE_ERRORS, match="combine: add must be bfloat16"):
        call(to_tensor(np.ones((2, 8))))
    with pytest.raises(ValueError, match="at most two"):
        call([right] * 3)
    for wrong in 1.0, [right, None]:
        with pytest.raises(TypeError, match="add must be a tensor"):
            call(wrong)
