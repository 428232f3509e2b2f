"""`dispatch` and `combine`: both layouts, scales, drops, gradients and bad input."""

import itertools

import numpy as np
import paddle
import pytest
from backend import HAS_FP8
from inputs import DTYPES, normal, stored, zeros
from numpy.testing import assert_array_equal

from paddle_fused import combine, dispatch, quantize
from paddle_fused.testing import moe as reference
from paddle_fused.testing import to_numpy, to_tensor
from paddle_fused.testing._compare import FP8, assert_rounded
from paddle_fused.testing._differences import loss_gradient
from paddle_fused.testing._moe_asserts import (
    assert_combine_gradients,
    assert_combined,
    assert_dispatch_gradient,
    assert_dispatched,
    assert_live_rows_equal,
)
from paddle_fused.testing.formats import decode_fp8

nan = np.nan
large = pytest.mark.large
HOSTILE = {"int32": [-1, 2**31 - 1, -(2**31)], "int64": [-1, 2**32, 1 - 2**32, 2**63 - 1, -(2**63)]}


def make_rows(rng, tokens, width, dtype):
    if dtype in DTYPES:
        return normal(rng, tokens, width, dtype=dtype)
    return rng.integers(1, 2**31 if dtype == "int32" else 256, (tokens, width))


def make_ids(rng, tokens, top_k, experts, dtype="int64"):
    """Skewed towards the last expert, with repeats within a token and a tenth out of range."""
    ids = experts - 1 - (experts * rng.random((tokens, top_k)) ** 3).astype(np.int64)
    hostile = rng.choice([experts, *HOSTILE[dtype]], ids.shape)
    return np.where(rng.random(ids.shape) < 0.1, hostile, ids)


def check_dispatch(x, ids, experts, capacity, dtype="float32", id_dtype="int64", **options):
    tensor = stored(x, dtype)
    zero_padding = options.pop("zero_padding", False)
    given = tensor, to_tensor(ids, id_dtype), experts, capacity
    sent = dispatch(*given, zero_padding=zero_padding, **options)
    expected = reference.dispatch(x, ids, experts, capacity, **options)
    assert_dispatched(sent, expected, zero_padding)
    assert sent.x.dtype == tensor.dtype


# tokens, top_k, experts
# fmt: off
ROUTINGS = [
    (1, 1, 1), (1, 8, 256), (2, 6, 64), (3, 2, 8), (5, 3, 7), (33, 8, 32), (130, 1, 33),
    (129, 10, 512), (200, 7, 513), (64, 8, 1024), (37, 16, 4096),
    # One token's choices span warps, and then batches of slots.
    (7, 33, 100), (4, 128, 130), (3, 129, 5), (2, 700, 1024),
    # One launch counts up to 4,096 slots. Beyond that there are chunks, which grow after 32.
    (128, 8, 256), (512, 8, 256), (4097, 1, 3), (683, 6, 64), (768, 8, 1024), (1500, 7, 4096),
    *(pytest.param(*routing, marks=large) for routing in
      [(8192, 8, 256), (9363, 7, 20), (16384, 8, 1024), (70001, 2, 2), (300, 300, 4096)]),
]
# fmt: on


@pytest.mark.parametrize("tokens, top_k, experts", ROUTINGS)
def test_experts_fill_in_token_order(tokens, top_k, experts):
    rng = np.random.default_rng(tokens)
    x, tight = make_rows(rng, tokens, 4, "float32"), tokens * top_k // experts + 1
    for capacity, id_dtype in (None, "int64"), (tight, "int32"):
        ids = make_ids(rng, tokens, top_k, experts, id_dtype)
        check_dispatch(x, ids, experts, capacity, id_dtype=id_dtype)


@pytest.mark.parametrize("dtype", [*DTYPES, "fp8", "uint8"])
@pytest.mark.parametrize("width", [1, 3, 8, 30, 48, 2050, 2880, 7168])
def test_rows_of_any_width_are_copied_exactly(dtype, width):
    rng = np.random.default_rng(width)
    for tokens, capacity, zero_padding in (1, None, False), (2, 2, True), (9, None, True):
        x, ids = make_rows(rng, tokens, width, dtype), make_ids(rng, tokens, 3, 4)
        check_dispatch(x, ids, 4, capacity, dtype, zero_padding=zero_padding)


@large
@pytest.mark.parametrize("tokens", [7, 64, 131, 265, 600])
def test_wide_rows_are_copied_at_any_batch_size(tokens):
    rng = np.random.default_rng(tokens)
    x, ids = make_rows(rng, tokens, 7168, "uint8"), make_ids(rng, tokens, 4, 16)
    for capacity in None, tokens // 3:
        check_dispatch(x, ids, 16, capacity, "uint8")


