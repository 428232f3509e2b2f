"""What the MoE ops and their peers must return.

Indices are checked before they are used, since a wild one would end the process's use of the card.
"""

from __future__ import annotations

from typing import Any

import torch

from .harness import as_torch, spread
from .models import Model

CLOSE_MERITS = 1e-4  # float32 may order groups this close either way


def _within(indices: Any, end: int) -> torch.Tensor:
    indices = as_torch(indices).long()
    assert ((indices >= 0) & (indices < end)).all(), "an index is out of range"
    return indices


def _live_tokens(table: torch.Tensor) -> torch.Tensor:
    return spread((table >= 0).any(1).nonzero()[:, 0])


def check_route(
    outputs: Any,
    logits: torch.Tensor,
    bias: torch.Tensor | None,
    model: Model,
    is_peer: bool = False,
) -> None:
    """A peer may give its choices in any order, and use fast math."""
    weights, ids = as_torch(outputs[0]), _within(outputs[1], model.experts)
    logits = logits.double()
    scores = logits.sigmoid() if model.scoring == "sigmoid" else logits.softmax(1)
    ranks = scores if bias is None else scores + bias
    is_clear = torch.ones_like(ids[:, 0], dtype=torch.bool)
    if model.n_group > 1:
        groups = ranks.view(len(ranks), model.n_group, -1)
        merits = groups.topk(2).values.sum(2, keepdim=True)
        last_in, first_out = merits.topk(model.topk_group + 1, 1).values[:, -2:].split(1, 1)
        ranks = groups.where(merits >= last_in, -torch.inf).flatten(1)
        is_clear = (last_in - first_out).flatten() > CLOSE_MERITS

    assert (ids.sort().values.diff() > 0).all(), "an expert is chosen twice"
    chosen, best = ranks.gather(1, ids), ranks.topk(model.top_k).values
    if is_peer:
        chosen = chosen.sort(descending=True).values
    is_best = (chosen - best)[is_clear].abs() <= (1e-5 if is_peer else 1e-6)
    assert is_best.all(), "the experts are not the best"
    shares = scores.gather(1, ids)
    shares *= model.routed_scale / shares.sum(1, keepdim=True)
    rtol = max(1e-3, torch.finfo(weights.dtype).eps) if is_peer else 1e-5
    torch.testing.assert_close(weights.double(), shares, rtol=rtol, atol=0)


def check_sorted(outputs: Any, ids: torch.Tensor, block: int, in_order: bool) -> None:
    """`outputs` are the choices, each block's expert, and the number of rows."""
    choices, block_experts, num_rows = map(as_torch, outputs)
    ids = ids.flatten()
    rows = int(((ids.bincount() + block - 1) // block).sum()) * block
    assert int(num_rows) == rows, "a wrong number of rows"
    is_live = choices[:rows] < len(ids)
    live = _within(choices[:rows][is_live], len(ids))
    assert torch.equal(live.sort().values, torch.arange(len(ids), device=ids.device))
    experts = block_experts[: rows // block].repeat_interleave(block)[is_live]
    assert torch.equal(ids[live], experts), "a choice is in another expert's block"
    assert not in_order or torch.equal(live, ids.argsort(stable=True))


def check_dispatch(sent: Any, slots: Any, source: torch.Tensor, ids: torch.Tensor) -> None:
    """`sent` and `source` are the rows or their scales."""
    sent, slots, is_live = as_torch(sent).flatten(0, -2), as_torch(slots).view(ids.shape), ids >= 0
    assert torch.equal(slots >= 0, is_live), "the wrong choices have slots"
    used, order = _within(slots[is_live], len(sent)).sort()
    assert (used.diff() > 0).all(), "two choices share a slot"
    assert (ids[is_live][order].diff() >= 0).all(), "the rows are not sorted by expert"
    tokens = _live_tokens(ids)
    is_same = (sent[slots[tokens].long()] == source[tokens, None]).all(2)
    assert is_same[is_live[tokens]].all(), "a row is not its token's"


def check_combine(out: Any, rows: torch.Tensor, slots: torch.Tensor, weights: torch.Tensor) -> None:
    tokens = _live_tokens(slots)
    slots = slots[tokens].long()
    terms = rows[slots].double() * weights[tokens, :, None]
    expected = terms.where(slots[..., None] >= 0, 0).sum(1)
    actual = as_torch(out)[tokens].double()
    torch.testing.assert_close(actual, expected, rtol=2**-8 + 1e-5, atol=1e-5)
