"""Compares entropies and kept sets with the references."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from . import sampling
from ._calls import OURS, Ops
from ._compare import as_array, assert_between, assert_equal, require
from ._sampling_asserts import SLACK, assert_logprobs_close, nudged
from ._sampling_calls import sample

# What `sample` and `verify` take to report more than their tokens.
REPORT_OPTIONS = "num_logprobs", "logprobs_mode", "max_kept", "return_entropy"


def take_reports(check: str, options: dict[str, Any]) -> dict[str, Any]:
    """Removes those from the options of a check, and returns the ones that ask for something."""
    given = {name: options.pop(name, None) for name in REPORT_OPTIONS}
    asked = {
        name: value for name, value in given.items() if value is not None and value is not False
    }
    if not asked.keys() & {"num_logprobs", "return_entropy"}:
        if asked.pop("logprobs_mode", "raw") != "raw":
            raise ValueError(f"{check}: logprobs_mode needs num_logprobs or return_entropy")
    return asked


def assert_entropy_close(
    actual: Any, *ends: ArrayLike, score_error: float = 0.0, what: str
) -> None:
    """An entropy is a mean of logprobs. An error in the scores also moves the weights of that mean,
    which counts as much as the logprobs' spread."""
    table = np.array(ends, float)
    error = (SLACK + 2 * score_error) * (2 + table)
    assert_between(actual, (table - error).min(axis=0), (table + error).max(axis=0), what)


def assert_kept_and_entropy(
    name: str,
    result: Any,
    logits: ArrayLike,
    asked: dict[str, Any],
    options: dict[str, Any],
    score_error: float = 0.0,
    emitted: Any = None,
) -> None:
    """`options` are those of `sampling_probs`. For `verify`, `emitted` says which positions have a
    token, and `logits` has a row for every position."""

    def reported(field: str, padding: float) -> Any:
        require(getattr(result, field) is not None, f"{name} reports {field}")
        values = as_array(getattr(result, field))
        if emitted is None:
            return values
        unused = values[~emitted]
        assert_equal(unused, np.full_like(unused, padding), f"the padding of {field}")
        return values[emitted]

    rows = slice(None) if emitted is None else emitted.ravel()
    if asked.get("return_entropy"):
        mode = asked.get("logprobs_mode", "raw")
        ends = [
            sampling.sample_entropy(logits, logprobs_mode=mode, **nudged(options, sign))[rows]
            for sign in ([-1, 1] if mode == "filtered" else [0])
        ]
        what = f"the entropy of {name}"
        assert_entropy_close(reported("entropy", np.nan), *ends, score_error=score_error, what=what)
    if "max_kept" not in asked:
        return

    narrow, wide = (
        [
            part[rows]
            for part in sampling.kept_sets(logits, asked["max_kept"], **nudged(options, sign))
        ]
        for sign in (-1, 1)
    )
    ids, counts = reported("kept_ids", -1), reported("kept_counts", 0)
    assert_between(counts, narrow[1], wide[1], f"the kept_counts of {name}")
    listed = np.arange(asked["max_kept"]) < counts[:, None]
    assert_equal(ids, np.where(listed, wide[0], -1), f"the kept_ids of {name}")
    log_mass, what = reported("kept_log_mass", np.nan), f"the kept_log_mass of {name}"
    assert_logprobs_close(log_mass, narrow[2], wide[2], score_error=2 * score_error, what=what)

    is_whole = (0 < counts) & (counts <= asked["max_kept"])
    holds_token = (ids == reported("token_ids", -1)[:, None]).any(axis=1)
    require(holds_token | ~is_whole, f"the kept_ids of {name} hold its token")


def check_kept_and_entropy(
    logits: ArrayLike,
    asked: dict[str, Any],
    dtype: str = "float32",
    *,
    score_error: float = 0.0,
    ops: Ops = OURS,
    **options: Any,
) -> Any:
    """Checks those, and that asking for them does not change the token. Returns the result."""
    if asked.get("num_logprobs"):
        asked = {**asked, "num_logprobs": 1}  # a probe's row may be short
    plain, result = (
        sample(logits, dtype, ops=ops, seed=4, **more, **options) for more in ({}, asked)
    )
    assert_equal(result[:2], plain[:2], "the tokens of sample with reports")
    assert_kept_and_entropy("sample", result, logits, asked, options, score_error)
    return result