@pytest.mark.parametrize("capacity", [None, 0, 1, 299, 300, 301])
@pytest.mark.parametrize("expert", [-1, 0, 2])
def test_a_hot_expert_never_spills_into_its_neighbour(capacity, expert):
    x = make_rows(np.random.default_rng(0), 150, 4, "float32")
    check_dispatch(x, np.full((150, 2), expert), 3, capacity, zero_padding=True)


@pytest.mark.parametrize("capacity", [None, 3])
@pytest.mark.parametrize("first_expert", [4, 12, 16, 2**32])
def test_other_ranks_experts_are_skipped(capacity, first_expert):
    rng = np.random.default_rng(1)
    x, ids = make_rows(rng, 40, 4, "float32"), make_ids(rng, 40, 4, 16)
    check_dispatch(x, ids, 4, capacity, first_expert=first_expert, zero_padding=True)


@pytest.mark.parametrize("capacity", [None, 0, 2])
@pytest.mark.parametrize("tokens, width", [(0, 8), (3, 0)])
def test_an_empty_input_is_still_counted(capacity, tokens, width):
    x, ids = np.zeros((tokens, width)), np.ones((tokens, 2), np.int64)
    check_dispatch(x, ids, 4, capacity, zero_padding=True)


@pytest.mark.parametrize("dtype", [*DTYPES, "uint8"])
def test_rows_may_start_at_any_address(dtype):
    rng = np.random.default_rng(2)
    x, ids = make_rows(rng, 5, 32, dtype), rng.integers(4, size=(5, 2))
    shifted = to_tensor(np.append(0, x), dtype)[1:].reshape([5, 32])
    shifted_ids = to_tensor(np.append(0, ids), "int32")[1:].reshape([5, 2])
    assert_array_equal(
        to_numpy(dispatch(shifted, shifted_ids, 4).x), reference.dispatch(x, ids, 4).x
    )
    if dtype in DTYPES:
        out = combine(shifted, shifted_ids, to_tensor([[0, 1]] * 5))
        assert_array_equal(to_numpy(out), x[ids[:, 1]])


@pytest.mark.parametrize(
    "dtype, tokens, columns, capacity, strides",
    [
        ("float32", 11, 6, 5, [48, 1, 8]),
        ("float32", 1, 56, 4, [224, 1, 4]),
        ("float32", 300, 3, 130, [396, 1, 132]),
        ("int32", 11, 2, 5, [16, 1, 8]),
        ("uint8", 11, 7, 5, [56, 1, 8]),
        ("float32", 11, 6, None, [1, 36]),
        ("float32", 1500, 2, None, [1, 4500]),
        ("int32", 1, 14, None, [1, 4]),
    ],
)
@pytest.mark.parametrize("zero_padding", [False, True])
def test_scales_follow_their_rows(dtype, tokens, columns, capacity, strides, zero_padding):
    rng = np.random.default_rng(3)
    x, ids = make_rows(rng, tokens, 128 * columns, "fp8"), make_ids(rng, tokens, 3, 6)
    scale = make_rows(rng, tokens + 2, columns, dtype)  # quantisation pads its rows
    sent = dispatch(
        stored(x, "fp8"),
        to_tensor(ids, "int64"),
        4,
        capacity,
        x_scale=to_tensor(scale, dtype),
        scale_layout="column_major",
        align=1,
        first_expert=2,
        zero_padding=zero_padding,
    )
    expected = reference.dispatch(x, ids, 4, capacity, x_scale=scale, first_expert=2)
    assert sent.x_scale.get_strides() == strides
    assert_dispatched(sent, expected, zero_padding)


