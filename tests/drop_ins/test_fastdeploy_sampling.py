"""FastDeploy's samplers and filters on probabilities."""

import numpy as np
import paddle
import pytest
from backend import EMULATED
from inputs import DTYPES
from sampling_inputs import ROWS, f32, make_probs, normalized, real_logits, softmax

from paddle_fused import top_p_sampling
from paddle_fused.fastdeploy import (
    min_p_sampling,
    rejection_top_p_sampling,
    top_k_renorm_probs,
    top_k_top_p_sampling,
)
from paddle_fused.testing import round_to, to_numpy, to_tensor
from paddle_fused.testing._calls import on_device
from paddle_fused.testing._frequencies import assert_drawn_from, supports
from paddle_fused.testing._sampling_asserts import SLACK
from paddle_fused.testing._sampling_calls import DRAWS, draw_ids
from paddle_fused.testing.sampling import top_p_sampling_probs

inf, nan = np.inf, np.nan
FALLING = [0.4, 0.3, 0.2, 0.1]
TIED = [0.125, 0.25, 0.25, 0.25, 0.125]
CLASSES = ["base", "base_non_truncated", "air", "rejection"]


@pytest.fixture
def use_class(monkeypatch):
    monkeypatch.delenv("FD_SAMPLING_CLASS", raising=False)
    return lambda name: name is None or monkeypatch.setenv("FD_SAMPLING_CLASS", name)


def call(function, *arguments, **options):
    return to_numpy(function(*on_device(arguments), **on_device(options)))


def rejection(*arguments, **options):
    return None, rejection_top_p_sampling(*arguments, **options)


def with_top_k(*arguments, **options):
    return top_k_top_p_sampling(*arguments, top_k_list=[1], **options)


def renormed(probs, top_k):
    rows = np.array(probs, np.float64)
    for row, k in zip(rows, top_k):
        if 0 < k < len(row) and row.any():
            row[row < np.sort(row)[-k]] = 0
            row /= max(row.sum(), 1e-8)
    return rows


def rejection_probs(probs, top_p, top_k):
    rows = np.array(probs, np.float64)
    for row, p, k in zip(rows, top_p, top_k):
        falling = np.sort(row)[::-1]
        num_above = np.searchsorted(-falling, -row)
        mass_above = np.r_[0, np.cumsum(falling)][num_above]
        row *= ((mass_above < p) | (p >= 1)) & ((num_above < k) | (k <= 0))
    return normalized(rows)


# row, p, k, weights
REJECTION = {
    "whole_tokens": ([0.6, 0.3, 0.1], 0.7, None, [6, 3, 0]),
    "limit_between_tokens": ([0.5, 0.25, 0.125, 0.125], 0.75, None, [2, 1, 0, 0]),
    "joint": (FALLING, 0.5, 2, [4, 3, 0, 0]),
    "k_is_tighter": (FALLING, 0.95, 2, [4, 3, 0, 0]),
    "p_is_tighter": (FALLING, 0.5, 3, [4, 3, 0, 0]),
    "ties_at_p": (TIED, 0.1, None, [0, 1, 1, 1, 0]),
    "ties_at_k": (TIED, 1, 2, [0, 1, 1, 1, 0]),
    "ties_at_k_of_1": (TIED, 1, 1, [0, 1, 1, 1, 0]),
    "p_of_0": (TIED, 0, None, [0, 1, 0, 0, 0]),
    "negative_p": (TIED, -1, 3, [0, 1, 0, 0, 0]),
    "tiny_p": ([0.1, 0.6, 0.3, 0], 1e-9, None, [0, 1, 0, 0]),
    "missing_mass": ([0.25, 0.125, 0.0625, 0], 0.9, None, [4, 2, 1, 0]),
    "k_over_what_is_left": ([0, 0.5, 0, 0.5, 0], 1, 3, [0, 1, 0, 1, 0]),
    "nan": ([nan, 0.5, 0.5], 1, 2, [0, 1, 1]),
    "no_mass": ([0, 0, 0, 0], 0.9, 2, [1, 0, 0, 0]),
}


