"""`top_p_sampling`, the drop-in for Paddle's op."""

import inspect

import numpy as np
import paddle
import pytest
from backend import EMULATED
from inputs import DTYPES
from sampling_inputs import BATCHES, MODES, ROWS, f32, make_probs, normalized, real_logits, softmax

from paddle_fused import top_p_sampling
from paddle_fused.testing import round_to, to_numpy, to_tensor
from paddle_fused.testing._calls import on_device
from paddle_fused.testing._frequencies import assert_drawn_from, supports
from paddle_fused.testing._sampling_asserts import assert_top_reported
from paddle_fused.testing._sampling_calls import DRAWS, draw_ids, repeated_tensor
from paddle_fused.testing.sampling import top_p_sampling_probs

inf, nan = np.inf, np.nan
FALLING = [0.5, 0.25, 0.125, 0.125]


def call(x, ps, dtype="float32", **options):
    ps = to_tensor(np.broadcast_to(ps, len(x)), dtype)
    outputs = top_p_sampling(to_tensor(x, dtype), ps, **on_device(options))
    return [to_numpy(output) for output in outputs]


def check_top_p_draws(x, ps, count=DRAWS, dtype="float32", **options):
    ids = draw_ids(top_p_sampling, x, f32(ps), count=count, dtype=dtype, **options)
    assert_drawn_from(ids, top_p_sampling_probs(x, f32(ps), **options))


def uniform_ids(rows=16, **options):
    return call(np.full((rows, 128), 1 / 128), 1, **options)[1].ravel()


@pytest.mark.host
def test_the_signature_is_paddles():
    ours, theirs = (
        [(name, value.default) for name, value in inspect.signature(function).parameters.items()]
        for function in (top_p_sampling, paddle.tensor.top_p_sampling)
    )
    if paddle.__version__.startswith("2."):  # it has fewer options there
        ours, theirs = ours[:3], theirs[:3]
    assert ours == theirs


