"""`sample` and `sampling_probs`: the kept set and the draw, on every kernel route."""

import numpy as np
import paddle
import pytest
from backend import EMULATED
from inputs import DTYPES
from sampling_inputs import (
    FALLING,
    MIXES,
    MODES,
    ROWS,
    filters,
    log,
    make_rows,
    random_edits,
    real_logits,
)

import paddle_fused
from paddle_fused import Penalties
from paddle_fused.testing import sampling as reference
from paddle_fused.testing import to_numpy
from paddle_fused.testing._calls import on_device
from paddle_fused.testing._frequencies import assert_drawn_from, supports
from paddle_fused.testing._sampling_asserts import PROB_RTOL, check_draws, check_probs
from paddle_fused.testing._sampling_calls import (
    DRAWS,
    draw,
    repeated_tensor,
    sample,
    sampling_probs,
)

inf, nan = np.inf, np.nan
large = pytest.mark.large

KNOWN = {
    "tie_at_k": (log([0.125, 0.25, 0.25, 0.25, 0.125]), dict(top_k=2), [0, 1, 1, 0, 0]),
    "tie_at_p": ([0] * 8, dict(top_p=0.5), [1, 1, 1, 1, 0, 0, 0, 0]),
    "tie_at_p_truncated": ([0] * 4, dict(top_p=0.625, top_p_mode="truncated"), [2, 2, 1, 0]),
    "signed_zeros": ([-0.0, 0.0], dict(top_k=1), [1, 0]),
    "signed_zeros_at_k": ([-0.0, 0.0, 0.0], dict(top_k=2), [1, 1, 0]),
    "greedy_tie": ([1, 3, 3], dict(temperature=0), [0, 1, 0]),
    "whole_rule": (log([0.6, 0.3, 0.1]), dict(top_p=0.7), [6, 3, 0]),
    "truncated_rule": (log([0.6, 0.3, 0.1]), dict(top_p=0.7, top_p_mode="truncated"), [6, 1, 0]),
    "p_follows_k": (FALLING, dict(top_k=2, top_p=0.5), [1, 0, 0, 0]),
    "p_follows_min_p": (FALLING, dict(min_p=0.6, top_p=0.5), [1, 0, 0, 0]),
    "min_p": (log([0.5, 0.3, 0.15, 0.05]), dict(min_p=0.4), [5, 3, 0, 0]),
    "min_p_of_1": ([2, 1, 2], dict(min_p=1.0), [1, 0, 1]),
    "min_p_follows_temperature": (FALLING, dict(temperature=0.5, min_p=0.3), [16, 9, 0, 0]),
    "k_over_what_is_left": ([-inf, 0, -inf, 0, -inf], dict(top_k=3), [0, 1, 0, 1, 0]),
    "nan": ([nan, 1, -inf], {}, [0, 1, 0]),
    "inf": ([0, inf, 0], {}, [0, 1, 0]),
    "two_infs": ([inf, 0, inf], dict(temperature=0.5, top_p=0.9), [1, 0, 1]),
    "one_left": ([0, -inf], {}, [1, 0]),
    "widest_gap": ([-3e38, 3e38], dict(temperature=2.0), [0, 1]),
    "lowest_floats": ([-3e38, -inf, -3e38], {}, [1, 0, 1]),
    "tiny_temperature": ([1e4, 2e4, 2e4], dict(temperature=1e-38), [0, 1, 1]),
    "denormal_temperature": ([1, 3, 2], dict(temperature=1e-44), [0, 1, 0]),
    "small_temperature": ([0, 1e-6 * np.log(3)], dict(temperature=1e-6), [1, 3]),
    "huge_temperature": ([1, -inf, 5], dict(temperature=1e30), [1, 0, 1]),
    "padding": ([0, 0, inf, nan], dict(vocab_size=2), [1, 1, 0, 0]),
    "bitmask": ([0, 9, 0, 9], dict(token_bitmask=np.int32([[0b0101]])), [1, 0, 1, 0]),
    "short_bitmask": ([0] * 40, dict(token_bitmask=np.int32([[-(2**31)]])), np.arange(40) == 31),
    "long_bitmask": ([0] * 9, dict(token_bitmask=np.int32([[-1] * 8])), [1] * 9),
    "ban_beats_bias": ([0, 0], dict(banned_ids=[[1]], logit_bias=([[1]], [[inf]])), [1, 0]),
    "bias_of_minus_inf": ([0, 0], dict(logit_bias=([[0]], [[-inf]])), [0, 1]),
    "last_bias_wins": ([0, 2], dict(logit_bias=([[0, -1, 0]], [[9.0, nan, 2.0]])), [1, 1]),
    "bias_before_penalty": (
        [-1, 2],
        dict(logit_bias=([[0]], [[5.0]]), penalties=Penalties([[0]], 1, repetition=2.0)),
        [1, 1],
    ),
    "hostile_ids": ([0, 0, 0], dict(banned_ids=[[3, -7, 2**32, 2**32 + 1, 2]]), [1, 1, 0]),
}


