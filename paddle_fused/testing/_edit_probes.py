"""Rows on which a sampler that ignores one edit draws a token that it must not.

The edits are the bias, the penalties and the masks. They name a few tokens, which random logits
almost never put near the top. So a probe masks all but two tokens of a row: one whose score depends
on the edit, and a rival that scores between its right and its wrong value. At a temperature far
under their distance, the winner is certain, and one draw tells.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..sampling import Penalties
from . import sampling
from .sampling import Floats
from .tensors import round_to

Options = dict[str, Any]

_EDITS = ("logit_bias", "penalties", "banned_ids", "banned_lens", "token_bitmask", "vocab_size")

# These options of `verify` change what the penalties see.
_EDITS_OF_VERIFY = ("stop_ids", "penalize_prompt", "penalize_drafts")

# A token's score is linear in its logit on either side of 0, so three logits describe it.
_LEVELS = (1.0, 0.0, -1.0)

_LARGEST_LOGIT = 3e4  # that every dtype holds
_LEAST_MARGIN = 1e-5  # relative; well over the error of a float32 score
_CERTAIN = 1000  # exp(-1000) is 0 even in float64


def without_each_edit(options: Options) -> Iterator[tuple[str, Options]]:
    """The name of each edit that is given, and the options of a sampler that ignores it."""
    for name in (*_EDITS, *_EDITS_OF_VERIFY):
        if options.get(name) is not None:
            yield name, {key: value for key, value in options.items() if key != name}

    given = options.get("penalties")
    if given is None:
        return
    ignored = [("prompt_lens", 0), *Penalties._field_defaults.items()]
    for field in ("token_ids", "prompt_ids"):  # a history may also be taken for empty
        if getattr(given, field) is not None:
            ignored.append((field, np.full(np.shape(getattr(given, field)), -1)))
    for field, value in ignored:
        if not np.array_equal(getattr(given, field), value):
            yield f"penalties.{field}", {**options, "penalties": given._replace(**{field: value})}


def edited_scores(shape: tuple[int, int], options: Options, level: float) -> Floats:
    """`[B, V]`: the score of each token if its logit is `level`."""
    edits = {name: options.get(name) for name in _EDITS}
    given = options.get("penalties")
    if given is not None and given.eos_ids is None:  # nothing is held
        edits["penalties"] = given._replace(min_new_tokens=0)
    scores = sampling._scores(np.full(shape, level), **edits)
    return np.pad(scores, [(0, 0), (0, shape[1] - scores.shape[1])], constant_values=-np.inf)


class EditProbe(NamedTuple):
    logits: Floats  # `[B, V]`; all -inf in a row where the edit changes nothing
    margin: float  # the least distance between the scores of a token and its rival

    @property
    def rows(self) -> NDArray[np.bool_]:
        return self.logits.max(axis=1) > -np.inf

    def cold(self, options: Options) -> Options:
        """The options with a temperature at which the winner is certain. Greedy rows stay so."""
        given = options.get("temperature", 1.0)
        lowered = np.minimum(given, self.margin / _CERTAIN)
        return {**options, "temperature": lowered if np.ndim(given) else float(lowered)}


class EditedRows:
    """What the right edits do to `[B, V]` logits."""

    def __init__(self, shape: tuple[int, int], options: Options, seed: int) -> None:
        self._shape, self._random = shape, np.random.default_rng(seed)
        self._scores = [edited_scores(shape, options, level) for level in _LEVELS]

    @property
    def allowed(self) -> NDArray[np.bool_]:
        return self._scores[0] > -np.inf

    def least_edited(self, row: int, among: NDArray[np.bool_]) -> int | None:
        """One of the allowed tokens whose score is nearest to its logit."""
        distance = sum(abs(scores[row] - level) for scores, level in zip(self._scores, _LEVELS))
        merits = np.where(among, -distance, -np.inf)
        return self._any_best(merits) if merits.max() > -np.inf else None

    def probe(self, wrong_options: Options, dtype: str) -> EditProbe | None:
        """None if these options give the same scores, as far as logits of `dtype` can tell."""
        for level, right in zip(_LEVELS, self._scores):
            wrong = edited_scores(self._shape, wrong_options, level)
            logits, margins = np.full(self._shape, -np.inf), []
            for row in np.flatnonzero((right != wrong).any(axis=1)).tolist():
                same = right[row] == wrong[row]
                with np.errstate(invalid="ignore"):
                    token = self._any_best(np.where(same, 0, abs(right[row] - wrong[row])))
                ends = right[row, token], wrong[row, token]
                rival = self.least_edited(row, same)
                found = None if rival is None else self._between(row, rival, *ends, dtype)
                if found is not None:
                    logits[row, token], logits[row, rival] = level, found[0]
                    margins.append(found[1])
                elif -np.inf in ends:  # alone, it decides whether any token is left
                    logits[row, token] = level
                    margins.append(1.0)
            if margins:
                return EditProbe(logits, min(margins))
        return None

    def _any_best(self, merits: Floats) -> int:
        return int(self._random.choice(np.flatnonzero(merits == merits.max())))

    def _between(
        self, row: int, rival: int, right: float, wrong: float, dtype: str
    ) -> tuple[float, float] | None:
        """A logit that gives `rival` a score between these two, and its distance from the right."""
        near, far = (right, wrong) if abs(right) < _LARGEST_LOGIT else (wrong, right)
        if not abs(near) < _LARGEST_LOGIT:
            return None
        step = min(abs(far - near) / 2, max(abs(near) / 32, 1))
        target = near + math.copysign(step, far - near)

        above, at_zero, below = (scores[row, rival] for scores in self._scores)
        slope = above - at_zero if target > at_zero else at_zero - below
        if not slope > 0:
            return None
        logit = float(round_to((target - at_zero) / slope, dtype))
        score = at_zero + slope * logit
        least = _LEAST_MARGIN * (abs(score) + abs(at_zero) + 1)
        is_between = min(right, wrong) + least < score < max(right, wrong) - least
        return (logit, min(abs(score - right), 1.0)) if is_between else None
