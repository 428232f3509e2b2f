"""The dispatch and combine drop-ins, against the originals in NumPy."""

import numpy as np
import pytest
from inputs import every_value, normal, stored, zeros
from numpy.testing import assert_allclose, assert_array_equal
from upstream import layers
from upstream.fastdeploys import calls, imported, stand_in

from paddle_fused import fastdeploy as fd
from paddle_fused import quantize
from paddle_fused.testing import to_numpy, to_tensor
from paddle_fused.testing._compare import assert_rounded

# tokens, top_k, experts
SIZES = [(1, 2, 3), (5, 8, 256), (70, 3, 7), (19, 4, 600), (700, 6, 64), (9, 8, 32)]
CODINGS = [("w16a16", False), ("w4w2", False), ("w4a8", True), ("w4afp8", True), ("w4afp8", False)]
each_size = pytest.mark.parametrize("tokens, top_k, experts", SIZES)


@pytest.fixture
def theirs():
    with stand_in() as modules:
        yield modules.ops


def rows(*shape, dtype="bfloat16", seed=0):
    return to_tensor(normal(np.random.default_rng(seed), *shape), dtype)


def distinct_ids(tokens, top_k, experts, elsewhere=0.3):
    rng = np.random.default_rng(tokens)
    ids = rng.random((tokens, experts)).argsort()[:, :top_k]
    return np.where(rng.random(ids.shape) < elsewhere, -1, ids)


def in_scale(experts, wanted):
    return to_tensor(np.linspace(0.25, 2, experts)) if wanted else None


def assert_alike(actual, expected, index=..., their_index=...):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    assert_array_equal(to_numpy(actual)[index], to_numpy(expected)[their_index])


@each_size
@pytest.mark.parametrize("quant_type, is_scaled", CODINGS)
def test_the_default_dispatch(theirs, tokens, top_k, experts, quant_type, is_scaled):
    x, gating = (
        rows(tokens, 40, dtype="float16" if top_k % 2 else "bfloat16"),
        rows(tokens, experts, dtype="float32"),
    )
    bias = to_tensor(np.linspace(0, 2.0**-9, experts)) if is_scaled else None
    arguments = x, gating, bias, in_scale(experts, is_scaled), top_k, False, quant_type, False
    got, expected = fd.moe_expert_dispatch(*arguments), theirs.moe_expert_dispatch(*arguments)
    for index in 0, 1, 2, 4, 5:
        assert_alike(got[index], expected[index])
    assert_allclose(to_numpy(got[3]), to_numpy(expected[3]), rtol=1e-5)
    if (quant_type, is_scaled) == ("w4afp8", False):
        assert_alike(got[6], expected[6])
    assert got[7].tolist() == [np.diff(to_numpy(got[1]), prepend=0).max()]


def test_given_scores_are_the_weights_even_far_below_zero():
    x, scores = rows(1, 2, 8), to_tensor([[0, 2.5, 0, 0.5], [-3, -2, -9, -2]])
    _, ends, _, weights, ids, *_ = fd.moe_expert_dispatch(
        x, scores, None, None, 2, False, "w16a16", True
    )
    assert (ids.tolist(), weights.tolist()) == ([[1, 3], [1, 3]], [[2.5, 0.5], [-2, -2]])
    assert ends.tolist() == [0, 2, 2, 4]


def test_int8_ties_go_away_from_zero_and_a_zero_row_stays_zero():
    x = to_tensor([[0.5, 1.5, 2.5, -0.5, -2.5, 200, -200, np.nan], [0] * 8], "bfloat16")
    codes = fd.moe_expert_dispatch(
        x, zeros(2, 1), None, to_tensor([1 / 127]), 1, False, "w4a8", False
    )
    assert codes[0].tolist()[0] == [1, 2, 3, -1, -3, 127, -127, 0]
    by_token = fd.moe_expert_dispatch(x[1:], zeros(1, 1), None, None, 1, False, "w4afp8", False)
    assert not to_numpy(by_token[0]).any() and by_token[6].tolist() == [0]


