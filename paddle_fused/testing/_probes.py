"""Rows on which a sampler with a missing or slightly wrong filter shows in few draws.

Random rows hide such faults: top-p cuts before the k-th token, and the last kept token is rare. A
probe is a step, of one high token and a run of equal ones. For each fault, the references say which
height of step needs the fewest draws, and how many.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from . import sampling
from ._calls import map_arrays
from ._frequencies import draws_to_tell_apart
from ._sampling_asserts import nudged, nudged_top_p
from .sampling import Floats
from .tensors import round_to

FALSE_ALARMS = 1e-11  # for each probe; a check has at most a few dozen
_MISSES = 1e-6

LEAST_DRAWS = 100  # fewer would not repay the search for probes

# Each filter, with the value that a sampler has if it ignores it.
_DEFAULTS: dict[str, Any] = {
    "temperature": 1.0,
    "top_k": 0,
    "top_p": 1.0,
    "min_p": 0.0,
    "top_p_mode": "non-truncated",
    "absolute_top_p": False,
}
_MOST_SETTINGS = 8

_TEMPERATURE_FAULTS = (1.1, 1 / 1.1)
_TOP_P_FAULT = 0.05

# In units of the temperature. A ratio under 1.1 puts a step on either side of any limit.
_HEIGHTS = [0.0, *np.geomspace(0.05, 16, 90)]
_LIVE_TOKENS = 256  # without top-k

# Rows are shortened so that all probes together read about this many values.
_VALUE_BUDGET = 2**27

# A fault that takes more than this to show gets no probe.
_MOST_VALUES = 2**28
_MOST_DRAWS = 2**18

# The distribution of each row, with the limits nudged by a sign.
_Reference = Callable[[Floats, int], Floats]


class Probe(NamedTuple):
    live: Floats  # the values that are not masked, best first
    draws: int

    def row(self, width: int, masked: float, random: np.random.Generator) -> Floats:
        """`[1, width]`, with the live values in random places."""
        row = np.full((1, width), masked)
        row[0, random.choice(width, len(self.live), replace=False)] = self.live
        return row


def distinct_settings(options: dict[str, Any], batch: int) -> list[dict[str, Any]]:
    """The first distinct options among the rows. A per-row option stays an array, of one value."""

    def of_row(row: int) -> dict[str, Any]:
        return map_arrays(lambda values: values.ravel()[[row]], options)

    distinct = {tuple(as_scalars(s).values()): s for s in map(of_row, range(batch))}
    return list(distinct.values())[:_MOST_SETTINGS]


def as_scalars(setting: dict[str, Any]) -> dict[str, Any]:
    return {name: np.asarray(value).item() for name, value in setting.items()}


def filter_probes(
    options: dict[str, Any],
    batch: int,
    vocab: int,
    dtype: str,
    most_draws: int | None,
    cost: int = 1,
) -> Iterator[tuple[Probe, int, dict[str, Any]]]:
    """Each probe to run for the filters among `options`, with its width and its filters.

    A draw reads `cost` rows.
    """
    if most_draws is not None and most_draws < LEAST_DRAWS:
        return
    vocab = options.get("vocab_size") or vocab
    filters = {name: options[name] for name in _DEFAULTS if name in options}
    found = [
        (probe, setting)
        for setting in distinct_settings(filters, batch)
        for probe in _sample_probes(vocab, dtype, **{**_DEFAULTS, **as_scalars(setting)})
    ]
    for index, width in affordable([probe for probe, _ in found], vocab, most_draws, cost):
        yield found[index][0], width, found[index][1]


@functools.lru_cache(maxsize=256)
def _sample_probes(vocab: int, dtype: str, **filters: Any) -> Sequence[Probe]:
    """Logits for `sample` with these filters."""
    temperature, top_p, min_p = filters["temperature"], filters["top_p"], filters["min_p"]
    top_k = filters["top_k"] if 0 < filters["top_k"] <= vocab else 0
    num_live = min(top_k + 1 if top_k else _LIVE_TOKENS, vocab)

    def reference(changes: dict[str, Any]) -> _Reference:
        return lambda rows, sign: sampling.sampling_probs(
            rows, **nudged({**filters, **changes}, sign)
        )

    def ignoring(*names: str) -> list[dict[str, Any]]:
        return [{name: _DEFAULTS[name]} for name in names if filters[name] != _DEFAULTS[name]]

    def search(rows: Floats, faults: list[dict[str, Any]]) -> list[Probe]:
        logits = round_to((temperature if temperature > 0 else 1) * rows, dtype)
        return _cheapest(logits, reference({}), map(reference, faults)) if faults else []

    if not temperature > 0:
        return search(_steps([0.05], num_live), ignoring("temperature"))

    faults = ignoring("temperature", "top_p", "top_p_mode")
    faults += [{"top_p": p} for p in _wrong_top_ps(top_p)]
    faults += [{"temperature": temperature * factor} for factor in _TEMPERATURE_FAULTS]
    faults += [{"top_k": k} for k in (top_k - 1, top_k + 1) if top_k and k]

    # With these, one more or one fewer token after top-k decides if the first fills the nucleus.
    heights = list(_HEIGHTS)
    if top_k > 1 and 0 < top_p < 1:
        odds = top_p / (1 - top_p)
        heights += [max(math.log(odds * (top_k - 1 + shift)), 0) for shift in (-0.5, 0.5)]
    probes = search(_steps(heights, num_live), faults)

    if top_k:  # top-p may hide one token too many, but not so many
        many = min(math.ceil(2 * top_k / np.clip(top_p, 0.01, 1)), vocab)
        probes += search(_steps([0.0], many), ignoring("top_k"))
    if min_p > 0:
        rows = _under_min_p(min(min_p, 1), top_p, min(top_k, num_live) or num_live)
        probes += search(rows, ignoring("min_p", "absolute_top_p"))

        # A small min-p shows only in a tail long enough to reach into the nucleus.
        many = min(math.ceil(2 / (min_p * np.clip(top_p, 0.01, 1))), top_k or vocab)
        if many > num_live:
            probes += search(_steps([-math.log(0.8 * min(min_p, 1))], many), ignoring("min_p"))
    return probes


def top_p_sampling_probes(
    vocab: int, dtype: str, mode: str, top_p: float, threshold: float | None = None
) -> Sequence[Probe]:
    """Probabilities for `top_p_sampling`. A wrong temperature is a wrong power of them."""

    def normalized(weights: Floats) -> Floats:
        return round_to(weights / weights.sum(axis=1, keepdims=True), dtype)

    def reference(
        p: float, temperature: float = 1, floor: float | None = threshold, rule: str = mode
    ) -> _Reference:
        return lambda rows, sign: sampling.top_p_sampling_probs(
            rows if temperature == 1 else normalized(rows ** (1 / temperature)),
            nudged_top_p(p, sign),
            floor,
            rule,
        )

    faults = [reference(p) for p in (*_wrong_top_ps(top_p), 1)]
    faults += [reference(top_p, factor) for factor in _TEMPERATURE_FAULTS]
    faults += [reference(top_p, rule="truncated")]
    num_live = min(vocab, _LIVE_TOKENS)
    if threshold is not None and threshold > 0:  # the low tokens must be able to meet it
        num_live = min(num_live, max(int(0.5 / threshold), 2))
    probes = _cheapest(normalized(np.exp(_steps(_HEIGHTS, num_live))), reference(top_p), faults)

    if threshold is not None and threshold > 0:  # rows need not sum to 1
        rows = np.full((2, min(vocab, _LIVE_TOKENS)), 0.8 * threshold)
        rows[:, 0] = 1.25 * threshold, 0.9 * threshold
        probes += _cheapest(round_to(rows, dtype), reference(top_p), [reference(top_p, floor=None)])
    return probes


def affordable(
    probes: Sequence[Probe], vocab: int, most_draws: int | None, cost: int = 1
) -> Iterator[tuple[int, int]]:
    """The index and the width of each probe to run: the cheapest, up to `most_draws` in all.

    One that takes many draws gets a row shorter than the vocabulary.
    """
    left = math.inf if most_draws is None else most_draws
    for index, probe in sorted(enumerate(probes), key=lambda item: item[1].draws):
        left -= probe.draws
        if left >= 0:
            width = _VALUE_BUDGET // (len(probes) * probe.draws * cost)
            yield index, min(max(width, len(probe.live)), vocab)


def _wrong_top_ps(top_p: float) -> list[float]:
    p = min(top_p, 1)
    return [max(p - _TOP_P_FAULT, 0), min(p + _TOP_P_FAULT, 1)]


def _steps(heights: Sequence[float], num_live: int) -> Floats:
    return np.outer(heights, np.arange(num_live) == 0)


def _under_min_p(min_p: float, top_p: float, num_live: int) -> Floats:
    """Rows of one best token, some equal runners-up, and a tail that min-p just removes.

    The tail's mass counts for top-p only if min-p is ignored or top-p is absolute. In the last row
    of each kind, that decides whether the runners-up are in the nucleus.
    """
    tail, rows = 0.8 * min_p, []
    for count in (0, 1, 4, 16, 64):
        weights = list(np.geomspace(min_p, 1, 12))
        if count and top_p > 0:
            weights.append((1 / top_p - 1 - tail * (num_live - 1 - count) / 2) / count)
        for weight in np.clip(weights, tail, 1):
            rows.append(np.array([1, *[weight] * count, *[tail] * num_live])[:num_live])
    return np.log(np.unique(rows, axis=0))


def _cheapest(rows: Floats, right: _Reference, faults: Iterable[_Reference]) -> list[Probe]:
    """The best row for each fault that changes any. Two faults may share one."""

    def is_firm(reference: _Reference, row: Floats) -> bool:
        narrow, wide = (reference(row[None], sign) > 0 for sign in (-1, 1))
        return np.array_equal(narrow, wide)

    most = min(_MOST_DRAWS, _MOST_VALUES // rows.shape[1])
    expected = right(rows, 0)
    chosen: dict[int, int] = {}
    for wrong in faults:
        needed = draws_to_tell_apart(expected, wrong(rows, 0), FALSE_ALARMS, _MISSES)
        for index in np.argsort(needed, kind="stable")[: np.sum(needed <= most)].tolist():
            if is_firm(right, rows[index]) and is_firm(wrong, rows[index]):
                chosen[index] = max(chosen.get(index, 0), int(needed[index]))
                break
    return [Probe(rows[index].copy(), draws) for index, draws in chosen.items()]
