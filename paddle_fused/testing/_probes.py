"""Rows on which a slightly wrong sampler shows in few draws.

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
from ._frequencies import draws_to_tell_apart
from ._sampling_asserts import nudged, nudged_top_p
from .sampling import Floats
from .tensors import round_to

FALSE_ALARMS = 1e-11  # for each probe; a check has at most a few dozen
_MISSES = 1e-6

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


@functools.lru_cache(maxsize=256)
def sample_probes(
    vocab: int,
    dtype: str,
    temperature: float = 1.0,
    top_k: int = 0,
    top_p: float = 1.0,
    min_p: float = 0.0,
    **rule: Any,
) -> Sequence[Probe]:
    """Logits for `sample` with these options. `rule` holds its other filters."""
    if not temperature > 0:
        return []
    top_k = top_k if 0 < top_k <= vocab else 0
    options = dict(temperature=temperature, top_k=top_k, top_p=top_p, min_p=min_p, **rule)
    faults: list[dict[str, Any]] = [{"top_p": p} for p in _wrong_top_ps(top_p)]
    faults += [{"temperature": temperature * factor} for factor in _TEMPERATURE_FAULTS]
    faults += [{"top_k": k} for k in (top_k - 1, top_k + 1) if top_k and k]

    # With these, one more or one fewer token after top-k decides if the first fills the nucleus.
    heights = list(_HEIGHTS)
    if top_k > 1 and 0 < top_p < 1:
        odds = top_p / (1 - top_p)
        heights += [max(math.log(odds * (top_k - 1 + shift)), 0) for shift in (-0.5, 0.5)]

    def reference(changes: dict[str, Any]) -> _Reference:
        return lambda rows, sign: sampling.sampling_probs(
            rows, **nudged({**options, **changes}, sign)
        )

    steps = _steps(heights, min(top_k + 1 if top_k else _LIVE_TOKENS, vocab))
    return _cheapest(round_to(temperature * steps, dtype), reference({}), map(reference, faults))


def top_p_sampling_probes(
    vocab: int, dtype: str, top_p: float, threshold: float | None, mode: str
) -> Sequence[Probe]:
    """Probabilities for `top_p_sampling`. A wrong temperature is a wrong power of them."""

    def normalized(weights: Floats) -> Floats:
        return round_to(weights / weights.sum(axis=1, keepdims=True), dtype)

    def reference(p: float, heat: float = 1) -> _Reference:
        return lambda rows, sign: sampling.top_p_sampling_probs(
            rows if heat == 1 else normalized(rows ** (1 / heat)),
            nudged_top_p(p, sign),
            threshold,
            mode,
        )

    faults = [reference(p) for p in _wrong_top_ps(top_p)]
    faults += [reference(top_p, factor) for factor in _TEMPERATURE_FAULTS]
    num_live = min(vocab, _LIVE_TOKENS)
    if threshold is not None and threshold > 0:  # the low tokens must be able to meet it
        num_live = min(num_live, max(int(0.5 / threshold), 2))
    return _cheapest(normalized(np.exp(_steps(_HEIGHTS, num_live))), reference(top_p), faults)


def affordable(
    probes: Sequence[Probe], vocab: int, most_draws: int | None
) -> Iterator[tuple[int, int]]:
    """The index and the width of each probe to run: the cheapest, up to `most_draws` in all.

    One that takes many draws gets a row shorter than the vocabulary.
    """
    left = math.inf if most_draws is None else most_draws
    for index, probe in sorted(enumerate(probes), key=lambda item: item[1].draws):
        left -= probe.draws
        if left >= 0:
            width = _VALUE_BUDGET // (len(probes) * probe.draws)
            yield index, min(max(width, len(probe.live)), vocab)


def _wrong_top_ps(top_p: float) -> list[float]:
    p = min(top_p, 1)
    return [max(p - _TOP_P_FAULT, 0), min(p + _TOP_P_FAULT, 1)]


def _steps(heights: Sequence[float], num_live: int) -> Floats:
    return np.outer(heights, np.arange(num_live) == 0)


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
