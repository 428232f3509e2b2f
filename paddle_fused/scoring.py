"""Scores given tokens, for training and for prompts, without a table of logprobs."""

from __future__ import annotations

from typing import NamedTuple

from paddle import Tensor

from ._paddle import run
from .sampling import Real

__all__ = ["Scored", "token_logprobs"]


class Scored(NamedTuple):
    """The result of `token_logprobs`. `logprobs` and `entropy` have gradients.

    Attributes:
        logprobs: float32, shaped as `token_ids`.
        ranks: int64, shaped as `token_ids`: how many tokens score at least as high.
        entropy: `[...]` float32, in nats.
        top_ids, top_logprobs: `[..., num_top]`, best first.
    """

    logprobs: Tensor
    ranks: Tensor
    entropy: Tensor
    top_ids: Tensor
    top_logprobs: Tensor


def token_logprobs(
    logits: Tensor,
    token_ids: Tensor,
    *,
    temperature: Real = 1.0,
    vocab_size: int | None = None,
    kept_ids: Tensor | None = None,
    num_top: int = 0,
) -> Scored:
    """The logprobs of `token_ids` under the softmax of `logits`, `[..., V]`, which it reads once.

    Without `kept_ids`, all its results have the bits that `sample` reports as "processed". NaN and
    +inf are read as they are there. A row's results never depend on the other rows. Neither pass
    makes a table of the logits' size, but a view such as `logits[:, :-1]` is copied first, so shift
    the ids instead.

    Args:
        token_ids: `[...]` or `[..., n]`. A negative id, such as -1 or -100, is padding, with a
            logprob of 0. An id past the vocabulary has -inf. Both have a rank of 0. A masked token
            has -inf and the last rank. No logprob of -inf has a gradient.
        temperature: 0 counts as 1, as for a greedy row of `sample`. A tensor has a value for each
            row, or for each index of the first axes, such as each sequence. It has no gradient.
        vocab_size: columns from here on are padding, with a gradient of 0.
        kept_ids: `[..., m]`, in any order and padded with -1. All other tokens count as masked, and
            are never read. `top_ids` is then padded with -1.
        num_top: also report this many best tokens.

    >>> logits = paddle.to_tensor([[2.0, 1.0, 0.0, 3.0]])
    >>> scored = token_logprobs(logits, paddle.to_tensor([1]), kept_ids=paddle.to_tensor([[0, 1]]))
    >>> round(scored.logprobs.item(), 5), scored.ranks.item()
    (-1.31326, 2)
    """
    arguments = {
        "logits": logits,
        "token_ids": token_ids,
        "temperature": temperature,
        "vocab_size": vocab_size,
        "kept_ids": kept_ids,
        "num_top": num_top,
    }
    return Scored(*run("token_logprobs", arguments, ("temperature",))[:5])
