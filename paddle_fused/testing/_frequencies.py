"""Tests whether tokens were drawn from a distribution, and says how many draws that takes."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ._compare import require
from .sampling import Floats, Integers

# Each of a row's kept tokens ends three sets, and a set's count can be too high or too low.
_TESTS_A_TOKEN = 6

# Unusual, so that draws made with NumPy do not share its stream.
_JITTER_SEED = 0x9E3779B97F4A7C15


def supports(ids: Integers) -> list[set[int]]:
    """The tokens that each row drew."""
    return [set(row.tolist()) for row in ids]


def assert_kept(ids: Integers, probs: Floats, name: str = "the op") -> None:
    """Each row of `ids`, `[B, n]`, holds only tokens that have a chance, or 0 if none has."""
    require((0 <= ids) & (ids < probs.shape[1]), f"{name} draws ids in range")
    live = probs.any(axis=1, keepdims=True)
    kept = np.where(live, np.take_along_axis(probs, ids, 1) > 0, ids == 0)
    require(kept, f"{name} draws only kept tokens")


def assert_rates(
    ids: Integers,
    probs: Floats,
    name: str = "the op",
    *,
    doubt: ArrayLike = 0.0,
    false_alarms: float = 1e-9,
) -> None:
    """Each row of `ids`, `[B, n]`, has the support and the frequencies of its row of `probs`.

    Fair draws fail with a chance under `3 * false_alarms`, for any n. `doubt` is the mass by which
    each row's true distribution may differ from `probs`.
    """
    assert_kept(ids, probs, name)
    live = probs.any(axis=1)
    ids, probs, doubts = ids[live], probs[live], np.broadcast_to(doubt, live.shape)[live]
    if ids.size:
        _assert_pooled_rates(ids, probs, name, doubts.mean(), false_alarms)
        limit = _surprise_limit(int(np.count_nonzero(probs)), false_alarms)
        for row, tokens, chances, slack in zip(np.flatnonzero(live), ids, probs, doubts):
            _assert_rates_of_sets(tokens, chances, f"row {row} of {name}", slack, limit)


def assert_drawn_from(ids: ArrayLike, probs: ArrayLike, name: str = "the op") -> None:
    """`assert_rates`, and two tests that are sharper on small faults in many tokens.

    Their chance of a false alarm is only roughly 1e-7 a row, which suits tests with fixed seeds.
    """
    ids, probs = np.asarray(ids), np.asarray(probs)
    require(probs.any(axis=1), "each row has a token to draw")
    assert_rates(ids, probs, name)
    for row, (tokens, chances) in enumerate(zip(ids, probs)):
        counts, expected = np.bincount(tokens, minlength=len(chances)), chances * len(tokens)
        require((counts > 0) | (expected <= 20), f"row {row} of {name} draws each likely token")
        for order in _orders(chances):
            chance = _pearson_p_value(counts[order], expected[order])
            if chance <= 1e-7:
                raise AssertionError(
                    f"row {row} of {name} draws tokens at the wrong rates: "
                    f"Pearson's test gives them a chance of {chance:.1e}"
                )


def draws_to_tell_apart(right: Floats, wrong: Floats, false_alarms: float, misses: float) -> Floats:
    """For each row, enough draws from `wrong` to fail `assert_rates` against `right`.

    They pass with a chance under `misses`. Tokens must be ordered best first.
    """
    # Any share x of a set has KL(x, p) + KL(x, q) >= -2 log(overlap of p and q). So after these
    # draws, a count that does not surprise under p is a surprise of log(1 / misses) under q.
    p, q = (np.clip(rows[:, ::-1].cumsum(axis=1), 0, 1) for rows in (right, wrong))
    overlap = np.sqrt(p * q) + np.sqrt((1 - p) * (1 - q))
    limit = np.where(p > 0, _surprise_limit(right.shape[1], false_alarms), 0)
    with np.errstate(divide="ignore"):
        distance = np.maximum(-2 * np.log(overlap), 1e-300)
    return np.ceil(((limit - math.log(misses)) / distance).min(axis=1)).clip(1)


def _orders(chances: Floats) -> tuple[Integers, Integers]:
    """The kept tokens by id, which shows a bias between tiles, and by rank, one to the head."""
    by_id = np.flatnonzero(chances)
    return by_id, by_id[np.argsort(-chances[by_id], kind="stable")]


def _surprise_limit(num_kept: int, false_alarms: float) -> float:
    return math.log(_TESTS_A_TOKEN * num_kept / false_alarms)


def _divergence(share: Floats, chance: Floats) -> Any:
    """Kullback-Leibler, between two coins."""
    with np.errstate(divide="ignore", invalid="ignore"):
        sides = (share, chance), (1 - share, 1 - chance)
        return sum(np.where(x > 0, x * np.log(x / p), 0) for x, p in sides)


def _assert_rates_of_sets(
    tokens: Integers, chances: Floats, name: str, doubt: float, limit: float
) -> None:
    """Chernoff's bound on the count of each token, and of the tokens from each on in each order."""
    counts, (by_id, by_rank) = np.bincount(tokens, minlength=len(chances)), _orders(chances)
    sets = [("token {}", by_id, counts[by_id], chances[by_id])]
    for words, order in [("ids from {} on", by_id[::-1]), ("token {} or worse", by_rank[::-1])]:
        sets.append((words, order, counts[order].cumsum(), chances[order].cumsum()))

    doubt += 1e-9  # for the rounding of those sums
    for words, order, count, chance in sets:
        share = count / len(tokens)
        nearest = np.clip(share, chance - doubt, chance + doubt)
        surprise = len(tokens) * _divergence(share, nearest)
        at = surprise.argmax()
        if surprise[at] > limit:
            raise AssertionError(
                f"{name} draws tokens at the wrong rates: {count[at]} of {len(tokens)} draws gave "
                f"{words.format(order[at])}, expected {chance[at] * len(tokens):.1f}"
            )


