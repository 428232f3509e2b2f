"""A server's buffers: wider than their rows, full of stale entries, and split as it likes."""

import numpy as np
import pytest
from sampling_inputs import MIXES, MODES, f32, filters, log, make_rows, pack_bits, random_edits

from paddle_fused import Penalties
from paddle_fused.testing import sampling as reference
from paddle_fused.testing._sampling_asserts import (
    PROB_RTOL,
    check_draws,
    check_logprobs,
    check_probs,
)
from paddle_fused.testing._sampling_calls import sample, sampling_probs


def assert_scores(logits, expected, **options):
    """Both the op and its reference turn `logits` into the scores `expected`."""
    for function in (sampling_probs, reference.sampling_probs):
        got = function(logits, **options)
        np.testing.assert_allclose(got, reference.sampling_probs(expected), PROB_RTOL)


def dyadic_rows(kinds, vocab):
    return np.round(64 * make_rows(kinds, vocab)) / 64


@pytest.mark.parametrize("length", [2, [2]], ids=["scalar", "per_row"])
def test_history_past_its_length_does_not_count(length):
    penalties = Penalties([[0, 1, 2, 2, 3]], 1, 2.0, 0.5, token_lens=length)
    assert_scores([[2, 2, 2, 2]], [[1, 0.5, 2, 2]], penalties=penalties)


def test_bans_past_their_length_do_not_count():
    bans = dict(banned_ids=[[0, 1], [1, 0], [0, 1]], banned_lens=[1, 1, 0])
    assert sample([[2, 2]] * 3, temperature=0, **bans).token_ids.tolist() == [1, 0, 0]
    assert sample([[2, 2, 2]], temperature=0, banned_ids=[0, 1], banned_lens=1).token_ids == 1


def test_no_history_runs_off_its_row():
    ids, expected = [[32, -7, 1], [5, 5, 5]], np.full((2, 32), 2.0)
    expected[0, 1] = expected[1, 5] = 1
    for penalties in (
        Penalties(ids, [99, 3], 2.0, token_lens=[99, 3]),
        Penalties([[-1]] * 2, [99, 3], 2.0, prompt_ids=ids),
    ):
        assert_scores(np.full((2, 32), 2), expected, penalties=penalties)


def test_lengths_are_clamped():
    lengths, ids = [-1, -(2**40), 2**32, 2**32 + 1], [[0, 1]] * 4
    logits, kept = [[2, 2, 2]] * 4, [[2, 2, 2]] * 2
    penalties = Penalties(ids, 0, 2.0, token_lens=lengths)
    assert_scores(logits, kept + [[1, 1, 2]] * 2, penalties=penalties)
    assert_scores(logits, kept + [[-np.inf, -np.inf, 2]] * 2, banned_ids=ids, banned_lens=lengths)


def test_a_prompt_in_its_own_buffer_is_seen_but_not_generated():
    penalties = Penalties([[1, 1, 3]], [2], 2.0, 0.25, token_lens=[2], prompt_ids=[[0, 1, 2]])
    assert_scores([[2, 2, 2, 2]], [[1, 0.5, 2, 2]], penalties=penalties)


def test_the_step_count_holds_eos_whatever_the_history_holds():
    history = [[0, 0, 0], [-1] * 3, [0, 0, 0]]
    penalties = Penalties(history, 0, 2.0, min_new_tokens=2, eos_ids=[1], steps=[1, 2, -1])
    assert_scores([[2, 3]] * 3, [[1, -np.inf], [2, 3], [2, 3]], penalties=penalties)


def test_stale_ids_are_not_counted_towards_the_minimum():
    penalties = Penalties([[0] * 4] * 2, 1, min_new_tokens=2, eos_ids=[1], token_lens=[2, 3])
    assert sample([[0, 1]] * 2, temperature=0, penalties=penalties).token_ids.tolist() == [0, 1]


@pytest.mark.parametrize(("held", "valid"), [(-np.inf, False), (-1e10, True)])
def test_an_eos_held_at_a_finite_logit_is_drawn_when_nothing_else_is_allowed(held, valid):
    penalties = Penalties([[-1]] * 2, 0, min_new_tokens=1, eos_ids=[2], held_eos_logit=held)
    mask = pack_bits([[False, False, True], [False, True, True]])
    result = sample([[0, 0, 9]] * 2, penalties=penalties, token_bitmask=mask)
    assert (result.token_ids.tolist(), result.valid.tolist()) == ([2 * valid, 1], [valid, True])