@pytest.mark.parametrize("scale", [1 / 127, 0.37, 3 / 1016])
def test_every_value_gets_its_int8_code(scale):
    x = every_value("bfloat16").reshape(8, -1)
    arguments = zeros(8, 1), None, to_tensor([scale]), 1, False, "w4a8", False
    codes = fd.moe_expert_dispatch(to_tensor(x, "bfloat16"), *arguments)[0]
    with np.errstate(all="ignore"):
        scaled = np.nan_to_num(x.astype(np.float32) * (np.float32(127) * np.float32(scale)))
    bounded = scaled.clip(-127, 127).astype(np.float64)
    assert_array_equal(to_numpy(codes), np.trunc(bounded + np.copysign(0.5, bounded)))


def test_no_tokens_give_running_counts_of_zero():
    for quant_type in "w16a16", "w4afp8":
        got = fd.moe_expert_dispatch(
            rows(0, 8), zeros(0, 3), None, None, 2, False, quant_type, False
        )
        assert got[1].tolist() == [0, 0, 0] and list(got[2].shape) == [2, 0]
    assert list(
        fd.moe_expert_reduce(rows(0, 8), got[3], got[2], got[4], None, True, 1.0).shape
    ) == [0, 8]


@each_size
@pytest.mark.parametrize("width, dtype", [(40, "bfloat16"), (13, "float16")])
@pytest.mark.parametrize("has_bias, normalizes", [(False, True), (True, False), (True, True)])
def test_the_default_reduce(theirs, tokens, top_k, experts, width, dtype, has_bias, normalizes):
    rng = np.random.default_rng(0)
    y, bias = (normal(rng, count, width, dtype=dtype) for count in (tokens * top_k, experts))
    tables = (
        to_tensor(rng.uniform(0.1, 1, (tokens, top_k))),
        to_tensor(rng.permutation(len(y)).reshape(top_k, tokens), "int32"),
        to_tensor(distinct_ids(tokens, top_k, experts, 0), "int32"),
    )

    def reduce(op, dtype):
        biases = to_tensor(bias, dtype) if has_bias else None
        return op(to_tensor(y, dtype), *tables, biases, normalizes, 2.5)

    exact = to_numpy(reduce(theirs.moe_expert_reduce, "float64"))
    assert_rounded(reduce(fd.moe_expert_reduce, dtype), exact, dtype, 2e-5)


def assert_same_rows(got, expected, their_map, *indices):
    """Each of these outputs holds the same for each token and expert, in any order of rows."""
    ours, theirs = map(to_numpy, their_map)
    assert_array_equal(ours >= 0, theirs >= 0)
    assert (np.diff(ours[ours >= 0]) > 0).all()  # by expert, and then by token
    for index in indices:
        assert_alike(got[index], expected[index], ours[ours >= 0], theirs[theirs >= 0])


@each_size
@pytest.mark.parametrize("quant_type, is_scaled", CODINGS)
def test_the_ep_dispatch(theirs, tokens, top_k, experts, quant_type, is_scaled):
    ids = distinct_ids(tokens, top_k, experts)
    counts = np.bincount(ids[ids >= 0], minlength=experts).tolist()
    tensors = rows(tokens, 24), to_tensor(ids, "int64"), rows(tokens, top_k, dtype="float32")
    arguments = *tensors, in_scale(experts, is_scaled), counts, sum(counts), quant_type
    got, expected = fd.ep_moe_expert_dispatch(*arguments), theirs.ep_moe_expert_dispatch(*arguments)
    has_ranges = (quant_type, is_scaled) == ("w4afp8", False)
    assert_same_rows(got, expected, (got[1], expected[1]), 0, 3, 6, *[7] * has_ranges)
    assert_alike(got[2], expected[2])
    assert_alike(got[5], expected[5])
    assert_array_equal(to_numpy(got[4]), np.maximum(to_numpy(expected[4]), -1))


@pytest.mark.parametrize(
    "counts, total, row_map, experts",
    [
        ([1, 3], 4, [[0, -1, -1], [1, 2, 3]], [0, 1, 1, 1]),
        ([4, 1], 5, [[0, 1, 2], [4, -1, -1]], [0, 0, 0, -1, 1]),
        ([2**31 - 1, 3], 2, [[0, 1, -1], [-1, -1, -1]], [0, 0]),
    ],
)
def test_wrong_counts_drop_the_excess(counts, total, row_map, experts):
    ids = to_tensor([[0, 1]] * 3, "int64")
    got = fd.ep_moe_expert_dispatch(rows(3, 8), ids, zeros(3, 2), None, counts, total, "w16a16")
    assert (got[1].tolist(), got[6].tolist()) == (row_map, experts)


