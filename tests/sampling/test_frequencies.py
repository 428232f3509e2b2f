"""The frequency tests that the sampling tests rely on, against NumPy's sampler."""

import numpy as np
import pytest
from sampling_inputs import make_probs, normalized
from scipy import stats

from paddle_fused.testing._frequencies import (
    assert_drawn_from,
    assert_rates,
    chi_square_tail,
    draws_to_tell_apart,
)

pytestmark = pytest.mark.host


def draws(probs, count, seed=0):
    rng = np.random.default_rng(seed)
    return np.array([rng.choice(len(row), count, p=normalized(row)) for row in probs])


@pytest.mark.parametrize("degrees", [1, 2, 3, 10, 49])
def test_the_chi_square_tail_is_scipys(degrees):
    for statistic in (0, 0.5, 7, 60, 140, 1e4):
        expected = stats.chi2.sf(statistic, degrees)
        assert chi_square_tail(statistic, degrees) == pytest.approx(expected, rel=1e-9, abs=1e-140)


@pytest.mark.parametrize("count", [1, 30, 4000])
def test_fair_draws_pass(count):
    probs = normalized(make_probs(["peaked", "flat", "equal", "mostly_masked"], 300))
    for seed in range(20):
        assert_drawn_from(draws(probs, count, seed), probs)


def test_a_small_fault_in_every_token_fails():
    probs = np.full((1, 40), 1 / 40)
    with pytest.raises(AssertionError, match="Pearson"):
        assert_drawn_from(draws([[1.2, 0.8] * 20], 4000), probs)


def test_a_fault_that_rows_share_fails_with_one_draw_from_each():
    probs = np.full((1000, 2), 0.5)
    with pytest.raises(AssertionError, match="cumulative share"):
        assert_rates(draws(probs * [2, 1], 1), probs)


def test_a_token_in_doubt_may_be_kept_or_dropped():
    ids, probs = draws([[1, 1, 0]], 1000), np.array([[0.4, 0.4, 0.2]])
    assert_rates(ids, probs, doubt=0.2)
    with pytest.raises(AssertionError, match="wrong rates"):
        assert_rates(ids, probs, doubt=0.1)


@pytest.mark.parametrize(
    "wrong", [[0.93, 0.05, 0.02, 0], [0.9, 0.1, 0, 0], [0.9, 0.07, 0.02, 0.01]]
)
def test_the_promised_number_of_draws_is_enough(wrong):
    right = np.array([[0.9, 0.08, 0.02, 0]])
    [count] = draws_to_tell_apart(right, np.array([wrong]), false_alarms=1e-9, misses=1e-6)
    for seed in range(50):
        with pytest.raises(AssertionError, match="wrong rates|only kept tokens"):
            assert_rates(draws([wrong], int(count), seed), right)