@pytest.mark.parametrize("name", REJECTION)
def test_known_distributions_of_rejection_sampling(name):
    row, p, k, weights = REJECTION[name]
    ids = draw_ids(rejection, [row], f32([p]), k and [k], count=DRAWS // 2)
    assert_drawn_from(ids, normalized([weights]))


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_rejection_sampling_reads_k_of_any_width(dtype):
    ks = [1, 3, 2, 0, -1, 4] + ([2**32 + 1] if dtype is np.int64 else [])
    ids = draw_ids(rejection, [FALLING] * len(ks), [1.0] * len(ks), np.array(ks, dtype), count=80)
    assert supports(ids) == [{0}, {0, 1, 2}, {0, 1}] + [{0, 1, 2, 3}] * (len(ks) - 3)


@pytest.mark.parametrize("kind", ["peaked", "flat", "tied"])
def test_rejection_sampling_over_several_tiles(kind):
    ps, ks = f32([0.31, 0.9, 0.67, 1]), [100, 7, 0, 300]
    probs = make_probs([kind] * (1 if EMULATED else 4), 391)
    ids = draw_ids(rejection, probs, ps, ks)
    assert_drawn_from(ids, rejection_probs(probs, ps, ks))


def test_rejection_sampling_keeps_the_ties_of_a_nucleus_that_it_must_search_for():
    probs = round_to(normalized([1 + np.arange(1024) // 3 / 4096]), "float32")
    ids = draw_ids(rejection, probs, f32([2.5 / 1024]), count=DRAWS // 2)
    assert_drawn_from(ids, probs * (np.arange(1024) >= 1020) / probs[0, 1020:].sum())


@pytest.mark.large
def test_rejection_sampling_on_real_logits():
    probs, ps, ks = round_to(softmax(real_logits()[::8]), "float32"), f32([0.9] * 3), [0, 20, 5]
    ids = [draw_ids(rejection, probs, ps, ks, count=50, seed=seed) for seed in range(8)]
    assert_drawn_from(np.hstack(ids), rejection_probs(probs, ps, ks))


def test_the_seeds_of_rejection_sampling():
    def ids(*seed):
        return call(rejection_top_p_sampling, np.full((16, 128), 1 / 128), [1.0] * 16, None, *seed)

    np.testing.assert_array_equal(ids(0), ids(0))
    assert len(np.unique(ids(0))) > 8 and (ids(0) == ids(1)).sum() < 4
    paddle.seed(3)
    first, second = ids(-1), ids()
    paddle.seed(3)
    np.testing.assert_array_equal(ids(), first)
    assert (first == second).sum() < 4


def test_known_rows_of_top_k_renorm():
    table = [
        (TIED, 2, [0, 1 / 3, 1 / 3, 1 / 3, 0]),
        (TIED, 1, [0, 1 / 3, 1 / 3, 1 / 3, 0]),
        ([0.125, 0, 0, 0.375, 0], 4, [0.25, 0, 0, 0.75, 0]),
        ([2, 6, 1, nan, -1], 2, [0.25, 0.75, 0, 0, 0]),
        ([1e-9, 2e-9, 3e-9, 0, 0], 2, [0, 0.2, 0.3, 0, 0]),  # the sum has a floor of 1e-8
        ([0] * 5, 2, [0] * 5),
    ]
    probs, ks, expected = map(np.array, zip(*table))
    np.testing.assert_allclose(call(top_k_renorm_probs, probs, ks), expected, SLACK)


def test_top_k_out_of_range_copies_the_row():
    ks = [0, -1, 300, 301, 2**31, 2**32 + 1]
    probs = round_to(0.7 * make_probs(["peaked"] * len(ks), 300), "float32")
    np.testing.assert_array_equal(call(top_k_renorm_probs, probs, ks), probs)


@pytest.mark.parametrize("kind", ROWS)
def test_top_k_renorm_around_the_shortlist_and_the_tile_count(kind):
    ks = np.array([1, 33, 34, 256, 257, 4198, 7], np.int32)
    probs = make_probs([kind] * 6, 4199)
    got = call(top_k_renorm_probs, probs, ks[:, None])
    np.testing.assert_allclose(got, renormed(probs, ks), SLACK)


@pytest.mark.parametrize("dtype", DTYPES)
def test_filters_on_real_logits(dtype):
    probs = round_to(softmax(real_logits()[: 1 if EMULATED else 4]), dtype)
    tensor, ks, floors = to_tensor(probs, dtype), [50, 1, 5000, 20], f32([2**-7, 0, 0.5, 1])
    np.testing.assert_allclose(call(top_k_renorm_probs, tensor, ks), renormed(probs, ks), SLACK)
    kept = probs >= floors[: len(probs), None] * probs.max(axis=1, keepdims=True)
    np.testing.assert_array_equal(call(min_p_sampling, tensor, floors), probs * kept)


@pytest.mark.parametrize("vocab", [1, 33, 128, 1029])
def test_min_p_keeps_values_as_they_are(vocab):
    probs = make_probs(["peaked", "flat", "tied"] * 3, vocab)
    floors = f32([0, 0.1, 0.3, 0.003, 0.7, 1, 1, 0, 0.05])[:, None]
    kept = probs >= floors * f32(probs).max(axis=1, keepdims=True)
    np.testing.assert_array_equal(call(min_p_sampling, probs, floors), probs * kept)


def test_min_p_is_inclusive_and_harmless_out_of_range():
    row = [0.5, 0.25, 0.125]
    got = call(min_p_sampling, [row] * 4 + [[0] * 3, [nan, 0.5, 0.1]], [0.5, -1, nan, 2, 0.5, 0.5])
    assert got.tolist() == [[0.5, 0.25, 0], row, row, [0] * 3, [0] * 3, [0, 0.5, 0]]


def test_the_min_p_wrapper_skips_only_when_the_host_list_says_so():
    probs, floors = to_tensor([[0.75, 0.25]] * 2), to_tensor([0.5, 0])
    assert min_p_sampling(probs, floors, [0.0, 0.0]) is probs
    for host in [None, [], [0.5, 0.0], np.array([0.5, 0])]:
        filtered = min_p_sampling(probs, min_p_arr=floors, min_p_arr_cpu=host)
        assert to_numpy(filtered).tolist() == [[0.75, 0], [0.75, 0.25]]


@pytest.mark.parametrize(
    ("name", "mode", "weights"),
    [
        (None, "non-truncated", [1, 0, 0]),
        ("base", "non-truncated", [1, 0, 0]),
        ("unknown", "non-truncated", [1, 0, 0]),
        ("Base_Non_Truncated", "truncated", [2, 1, 0]),
        ("air", "truncated", [1, 0, 0]),
        ("air", "non-truncated", [2, 1, 0]),
        ("REJECTION", "truncated", [2, 1, 1]),
    ],
)
def test_the_sampling_class_chooses_the_rule(name, mode, weights, use_class):
    use_class(name)
    ids = draw_ids(top_k_top_p_sampling, [[0.5, 0.25, 0.25]], [0.5 + 2**-20], count=100, mode=mode)
    assert_drawn_from(ids, normalized([weights]))


@pytest.mark.parametrize("name", CLASSES)
def test_every_class_renormalises_by_top_k_first(name, use_class):
    use_class(name)
    ps, ks = f32([0.61, 0.8, 0.8, 1]), [6, 0, 150, 3]
    probs = make_probs(["flat"] * (1 if EMULATED else 4), 200)
    left = renormed(probs, ks)
    if name == "rejection":
        expected = rejection_probs(left, ps, [0] * 4)
    else:
        expected = top_p_sampling_probs(left, ps, mode="whole" if "non" in name else "truncated")
    assert_drawn_from(draw_ids(with_top_k, probs, ps, ks), expected)


@pytest.mark.parametrize("name", CLASSES)
def test_only_the_rejection_class_has_a_joint_order(name, use_class):
    use_class(name)
    for order in ["top_k_first", "joint"]:
        ids = draw_ids(with_top_k, [FALLING], [0.5], [2], count=40, order=order)
        assert supports(ids) == [{0, 1} if (name, order) == ("rejection", "joint") else {0}]


@pytest.mark.parametrize("name", CLASSES)
@pytest.mark.parametrize("order", ["top_k_first", "joint"])
def test_k_of_1_is_greedy_and_a_larger_k_keeps_ties(name, order, use_class):
    use_class(name)
    ids = draw_ids(with_top_k, [TIED] * 2, [1.0] * 2, [1, 2], count=40, order=order)
    assert supports(ids) == [{1}, {1, 2, 3}]


@pytest.mark.parametrize("name", CLASSES)
def test_top_k_follows_the_host_list_and_without_one_is_only_for_rejection(name, use_class):
    use_class(name)
    probs, ps, ks = on_device((np.full((24, 2), 0.5), [1.0] * 24, [1] * 24))

    def drawn(*top_k):
        return set(to_numpy(top_k_top_p_sampling(probs, ps, *top_k, seed=0)[1]).ravel())

    assert drawn(ks, [0, 1]) == {0}
    assert drawn(ks) == drawn(ks, []) == ({0} if name.lower() == "rejection" else {0, 1})
    assert drawn(ks, [0, -1]) == drawn(None, None) == drawn(None, [1]) == {0, 1}


@pytest.mark.parametrize("name", CLASSES)
def test_every_class_honours_row_seeds_on_any_place(name, use_class):
    use_class(name)
    probs, ps = on_device((np.full((16, 128), 1 / 128), np.ones((20, 1))))

    def drawn(seeds, seed):
        return to_numpy(top_k_top_p_sampling(probs, ps, topp_seed=seeds, seed=seed)[1])

    seeds = 4 * np.arange(16)[:, None]
    ids = drawn(to_tensor(seeds, "int64"), -1)
    on_host = paddle.to_tensor(seeds[::-1].copy(), place=paddle.CPUPlace())
    np.testing.assert_array_equal(drawn(on_host, 9), ids[::-1])
    assert len(np.unique(ids)) > 8


@pytest.mark.parametrize("name", CLASSES[:3])
@pytest.mark.parametrize("k", [0, 1, 6])
def test_the_wrapper_draws_as_top_k_renorm_and_then_paddles_op(name, k, use_class):
    use_class(name)
    probs = make_probs(["flat"] * 24, 140)
    floor = np.sort(renormed(probs, [k] * 24))[:, -4:-2].mean(axis=1)
    probs, ps, ks, floor = on_device((probs, [0.9] * 24, [k] * 24, floor))
    scores, ids = top_k_top_p_sampling(probs, ps, ks, [k], floor, None, 5, 3)
    mode = "non-truncated" if "non" in name else "truncated"
    left = top_k_renorm_probs(probs, ks)
    expected = top_p_sampling_probs(to_numpy(left), 0.9, to_numpy(floor), mode)
    assert (np.take_along_axis(expected, to_numpy(ids), axis=1) > 0).all()
    at_ids = np.take_along_axis(to_numpy(left), to_numpy(ids), axis=1)
    np.testing.assert_allclose(to_numpy(scores), at_ids, SLACK)
    if k == 0:
        same = top_p_sampling(probs, ps, floor, seed=5, mode=mode)[1]
        np.testing.assert_array_equal(to_numpy(ids), to_numpy(same))


def test_the_rejection_class_has_no_threshold_and_no_scores(use_class):
    use_class("rejection")
    probs, ps, floor = on_device(([[0.625, 0.375]] * 40, [1.0] * 40, [0.5] * 40))
    scores, ids = top_k_top_p_sampling(probs, ps, threshold=floor, seed=0)
    assert scores is None and set(to_numpy(ids).ravel()) == {0, 1}


@pytest.mark.parametrize("name", CLASSES)
def test_the_mass_that_min_p_removed_goes_to_no_token(name, use_class):
    use_class(name)
    left = call(min_p_sampling, [[0.3, 0.2, 0.1, 0.1, 0.1, 0.1, 0.1]], [0.5])
    ids = draw_ids(top_k_top_p_sampling, left, [0.9], count=DRAWS // 2)
    assert_drawn_from(ids, [np.array([0.6, 0.4, 0, 0, 0, 0, 0])])


@pytest.mark.parametrize("batch", [0, 2])
def test_output_shapes_and_dtypes(batch, use_class):
    probs, ps, ks = on_device((np.full((batch, 8), 0.125), np.ones((3, 1)), [[2]] * 3))
    for ids in [rejection_top_p_sampling(probs, ps, ks, 0), top_k_top_p_sampling(probs, ps, ks)[1]]:
        assert (ids.shape, ids.dtype) == ([batch, 1], paddle.int64)
    for rows in [top_k_renorm_probs(probs, ks), min_p_sampling(probs, ps)]:
        assert (rows.shape, rows.dtype) == ([batch, 8], paddle.float32)
    assert (to_numpy(probs) == 0.125).all()


PROBS, PS, KS = [FALLING] * 3, [0.5] * 3, [2] * 3
BAD = [
    (rejection_top_p_sampling, (FALLING, PS), "2 axes"),
    (rejection_top_p_sampling, (PROBS, PS[:2]), "N >= 3"),
    (rejection_top_p_sampling, (PROBS, PS, KS[:2]), "top_k"),
    (rejection_top_p_sampling, (PROBS, PS, PS), "top_k"),
    (top_k_renorm_probs, (FALLING, KS), "probs"),
    (top_k_renorm_probs, ([KS] * 3, KS), "probs"),
    (top_k_renorm_probs, (PROBS, KS[:2]), "top_k"),
    (top_k_renorm_probs, (PROBS, 2), "top_k"),
    (top_k_renorm_probs, (PROBS, None), "top_k"),
    (min_p_sampling, (PROBS, PS[:2]), "min_p"),
    (min_p_sampling, (PROBS, KS), "min_p"),
]


@pytest.mark.parametrize(("function", "arguments", "message"), BAD)
def test_bad_arguments_raise(function, arguments, message):
    with pytest.raises((ValueError, TypeError), match=f"{function.__name__}: .*{message}"):
        call(function, *arguments)
