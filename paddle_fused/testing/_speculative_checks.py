"""The check of `verify`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

import paddle_fused

from ._calls import on_device
from ._compare import assert_equal
from ._sampling_checks import _score_error
from ._seeded import Seeded
from ._speculative_asserts import Expected
from .tensors import round_to, to_numpy, to_tensor


class SpeculativeChecks(Seeded):
    def check_verify(
        self,
        shape: Sequence[int],
        *,
        dtype: str = "bfloat16",
        spread: float = 6.0,
        draws: int = 1000,
        with_draft_probs: bool = False,
        row_counts: Sequence[int] | None = None,
        **options: Any,
    ) -> None:
        """Checks where each output ends, what it reports, and the frequencies of its tokens.

        `shape` is `[B, n + 1, V]`, and the requests share `draws` outputs. The drafter sees the
        logits with noise. With `row_counts`, each request has so many rows, and they are packed.
        """
        random = self._random()
        logits = round_to(spread * random.standard_normal(shape), dtype)
        guesses = logits[:, :-1] + random.standard_normal(logits[:, :-1].shape)
        drafts = (guesses + random.gumbel(size=guesses.shape)).argmax(axis=2)
        if row_counts is not None:
            logits = logits[np.arange(shape[1]) < np.reshape(row_counts, (-1, 1))]
            options["row_starts"] = np.cumsum([0, *row_counts])
        given = on_device(options)
        if with_draft_probs:
            weights = np.exp(guesses - guesses.max(axis=2, keepdims=True))
            options["draft_probs"] = round_to(weights / weights.sum(axis=2, keepdims=True), dtype)
            given["draft_probs"] = to_tensor(options["draft_probs"], dtype)

        expected = Expected(logits, drafts, score_error=_score_error(logits, options), **options)
        inputs = to_tensor(logits, dtype), on_device(drafts)

        def step(index: int) -> Any:
            return paddle_fused.verify(*inputs, seed=self.seed, offset=index * shape[1], **given)

        results = [step(index) for index in range(max(-(-draws // shape[0]), 1))]
        for result in results[:3]:
            expected.assert_possible(result)
        repeated = to_numpy(results[0].token_ids)
        assert_equal(step(0).token_ids, repeated, "verify under the same seed")
        expected.assert_rates(results)