@pytest.mark.paddle_kernels  # Paddle makes the column-major scales contiguous first
@pytest.mark.parametrize("format", ["fp8_block", "fp8_block_ue8m0"])
@pytest.mark.parametrize("layout", ["row_major", "column_major"])
def test_quantising_commutes_with_dispatch(format, layout):
    rng = np.random.default_rng(4)
    x, ids = to_tensor(normal(rng, 7, 768), "bfloat16"), to_tensor(make_ids(rng, 7, 2, 3), "int64")
    q, scale = quantize(x, format, scale_layout=layout)
    before = dispatch(q, ids, 3, 5, x_scale=scale, scale_layout=layout, align=1)
    plain = dispatch(x, ids, 3, 5)
    after = quantize(plain.x, format, counts=plain.counts, scale_layout=layout)
    for actual, expected in zip(before, after):
        assert actual.get_strides() == expected.get_strides()
        assert_live_rows_equal(actual, to_numpy(expected), to_numpy(plain.slots))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "tokens, top_k, width",
    [(1, 8, 7168), (5, 1, 1), (70, 2, 3), (9, 6, 20), (33, 7, 64), (4, 9, 2880), (3, 70, 1027)]
    + [(tokens, top_k, 264) for tokens in (2, 300) for top_k in (2, 3, 5, 8, 10, 11, 17)]
    + [(2, 16, 8), (2, 300, 8), (0, 2, 8), (2, 0, 8), (2, 2, 0)]
    + [pytest.param(1057, 8, 136, marks=large), pytest.param(70001, 2, 1, marks=large)],
)
def test_combine_sums_in_float32_and_skips_bad_slots(dtype, tokens, top_k, width):
    rng = np.random.default_rng(width)
    cases = [((24,), "int32", "float32"), ((4, 6), "int64", dtype)]
    for layout, slot_dtype, weight_dtype in cases:
        x = normal(rng, 24, width, dtype=dtype)
        slots = make_ids(rng, tokens, top_k, 24, slot_dtype)
        weights = normal(rng, tokens, top_k, dtype=weight_dtype)
        weights[(slots < 0) | (slots >= 24)] = x[~np.isin(np.arange(24), slots)] = nan
        out = combine(
            to_tensor(x.reshape(*layout, width), dtype),
            to_tensor(slots, slot_dtype),
            to_tensor(weights, weight_dtype),
        )
        assert_combined(out, x, slots, weights, dtype)


@pytest.mark.parametrize("width", [5, 64])
def test_combine_rounds_fp8_to_the_nearest_value(width):
    rng = np.random.default_rng(5)
    codes = rng.choice(np.setdiff1d(np.arange(256), [127, 255]), (12, width))
    slots, weights = make_ids(rng, 20, 4, 12), normal(rng, 20, 4)
    x = stored(codes, "fp8")
    out = combine(x, to_tensor(slots, "int64"), to_tensor(weights))
    assert out.dtype == x.dtype
    assert_combined(decode_fp8(to_numpy(out)), decode_fp8(codes), slots, weights, FP8)


def test_combine_adds_in_the_order_of_the_choices():
    x, slots = to_tensor([[2.0**30], [-(2.0**30)], [1]]), to_tensor([[0, 1, 2], [2, 0, 1]], "int32")
    assert to_numpy(combine(x, slots, to_tensor(np.ones((2, 3))))).tolist() == [[1], [0]]


def test_expert_minus_one_is_not_the_last_expert():
    sent = dispatch(to_tensor([[4, 8], [nan, nan]]), to_tensor([[1, -1], [-1, -1]], "int64"), 2, 2)
    assert to_numpy(sent.counts).tolist() == [0, 1]
    out = combine(sent.x, sent.slots, to_tensor([[0.25, 0.75], [1, 0]]))
    assert to_numpy(out).tolist() == [[1, 2], [0, 0]]


@large
def test_repeated_calls_give_the_same_bits():
    rng = np.random.default_rng(6)
    x, weights = to_tensor(normal(rng, 1100, 32)), to_tensor(normal(rng, 1100, 8))
    ids = to_tensor(make_ids(rng, 1100, 8, 64), "int64")
    results = set()
    for _ in range(100):
        sent = dispatch(x, ids, 64, 100)
        out = combine(sent.x, sent.slots, weights)
        results.add(to_numpy(sent.slots).tobytes() + to_numpy(out).tobytes())
    assert len(results) == 1


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("capacity", [None, 3])
@pytest.mark.parametrize("width", [3, 16])
def test_dispatch_gradient_sums_each_tokens_rows(dtype, capacity, width):
    rng = np.random.default_rng(7)
    x, ids = normal(rng, 6, width, dtype=dtype), make_ids(rng, 6, 3, 4)
    leaf = to_tensor(x, dtype, stop_gradient=False)
    sent = dispatch(leaf, to_tensor(ids, "int64"), 4, capacity)
    assert all(tensor.stop_gradient for tensor in sent[2:6])
    d_rows, expected = (
        normal(rng, *sent.x.shape, dtype=dtype),
        reference.dispatch(x, ids, 4, capacity),
    )
    sent.x.backward(to_tensor(np.where(expected.x == 0, nan, d_rows), dtype))
    assert_dispatch_gradient(leaf.grad, d_rows, expected.slots, dtype)