# row, p, threshold, and the weights under the non-truncated and the truncated rule
KNOWN = {
    "straddling_token": ([0.6, 0.3, 0.1], 0.7, 0, [6, 3, 0], [6, 1, 0]),
    "limit_between_tokens": (FALLING, 0.75, 0, [2, 1, 0, 0], [2, 1, 0, 0]),
    "ties": ([0.125] * 8, 0.3125, 0, [1, 1, 1, 0, 0, 0, 0, 0], [2, 2, 1, 0, 0, 0, 0, 0]),
    "tied_maxima": ([0.2, 0.4, 0.4], 0, 0, [0, 1, 0], [0, 1, 0]),
    "mass_under_p": ([0.125, 0.25, 0], 0.9, 0, [1, 2, 0], [1, 2, 0]),
    "mass_just_under_1": ([0.5, 0.5 - 2**-20, 0], 1, 0, [1, 1, 0], [1, 1, 0]),
    "p_is_absolute": ([0.5, 0.75, 0.25], 0.875, 0, [2, 3, 0], [1, 6, 0]),
    "mass_over_1": ([2, 6, 0], 1, 0, [1, 3, 0], [1, 3, 0]),
    "huge": ([1e29, 3e29], 1, 0, [1, 3], [1, 3]),
    "tiny": ([1e-30, 3e-30], 0.5, 0, [1, 3], [1, 3]),
    "nan_and_negative": ([nan, 0.25, -1, 0.5], 1, 0, [0, 1, 0, 2], [0, 1, 0, 2]),
    "no_mass": ([0, 0, 0], 0.9, 0, [1, 0, 0], [1, 0, 0]),
    "all_nan": ([nan] * 3, 0.9, 0, [1, 0, 0], [1, 0, 0]),
    "threshold": (FALLING, 1, 0.2, [2, 1, 0, 0], [1, 1, 0, 0]),
    "threshold_is_inclusive": (FALLING, 1, 0.25, [2, 1, 0, 0], [1, 1, 0, 0]),
    "threshold_inside_p": (FALLING, 0.8125, 0.2, [2, 1, 0, 0], [8, 5, 0, 0]),
    "threshold_outside_p": (FALLING, 0.625, 0.1, [2, 1, 0, 0], [4, 1, 0, 0]),
    "threshold_on_ties": ([0.25, 0.125] * 3, 1, 0.2, [1, 0, 1, 0, 1, 0], [2, 0, 2, 0, 5, 0]),
    "threshold_over_all": ([0.25, 0.375, 0.375], 1, 0.5, [0, 1, 0], [0, 1, 0]),
}


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", KNOWN)
def test_known_distributions(name, mode):
    row, p, threshold, *weights = KNOWN[name]
    expected = normalized([weights[MODES.index(mode)]])
    options = dict(mode=mode, threshold=f32([threshold]) if threshold else None)
    np.testing.assert_allclose(top_p_sampling_probs([row], p, **options), expected, 1e-5)
    ids = draw_ids(top_p_sampling, [row], f32([p]), count=DRAWS // 2, **options)
    assert_drawn_from(ids, expected)


def test_the_default_mode_truncates_and_the_other_does_not():
    x, ps = [[0.5, 0.5]], [0.5 + 2**-20]
    assert supports(draw_ids(top_p_sampling, x, ps, count=50)) == [{0}]
    assert supports(draw_ids(top_p_sampling, x, ps, count=50, mode="non-truncated")) == [{0, 1}]


@pytest.mark.parametrize("mode", MODES)
def test_end_points_and_hostile_values_of_p_mix_in_one_batch(mode):
    ps = [0, 1e-9, -1, -inf, 1, 7, inf, nan]
    ids = draw_ids(top_p_sampling, [[0.2, 0.5, 0.3, 0]] * len(ps), ps, count=60, mode=mode)
    assert supports(ids) == [{1}] * 4 + [{0, 1, 2}] * 4


@pytest.mark.parametrize("mode", MODES)
def test_hostile_thresholds_and_probabilities(mode):
    rows, thresholds = [[0.25, 0.75, 0]] * 3 + [[0.5, 0, inf]], [nan, -1, inf, 0]
    ids = draw_ids(top_p_sampling, rows, [1.0] * 4, thresholds, count=50, mode=mode)
    assert supports(ids) == [{0, 1}, {0, 1}, {1}, {2}]


@pytest.mark.parametrize("mode", MODES)
def test_extreme_random_numbers_never_pick_an_impossible_token(mode):
    # Found by search: the number that picks the tile, or the token in it, rounds to 0 or 1.
    first_tile, last_tile, first_token, last_token = 293046734, 454088803, 263246355, 16958703
    seeds = [first_tile, last_tile, first_token, last_token]

    def ids(row):
        return call([row] * 4, 1, topp_seed=seeds, mode=mode)[1].ravel().tolist()

    # A running float32 sum of this row stops short of 1.
    assert ids([0.001] * 1000 + [0] * 24)[2:] == [0, 999]
    tiles = np.floor_divide(ids([0] * 128 + [0.001] * 1000 + [0] * 200), 128)
    assert tiles.tolist() == [1, 8, 1, 8]
    assert ids([0, 0, 1, 0]) == [2] * 4


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("kind", ["peaked", "flat", "tied", "mostly_masked"])
def test_draws_over_several_tiles(kind, mode):
    ps = [0.67] if EMULATED else [0.0313, 0.3, 0.67, 0.95, 1]
    check_top_p_draws(make_probs([kind] * len(ps), 391), ps, mode=mode)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("dtype", DTYPES)
def test_draws_with_a_threshold_in_each_dtype(dtype, mode):
    x = make_probs(["flat"], 261, dtype)
    check_top_p_draws(x, [0.6], dtype=dtype, mode=mode, threshold=f32([np.sort(x[0])[-6]]))


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("scale", [0.3, 5])
def test_draws_from_unnormalised_rows(scale, mode):
    ps = [0.25] if EMULATED else [0.25, 0.9, 1]
    x = round_to(scale * make_probs(["flat"] * len(ps), 150), "float32")
    check_top_p_draws(x, ps, DRAWS // 2, mode=mode)


@pytest.mark.parametrize("mode", MODES)
def test_exact_support_of_a_nucleus_too_small_for_rejection(mode):
    x = np.full((1, 1024), 2.0**-10)
    check_top_p_draws(x, [2.5 / 1024], DRAWS // 2, mode=mode)


@pytest.mark.large
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(("dtype", "p"), [("float32", 0.9), ("bfloat16", 0.7), ("float16", 1)])
def test_draws_on_real_logits(dtype, p, mode, place):
    x = round_to(softmax(real_logits()[:: 1 if place == "gpu" else 8]), dtype)
    tensor, ps = repeated_tensor(x, 25, dtype), to_tensor([p] * 25 * len(x))
    seeds = range(200 if place == "gpu" else 16)
    calls = [top_p_sampling(tensor, ps, seed=seed, mode=mode)[1] for seed in seeds]
    ids = np.hstack([to_numpy(ids).reshape(len(x), -1) for ids in calls])
    assert_drawn_from(ids, top_p_sampling_probs(x, f32(p), mode=mode))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("vocab", [1, 33, 50257])
def test_the_last_token_can_win(vocab, dtype):
    x = np.zeros((3, vocab))
    x[:, -1] = 1
    assert call(x, [0, 0.5, 1], dtype)[1].tolist() == [[vocab - 1]] * 3


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_value_is_the_input_at_the_id_and_the_input_is_unchanged(dtype):
    x = round_to(3 * make_probs(["peaked", "flat", "tied"] * 3, 301), dtype)
    tensor = to_tensor(x, dtype)
    out, ids = map(to_numpy, top_p_sampling(tensor, to_tensor([0, 0.9, 1, 0.5] * 3, dtype)))
    np.testing.assert_array_equal(out, np.take_along_axis(x, ids, axis=1))
    np.testing.assert_array_equal(to_numpy(tensor), x)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("k", [0, 1, 5, 21, 256, 257, 700])
def test_return_top_gives_the_k_best_and_does_not_filter(k, dtype):
    x = make_probs(ROWS, 700, dtype)
    outputs = call(x, 0.9, dtype, seed=3, k=k, return_top=True)
    assert_top_reported(outputs, x, k)
    np.testing.assert_array_equal(call(x, 0.9, dtype, seed=3, k=k), outputs[:2])


@pytest.mark.parametrize("k", [20, 300])
def test_return_top_on_real_logits(k):
    x = round_to(softmax(real_logits()[: 2 if EMULATED else 6]), "bfloat16")
    assert_top_reported(call(x, 0.9, "bfloat16", k=k, return_top=True), x, k)


@pytest.mark.paddle_kernels
def test_a_strided_view_is_read_by_its_strides():
    x = make_probs(["peaked"] * 4, 140)
    ids = top_p_sampling(to_tensor(x)[:, :129], to_tensor([0] * 4))[1]
    np.testing.assert_array_equal(to_numpy(ids).ravel(), x[:, :129].argmax(axis=1))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("batch", [0, 2])
def test_output_shapes_and_dtypes(batch, dtype):
    x, ps = to_tensor(np.ones((batch, 9)), dtype), to_tensor(np.ones((batch, 1)), dtype)
    outputs = top_p_sampling(x, ps, k=3, return_top=True)
    assert [output.shape for output in outputs] == [[batch, 1]] * 2 + [[batch, 3]] * 2
    assert [output.dtype for output in outputs] == [x.dtype, paddle.int64] * 2


@pytest.mark.parametrize("mode", MODES)
def test_a_row_with_its_own_seed_depends_on_nothing_else(mode):
    x, seeds = make_probs(["flat"] * 3, 1001), np.array([7, 0, -1])
    alone = np.ravel(
        [call(x[[row]], 0.5, topp_seed=seeds[[row]], mode=mode)[1] for row in range(3)]
    )
    for batch in BATCHES:
        rows = (np.arange(batch) + batch) % 3
        paddle.seed(batch)
        ids = call(x[rows], 0.5, topp_seed=seeds[rows, None], seed=batch, mode=mode)[1]
        np.testing.assert_array_equal(ids.ravel(), alone[rows])


def test_row_seeds_of_any_width():
    seeds = np.arange(20)
    ids = uniform_ids(topp_seed=seeds)
    np.testing.assert_array_equal(uniform_ids(topp_seed=seeds.astype(np.int32)), ids)
    assert (uniform_ids(topp_seed=seeds + 2**32) == ids).sum() < 4


@pytest.mark.parametrize("source", ["rows", "seeds_four_apart"])
def test_neighbouring_draws_are_independent(source):
    count = 2 * DRAWS
    options = dict(seed=0) if source == "rows" else dict(topp_seed=4 * np.arange(count))
    ids = call(np.full((count, 3), 1 / 3), 1, **options)[1].ravel()
    assert_drawn_from([3 * ids[::2] + ids[1::2]], np.full((1, 9), 1 / 9))


@pytest.mark.parametrize("seed", [0, 7, -2, 2**63 + 5, np.int64(3)])
def test_a_scalar_seed_repeats(seed):
    first = uniform_ids(seed=seed)
    np.testing.assert_array_equal(uniform_ids(seed=seed), first)
    assert (uniform_ids(seed=seed + 2**32) == first).sum() < 4


@pytest.mark.parametrize("options", [{}, dict(seed=None)], ids=str)
def test_unseeded_draws_follow_paddles_generator(options):
    def two_calls(global_seed):
        paddle.seed(global_seed)
        return np.array([uniform_ids(**options) for _ in range(2)])

    calls = two_calls(11)
    np.testing.assert_array_equal(two_calls(11), calls)
    assert (calls[0] == calls[1]).sum() < 4 and len(set(calls[0])) > 8
    assert (two_calls(12) == calls).sum() < 6


def test_seeded_draws_leave_paddles_generator_alone():
    paddle.seed(5)
    expected = uniform_ids()
    paddle.seed(5)
    uniform_ids(seed=1), uniform_ids(topp_seed=np.arange(16))
    np.testing.assert_array_equal(uniform_ids(), expected)


BAD = [
    ("x", dict(x=np.ones(4))),
    ("x", dict(x=np.ones((3, 0)))),
    ("x", dict(x=np.ones((3, 4), np.int32))),
    ("ps", dict(ps=0.5)),
    ("ps", dict(ps=None)),
    ("ps", dict(ps=[0.5] * 2)),
    ("ps", dict(ps=[1] * 3)),
    ("ps", dict(ps=np.ones((3, 2)))),
    ("threshold", dict(threshold=[0.5])),
    ("topp_seed", dict(topp_seed=[1])),
    ("topp_seed", dict(topp_seed=[1.0] * 3)),
    ("seed", dict(seed=1.5)),
    ("k", dict(k=5, return_top=True)),
    ("k", dict(k=-1, return_top=True)),
    ("k", dict(k=2**70, return_top=True)),
]


@pytest.mark.parametrize(("name", "options"), BAD, ids=[name for name, _ in BAD])
def test_bad_arguments_raise(name, options):
    with pytest.raises((ValueError, TypeError), match=rf"top_p_sampling: .*\b{name}\b"):
        top_p_sampling(**on_device({"x": [FALLING] * 3, "ps": [0.5] * 3, **options}))
