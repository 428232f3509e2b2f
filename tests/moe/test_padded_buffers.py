"""Buffers that are mostly padding, whose live tokens may lie anywhere."""

import numpy as np
import paddle
import pytest
from backend import EMULATED, emulator_only
from inputs import normal
from numpy.testing import assert_array_equal

from paddle_fused import combine, dispatch, sort_by_expert
from paddle_fused import fastdeploy as fd
from paddle_fused.testing import moe as reference
from paddle_fused.testing import to_numpy, to_tensor
from paddle_fused.testing._calls import on_used_memory
from paddle_fused.testing._moe_asserts import (
    assert_combine_gradients,
    assert_combined,
    assert_dispatched,
    assert_live_rows_equal,
    assert_sorted,
)

TOKENS = 4500 if EMULATED else 140_001
TOP_K, EXPERTS = 3, 9

LIVE = {
    "none": lambda rng, t: t < 0,
    "first_few": lambda rng, t: t < 5,
    "first_third": lambda rng, t: t < len(t) // 3,
    "last": lambda rng, t: t == t[-1],
    "scattered": lambda rng, t: rng.random(len(t)) < 0.01,
    "start_of_each_rank": lambda rng, t: t % (len(t) // 3) < 40,
    "all_but_the_last": lambda rng, t: t < t[-1],
}
each_pattern = pytest.mark.parametrize("pattern", LIVE)


def padded_ids(pattern, count, tokens=TOKENS):
    """A live token may have as few as one of its choices."""
    rng = np.random.default_rng(0)
    is_live = LIVE[pattern](rng, np.arange(tokens))
    is_chosen = rng.random((tokens, TOP_K)) < 0.4
    is_chosen[np.arange(tokens), rng.integers(TOP_K, size=tokens)] = True
    return np.where(is_chosen & is_live[:, None], rng.integers(count, size=is_chosen.shape), -1)


@each_pattern
@pytest.mark.parametrize(
    "layout", [{}, {"capacity": 50}, {"align": 8}, {"first_expert": 5}], ids=str
)
def test_dispatch(pattern, layout):
    x, ids = normal(np.random.default_rng(1), TOKENS, 4), padded_ids(pattern, EXPERTS)
    sent = dispatch(to_tensor(x), to_tensor(ids, "int64"), EXPERTS, zero_padding=False, **layout)
    assert_dispatched(sent, reference.dispatch(x, ids, EXPERTS, **layout), zero_padding=False)


@each_pattern
def test_sort_by_expert(pattern):
    ids = padded_ids(pattern, EXPERTS)
    rows = sort_by_expert(to_tensor(ids, "int32"), EXPERTS, 4)
    assert_sorted(rows, reference.sort_by_expert(ids, EXPERTS, 4))


@pytest.mark.parametrize("pattern", ["first_few", "scattered"])
def test_a_few_wide_rows_are_shared_among_blocks(pattern):
    x, ids = np.random.default_rng(1).integers(256, size=(1500, 4112)), padded_ids(pattern, 2, 1500)
    sent = dispatch(to_tensor(x, "uint8"), to_tensor(ids, "int64"), 2, 40)
    assert_dispatched(sent, reference.dispatch(x, ids, 2, 40), zero_padding=False)


@each_pattern
def test_the_permute_drop_in(pattern):
    rng, ids = np.random.default_rng(1), padded_ids(pattern, EXPERTS)
    x, scale = normal(rng, TOKENS, 8, dtype="bfloat16"), normal(rng, TOKENS, 2)
    rows, scales, slots, counts = fd.prefill_permute_to_masked_gemm(
        to_tensor(x, "bfloat16"), to_tensor(scale), to_tensor(ids, "int64"), EXPERTS, 128
    )
    expected = reference.dispatch(x, ids, EXPERTS, 128, x_scale=scale)
    assert_array_equal(to_numpy(slots), expected.slots)
    assert_array_equal(to_numpy(counts).ravel(), expected.counts)
    assert_live_rows_equal(rows, expected.x, expected.slots)
    assert_live_rows_equal(scales, expected.x_scale, expected.slots)


@each_pattern
@pytest.mark.parametrize("tokens", [1, 400, 3000, 9000])
def test_the_counting_drop_in(pattern, tokens):
    ids = padded_ids(pattern, EXPERTS, max(tokens, 3))[:tokens]
    counts = np.bincount(ids[ids >= 0], minlength=EXPERTS)
    rooms = -(-counts // 128) * 128
    table = fd.count_tokens_per_expert_func(to_tensor(ids, "int64"), EXPERTS, True)
    assert_array_equal(to_numpy(table), [counts, rooms, rooms.cumsum()])


def combine_inputs(pattern, tokens, width):
    rng, slots = np.random.default_rng(1), padded_ids(pattern, 30, tokens)
    x = normal(rng, 30, width, dtype="bfloat16")
    weights = np.where(slots < 0, np.nan, normal(rng, *slots.shape))
    return (x, slots, weights), (
        to_tensor(x, "bfloat16"),
        to_tensor(slots, "int32"),
        to_tensor(weights),
    )


@each_pattern
@pytest.mark.parametrize("tokens, width", [(TOKENS, 8), (TOKENS, 3), (300, 8)])
def test_combine_gives_the_same_live_rows_with_and_without_zeros(pattern, tokens, width):
    arrays, tensors = combine_inputs(pattern, tokens, width)
    with_zeros, is_live = on_used_memory(lambda: combine(*tensors)), arrays[1].max(axis=1) >= 0
    assert_combined(with_zeros, *arrays, "bfloat16")
    without = to_numpy(combine(*tensors, zero_padding=False))
    assert_array_equal(without[is_live], to_numpy(with_zeros)[is_live])


def test_few_warps_combine_a_wide_row():
    (x, slots, weights), tensors = combine_inputs("scattered", 4200, 2568)
    is_live = slots.max(axis=1) >= 0
    out = to_numpy(combine(*tensors, zero_padding=False))
    assert_combined(out[is_live], x, slots[is_live], weights[is_live], "bfloat16")


@emulator_only
@pytest.mark.parametrize("tokens", [300, TOKENS])
def test_padding_is_not_written(tokens):
    (_, slots, _), tensors = combine_inputs("scattered", tokens, 8)
    for out in (
        combine(*tensors, zero_padding=False),
        fd.depermute_prefill_combine(*tensors, tokens),
    ):
        assert_array_equal(np.isnan(to_numpy(out)).all(axis=1), slots.max(axis=1) < 0)


def test_the_gradient_of_an_unwritten_row_is_never_read():
    (x, slots, weights), (rows, table, factors) = combine_inputs("first_few", 9, 8)
    rows.stop_gradient = factors.stop_gradient = False
    d_out = normal(np.random.default_rng(2), 9, 8, dtype="bfloat16")
    poisoned = to_tensor(np.where(slots.max(axis=1, keepdims=True) < 0, np.nan, d_out), "bfloat16")
    out = combine(rows, table, factors, zero_padding=False)
    gradients = paddle.grad(out, [rows, factors], poisoned)
    assert_combine_gradients(gradients, x, slots, weights, d_out, "bfloat16")