@pytest.mark.parametrize(
    "dtype, weight_dtype, shape",
    [(dtype, dtype, shape) for dtype in DTYPES for shape in [(9, 1), (3, 3, 8), (9, 13)]]
    + [("bfloat16", "float32", (9, 531))],  # wider than a warp reads at once
)
def test_combine_gradients_match_finite_differences(dtype, weight_dtype, shape):
    rng = np.random.default_rng(8)
    slots = np.array([[3, -1, 0], [9, 8, 2**32 + 1], [-1, -1, -1], [5, 2, 7]])
    x, d_out = normal(rng, *shape, dtype=dtype), normal(rng, 4, shape[-1], dtype=dtype)
    weights = normal(rng, 4, 3, dtype=weight_dtype)
    x.reshape(9, -1)[[1, 4, 6]] = weights[(slots < 0) | (slots > 8)] = nan
    x_leaf = to_tensor(x, dtype, stop_gradient=False)
    weight_leaf = to_tensor(weights, weight_dtype, stop_gradient=False)
    combine(x_leaf, to_tensor(slots, "int64"), weight_leaf).backward(to_tensor(d_out, dtype))
    gradients = x_leaf.grad, weight_leaf.grad
    assert_combine_gradients(gradients, x, slots, weights, d_out, dtype, weight_dtype)

    # On these inputs the roundings of a long sum mostly cancel, so a tighter bound holds too.
    d_weights = loss_gradient(lambda w: (reference.combine(x, slots, w) * d_out).sum(), weights, 1)
    error = shape[-1] ** 0.5 * 2**-23 * np.nanmax(abs(x)) * abs(d_out).max()
    assert_rounded(weight_leaf.grad, d_weights, weight_dtype, error)
    assert_array_equal(to_numpy(x_leaf), x)


@pytest.mark.parametrize("capacity, frozen", list(itertools.product([None, 2], ["x", "weights"])))
@pytest.mark.parametrize("tokens", [0, 2])
def test_gradients_pass_through_both_ops(capacity, frozen, tokens):
    x = to_tensor(np.ones((tokens, 4)), stop_gradient=frozen == "x")
    weights = to_tensor(np.full((tokens, 2), 0.25), stop_gradient=frozen == "weights")
    sent = dispatch(x, to_tensor(np.tile([0, 2], (tokens, 1)), "int64"), 3, capacity)
    combine(sent.x, sent.slots, weights).backward(to_tensor(np.ones((tokens, 4))))
    leaf, expected = (weights, 4.0) if frozen == "x" else (x, 0.5)
    assert_array_equal(to_numpy(leaf.grad), np.full(leaf.shape, expected), strict=True)


@pytest.mark.gpu
@large
@pytest.mark.parametrize("tokens, experts, capacity", [(1200, 256, None), (64, 32, 9700)])
def test_rows_past_two_to_the_31_elements(tokens, experts, capacity):
    x = np.random.default_rng(9).integers(1, 256, (tokens, 7168)).astype(np.float32)
    leaf = to_tensor(x, "bfloat16", stop_gradient=False)
    ids = to_tensor(np.tile(np.arange(experts), (tokens, 1)), "int32")
    sent = dispatch(leaf, ids, experts, capacity)
    last = (experts - 1) * (capacity or tokens)
    assert last * 7168 > 2**31

    # Paddle finds the last expert's rows. Its `numpy` would fetch the whole buffer for them.
    tail, each = sent.x.detach().reshape([-1, 7168])[last:], np.arange(tokens)[:, None]
    copy = combine(tail, to_tensor(each, "int32"), to_tensor(np.ones(each.shape)))
    assert_array_equal(to_numpy(copy), x)

    # Every token meets every expert, so the mean of its copies is exact.
    out = combine(sent.x, sent.slots, to_tensor(np.full(ids.shape, 1 / experts)))
    assert_array_equal(to_numpy(out), x)
    out.backward(to_tensor(x[::-1], "bfloat16"))
    assert_array_equal(to_numpy(leaf.grad), x[::-1])


