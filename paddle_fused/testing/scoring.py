"""What `token_logprobs` means, from whole tables in float64.

The arguments are those of the op, with NumPy arrays in place of tensors.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from .sampling import Floats, Integers, _entropy, _log_softmax, _scores

__all__ = ["token_logprobs", "token_logprobs_gradient"]


class _Rows:
    """A call with its leading axes flattened."""

    def __init__(
        self,
        logits: ArrayLike,
        token_ids: ArrayLike,
        temperature: ArrayLike = 1.0,
        vocab_size: int | None = None,
        kept_ids: ArrayLike | None = None,
    ) -> None:
        *self.shape, width = np.shape(logits)
        count = int(np.prod(self.shape))

        def by_row(values: ArrayLike) -> Any:
            array = np.asarray(values)
            return array.reshape(count, array.shape[-1] if array.ndim > len(self.shape) else 1)

        self.scores = _scores(np.reshape(logits, (count, width)), vocab_size=vocab_size)
        vocab = self.scores.shape[1]
        self.is_kept = np.ones(self.scores.shape, bool)
        if kept_ids is not None:
            for row, ids in zip(self.is_kept, by_row(kept_ids)):
                row[:] = np.isin(np.arange(vocab), ids)
        self.scores[~self.is_kept] = -np.inf

        given = np.ravel(temperature)
        given = given.repeat(count // max(len(given), 1))[:, None]
        self.temperature = np.where(given > 0, given, 1)
        self.table = _log_softmax(self.scores / self.temperature)

        self.ids = by_row(token_ids)
        self.is_token = (0 <= self.ids) & (self.ids < vocab)
        self.columns = self.ids.clip(0, vocab - 1)
        own = np.take_along_axis(self.table, self.columns, 1)
        self.logprobs = np.where(self.is_token, own, np.where(self.ids < 0, 0, -np.inf))


def token_logprobs(
    logits: ArrayLike, token_ids: ArrayLike, *, num_top: int = 0, **options: Any
) -> tuple[Floats, Integers, Floats, Integers, Floats]:
    """The `logprobs`, `ranks`, `entropy`, `top_ids` and `top_logprobs`."""
    rows = _Rows(logits, token_ids, **options)
    ranks = np.zeros(rows.ids.shape, np.int64)
    for row, (scores, columns) in enumerate(zip(rows.scores, rows.columns)):
        ranks[row] = len(scores) - np.searchsorted(np.sort(scores), scores[columns])

    best = np.lexsort((~rows.is_kept, -rows.scores))[:, :num_top]
    top_ids = np.where(np.take_along_axis(rows.is_kept, best, 1), best, -1)
    return (
        rows.logprobs.reshape(np.shape(token_ids)),
        (ranks * rows.is_token).reshape(np.shape(token_ids)),
        _entropy(rows.table).reshape(rows.shape),
        top_ids.reshape(*rows.shape, num_top),
        np.take_along_axis(rows.table, best, 1).reshape(*rows.shape, num_top),
    )


def token_logprobs_gradient(
    logits: ArrayLike,
    token_ids: ArrayLike,
    d_logprobs: ArrayLike,
    d_entropy: ArrayLike,
    **options: Any,
) -> Floats:
    """The gradient of the logits, for those of `logprobs` and of `entropy`."""
    rows = _Rows(logits, token_ids, **options)
    probs = np.exp(rows.table)

    # First for the table of logprobs, and then back through the log-softmax.
    d_table = -np.reshape(d_entropy, (-1, 1)) * probs * (1 + np.where(probs > 0, rows.table, 0))
    has_gradient = rows.is_token & (rows.logprobs > -np.inf)
    d_given = np.where(has_gradient, np.reshape(d_logprobs, rows.ids.shape), 0)
    np.add.at(d_table, (np.arange(len(probs))[:, None], rows.columns), d_given)
    d_scores = (d_table - probs * d_table.sum(axis=1, keepdims=True)) / rows.temperature

    padding = np.shape(logits)[-1] - probs.shape[1]
    return np.pad(d_scores, [(0, 0), (0, padding)]).reshape(np.shape(logits))
