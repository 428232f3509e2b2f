"""What the samplers must return, in float64, for the first rows of a batch."""

from __future__ import annotations

from typing import Any

import torch

from .harness import as_torch

CHECKED_ROWS = 24
ROUNDING = 1e-4  # float32 may order probabilities this close either way


def check_support(
    ids: Any, probs: torch.Tensor, top_k: Any = 0, top_p: Any = 1.0, min_p: Any = 0.0
) -> None:
    """Each filter is a number, or a column with a value for each row of `probs`."""
    probs, vocab = probs.double(), probs.shape[1]
    ids = as_torch(ids).view(-1, 1)
    assert ((ids >= 0) & (ids < vocab)).all(), "an id is outside the vocabulary"
    ids, columns = ids[: len(probs)], torch.arange(vocab, device=probs.device)
    top_k = torch.as_tensor(top_k, device=probs.device)
    top_k = top_k.where(top_k > 0, vocab)

    best = probs.topk(int(top_k.max().clamp(max=vocab))).values if (top_k < vocab).any() else probs
    least = min_p * probs.amax(1, keepdim=True) * (1 - ROUNDING)
    kept = best * ((best >= least) & (columns[: best.shape[1]] < top_k))

    drawn = probs.gather(1, ids)
    ahead = (probs > drawn * (1 + ROUNDING)) | ((probs == drawn) & (columns < ids))
    assert (drawn > least).all(), "a token is masked or under min-p"
    assert (ahead.sum(1, keepdim=True) < top_k).all(), "a token is outside the top k"
    share = (probs * ahead).sum(1, keepdim=True) / kept.sum(1, keepdim=True)
    assert (share < top_p + 1e-5).all(), "a token is outside the nucleus"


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