@each_size
@pytest.mark.parametrize("format, use_in_ep", [("fp8_block", False), ("fp8_block_ue8m0", True)])
def test_the_fp8_dispatch_and_its_counts(theirs, tokens, top_k, experts, format, use_in_ep):
    ids = to_tensor(distinct_ids(tokens, top_k, experts), "int64")
    table = fd.count_tokens_per_expert_func(ids, experts, use_in_ep)
    assert_alike(table, theirs.count_tokens_per_expert_func(ids, experts, use_in_ep))
    counts, padded = (to_tensor(row, "int32") for row in to_numpy(table)[:2])
    q, scale = quantize(rows(tokens, 640), format, scale_layout="column_major")
    rest = ids, rows(tokens, top_k, dtype="float32"), counts, padded, use_in_ep
    arguments = q, scale, *rest, int(to_numpy(padded).sum()) if use_in_ep else -1
    got = fd.ep_moe_expert_dispatch_fp8(*arguments)
    expected = theirs.ep_moe_expert_dispatch_fp8(*arguments)
    assert_same_rows(got, expected, (got[2], expected[2]), 0, 1, 5)
    for index in 3, 4, 7, 8:
        assert_alike(got[index], expected[index])
    assert got[1].get_strides()[0] == (1 if use_in_ep else 5)


@each_size
@pytest.mark.parametrize("width, dtype, has_bias", [(40, "bfloat16", False), (13, "float16", True)])
def test_the_ep_combine(theirs, tokens, top_k, experts, width, dtype, has_bias):
    rng, ids = np.random.default_rng(0), distinct_ids(tokens, top_k, experts)
    y, bias = (normal(rng, count, width, dtype=dtype) for count in (ids.size, experts))
    row_map = np.full((experts, tokens), -1)
    row_map[ids[ids >= 0], np.nonzero(ids >= 0)[0]] = rng.permutation(ids.size)[: np.sum(ids >= 0)]
    tables = (
        to_tensor(rng.random(ids.size)),
        to_tensor(row_map, "int32"),
        zeros(tokens, experts, dtype="int32"),
    )

    def combine(op, dtype):
        return op(
            to_tensor(y, dtype), *tables, to_tensor(bias, dtype) if has_bias else None, True, 9.0
        )

    exact = to_numpy(combine(theirs.ep_moe_expert_combine, "float64"))
    assert_rounded(combine(fd.ep_moe_expert_combine, dtype), exact, dtype, 1e-5)


def test_a_wrong_row_or_expert_adds_nothing():
    y, bias = to_tensor([[1], [2]]), to_tensor([[10]])
    row_map = to_tensor([[0, 2], [1, -5]], "int32")
    ids = to_tensor([[0, 1], [0, 0]], "int32")
    assert fd.moe_expert_reduce(
        y, to_tensor(np.ones((2, 2))), row_map, ids, bias, False, 1.0
    ).tolist() == [[13], [0]]
    assert fd.ep_moe_expert_combine(
        y, to_tensor([1, 1]), row_map, ids, bias, False, 1.0
    ).tolist() == [[13], [0]]


@pytest.mark.parametrize("tokens, top_k, experts", [*SIZES, (3, 2, 4096), (0, 2, 4)])
@pytest.mark.parametrize("block", [32, 128])
def test_tritons_preprocessing(theirs, tokens, top_k, experts, block):
    ids = to_tensor(distinct_ids(tokens, top_k, experts), "int64")
    slots, labels, (total,) = map(to_numpy, fd.tritonmoe_preprocess(ids, experts, block))
    their_slots, their_labels, their_total = map(
        to_numpy, theirs.tritonmoe_preprocess(ids, experts, block)
    )
    assert [total] == their_total.tolist() and len(slots) == len(their_slots)
    assert_array_equal(labels, np.maximum(their_labels, -1))
    in_slot_order = np.lexsort((their_slots[:total], labels.repeat(block)[:total]))
    assert_array_equal(slots, np.append(their_slots[in_slot_order], their_slots[total:]))


@pytest.mark.parametrize("shape", [(7,), (0,), (2, 3, 2)])
def test_tritons_preprocessing_takes_ids_of_any_shape(shape):
    ids = np.random.default_rng(0).integers(-1, 4, shape)
    got, expected = (
        fd.tritonmoe_preprocess(to_tensor(each, "int64"), 4, 8)
        for each in (ids, ids.reshape(-1, 1))
    )
    for one, other in zip(got, expected):
        assert_alike(one, other)


