"""Tokens that a router gets wrong if it ignores one option. A small batch may hold none."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from . import moe
from .moe import Floats

# The options that may change only a few tokens' choices, and what a router that ignores each has.
_IGNORED: dict[str, dict[str, Any]] = {
    "scoring": {"scoring": "softmax"},
    "bias": {"bias": None},
    "n_group and topk_group": {"n_group": 1, "topk_group": 1},
    "topk_group": {"topk_group": 1},
    "group_score": {"group_score": "top2_sum"},
}

_NUDGE = 1e-4  # well over the error of a float32 logit or score
_NUM_NUDGES = 8


def _choices(logits: Floats, top_k: int, options: dict[str, Any]) -> Any:
    rules = {name: options[name] for name in options if name not in ("expert_ids", "token_mask")}
    return np.sort(moe.route(logits, top_k, **rules)[1])


def are_firm(logits: Floats, top_k: int, options: dict[str, Any]) -> NDArray[np.bool_]:
    """The tokens whose experts stay the same when their logits move a little."""
    chosen, random = _choices(logits, top_k, options), np.random.default_rng(0)
    firm = np.ones(len(logits), bool)
    for _ in range(_NUM_NUDGES):
        nudge = _NUDGE * random.standard_normal(logits.shape)
        for sign in (-1, 1):
            firm &= (_choices(logits + sign * nudge, top_k, options) == chosen).all(axis=1)
    return firm


def telling_tokens(
    logits: Floats, top_k: int, options: dict[str, Any]
) -> Iterator[tuple[str, int]]:
    """Each option of `route` that changes the experts of one of these tokens, with that token."""
    for name, ignored in _IGNORED.items():
        if all(np.array_equal(options.get(key, value), value) for key, value in ignored.items()):
            continue
        right, wrong = (_choices(logits, top_k, {**options, **more}) for more in ({}, ignored))
        tokens = np.flatnonzero((right != wrong).any(axis=1))[:16]
        for token in tokens[are_firm(logits[tokens], top_k, options)][:1]:
            yield name, int(token)
