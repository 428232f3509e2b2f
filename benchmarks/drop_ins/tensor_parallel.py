"""The drop-ins around the GEMMs of FastDeploy's CUTLASS layer, when a rank has every expert."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

from .. import moe_peers
from ..harness import Case, Deferred, Shared, as_torch
from ..models import MODELS, Model
from .checks import check_sum, sample_of
from .inputs import Routing, bfloat16_sets
from .race import NEAR_STREAM, TOKENS, by_tokens, every_size, race, some_sizes
from .routing import Router


def dispatch_case(table: str, name: str, model: Model, tokens: int) -> Case:
    """A model with sigmoids has routed already, and passes scores that are zero elsewhere."""
    router, size = Router(model, tokens), 2 * tokens * model.hidden
    xs, is_routed = bfloat16_sets(size, tokens, model.hidden), model.scoring == "sigmoid"
    gating, bias = router.xs[0], router.bias
    if is_routed:
        scores, best = router.scores(), router.ids()
        gating = Shared(torch.zeros_like(scores).scatter_(1, best, scores.gather(1, best)))
        bias = None

    def arguments(i: int) -> Any:
        return xs[i].paddle, gating.paddle, bias, None, model.top_k, False, "w16a16", is_routed

    def check(outputs: Any) -> None:
        rows, ends, row_map, weights, ids = map(as_torch, outputs[:5])
        router.check(ids, weights, renormalized=False)
        assert torch.equal(ends, ids.flatten().bincount(minlength=model.experts).cumsum(0))
        slots, some = row_map.T.long().contiguous(), sample_of(tokens)
        assert torch.equal(slots.flatten().sort().values, torch.arange(len(rows), device="cuda"))
        assert torch.equal(torch.bucketize(slots, ends, right=True), ids.long())
        assert (rows[slots[some]] == xs[0].torch[some, None]).all()

    return race(table, name, arguments, check, size + router.size, model.top_k * size, NEAR_STREAM)


def reduce_case(table: str, name: str, model: Model, tokens: int) -> Case:
    """The weights sum to 1, so that the peers that do not normalise them give the same."""
    routing, size = Routing(model, tokens), 2 * tokens * model.hidden
    ys = bfloat16_sets(model.top_k * size, routing.rows, model.hidden)
    slots = routing.slots(routing.counts)
    tables = [Shared(values).paddle for values in (routing.weights, slots.T, routing.ids.int())]

    def arguments(i: int) -> Any:
        return ys[i].paddle, *tables, None, model.scoring == "softmax", 1.0

    def check(out: Any) -> None:
        check_sum(out, ys[0].torch, slots, routing.weights)

    case = race(table, name, arguments, check, model.top_k * size, size, NEAR_STREAM)
    case.peers |= moe_peers.combine(ys, slots, routing.ids, routing.weights)
    return case


def cases() -> Iterator[Deferred]:
    yield from by_tokens(dispatch_case, "moe_expert_dispatch", some_sizes(MODELS))
    yield from by_tokens(reduce_case, "moe_expert_reduce", every_size(MODELS, (*TOKENS, 16_384)))
