"""The base of the mixins that make up `OpChecks`."""

from __future__ import annotations

import numpy as np


class Seeded:
    seed = 0

    def _random(self) -> np.random.Generator:
        return np.random.default_rng(self.seed)