def _assert_pooled_rates(
    ids: Integers, probs: Floats, name: str, doubt: float, false_alarms: float
) -> None:
    """Finds a fault that all rows share, even with one draw from each.

    A random point of a fairly drawn token's share of [0, 1] is uniform, so rows can be pooled under
    the Dvoretzky-Kiefer-Wolfowitz bound.
    """
    bound = math.sqrt(math.log(2 / false_alarms) / (2 * ids.size)) + 1 / ids.size + doubt
    jitter = np.random.default_rng(_JITTER_SEED).random(ids.shape) * np.take_along_axis(
        probs, ids, 1
    )
    ends = np.zeros((2, *probs.shape))
    for row, chances in enumerate(probs):
        for index, order in enumerate(_orders(chances)):
            ends[index, row, order] = chances[order].cumsum()
    for table in ends:
        points = np.sort(np.take_along_axis(table, ids, 1) - jitter, axis=None)
        gap = abs(points - np.arange(ids.size) / ids.size).max()
        if gap > bound:
            raise AssertionError(
                f"{name} draws tokens at the wrong rates: "
                f"their cumulative share is off by {gap:.3f}, and chance explains {bound:.3f}"
            )


def _pearson_p_value(observed: Integers, expected: Floats) -> float:
    """Neighbours are pooled until each bin expects 10 draws and 2% of them all."""
    least, edges, running = max(10, expected.sum() / 50), [0], np.cumsum(expected)
    while True:
        end = int(np.searchsorted(running, (running[edges[-1] - 1] if edges[-1] else 0) + least))
        if end >= len(running) or running[-1] - running[end] < 10:
            break
        edges.append(end + 1)
    observed, expected = np.add.reduceat(observed, edges), np.add.reduceat(expected, edges)
    return chi_square_tail(((observed - expected) ** 2 / expected).sum(), max(len(edges) - 1, 1))


def chi_square_tail(statistic: float, degrees: int) -> float:
    """The chance of a larger statistic. Each two degrees of freedom add one Poisson term."""
    half = max(statistic / 2, 1e-300)
    powers = np.arange(degrees % 2 / 2, degrees / 2)
    terms = (math.exp(a * math.log(half) - half - math.lgamma(a + 1)) for a in powers)
    return degrees % 2 * math.erfc(math.sqrt(half)) + sum(terms)
