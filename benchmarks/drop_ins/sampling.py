"""The drop-ins that pass over rows of logits or probabilities."""

from __future__ import annotations

from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import torch

from ..harness import Case, Deferred, Shared, as_torch, defer
from ..logit_sets import logit_sets, size_of
from ..sampling_checks import CHECKED_ROWS, penalized
from ..server import BATCHES
from ..stand_in import TEMPERATURE, TOP_P
from .inputs import uniform
from .race import distinct, race, some_sizes

TOP_K, MIN_P, SEED = 20, 0.05, 1000
CANDIDATES = 5  # FastDeploy's default
PENALTIES = 1.1, 0.1, 0.1  # repetition, frequency and presence
HISTORY_WIDTH, PROMPT, GENERATED = 8192, 1024, 1024
SPECULATIVE_ROWS = 2  # of a request with one draft


def _each(batch: int, value: float) -> Any:
    return Shared(torch.full((batch, 1), value, device="cuda")).paddle


@lru_cache(maxsize=1)
def _probability_sets(batch: int, vocab: int) -> list[Shared]:
    logits = logit_sets("real", batch, torch.float32, vocab)
    return [Shared((x.torch / TEMPERATURE).softmax(1)) for x in logits]


def rejection_case(table: str, name: str, batch: int, vocab: int, top_k: int = 0) -> Case:
    xs = _probability_sets(batch, vocab)
    rest = _each(batch, TOP_P), _each(batch, top_k) if top_k else None, SEED

    def check(outputs: Any) -> None:
        ids, probs = as_torch(outputs), xs[0].torch
        assert ((ids >= 0) & (ids < vocab)).all(), "an id is outside the vocabulary"
        is_ahead = probs > probs.gather(1, ids)  # this rule keeps every tie
        assert ((probs * is_ahead).sum(1) < TOP_P + 1e-4).all(), "a token is outside the nucleus"
        assert (is_ahead.sum(1) < (top_k or vocab)).all(), "a token is outside the top k"

    return race(table, name, lambda i: (xs[i].paddle, *rest), check, size_of(xs), 0)


def filter_case(table: str, name: str, batch: int, vocab: int, by_top_k: bool) -> Case:
    xs, option = _probability_sets(batch, vocab), _each(batch, TOP_K if by_top_k else MIN_P)

    def check(out: Any) -> None:
        probs = xs[0].torch[:CHECKED_ROWS]
        best = probs.topk(TOP_K).values
        kept = probs * (probs >= (best[:, -1:] if by_top_k else MIN_P * best[:, :1]))
        expected = kept / kept.sum(1, keepdim=True) if by_top_k else kept
        torch.testing.assert_close(as_torch(out)[:CHECKED_ROWS], expected, rtol=1e-4, atol=0)

    return race(table, name, lambda i: (xs[i].paddle, option), check, size_of(xs), size_of(xs))


def candidates_case(table: str, name: str, batch: int, vocab: int) -> Case:
    xs, requests = _probability_sets(batch, vocab), torch.arange(batch, dtype=torch.int32)
    rest = _each(batch, TOP_P), Shared(requests).paddle, CANDIDATES, HISTORY_WIDTH

    def check(outputs: Any) -> None:
        scores, ids, lengths = (as_torch(output)[:CHECKED_ROWS] for output in outputs)
        probs = xs[0].torch[:CHECKED_ROWS]
        best = probs.topk(CANDIDATES).values
        sums = best.cumsum(1)
        is_kept = sums - best < TOP_P
        assert torch.equal(lengths.long(), is_kept.sum(1) * (sums[:, -1] >= TOP_P))
        assert ((ids >= 0) & (ids < vocab)).all(), "an id is outside the vocabulary"
        assert torch.equal(scores[is_kept], best[is_kept])
        assert torch.equal(probs.gather(1, ids)[is_kept], best[is_kept])

    return race(table, name, lambda i: (xs[i].paddle, *rest), check, size_of(xs), 0)


def penalty_case(table: str, name: str, batch: int, vocab: int, speculative: bool) -> Case:
    """`batch` counts rows. As in a server, each ban list has room for every token, and is empty."""
    width = min(batch, SPECULATIVE_ROWS) if speculative else 1
    originals, requests = logit_sets("real", batch, torch.float32, vocab), batch // width
    xs = [Shared(x.torch) for x in originals]

    history = torch.full((requests, HISTORY_WIDTH), -1, device="cuda")
    history[:, : PROMPT + GENERATED] = (vocab ** uniform(requests, PROMPT + GENERATED)).long() - 1
    token_ids, prompt_lens = Shared(history).paddle, _each(requests, PROMPT)
    edits = (
        *(_each(requests, value) for value in (*PENALTIES, TEMPERATURE)),
        Shared(torch.full((requests, vocab), -1, device="cuda")).paddle,
        Shared(torch.full([requests], 1)).paddle,
    )
    eos_hold = _each(requests, GENERATED), _each(requests, 1), Shared(torch.tensor([[2]])).paddle
    row_map = torch.arange(batch) // width
    layout = torch.full([requests], width), row_map, width * torch.arange(requests + 1)
    packing = *(Shared(values.int()).paddle for values in layout), HISTORY_WIDTH

    def arguments(i: int) -> Any:
        if speculative:
            return token_ids, prompt_lens, xs[i].paddle, *edits, *eos_hold, *packing
        return token_ids, xs[i].paddle, *edits, prompt_lens, *eos_hold

    def check(outputs: Any) -> None:
        torch.cuda.synchronize()
        first = PROMPT if speculative else 0  # that form spares the prompt
        ids = history[row_map[:CHECKED_ROWS], first : PROMPT + GENERATED]
        edited = penalized(originals[0].torch[:CHECKED_ROWS], ids, PROMPT - first, PENALTIES)
        actual = xs[0].torch[:CHECKED_ROWS].double()
        torch.testing.assert_close(actual, edited / TEMPERATURE, rtol=1e-5, atol=1e-5)

    def restore() -> None:
        for x, original in zip(xs, originals):
            x.torch.copy_(original.torch)
        torch.cuda.synchronize()

    case = race(table, name, arguments, check, size_of(xs), size_of(xs))
    case.restore = restore
    return case


def cases() -> Iterator[Deferred]:
    # The ops come innermost, so that they share their rows.
    for model, batch in some_sizes(distinct("vocab"), BATCHES):
        shape = f"{model.name}, batch {batch}", batch, model.vocab
        yield defer(rejection_case, "rejection_top_p_sampling", *shape)
        yield defer(rejection_case, "rejection_top_p_sampling, with top-k", *shape, TOP_K)
        yield defer(filter_case, "top_k_renorm_probs, beside FastDeploy", *shape, True)
        yield defer(filter_case, "min_p_sampling", *shape, False)
        yield defer(candidates_case, "top_p_candidates", *shape)
        yield defer(penalty_case, "get_token_penalty_multi_scores", *shape, False)
        yield defer(penalty_case, "speculate_get_token_penalty_multi_scores", *shape, True)
