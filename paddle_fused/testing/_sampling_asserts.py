"""Compares what the samplers keep, draw and report with the references.

An `assert_*` takes results. A `check_*` takes NumPy inputs and runs the op itself.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from . import sampling
from ._calls import OURS, Ops
from ._compare import EPSILON, UNDERFLOW, as_array, assert_between, assert_equal, require
from ._frequencies import assert_drawn_from, assert_kept
from ._sampling_calls import DRAWS, draw, sample, sampling_probs
from .sampling import Floats

# The relative error of a float32 limit: a few roundings, and a sum of fast exponentials.
SLACK = 2e-6

# exp(x) inherits three roundings of x, each up to 87 * 2^-24 before the result underflows.
PROB_RTOL = 2e-5


def nudged(options: dict[str, Any], sign: int) -> dict[str, Any]:
    """The options with top-p and min-p a rounding error wider (+1) or narrower (-1)."""
    min_p = np.asarray(options.get("min_p", 0), float)
    return {
        **options,
        "top_p": nudged_top_p(options.get("top_p", 1), sign),
        "min_p": np.minimum(min_p * (1 - sign * SLACK), 1),
    }


def nudged_top_p(top_p: ArrayLike, sign: int) -> Floats:
    limit = np.asarray(top_p, float)
    return np.where(limit < 1, limit * (1 + sign * SLACK), 1)


def narrow_and_wide(logits: ArrayLike, **options: Any) -> tuple[Floats, Floats]:
    """The reference distributions at either end of what float32 limits allow."""
    narrow, wide = (sampling.sampling_probs(logits, **nudged(options, sign)) for sign in (-1, 1))
    return narrow, wide


def score_error_of(logits: Floats, options: dict[str, Any]) -> float:
    """An edited score has been rounded up to four times before temperature scales it."""
    if options.get("penalties") is None and options.get("logit_bias") is None:
        return 0.0
    temperatures = np.ravel(options.get("temperature", 1.0))
    biases = np.asarray((options.get("logit_bias") or (0, 0))[1])
    largest = sum(abs(terms[np.isfinite(terms)]).max(initial=0) for terms in (logits, biases))
    return 4 * EPSILON * largest / temperatures[temperatures > 0].min(initial=1)


def assert_probs(actual: Any, narrow: Floats, wide: Floats, score_error: float = 0.0) -> None:
    """Only a token on which the two references disagree may be either kept or dropped.

    `score_error` bounds the error of a score after temperature, for edits that are not exact.
    """
    low, high, error = np.minimum(narrow, wide), np.maximum(narrow, wide), PROB_RTOL + score_error
    floor = UNDERFLOW * (high > 0)
    assert_between(actual, low * (1 - error) - floor, high * (1 + error) + floor, "sampling_probs")


def assert_sampled(result: Any, wide: Floats) -> None:
    """The flags and the tokens of one call of `sample` are possible."""
    assert_equal(result.valid, wide.any(axis=1), "the valid flags of sample")
    assert_kept(as_array(result.token_ids)[:, None], wide, "sample")


def assert_logprobs_close(
    actual: Any,
    *ends: ArrayLike,
    roundings: int = 6,
    score_error: float = 0.0,
    what: str = "the logprobs",
) -> None:
    """`actual` is near one reference, or between two.

    The shifted logit is rounded up to `roundings` times, and the log of a sum inherits its SLACK.
    """
    table = np.array(ends, float)
    size = np.where(np.isfinite(table), abs(table), 0)
    error = roundings * EPSILON * size + SLACK + score_error
    assert_between(actual, (table - error).min(axis=0), (table + error).max(axis=0), what)


def as_logs_of_probs(logprobs: Floats) -> Floats:
    """The filtered reference is the log of a float64, which is 0 under about exp(-745)."""
    return np.where(logprobs < -700, -np.inf, logprobs)


def assert_top_reported(outputs: Any, x: Floats, k: int) -> None:
    """`outputs` are those of `top_p_sampling` with `return_top`."""
    require(len(outputs) == 4, "top_p_sampling returns the top tokens")
    values, ids, top_values, top_ids = map(as_array, outputs)
    best = np.argsort(-x, kind="stable")[:, :k]
    assert_equal(values, np.take_along_axis(x, ids, 1), "the values of top_p_sampling")
    assert_equal(top_ids, best, "the top ids of top_p_sampling")
    assert_equal(top_values, np.take_along_axis(x, best, 1), "the top values of top_p_sampling")


def check_probs(
    logits: ArrayLike,
    dtype: str = "float32",
    *,
    score_error: float = 0.0,
    ops: Ops = OURS,
    **options: Any,
) -> tuple[Floats, Floats]:
    """Checks `sampling_probs`, and that `sample` draws from its support.

    Returns the narrow and the wide reference.
    """
    narrow, wide = narrow_and_wide(logits, **options)
    assert_probs(sampling_probs(logits, dtype, ops=ops, **options), narrow, wide, score_error)
    assert_sampled(sample(logits, dtype, ops=ops, seed=2, **options), wide)
    return narrow, wide


def check_draws(
    logits: ArrayLike, count: int = DRAWS, dtype: str = "float32", **options: Any
) -> None:
    """Checks the frequencies of `count` tokens a row. No token may lie on a limit."""
    ids = draw(logits, count, dtype, **options)
    assert_drawn_from(ids, sampling.sampling_probs(logits, **options), "sample")


def check_logprobs(
    logits: ArrayLike,
    stage: str,
    count: int,
    dtype: str = "float32",
    *,
    score_error: float = 0.0,
    ops: Ops = OURS,
    **options: Any,
) -> Any:
    """Checks all four outputs, and that asking for them does not change the token.

    `stage` is the `logprobs_mode`, and `count` the `num_logprobs`. Returns the result of `sample`.
    """
    asked: dict[str, Any] = {"num_logprobs": count, "logprobs_mode": stage}
    plain, result = (
        sample(logits, dtype, ops=ops, seed=4, **more, **options) for more in ({}, asked)
    )
    assert_equal(result[:2], plain[:2], "the tokens of sample with logprobs")

    # Only the filtered stage depends on where a float32 limit falls.
    ends = [
        sampling.sample_logprobs(logits, result.token_ids, **asked, **nudged(options, sign))
        for sign in ([-1, 1] if stage == "filtered" else [0])
    ]
    for name, actual, *expected in zip(result._fields[2:], result[2:], *ends):
        what = f"the {name} of sample"
        if name.endswith("logprobs"):
            if stage == "filtered" and actual is not None:
                actual, *expected = map(as_logs_of_probs, (actual, *expected))
            assert_logprobs_close(actual, *expected, score_error=score_error, what=what)
        else:
            assert_equal(actual, expected[0], what)
    return result
