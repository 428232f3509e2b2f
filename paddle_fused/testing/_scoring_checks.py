"""The check of `token_logprobs`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import paddle
from numpy.typing import ArrayLike

from . import scoring
from ._base import Checks
from ._calls import OURS, Ops, on_device
from ._compare import EPSILON, UNDERFLOW, assert_equal, assert_rounded
from ._report_asserts import assert_entropy_close
from ._sampling_asserts import SLACK, assert_logprobs_close
from .sampling import Floats
from .tensors import round_to, to_tensor


def _gradient_error(logits: Floats, ids: Any, d_outs: list[Floats], options: Any) -> Floats:
    """A probability inherits the error of its logprob, and so does each term that it scales."""
    rows = scoring._Rows(logits, ids, **options)
    sizes = abs(np.where(rows.table > -np.inf, rows.table, 0))
    of_given = np.nansum(abs(d_outs[0]).reshape(rows.ids.shape), axis=1, keepdims=True)
    of_entropy = abs(d_outs[1]).reshape(-1, 1) * (np.log(sizes.shape[1]) + 2 + sizes)
    error = np.exp(rows.table) * (of_given + of_entropy) * (8 * EPSILON * sizes + 2 * SLACK)
    np.add.at(error, (np.arange(len(error))[:, None], rows.columns), 4 * EPSILON * of_given)
    error = (error + UNDERFLOW * (of_given + of_entropy) * (sizes > 0)) / rows.temperature
    padding = logits.shape[-1] - error.shape[1]
    return np.pad(error, [(0, 0), (0, padding)]).reshape(logits.shape)


def check_scores(
    logits: ArrayLike,
    token_ids: ArrayLike,
    dtype: str = "float32",
    *,
    num_top: int = 0,
    gradients: bool = True,
    ops: Ops = OURS,
    **options: Any,
) -> Any:
    """Checks the five outputs, and the gradient. Returns the result."""
    table, ids = round_to(logits, dtype), np.asarray(token_ids)
    x = to_tensor(table, dtype, stop_gradient=not gradients)
    result = ops.token_logprobs(x, on_device(ids), num_top=num_top, **on_device(options))
    logprobs, ranks, entropy, top_ids, top_logprobs = scoring.token_logprobs(
        table, ids, num_top=num_top, **options
    )
    assert_logprobs_close(result.logprobs, logprobs, what="the logprobs of token_logprobs")
    assert_equal(result.ranks, ranks, "the ranks of token_logprobs")
    assert_entropy_close(result.entropy, entropy, what="the entropy of token_logprobs")
    assert_equal(result.top_ids, top_ids, "the top_ids of token_logprobs")
    what = "the top_logprobs of token_logprobs"
    assert_logprobs_close(result.top_logprobs, top_logprobs, what=what)
    if not gradients:
        return result

    random = np.random.default_rng(0)
    d_outs = [round_to(random.standard_normal(out.shape), "float32") for out in (logprobs, entropy)]
    tensors = [to_tensor(d_out) for d_out in d_outs]
    (actual,) = paddle.grad([result.logprobs, result.entropy], x, tensors)
    expected = scoring.token_logprobs_gradient(table, ids, *d_outs, **options)
    error = _gradient_error(table, ids, d_outs, options)
    assert_rounded(actual, expected, dtype, error, "the gradient of token_logprobs")
    return result


class ScoringChecks(Checks):
    def check_token_logprobs(
        self,
        shape: Sequence[int],
        ids_each: int | None = None,
        *,
        dtype: str = "bfloat16",
        spread: float = 3.0,
        **options: Any,
    ) -> None:
        """Checks the logprobs and ranks of likely, unlikely, masked and padding ids, the entropy,
        the best tokens and the gradient.

        `shape` is `[..., V]`. With `ids_each`, `token_ids` has one more axis of that length.
        """
        random, (*rows, width) = self._random(), shape
        vocab = options.get("vocab_size") or width
        logits = spread * random.standard_normal(shape)
        logits[random.random(shape) < 0.01] = -np.inf
        logits[..., vocab:] = 9 * spread  # so that an op which reads the padding fails

        listed = options.get("kept_ids")
        likely = (
            np.argsort(-logits[..., :vocab])[..., :20] if listed is None else np.asarray(listed)
        )
        size = [*rows, ids_each or 1]
        kinds = (
            np.take_along_axis(likely, random.integers(likely.shape[-1], size=size), -1),
            random.integers(vocab, size=size),
            np.full(size, -1),
        )
        ids = np.choose(np.resize([0, 1, 0, 2, 0], size), kinds)
        ids = ids[..., 0] if ids_each is None else ids[..., :ids_each]
        check_scores(logits, ids, dtype, gradients=self.gradients, ops=self._ops, **options)