def test_a_bias_or_a_held_eos_does_not_make_a_token_seen():
    penalties = Penalties([[0]], 1, 2.0, min_new_tokens=1, eos_ids=[1], held_eos_logit=-1.0)
    assert_scores([[2, 2, 2]], [[1, -1, 2]], penalties=penalties)
    assert_scores([[2, 2]], [[1, 4]], penalties=Penalties([[0]], 1, 2.0), logit_bias=([1], [2.0]))


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        (dict(absolute_top_p=True), [0.5, 0.2, 0, 0]),
        (dict(absolute_top_p=False), [0.5, 0.06, 0, 0]),
        (dict(absolute_top_p=True, top_k=3), [0.5, 0.06, 0, 0]),
    ],
)
def test_an_absolute_top_p_ignores_what_min_p_removed(options, expected):
    logits = log([[0.5, 0.3, 0.15, 0.05]])
    options = dict(options, min_p=0.4, top_p=0.7, top_p_mode="truncated")
    assert_scores(logits, log([expected]), **options)
    check_draws(logits, **options)


@pytest.mark.parametrize("mode", MODES)
def test_an_absolute_top_p_on_mixed_rows(mode):
    logits = make_rows(["peaked", "flat", "tied"] * 3, 1500)
    options = dict(filters(MIXES), min_p=f32([0.3, 0.01, 0.6] * 3), top_p_mode=mode)
    check_probs(logits, absolute_top_p=True, **options)
    check_logprobs(logits, "filtered", 3, absolute_top_p=True, **options)


@pytest.mark.parametrize("id_dtype", [np.int32, np.int64])
@pytest.mark.parametrize("separate_prompt", [False, True])
@pytest.mark.parametrize("rows", [1, 2, 9])
def test_every_length_and_count_together(rows, separate_prompt, id_dtype):
    vocab, width, rng = 20_001, 700, np.random.default_rng(rows)
    edits = random_edits(rows, vocab, width, id_dtype=id_dtype)
    edits["penalties"] = edits["penalties"]._replace(
        token_lens=rng.integers(0, width, rows).astype(id_dtype),
        prompt_ids=rng.integers(-1, vocab, (rows, 500), id_dtype) if separate_prompt else None,
        steps=np.resize([width // 2, 0, -1], rows).astype(id_dtype),
        held_eos_logit=-3.0,
    )
    edits["banned_lens"] = rng.integers(0, 4, rows).astype(id_dtype)
    logits = dyadic_rows(["peaked"] * rows, vocab)
    check_probs(logits, **filters(MIXES[:rows]), **edits)
    check_logprobs(logits, "processed", 40, **edits)


@pytest.mark.parametrize("frequency", [0, 0.125])
@pytest.mark.parametrize("rows", [1, 2, 4])
def test_a_history_with_more_tokens_than_shared_memory_holds(rows, frequency):
    vocab, rng = 40_000, np.random.default_rng(0)
    penalties = Penalties(rng.integers(0, vocab, (rows, 50_000)), 9000, 2.0, frequency)
    logits = dyadic_rows(["peaked"] * rows, vocab)
    check_probs(logits, penalties=penalties)
    best = reference.sampling_probs(logits, penalties=penalties).argmax(axis=1)
    assert (sample(logits, temperature=0, penalties=penalties).token_ids == best).all()


@pytest.mark.parametrize("vocab", [1281 * 128, 2049 * 128])
def test_edits_at_both_ends_of_a_large_vocabulary(vocab):
    ids = np.r_[0, 1, 1, 1280 * 128 - 1, 1280 * 128, vocab - 1, vocab - 1]
    logits = np.full((4, vocab), -9.0)
    logits[:, ids] = 8
    penalties = Penalties(ids, 0, 2.0, 1.0)
    check_probs(logits[:2], penalties=penalties)
    for rows in (1, 4):
        drawn = sample(logits[:rows], temperature=0, penalties=penalties, banned_ids=[0])
        assert (drawn.token_ids == 1280 * 128 - 1).all()


def test_neutral_rows_draw_what_they_would_without_lists():
    logits, options = make_rows(["flat"] * 4, 3000), dict(top_p=0.7, seed=[1, 2, 3, 4])
    stale = np.tile(np.arange(3000), (4, 1))
    penalties = Penalties(stale, [9] * 4, f32([1] * 4), f32([0] * 4), f32([0] * 4))
    lists = dict(penalties=penalties, banned_ids=np.c_[[-1] * 4, stale], banned_lens=[1] * 4)
    assert (sample(logits, **lists, **options)[0] == sample(logits, **options)[0]).all()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (dict(token_lens=[1]), r"token_lens must have shape \[N\] or \[N, 1\] with N >= 2"),
        (dict(token_lens=[1.0, 1.0]), "token_lens must be int"),
        (dict(prompt_ids=[[0]]), "prompt_ids must have shape"),
        (dict(steps=3), "steps must be a paddle.Tensor"),
        (dict(held_eos_logit=np.nan), "held_eos_logit must be finite or -inf"),
    ],
)
def test_a_bad_field_is_named(changes, message):
    with pytest.raises((TypeError, ValueError), match=f"^sample: {message}"):
        sample([[0, 1]] * 2, penalties=Penalties([[0]] * 2, 0, **changes))