GOOD_CALLS = {
    dispatch: dict(x=((2, 8), "float32"), expert_ids=((2, 3), "int64"), num_experts=4),
    combine: dict(x=((6, 8), "float32"), slots=((2, 3), "int32"), weights=((2, 3), "float32")),
}
BAD_CALLS = [
    (dispatch, ValueError, "x must have 2 axes", dict(x=((2, 1, 8), "float32"))),
    (dispatch, ValueError, "expert_ids must have shape", dict(expert_ids=((3, 3), "int64"))),
    (dispatch, ValueError, "expert_ids must have shape", dict(expert_ids=((2,), "int64"))),
    (dispatch, ValueError, "expert_ids must have shape", dict(expert_ids=((2, 0), "int64"))),
    (dispatch, ValueError, "num_experts must be in", dict(num_experts=0)),
    (dispatch, ValueError, "num_experts must be in", dict(num_experts=4097)),
    (dispatch, ValueError, "capacity must not be negative", dict(capacity=-1)),
    (dispatch, ValueError, r"under 2\^31", dict(capacity=2**29)),
    (dispatch, ValueError, "first_expert must not be negative", dict(first_expert=-1)),
    (dispatch, ValueError, "x_scale must have shape", dict(x_scale=((1, 1), "float32"))),
    (dispatch, ValueError, "x_scale must have shape", dict(x_scale=((2,), "float32"))),
    (dispatch, TypeError, "x must be float32", dict(x=((2, 8), "float64"))),
    (dispatch, TypeError, "expert_ids must be int32", dict(expert_ids=((2, 3), "float32"))),
    (dispatch, TypeError, "x_scale must be float32", dict(x_scale=((2, 1), "float16"))),
    (dispatch, TypeError, "capacity cannot be 1.5", dict(capacity=1.5)),
    (combine, ValueError, "x must have shape", dict(x=((8,), "float32"))),
    (combine, ValueError, "slots must have 2 axes", dict(slots=((6,), "int32"))),
    (combine, ValueError, "weights must have shape", dict(weights=((2, 2), "float32"))),
    (combine, ValueError, "slots may hold 1073741824", dict(slots=((0, 2**30 + 1), "int32"))),
    (combine, TypeError, "x must be float32", dict(x=((6, 8), "uint8" if HAS_FP8 else "int8"))),
    (combine, TypeError, "slots must be int32", dict(slots=((2, 3), "float32"))),
    (combine, TypeError, "weights must be float32", dict(weights=((2, 3), "int32"))),
    (combine, TypeError, "weights must be a paddle.Tensor", dict(weights=None)),
]


@pytest.mark.parametrize("op, error, message, changes", BAD_CALLS)
def test_bad_arguments_are_refused(op, error, message, changes):
    arguments = {**GOOD_CALLS[op], **changes}
    for name, value in arguments.items():
        if isinstance(value, tuple):
            arguments[name] = zeros(*value[0], dtype=value[1])
    with pytest.raises(error, match=f"{op.__name__}: .*{message}"):
        op(**arguments)


@pytest.mark.parametrize("dtype", ["uint8", "int8", "int16"])
def test_expert_ids_may_be_narrow(dtype):
    ids = to_tensor(np.array([[1, -1], [100, 1]]).astype(dtype), dtype)
    assert dispatch(zeros(2, 4), ids, 101).slots.tolist() == [[0, -1], [2, 1]]


def test_a_token_may_have_more_choices_than_a_layer_has_experts():
    x, choices = to_tensor([[3.0]], stop_gradient=False), 4097
    sent = dispatch(x, zeros(1, choices, dtype="int32"), 1)
    out = combine(sent.x, sent.slots, to_tensor(np.ones((1, choices))))
    assert out.tolist() == [[3 * choices]]
    assert paddle.grad(out, x, to_tensor([[1.0]]))[0].tolist() == [[choices]]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "tokens, top_k, rows, width", [(1, 2, 1, 2), (70, 3, 150, 20), (50, 4, 3, 300), (9, 2, 4, 0)]
)
def test_the_gradient_of_a_row_that_several_slots_read_is_their_sum(
    dtype, tokens, top_k, rows, width
):
    """Small integers, so that every sum is exact."""
    rng = np.random.default_rng(tokens)
    x, d_out = rng.integers(-1, 2, (rows, width)), rng.integers(-1, 2, (tokens, width))
    slots, weights = (
        rng.integers(-(rows > 1), rows, (tokens, top_k)),
        rng.integers(1, 3, (tokens, top_k)),
    )
    tensors = to_tensor(x, dtype, stop_gradient=False), to_tensor(weights, stop_gradient=False)
    out = combine(tensors[0], to_tensor(slots, "int32"), tensors[1])
    d_x, d_weights = map(to_numpy, paddle.grad(out, tensors, to_tensor(d_out, dtype)))
    reads = slots[..., None] == np.arange(rows)
    np.testing.assert_array_equal(d_x, np.einsum("tkr,tk,th->rh", reads, weights, d_out))
    np.testing.assert_array_equal(d_weights, np.einsum("tkr,rh,th->tk", reads, x, d_out))


def test_combine_does_not_visit_tokens_that_have_no_values():
    slots, weights = (to_tensor(np.zeros((2**40, 0)), dtype) for dtype in ("int32", "float32"))
    assert list(combine(to_tensor(np.zeros((1, 0))), slots, weights).shape) == [2**40, 0]
