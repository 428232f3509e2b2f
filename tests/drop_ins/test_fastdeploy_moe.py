"""FastDeploy's routing and permutation ops: their signatures, results and special rules."""

import numpy as np
import paddle
import pytest
from backend import TYPE_ERRORS
from inputs import DTYPES, normal, stored, zeros
from numpy.testing import assert_allclose, assert_array_equal

from paddle_fused.fastdeploy import (
    depermute_prefill_combine,
    get_moe_scores,
    moe_topk_select,
    noaux_tc,
    prefill_permute_to_masked_gemm,
)
from paddle_fused.testing import moe as reference
from paddle_fused.testing import to_numpy, to_tensor
from paddle_fused.testing._moe_asserts import (
    WEIGHT_RTOL,
    assert_combined,
    assert_live_rows_equal,
    assert_routed,
)

inf, nan = np.inf, np.nan

# experts, n_group, topk_group, top_k
GROUPINGS = [(8, 1, 1, 2), (12, 6, 3, 5), (160, 8, 3, 6), (256, 8, 4, 8), (384, 1, 1, 8)]
GROUPINGS += [(1024, 64, 5, 40)]


@pytest.mark.parametrize("experts, top_k", [(8, 2), (64, 6), (256, 8), (384, 8), (1024, 33)])
@pytest.mark.parametrize("renormalize", [True, False])
def test_moe_topk_select_returns_ids_and_then_unbiased_weights(experts, top_k, renormalize):
    rng = np.random.default_rng(experts)
    logits = normal(rng, 6, experts, scale=3)
    tensor = to_tensor(logits.reshape(2, 3, experts))
    for bias, fused in (
        (None, True),
        (normal(rng, experts), False),
        (-2 - rng.random((1, experts)), True),
    ):
        given = None if bias is None else to_tensor(bias)
        ids, weights = moe_topk_select(tensor, given, top_k, renormalize, fused)
        assert_routed(weights, ids, logits, top_k, bias=bias, renormalize=renormalize)


def noaux_reference(scores, biased, n_group, topk_group, top_k, renormalize, factor):
    results = []
    for row, keys in zip(scores, np.where(np.isfinite(biased), biased, -inf)):
        groups = np.sort(keys.reshape(n_group, -1))[:, -2:].sum(axis=1)
        if np.isfinite(groups).sum() < topk_group:
            results.append((row, np.full(top_k, 1 / top_k), np.arange(top_k)))
            continue
        best = np.argsort(-groups, kind="stable")[:topk_group]
        members = np.sort(np.arange(len(row)).reshape(n_group, -1)[best], axis=None)
        ids = members[np.argsort(-keys[members], kind="stable")[:top_k]]
        weights = factor * row[ids] / (1e-20 + row[ids].sum() if renormalize else 1)
        results.append((np.bincount(ids, weights, len(row)), weights, ids))
    return [np.array(part) for part in zip(*results)]


def assert_same_triple(actual, expected):
    assert [tensor.dtype for tensor in actual] == [paddle.float32, paddle.float32, paddle.int64]
    assert_array_equal(to_numpy(actual[2]), expected[2])
    assert_allclose(to_numpy(actual[1]), expected[1], rtol=WEIGHT_RTOL)
    assert_allclose(to_numpy(actual[0]), expected[0], rtol=WEIGHT_RTOL)


@pytest.mark.parametrize("experts, n_group, topk_group, top_k", GROUPINGS)
@pytest.mark.parametrize("renormalize", [True, False])
def test_noaux_tc_overwrites_the_scores(experts, n_group, topk_group, top_k, renormalize):
    # Multiples of 1/64 add exactly, and often tie.
    rng = np.random.default_rng(experts)
    scores = rng.integers(65, size=(20, experts)) / 64
    biased = scores + rng.integers(-128, 0, experts) / 64
    for row, share in enumerate([0.1, 0.5, 0.9, 0.99, 1]):
        biased[row, rng.random(experts) < share] = nan
        biased[row + 5, rng.random(experts) < share] = -inf
    scores[10], scores[11] = 0, 2.0**-70
    options = n_group, topk_group, top_k, renormalize, 2.5

    tensor = to_tensor(scores)
    result = noaux_tc(tensor, to_tensor(biased), *options)
    assert_same_triple(result, noaux_reference(scores, biased, *options))
    assert result[0].data_ptr() == tensor.data_ptr()


@pytest.mark.parametrize("n_group", [1, 2])
def test_noaux_tc_counts_infinity_as_the_worst_score(n_group):
    scores, biased = np.full((1, 6), 0.5), np.array([[inf, 3, 2, 1, 1, 1]])
    result = noaux_tc(to_tensor(scores), to_tensor(biased), n_group, 1, 2, True, 1.0)
    assert to_numpy(result[2]).tolist() == [[1, 2]]


@pytest.mark.parametrize("experts, n_group, topk_group, top_k", GROUPINGS)
@pytest.mark.parametrize("dtype", DTYPES)
def test_get_moe_scores_is_sigmoid_then_noaux_tc(experts, n_group, topk_group, top_k, dtype):
    rng = np.random.default_rng(experts)
    logits = normal(rng, 5, experts, dtype=dtype)
    logits[2, ::3] = -inf
    for bias, renormalize in (None, []), (normal(rng, 1, experts), [True]):
        if bias is not None:
            logits[0] = logits[1, ::3] = nan
        scores, tensor = 1 / (1 + np.exp(-logits)), to_tensor(logits, dtype)
        given = None if bias is None else to_tensor(bias)
        result = get_moe_scores(tensor, n_group, topk_group, top_k, 2.5, given, *renormalize)
        biased = scores if bias is None else scores + bias
        options = n_group, topk_group, top_k, bool(renormalize), 2.5
        assert_same_triple(result, noaux_reference(scores, biased, *options))
    assert_array_equal(to_numpy(tensor), logits)