def test_dynamic_fp8_has_a_range_for_each_row_however_many_there_are():
    x, ids = to_tensor([[1] * 8, [-3] * 8], "bfloat16"), to_tensor([[0, -1], [1, 0]], "int64")
    for counts in [2, 1], [2, 4]:
        got = fd.ep_moe_expert_dispatch(x, ids, zeros(2, 2), None, counts, sum(counts), "w4afp8")
        assert list(got[7].shape) == [sum(counts)] and got[7].tolist()[:3] == [1, 3, 3]


def test_the_tables_of_redundant_experts_may_be_columns():
    tables = {
        "expert_id_to_ep_rank_array": to_tensor([[5], [6], [7]], "int32"),
        "expert_in_rank_num_list": to_tensor([[1]] * 3, "int32"),
        "tokens_per_expert_stats_list": to_tensor([[10]] * 3, "int32"),
    }
    ids = fd.get_moe_scores(to_tensor([[0, 1, 2]]), 1, 1, 2, 1.0, zeros(3), True, **tables)[2]
    assert ids.tolist() == [[7, 6]]
    assert tables["tokens_per_expert_stats_list"].tolist() == [[10], [11], [11]]


def replica_tables(experts):
    table = np.c_[np.arange(experts)[::-1], experts + np.arange(experts)]
    return {
        "expert_id_to_ep_rank_array": to_tensor(table, "int32"),
        "expert_in_rank_num_list": to_tensor(1 + (np.arange(experts) < 2), "int32"),
        "tokens_per_expert_stats_list": to_tensor(np.full((2, experts), 5), "int32")[1],
        "redundant_ep_rank_num_plus_one": 2,
    }


@pytest.mark.parametrize("tokens", [40, 2000])
@pytest.mark.parametrize("is_grouped", [False, True])
def test_redundant_experts_keep_the_routing_and_count_it_in_place(tokens, is_grouped):
    logits, bias, tables = rows(tokens, 8, dtype="float32"), zeros(8), replica_tables(8)
    if is_grouped:
        scores, weights, ids = fd.get_moe_scores(logits, 2, 1, 2, 2.5, bias, True, **tables)
        plain_scores, plain_weights, logical = fd.get_moe_scores(logits, 2, 1, 2, 2.5, bias, True)
        assert_alike(scores, plain_scores)
    else:
        options = {"moe_topk": 2, "apply_norm_weight": True, "enable_softmax_top_k_fused": False}
        ids, weights = fd.moe_redundant_topk_select(logits, bias=bias, **tables, **options)
        logical, plain_weights = fd.moe_topk_select(logits, bias, **options)
    assert_alike(weights, plain_weights)
    ids, logical = to_numpy(ids), to_numpy(logical)
    assert_array_equal(np.where(ids < 8, 7 - ids, ids - 8), logical)
    assert set(ids[ids >= 8]) == {8, 9}
    loads = to_numpy(tables["tokens_per_expert_stats_list"])
    assert_array_equal(loads, 5 + np.bincount(logical.ravel()))


def test_wrong_lengths_of_the_replica_table_stay_inside_it():
    tables = {
        **replica_tables(4),
        "expert_in_rank_num_list": to_tensor([0, -5, 2**31 - 1, 1], "int32"),
    }
    ids = to_numpy(fd.get_moe_scores(zeros(9, 4), 1, 1, 4, 1.0, zeros(4), True, **tables)[2])
    assert [set(column) for column in ids.T] == [{-1}, {-1}, {1, 6}, {0}]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_grouped_topk(theirs, dtype):
    arguments = rows(9, 64, dtype=dtype), to_tensor(np.linspace(0, 0.1, 64)), 8, 3, 4, True, 2.5
    for got, expected in zip(fd.grouped_topk(*arguments), theirs.grouped_topk(*arguments)):
        assert got.dtype == expected.dtype
        assert_allclose(to_numpy(got), to_numpy(expected), rtol=1e-5)


def test_only_grouped_topk_clears_a_hopeless_row():
    logits, bias = zeros(1, 4), to_tensor([-np.inf] * 4)
    assert fd.grouped_topk(logits, bias, 2, 1, 2, True, 1.0)[0].tolist() == [[0] * 4]
    for fused, score in (True, 0), (False, 0.5):
        scores = fd.get_moe_scores(logits, 2, 1, 2, 1.0, bias, True, use_fused_cast=fused)[0]
        assert scores.tolist() == [[score] * 4]


