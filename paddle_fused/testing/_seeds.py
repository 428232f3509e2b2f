"""Checks that a sampler's draws follow its seed and its offset, and nothing else."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ._calls import map_arrays
from ._compare import assert_equal, require
from .sampling import Integers

_FALSE_ALARMS = 1e-12


class Seeds(NamedTuple):
    """Each is a number, or an array with one for each row. A seed of None or -1 is unseeded."""

    seed: Any
    offset: Any = 0

    @classmethod
    def take(cls, options: dict[str, Any], default: int) -> Seeds:
        """Removes them from the options of a check."""
        seed, offset = options.pop("seed", default), options.pop("offset", None)
        return map_arrays(np.asarray, cls(seed, 0 if offset is None else offset))

    def later(self, steps: int) -> Seeds:
        return self._replace(offset=self.offset + steps)

    def other(self, index: int) -> Seeds:
        """Each index gives other seeds. Unseeded rows stay so."""
        if not np.ndim(self.seed):
            return self._replace(seed=self.seed ^ index) if self.are_seeded() else self

        # Rows often count their seeds up, so a small change would give one the seed of another.
        changed = np.where(self.are_seeded(), self.seed.astype(np.int64) ^ index << 32, self.seed)
        return self._replace(seed=changed) if index else self

    def are_seeded(self) -> Any:
        return self.seed is not None and self.seed != -1

    def seeded_rows(self, batch: int) -> Any:
        return np.resize(self.are_seeded(), batch)

    def independent_rows(self, batch: int) -> Integers:
        """One row for each seed. Rows that share one share their luck, and cannot be pooled."""
        if not np.ndim(self.seed):
            return np.arange(batch)
        firsts = np.unique(self.seed.ravel()[:batch], return_index=True)[1]
        return np.union1d(firsts, np.flatnonzero(~self.seeded_rows(batch)))


class TopPSeeds(Seeds):
    """The `topp_seed` of `top_p_sampling`, in which -1 is a seed like any other."""

    def are_seeded(self) -> Any:
        return True


def calls_to_rule_out_luck(rows: int, vocab: int) -> int:
    """After so many calls on flat rows, chance cannot have given the expected token each time."""
    return math.ceil(-math.log(_FALSE_ALARMS) / (rows * math.log(vocab))) if vocab > 1 else 0


def check_seeds(
    name: str,
    draw: Callable[[Seeds], Integers],
    seeds: Seeds,
    shape: tuple[int, int],
    *,
    has_offset: bool = True,
) -> None:
    """`draw` gives a token for each of the `[B, V]` flat rows, on which equal draws are no luck."""
    batch, vocab = shape
    seeded = seeds.seeded_rows(batch)
    if vocab < 2 or not seeded.any():
        return
    variants = range(1, calls_to_rule_out_luck(int(seeded.sum()), vocab) + 1)
    first = draw(seeds)[seeded]

    def differs(changed: Seeds) -> bool:
        return not np.array_equal(draw(changed)[seeded], first)

    require(not any(differs(seeds) for _ in variants), f"{name} repeats under the same seed")
    require(any(differs(seeds.other(i)) for i in variants), f"{name} follows its seed")
    if has_offset:
        require(any(differs(seeds.later(i)) for i in variants), f"{name} follows its offset")
    if np.ndim(seeds.seed):
        backwards = draw(map_arrays(lambda values: values[:batch][::-1], seeds))[::-1]
        assert_equal(backwards[seeded], first, f"{name} with its rows' seeds in another order")