def test_get_moe_scores_accepts_no_groups():
    result = get_moe_scores(to_tensor([[-1, 0]]), 0, -1, 1, 3.0, zeros(2))
    assert_same_triple(result, [[[0, 1.5]], [[1.5]], [[1]]])


def test_routing_no_tokens_gives_empty_results():
    empty = zeros(0, 8)
    results = noaux_tc(empty, empty, 2, 1, 3, True, 1.0), get_moe_scores(empty, 2, 1, 3, 1.0, None)
    for result in results:
        assert [tensor.shape for tensor in result] == [[0, 8], [0, 3], [0, 3]]


@pytest.mark.parametrize(
    "dtype, scale_dtype",
    [("fp8", "float32"), ("fp8", "int32"), ("bfloat16", "float32"), ("uint8", "uint8")],
)
@pytest.mark.parametrize("top_k, capacity", [(4, 40), (6, 7), (8, 130), (11, 1)])
def test_permute_has_upstreams_layout_and_drops_what_does_not_fit(
    dtype, scale_dtype, top_k, capacity
):
    rng = np.random.default_rng(top_k)
    x, scale = rng.integers(256, size=(30, 32)), rng.integers(256, size=(30, 3))
    ids = rng.integers(-2, 7, (30, top_k))
    ids[[0, 7, 8]] = -1  # later tokens still count
    given = stored(x, dtype), to_tensor(scale, scale_dtype)
    rows, scales, slots, counts = prefill_permute_to_masked_gemm(
        *given, to_tensor(ids, "int64"), 5, capacity
    )
    expected = reference.dispatch(x, ids, 5, capacity, x_scale=scale)
    assert (rows.dtype, scales.dtype) == (given[0].dtype, given[1].dtype)
    assert scales.get_strides() == [3 * capacity, 1, capacity]
    assert_array_equal(to_numpy(slots), expected.slots.astype(np.int32), strict=True)
    assert_array_equal(to_numpy(counts), expected.counts[:, None].astype(np.int32), strict=True)
    assert_live_rows_equal(rows, expected.x, expected.slots)
    assert_live_rows_equal(scales, expected.x_scale, expected.slots)


def test_permute_takes_the_empty_scale_of_the_nvfp4_layer():
    x, ids = np.arange(12).reshape(3, 4), np.array([[1, 0], [1, -1], [-1, -1]])
    rows, scales, slots, counts = prefill_permute_to_masked_gemm(
        to_tensor(x, "bfloat16"), zeros(0), to_tensor(ids, "int64"), 2, 5
    )
    assert (slots.tolist(), counts.tolist()) == ([[5, 0], [6, -1], [-1, -1]], [[1], [2]])
    assert to_numpy(rows)[1, :2].tolist() == x[:2].tolist() and list(scales.shape) == [2, 5, 0]


@pytest.mark.parametrize("top_k", [4, 6, 8, 11])
def test_depermute_skips_slots_of_minus_one(top_k):
    rng = np.random.default_rng(top_k)
    x, weights = normal(rng, 3, 4, 16, dtype="bfloat16"), rng.integers(16, size=(5, top_k)) / 16
    slots = rng.integers(-1, 12, (5, top_k))
    slots[2, 1:], slots[:, 0] = -1, rng.integers(12, size=5)
    weights[slots < 0] = nan
    out = depermute_prefill_combine(
        to_tensor(x, "bfloat16"), to_tensor(slots, "int32"), to_tensor(weights), 5
    )
    assert_combined(out, x, slots, weights, "bfloat16")


def permute(dtype, *options):
    tensors = zeros(2, 16, dtype=dtype), zeros(2, 1), zeros(2, 4, dtype="int64")
    return prefill_permute_to_masked_gemm(*tensors, *options)


def noaux(*options, width=8, dtype="float32"):
    return noaux_tc(zeros(2, 8, dtype=dtype), zeros(2, width), *options)


BAD_CALLS = [
    (ValueError, "moe_topk must be in", lambda: moe_topk_select(zeros(2, 8), None, 9, True, False)),
    (ValueError, "scores_with_bias must have shape", lambda: noaux(1, 1, 2, True, 1.0, width=4)),
    (ValueError, "n_group must divide", lambda: noaux(3, 1, 2, True, 1.0)),
    (TYPE_ERRORS, "scores must be float32", lambda: noaux(1, 1, 2, True, 1.0, dtype="float16")),
    (ValueError, "max_token_num must not be negative", lambda: permute("uint8", 2, -1)),
    (
        ValueError,
        "indice_map must have 3 rows",
        lambda: depermute_prefill_combine(
            zeros(2, 2, 8), zeros(2, 4, dtype="int32"), zeros(2, 4), 3
        ),
    ),
]


@pytest.mark.parametrize("error, message, call", BAD_CALLS)
def test_bad_arguments_are_refused(error, message, call):
    with pytest.raises(error, match=message):
        call()
