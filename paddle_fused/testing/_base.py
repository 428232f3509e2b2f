"""The base of the mixins that make up `OpChecks`."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ._calls import Ops


class Checks:
    seed = 0
    implementations: Mapping[str, Callable[..., Any]] = {}
    gradients = True

    @property
    def _ops(self) -> Ops:
        return Ops(self.implementations)

    def _random(self) -> np.random.Generator:
        return np.random.default_rng(self.seed)
