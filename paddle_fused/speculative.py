"""Verifies the drafts of speculative decoding, from logits to accepted tokens."""

from __future__ import annotations

from typing import Any, NamedTuple

from paddle import Tensor

from ._paddle import nonce
from .sampling import (
    Integer,
    LogprobsMode,
    Penalties,
    Real,
    TopPMode,
    _add_edits,
    _run_with_reports,
)

__all__ = ["Verified", "verify"]


class Verified(NamedTuple):
    """The result of `verify`. Those after `valid` are None unless they were asked for.

    Attributes:
        token_ids: `[B, n + 1]` int64: the accepted drafts and one more token, padded with -1.
        lengths: `[B]` int64: how many tokens each request emits.
        valid: `[B]` bool; False where the output ended since the next position had no token left.
        logprobs, ranks: `[B, n + 1]`, as in `Sampled`; padded with NaN and with 0.
        top_ids, top_logprobs: `[B, n + 1, num_logprobs]`; padded with -1 and with NaN.
        kept_ids: `[B, n + 1, max_kept]`, as in `Sampled`; padded with -1.
        kept_counts, kept_log_mass, entropy: `[B, n + 1]`; padded with 0, NaN and NaN.
    """

    token_ids: Tensor
    lengths: Tensor
    valid: Tensor
    logprobs: Tensor | None = None
    ranks: Tensor | None = None
    top_ids: Tensor | None = None
    top_logprobs: Tensor | None = None
    kept_ids: Tensor | None = None
    kept_counts: Tensor | None = None
    kept_log_mass: Tensor | None = None
    entropy: Tensor | None = None


def verify(
    logits: Tensor,
    draft_ids: Tensor,
    *,
    row_starts: Tensor | None = None,
    draft_probs: Tensor | None = None,
    stop_ids: Tensor | None = None,
    max_tokens: Integer | None = None,
    penalize_prompt: bool = True,
    penalize_drafts: bool = True,
    temperature: Real = 1.0,
    top_k: Integer = 0,
    top_p: Real = 1.0,
    min_p: Real = 0.0,
    top_p_mode: TopPMode = "non-truncated",
    absolute_top_p: bool = False,
    seed: Integer | None = None,
    offset: Integer | None = None,
    penalties: Penalties | None = None,
    logit_bias: tuple[Tensor, Tensor] | None = None,
    banned_ids: Tensor | None = None,
    banned_lens: Integer | None = None,
    token_bitmask: Tensor | None = None,
    vocab_size: int | None = None,
    num_logprobs: int | None = None,
    logprobs_mode: LogprobsMode = "raw",
    max_kept: int | None = None,
    return_entropy: bool = False,
    group: Any = None,
) -> Verified:
    """Accepts a prefix of each request's drafts, and adds one token.

    Each emitted token follows the distribution of `sample`. Pass the history as it was before the
    step: position j sees the first j drafts after it. For the two rules of acceptance, see
    docs/sampling.md#speculative-decoding.

    Args:
        logits: `[B, n + 1, V]`, or `[rows, V]` with `row_starts`. A request's row j follows its
            first j drafts.
        draft_ids: `[B, n]`, with n up to 255. A request's drafts end at the first -1, or where its
            rows do.
        row_starts: `[B + 1]`. A request with no rows is idle, and has length 0. Rows past the last
            start are ignored.
        draft_probs: `[B, n, V]`: the distributions that the drafts were drawn from, after the
            drafter's temperature and filters, as `sampling_probs` gives them.
        stop_ids: `[N, L]` padded with -1, or `[L]` for all; a column raises. The output ends after
            the first. `min_new_tokens` holds them back, as it does `eos_ids`.
        max_tokens: the most that a request may emit; a number, or a tensor `[N]` or `[N, 1]`.
        penalize_prompt, penalize_drafts: False hides these from the penalties, as FastDeploy's
            speculative step does. Drafts always count towards `min_new_tokens`.
        token_bitmask: by row, since a grammar moves with each draft: `[rows, words]`, or
            `[B, n + 1, words]` beside such logits.

    The other options are those of `sample`, by request. Reports describe the target model, for a
    redrawn token too.

    >>> logits = paddle.to_tensor([[[0.0, 9.0, 0.0], [0.0, 0.0, 9.0], [9.0, 0.0, 0.0]]])
    >>> result = verify(logits, paddle.to_tensor([[1, 0]]), temperature=0.0)
    >>> result.token_ids.tolist(), result.lengths.tolist()
    ([[1, 2, -1]], [2])
    >>> packed, starts = logits[0], paddle.to_tensor([0, 0, 3])
    >>> drafts = paddle.to_tensor([[-1, -1], [1, 2]])
    >>> verify(packed, drafts, row_starts=starts, top_k=1).token_ids.tolist()
    [[-1, -1, -1], [1, 2, 0]]
    """
    arguments = {
        "logits": logits,
        "draft_ids": draft_ids,
        "row_starts": row_starts,
        "draft_probs": draft_probs,
        "stop_ids": stop_ids,
        "max_tokens": max_tokens,
        "penalize_prompt": penalize_prompt,
        "penalize_drafts": penalize_drafts,
        "temperature": temperature,
        "top_k": top_k,
        "top_p": top_p,
        "min_p": min_p,
        "top_p_mode": top_p_mode,
        "absolute_top_p": absolute_top_p,
        "seed": seed,
        "offset": offset,
        "banned_ids": banned_ids,
        "banned_lens": banned_lens,
        "token_bitmask": token_bitmask,
        "vocab_size": vocab_size,
        "num_logprobs": num_logprobs,
        "logprobs_mode": logprobs_mode,
        "nonce": nonce(seed),
    }
    _add_edits("verify", arguments, penalties, logit_bias)
    return Verified(*_run_with_reports("verify", arguments, 3, max_kept, return_entropy, group))