@pytest.mark.fastdeploy
@pytest.mark.parametrize("is_deepseek", [False, True])
def test_a_swapped_cutlass_layer_gives_its_rows_back(is_deepseek):
    x, gating = rows(5, 16), rows(5, 8, dtype="float32")
    bias = to_tensor(np.linspace(0, 0.1, 8)) if is_deepseek else None
    with imported() as modules, fd.install():
        out = layers.cutlass_tp(modules, x, gating, bias)
        assert not calls()
    assert_rounded(out, (2.5 if is_deepseek else 1) * to_numpy(x), "bfloat16", 1e-5)


def bad_calls():
    x, gating, ids, weights = rows(2, 8), zeros(2, 4), zeros(2, 2, dtype="int64"), zeros(2, 2)
    row_map, counts, codes = (
        zeros(4, 2, dtype="int32"),
        zeros(4, dtype="int32"),
        stored(np.zeros((2, 8)), "fp8"),
    )
    wide = {**replica_tables(4), "redundant_ep_rank_num_plus_one": 3}
    return {
        "group_moe": lambda: fd.moe_expert_dispatch(
            x, gating, None, None, 2, True, "w16a16", False
        ),
        "moe_quant_type must be": lambda: fd.moe_expert_dispatch(
            x, gating, None, None, 2, False, "w2", False
        ),
        "w4a8 needs an input scale": lambda: fd.moe_expert_dispatch(
            x, gating, None, None, 2, False, "w4a8", False
        ),
        "only w4afp8 may have one": lambda: fd.moe_expert_dispatch(
            x, gating, None, zeros(4), 2, False, "w16a16", False
        ),
        "w4a8_in_scale must hold": lambda: fd.moe_expert_dispatch(
            x, gating, None, zeros(3), 2, False, "w4a8", False
        ),
        "multiple of 8": lambda: fd.moe_expert_dispatch(
            rows(2, 4), gating, None, zeros(4), 2, False, "w4a8", False
        ),
        r"gating_output must have shape \[3": lambda: fd.moe_expert_dispatch(
            rows(3, 8), gating, None, None, 2, False, "w16a16", False
        ),
        "top_k_weight must have shape": lambda: fd.moe_expert_reduce(
            x, weights, row_map, ids, None, True, 1.0
        ),
        "down_proj_bias must have shape": lambda: fd.ep_moe_expert_combine(
            x, zeros(2), row_map, gating, rows(4, 7), False, 1.0
        ),
        "a value for each row": lambda: fd.ep_moe_expert_combine(
            x, zeros(1), row_map, gating, None, False, 1.0
        ),
        "must be a list": lambda: fd.ep_moe_expert_dispatch(
            x, ids, weights, None, counts, 4, "w16a16"
        ),
        "each count must be": lambda: fd.ep_moe_expert_dispatch(
            x, ids, weights, None, [-1], 0, "w16a16"
        ),
        "topk_weights must have shape": lambda: fd.ep_moe_expert_dispatch(
            x, ids, gating, None, [4], 4, "w16a16"
        ),
        r"under 2\^31 rows, got -1": lambda: fd.ep_moe_expert_dispatch_fp8(
            codes, weights, ids, weights, counts, counts, True, -1
        ),
        "num_experts must be in": lambda: fd.count_tokens_per_expert_func(ids, 0),
        "GEMM_BLOCK_SIZE_M must be in": lambda: fd.tritonmoe_preprocess(ids, 4, 0),
        "must have 3 columns": lambda: fd.get_moe_scores(
            gating, 1, 1, 2, 1.0, zeros(4), True, **wide
        ),
    }


def test_bad_arguments_are_refused():
    for message, call in bad_calls().items():
        with pytest.raises((TypeError, ValueError), match=message):
            call()


@pytest.mark.parametrize("width", [3, 8])
def test_a_normalised_token_with_no_slot_is_zero(width):
    slots, ids = to_tensor([[-1, 0]], "int32"), to_tensor([[0], [0]], "int32")
    rows, weights = to_tensor(np.ones((1, width))), to_tensor([[0.5], [0.5]])
    out = fd.moe_expert_reduce(rows, weights, slots, ids, None, True, 2.0)
    assert out.tolist() == [[0] * width, [2] * width]
