"""`sample` and `sampling_probs`: penalties, bias, bans and bitmasks."""

import numpy as np
import pytest
from inputs import DTYPES
from sampling_inputs import FALLING, MIXES, MODES, f32, filters, make_rows, pack_bits, random_edits

from paddle_fused import Penalties
from paddle_fused.testing import round_to
from paddle_fused.testing import sampling as reference
from paddle_fused.testing._sampling_asserts import PROB_RTOL, check_draws, check_probs
from paddle_fused.testing._sampling_calls import sample, sampling_probs

inf, nan = np.inf, np.nan


def test_penalties_count_the_right_tokens():
    penalties = Penalties([[0, 0, 1, -1, 2, 2, -1], [3] + [-1] * 6], [4, 1], 2.0, 0.5, 0.25)
    expected = reference.sampling_probs([[1, -4, -0.25, 2], [2, -2, 2, 1]])
    for function in (sampling_probs, reference.sampling_probs):
        probs = function([[2, -2, 2, 2]] * 2, penalties=penalties)
        np.testing.assert_allclose(probs, expected, PROB_RTOL)


@pytest.mark.parametrize("eos_ids", [[3, 2], [[3, -1, 2]] * 4], ids=["shared", "per_row"])
def test_eos_is_held_until_enough_tokens_are_generated(eos_ids):
    history = [[0, 0, -1, -1], [0, 0, 1, -1], [0, 0, 1, 1], [0, 0, -1, -1]]
    penalties = Penalties(history, 2, min_new_tokens=[2, 2, 2, 0], eos_ids=eos_ids)
    result = sample([[0, 1, 2, 3]] * 4, temperature=0, penalties=penalties)
    assert result.token_ids.tolist() == [1, 1, 3, 3]


def test_prompt_lengths_outside_the_history():
    penalties = Penalties([[0, 1, 1]] * 3, [-5, 4, 2**32 + 1], 2.0, 0.5, 0.25)
    check_probs([[2, 1, 0]] * 3, penalties=penalties)


def test_a_count_beyond_sixteen_bits():
    penalties = Penalties(np.zeros((1, 2**16 + 2**14), np.int32), 0, frequency=2.0**-14)
    np.testing.assert_allclose(sampling_probs([[5, 0]], penalties=penalties), 0.5, PROB_RTOL)


@pytest.mark.parametrize("id_dtype", [np.int32, np.int64])
@pytest.mark.parametrize("name", ["penalties", "logit_bias", "banned_ids", "token_bitmask"])
def test_each_edit_alone(name, id_dtype):
    edits = random_edits(5, 301, id_dtype=id_dtype)
    check_probs(make_rows(["peaked"] * 4, 301), **{name: edits[name]})


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("vocab", "length"), [(7, 40), (300, 2500), (3001, 600)])
def test_all_options_together(vocab, length, dtype):
    logits = np.round(64 * make_rows(["peaked", "flat", "tied"] * 3, vocab + 131)) / 64
    logits[:, vocab:] = [[inf], [nan], [99]] * 3
    edits = random_edits(len(MIXES), vocab, length)
    check_probs(round_to(logits, dtype), dtype, vocab_size=vocab, **filters(MIXES), **edits)


@pytest.mark.parametrize("mode", MODES)
def test_draws_after_edits(mode):
    edits = random_edits(1, 200, 100)
    check_draws(
        make_rows(["tied"], 210), top_k=30, top_p=0.81, top_p_mode=mode, vocab_size=200, **edits
    )


def test_empty_and_shared_lists():
    none = np.zeros((2, 0), np.int64)
    empty = dict(penalties=Penalties(none, 0, 2.0), logit_bias=(none, f32(none)), banned_ids=none)
    check_probs([FALLING] * 2, **empty)
    check_probs([FALLING] * 2, banned_ids=[0, 2])


@pytest.mark.parametrize(
    "options", [{}, dict(temperature=0), dict(top_k=2), dict(top_p=0.5), dict(min_p=0.5)], ids=str
)
def test_a_row_with_nothing_left_is_invalid(options):
    logits = [[nan] * 3, [-inf, 0, -inf], [-inf] * 3, [1, 2, 3], [1, 2, 3], [nan, nan, 0]]
    options = dict(options, banned_ids=[[-1] * 3] * 3 + [[0, 1, 2]] + [[-1] * 3] * 2)
    options["token_bitmask"] = pack_bits(np.repeat(np.arange(6)[:, None] != 4, 3, axis=1))
    result = sample(logits, seed=0, **options)
    assert result.token_ids.tolist() == [0, 1, 0, 0, 0, 2]
    assert result.valid.tolist() == [False, True, False, False, False, True]
    check_probs(logits, **options)


@pytest.mark.parametrize("repetition", [-1, 0, nan, -inf])
def test_a_repetition_that_is_not_positive_counts_as_1(repetition):
    logits, penalties = [[2, -1, -inf]], Penalties([[0, 1, 2]], 0, f32([repetition]))
    for function in (sampling_probs, reference.sampling_probs):
        got = function(logits, penalties=penalties)
        np.testing.assert_allclose(got, reference.sampling_probs(logits), PROB_RTOL)


@pytest.mark.parametrize("masked", [-inf, nan])
@pytest.mark.parametrize("value", [-1, 0, inf, -inf, nan])
def test_no_edit_revives_a_masked_token(masked, value):
    one = f32([value])
    for options in (
        dict(penalties=Penalties([[1]], 0, repetition=one)),
        dict(penalties=Penalties([[1]], 0, frequency=one)),
        dict(penalties=Penalties([[1]], 0, presence=one)),
        dict(logit_bias=([[1]], one[None])),
    ):
        assert sampling_probs([[0, masked]], **options).tolist() == [[1, 0]]
