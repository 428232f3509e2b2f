"""Compares the results of `verify` with its reference."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from . import sampling, speculative
from ._compare import as_array, assert_equal, require
from ._frequencies import assert_kept, assert_rates
from ._report_asserts import assert_kept_and_entropy, take_reports
from ._sampling_asserts import as_logs_of_probs, assert_logprobs_close, narrow_and_wide, nudged

_REPORT = {"logprobs": np.nan, "ranks": 0, "top_ids": -1, "top_logprobs": np.nan}  # and its padding


class Expected:
    """What one call of `verify` may give, under any seed. It takes the op's other arguments."""

    def __init__(
        self,
        logits: Any,
        draft_ids: Any,
        *,
        draft_probs: Any = None,
        stop_ids: Any = None,
        max_tokens: Any = None,
        score_error: float = 0.0,
        **options: Any,
    ) -> None:
        self._ends = {"stop_ids": stop_ids, "max_tokens": max_tokens}
        self._asked = take_reports("verify", options)
        self._score_error = score_error
        self._layout = layout = speculative.positions(
            logits, draft_ids, stop_ids=stop_ids, **options
        )
        narrow, wide = (
            speculative.emission_probs(probs, layout.drafts, draft_probs)
            for probs in narrow_and_wide(layout.logits, **layout.options)
        )
        self._probs, self._doubt = (narrow + wide) / 2, abs(wide - narrow).sum(axis=2) / 2

    def assert_possible(self, result: Any) -> None:
        ids, lengths = as_array(result.token_ids), as_array(result.lengths)
        has_token = self._probs.any(axis=2)
        expected = speculative.output_lengths(ids, has_token, self._layout, **self._ends)
        assert_equal(lengths, expected, "the lengths of verify")
        emitted = np.arange(ids.shape[1]) < lengths[:, None]
        require(emitted | (ids == -1), "verify pads its tokens with -1")
        assert_kept(ids[emitted][:, None], self._probs[emitted], "verify")

        # An output ends before a position with no token left, but has reached it.
        ends = speculative.output_lengths(ids, np.ones_like(has_token), self._layout, **self._ends)
        reached = np.arange(ids.shape[1]) < ends[:, None]
        assert_equal(result.valid, (has_token | ~reached).all(axis=1), "the valid flags of verify")
        if "num_logprobs" in self._asked:
            require(result.logprobs is not None, "verify reports logprobs")
            self._assert_logprobs(result, ids.clip(0).ravel(), emitted)
        logits, options = self._layout[:2]
        error = self._score_error
        assert_kept_and_entropy("verify", result, logits, self._asked, options, error, emitted)

    def assert_rates(self, results: Sequence[Any], pooled: Any = slice(None)) -> None:
        """The tokens of independent calls, at each position as often as it was reached.

        The first tokens are tested for the `pooled` requests, whose draws must be independent.
        """
        ids = np.stack([as_array(result.token_ids) for result in results], axis=2)
        live = np.intersect1d(np.flatnonzero(ids[:, 0, 0] >= 0), np.arange(len(ids))[pooled])
        name = "verify, at the first position,"
        assert_rates(ids[live, 0], self._probs[live, 0], name, doubt=self._doubt[live, 0])
        for request, position in np.argwhere((ids[:, 1:] >= 0).any(axis=2)) + [0, 1]:
            tokens = ids[request, position]
            assert_rates(
                tokens[None, tokens >= 0],
                self._probs[None, request, position],
                f"verify, at position {position} of request {request},",
                doubt=self._doubt[request, position],
                false_alarms=1e-9 / self._doubt.size,
            )

    def _assert_logprobs(self, result: Any, ids: Any, emitted: Any) -> None:
        layout, mode = self._layout, self._asked.get("logprobs_mode", "raw")
        asked = {"num_logprobs": self._asked["num_logprobs"], "logprobs_mode": mode}
        filtered = mode == "filtered"
        ends = [
            sampling.sample_logprobs(layout.logits, ids, **asked, **nudged(layout.options, sign))
            for sign in ([-1, 1] if filtered else [0])
        ]
        for (name, padding), *tables in zip(_REPORT.items(), *ends):
            actual, what = as_array(getattr(result, name)), f"the {name} of verify"
            assert_equal(actual[~emitted], np.full_like(actual[~emitted], padding), what)
            expected = [table[emitted.ravel()] for table in tables]
            if name.endswith("logprobs"):
                if filtered:
                    actual, *expected = map(as_logs_of_probs, (actual, *expected))
                error = self._score_error
                assert_logprobs_close(actual[emitted], *expected, score_error=error, what=what)
            else:
                assert_equal(actual[emitted], expected[0], what)