@pytest.mark.parametrize("name", KNOWN)
def test_known_distributions(name):
    row, options, weights = KNOWN[name]
    expected = np.array([weights]) / np.sum(weights)
    np.testing.assert_allclose(reference.sampling_probs([row], **options), expected, 1e-12)
    np.testing.assert_allclose(sampling_probs([row], **options), expected, PROB_RTOL)
    assert_drawn_from(draw([row], DRAWS // 2, **options), expected)


@pytest.mark.parametrize("batch", [1, 8, 257])
def test_ties_do_not_depend_on_the_batch(batch):
    rows = np.tile(log([0.125, 0.25, 0.25, 0.25, 0.125]), (batch, 1))
    assert (sampling_probs(rows, top_k=2) == [0, 0.5, 0.5, 0, 0]).all()
    assert (sampling_probs(np.zeros((batch, 8)), top_p=0.5) == [0.25] * 4 + [0] * 4).all()
    assert not sample([[-0.0, 0.0]] * batch, top_k=1).token_ids.any()


@pytest.mark.parametrize("mode", MODES)
def test_top_p_end_points_mix_in_one_batch(mode):
    ids = draw([log([0.1, 0.6, 0.3, 0])] * 3, top_p=[0, 1e-9, 1], top_p_mode=mode)
    assert supports(ids) == [{1}, {1}, {0, 1, 2}]


def test_top_k_out_of_range_keeps_every_token():
    off = [0, -1, 4, 5, 2**31, 2**32 + 1, -(2**32) + 1]
    assert supports(draw([FALLING] * len(off), 150, top_k=off)) == [{0, 1, 2, 3}] * len(off)
    assert sampling_probs([FALLING] * len(off), top_k=off).all()
    assert all(sampling_probs([FALLING], top_k=k).all() for k in off)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("kind", ROWS)
def test_kept_set_over_filter_mixes(kind, mode):
    check_probs(make_rows([kind] * len(MIXES), 1501), top_p_mode=mode, **filters(MIXES))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("vocab", [1, 2, 31, 33, 127, 128, 129, 257, 1026])
def test_odd_vocabularies(vocab, dtype):
    logits = make_rows(["peaked"] * len(MIXES), vocab, dtype)
    check_probs(logits, dtype, **filters(MIXES))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("vocab", [1, 33, 50257])
def test_the_last_token_can_win(vocab, dtype):
    logits = np.zeros((3, vocab))
    logits[:, -1] = 60
    result = sample(logits, dtype, temperature=[0.0, 1, 1], top_p=[1, 1, 0.5], seed=0)
    assert result.token_ids.tolist() == [vocab - 1] * 3


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("kind", ["peaked", "flat", "tied"])
def test_draws_over_filter_mixes(kind, mode):
    mixes = [MIXES[5], MIXES[8]] if EMULATED else MIXES
    logits = make_rows([kind] * len(mixes), 391)
    check_draws(logits, DRAWS // 2, top_p_mode=mode, **filters(mixes))


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("kept", [1.3, 3.5])
def test_draws_from_a_nucleus_too_small_for_rejection(kept, mode):
    # Each refusal leaves about 1/e of a flat row, so many rows reach the search after the eighth.
    vocab = 2000
    logits = make_rows(["flat"], vocab) / 1024
    check_draws(logits, top_p=kept / vocab, top_p_mode=mode)


@pytest.mark.parametrize("share", [0.05, 0.5, 0.95])
def test_a_straddling_token_is_drawn_for_its_share(share):
    logits = np.full((1, 300), -inf)
    logits[0, [299, 5, 130, 131]] = FALLING
    check_draws(logits, 2 * DRAWS, top_p=0.4 + 0.3 * share, top_p_mode="truncated")


@pytest.mark.parametrize("mode", MODES)
def test_draws_where_tile_summaries_settle_the_answer(mode):
    # With one heavy token a tile, the bounds are tight on both sides of the limit.
    logits = np.full((1, 640), -20.0)
    logits[0, [600, 3, 300, 128, 400]] = log([0.3, 0.25, 0.2, 0.15, 0.1])
    check_draws(logits, top_p=0.65, top_p_mode=mode)


@large
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("kind", ["flat", "equal", "rising"])
def test_draws_from_rows_that_are_weighed_in_parts(kind, mode):
    check_draws(make_rows([kind], 8191), 1500, top_p=0.6001, top_p_mode=mode)


@pytest.mark.parametrize("kind", ROWS)
def test_top_k_around_the_shortlist_and_the_tile_count(kind):
    ks = [2, 32, 33, 34, 255, 256, 257, 1025, 4199]
    check_probs(make_rows([kind] * len(ks), 4200), top_k=ks)


@pytest.mark.parametrize("kind", ["flat", "tied", "rising", "mostly_masked"])
def test_selection_with_more_tiles_than_the_shortlist(kind):
    mixes = [(1, 256, 1, 0), (1, 257, 1, 0), (1, 5000, 0.77, 0), (2, 0, 0.991, 0)]
    check_probs(make_rows([kind] * len(mixes), 260 * 128 + 5), **filters(mixes))


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("kept", [127, 128, 129, 256, 257, 1024])
def test_a_limit_that_falls_exactly_between_tokens(kept, mode):
    probs = sampling_probs(np.zeros((1, 2048)), top_p=kept / 2048, top_p_mode=mode)
    np.testing.assert_allclose(probs[0], (np.arange(2048) < kept) / kept, PROB_RTOL)


@pytest.mark.parametrize("tiles", [pytest.param(2048, marks=large), 2049])
def test_rows_at_and_past_the_shared_memory_limit(tiles):
    vocab = tiles * 128 - 3
    logits = make_rows(["peaked", "flat"], vocab, "bfloat16")
    options = filters([(1, 40, 0.9, 0), (1, 0, 0.5, 0)])
    check_probs(logits, "bfloat16", **options, **random_edits(2, vocab))


@large
def test_the_largest_vocabulary():
    vocab = 2**22
    logits = repeated_tensor(np.zeros((1, vocab)), 4)
    options = dict(top_p=[1, 0.5, 1, 1], top_k=[0, 0, vocab - 1, 3])
    probs = paddle_fused.sampling_probs(logits, **on_device(options)).numpy()
    for row, kept in zip(probs, [vocab, vocab // 2, vocab - 1, 3]):
        assert not row[kept:].any() and abs(row[:kept] * kept - 1).max() < PROB_RTOL

    last = on_device(dict(logit_bias=([vocab - 1], [60.0])))
    assert (
        to_numpy(paddle_fused.sample(logits, seed=0, offset=0, **last).token_ids).tolist()
        == [vocab - 1] * 4
    )
    with pytest.raises(ValueError, match=f"sample: .*{vocab}"):
        paddle_fused.sample(paddle.empty([1, vocab + 1], "float32"))


@large
def test_more_rows_than_a_grid_dimension_holds():
    best = np.arange(70_000) % 5
    logits = np.eye(5)[best]
    np.testing.assert_array_equal(sample(logits, temperature=0).token_ids, best)
    np.testing.assert_array_equal(sampling_probs(logits, top_k=1), logits)


@pytest.mark.parametrize("mode", MODES)
def test_kept_set_on_real_logits(mode):
    logits = real_logits()[: 3 if EMULATED else None]
    mixes = [MIXES[-1 - row % len(MIXES)] for row in range(len(logits))]
    check_probs(logits, "bfloat16", top_p_mode=mode, **filters(mixes))


@large
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    "options", [dict(top_p=0.9), dict(temperature=1.5, top_k=50, top_p=0.8)], ids=str
)
def test_draws_on_real_logits(options, mode, place):
    logits = real_logits()[:: 1 if place == "gpu" else 8]
    tensor = repeated_tensor(logits, 25, "bfloat16")
    calls = [
        paddle_fused.sample(tensor, seed=3, offset=step, top_p_mode=mode, **options)
        for step in range(200 if place == "gpu" else 16)
    ]
    ids = np.hstack([to_numpy(call.token_ids).reshape(len(logits), -1) for call in calls])
    assert_drawn_from(ids, reference.sampling_probs(logits, top_p_mode=mode, **options))
