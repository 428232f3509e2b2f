"""What the samplers must return, in float64, for the first rows of a batch."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from .harness import as_torch

CHECKED_ROWS = 24
ROUNDING = 1e-4  # float32 may order probabilities this close either way
FAST_MATH = 1e-3


def _drawn_ids(ids: Any, probs: torch.Tensor) -> torch.Tensor:
    ids = as_torch(ids).reshape(-1, 1).long()
    assert ((ids >= 0) & (ids < probs.shape[1])).all(), "an id is outside the vocabulary"
    return ids[: len(probs)]


def _best(probs: torch.Tensor, top_k: Any) -> tuple[torch.Tensor, torch.Tensor]:
    """Each row's k, and its best k values padded with zeros, sorted only if some row has a k."""
    vocab, top_k = probs.shape[1], torch.as_tensor(top_k, device=probs.device)
    top_k = top_k.where(top_k > 0, vocab)
    best = probs.topk(int(top_k.max().clamp(max=vocab))).values if (top_k < vocab).any() else probs
    return top_k, best * (torch.arange(best.shape[1], device=probs.device) < top_k)


def check_support(
    ids: Any, probs: torch.Tensor, top_k: Any = 0, top_p: Any = 1.0, min_p: Any = 0.0
) -> None:
    """Each filter is a number, or a column with a value for each row of `probs`."""
    probs, columns = probs.double(), torch.arange(probs.shape[1], device=probs.device)
    ids, (top_k, best) = _drawn_ids(ids, probs), _best(probs, top_k)
    least = min_p * probs.amax(1, keepdim=True) * (1 - ROUNDING)
    kept = best * (best >= least)

    drawn = probs.gather(1, ids)
    ahead = (probs > drawn * (1 + ROUNDING)) | ((probs == drawn) & (columns < ids))
    assert (drawn > least).all(), "a token is masked or under min-p"
    assert (ahead.sum(1, keepdim=True) < top_k).all(), "a token is outside the top k"
    share = (probs * ahead).sum(1, keepdim=True) / kept.sum(1, keepdim=True)
    assert (share < top_p + 1e-5).all(), "a token is outside the nucleus"


class PeerSupport:
    """The tokens that a peer may draw: ours, and any that ties with one or is within fast math."""

    def __init__(self, probs: torch.Tensor, top_k: Any = 0, top_p: Any = 1.0) -> None:
        self._probs, self._top_p = probs.double(), top_p
        _, best = _best(self._probs, top_k)
        self._least = best.where(best > 0, 1).amin(1, keepdim=True) * (1 - FAST_MATH)
        self._mass = (self._probs * (self._probs >= self._least)).sum(1, keepdim=True)

    def check(self, ids: Any, joint: bool = False) -> None:
        """FlashInfer's `joint` rule takes top-p of the whole row, not of the top k."""
        drawn = self._probs.gather(1, _drawn_ids(ids, self._probs))
        assert (drawn >= self._least).all(), "a token is outside the top k"
        ahead = (self._probs * (self._probs > drawn * (1 + FAST_MATH))).sum(1, keepdim=True)
        share = ahead if joint else ahead / self._mass
        assert (share < self._top_p + FAST_MATH).all(), "a token is outside the nucleus"


def check_renormalized(out: Any, probs: torch.Tensor, top_k: int, rtol: float) -> None:
    probs = probs[:CHECKED_ROWS]
    kept = probs * (probs >= probs.topk(top_k).values[:, -1:])
    expected = kept / kept.sum(1, keepdim=True)
    torch.testing.assert_close(as_torch(out)[:CHECKED_ROWS], expected, rtol=rtol, atol=0)


def check_peer_logprobs(ids: torch.Tensor, values: torch.Tensor, logits: torch.Tensor) -> None:
    """Each row of `ids` has the drawn token, and then the best ones."""
    logprobs = logits[:CHECKED_ROWS].double().log_softmax(1)
    _drawn_ids(ids, logprobs)
    expected = logprobs.gather(1, ids[:CHECKED_ROWS].long())
    torch.testing.assert_close(expected[:, 1:], logprobs.topk(ids.shape[1] - 1).values)
    torch.testing.assert_close(values[:CHECKED_ROWS].double(), expected, rtol=0, atol=FAST_MATH)


def check_verified(
    ids: Any, drafts: torch.Tensor, logits: torch.Tensor, stop_ids: Sequence[int] = ()
) -> tuple[torch.Tensor, torch.Tensor]:
    """Checks the lengths. Gives the first tokens and their rows' probabilities, for the support."""
    ids = as_torch(ids)
    goes_on = ids[:, :-1] == drafts
    for stop_id in stop_ids:
        goes_on &= drafts != stop_id
    assert (ids[:, 0] >= 0).all() and (goes_on == (ids[:, 1:] >= 0)).all(), "a wrong length"
    emitted = (ids.flatten() >= 0).nonzero()[:CHECKED_ROWS, 0]
    return ids.flatten()[emitted], logits[emitted].double().softmax(1)


def check_raw_logprobs(sampled: Any, logits: torch.Tensor, count: int) -> None:
    logprobs = logits.double().log_softmax(1)
    ids, drawn, top_ids, top = (
        as_torch(output)[: len(logits)]
        for output in (sampled.token_ids, sampled.logprobs, sampled.top_ids, sampled.top_logprobs)
    )
    expected = logprobs.topk(count).values
    torch.testing.assert_close(logprobs.gather(1, top_ids.long()), expected)
    torch.testing.assert_close(top.double(), expected, rtol=1e-5, atol=1e-5)
    torch.testing.assert_close(
        drawn.double(), logprobs.gather(1, ids[:, None])[:, 0], rtol=1e-5, atol=1e-5
    )


def check_nucleus_logprob(sampled: Any, probs: torch.Tensor, top_p: torch.Tensor) -> None:
    ranked = probs.sort(descending=True).values
    mass = (ranked * (ranked.cumsum(1) - ranked < top_p)).sum(1)
    drawn = probs.gather(1, as_torch(sampled.token_ids)[: len(probs), None])[:, 0]
    torch.testing.assert_close(
        as_torch(sampled.logprobs)[: len(probs)].double(), (drawn / mass).log(), rtol=0, atol=1e-4
    )


def penalized(
    logits: torch.Tensor, history: torch.Tensor, prompt_len: int, values: tuple[float, float, float]
) -> torch.Tensor:
    """`history` has no padding, and `values` are repetition, frequency and presence."""
    logits, (repetition, frequency, presence) = logits.double(), values

    def counts(ids: torch.Tensor) -> torch.Tensor:
        return torch.zeros_like(logits).scatter_add_(1, ids, torch.ones_like(ids).double())

    repeated = torch.where(logits < 0, logits * repetition, logits / repetition)
    generated = counts(history[:, prompt_len:])
    logits = torch.where(counts(history) > 0, repeated, logits)
    return logits - frequency * generated - presence * generated.clamp(max=1)
