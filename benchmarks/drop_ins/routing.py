"""The drop-ins that choose experts, and that count or sort the choices."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

from ..harness import Case, Deferred, Shared, as_torch, normal_sets, num_sets
from ..models import MODELS, Model
from .inputs import Routing, round_up, uniform
from .race import by_tokens, distinct, every_size, race, some_sizes

NEAR_TIES = 0.001  # the share of tokens for which float32 may choose otherwise
TRITON_BLOCK = 64


class Router:
    """A model's logits and bias, and the right choices for the first set."""

    def __init__(self, model: Model, tokens: int) -> None:
        self.model, self.size = model, 4 * tokens * model.experts
        self.chosen_bytes = 12 * tokens * model.top_k
        self.xs = normal_sets(self.size, tokens, model.experts, dtype=torch.float32)
        self._bias = Shared(uniform(model.experts) / model.experts * model.has_bias)
        self.bias = self._bias.paddle if model.has_bias else None

    def scores(self, i: int = 0) -> torch.Tensor:
        logits = self.xs[i].torch
        return logits.softmax(1) if self.model.scoring == "softmax" else logits.sigmoid()

    def keys(self, i: int = 0) -> torch.Tensor:
        return self.scores(i) + self._bias.torch

    def ids(self) -> torch.Tensor:
        model, keys = self.model, self.keys()
        if model.n_group > 1:
            groups = keys.view(len(keys), model.n_group, -1)
            merits = groups.topk(2).values.sum(2)
            is_kept = merits >= merits.topk(model.topk_group).values[:, -1:]
            keys = groups.where(is_kept[..., None], -torch.inf).flatten(1)
        return keys.topk(model.top_k).indices

    def check(self, ids: torch.Tensor, weights: torch.Tensor, renormalized: bool = True) -> None:
        is_wrong = (ids.sort().values != self.ids().sort().values).any(1)
        assert is_wrong.float().mean() <= NEAR_TIES, "the experts are not the best"
        # An id out of range would fault the device, and with it every later case.
        assert ((ids >= 0) & (ids < self.model.experts)).all(), "an id is out of range"
        expected = self.scores().gather(1, ids.long())
        if renormalized:
            expected *= self.model.routed_scale / expected.sum(1, keepdim=True)
        torch.testing.assert_close(weights, expected, rtol=1e-4, atol=1e-6)


def select_case(table: str, name: str, model: Model, tokens: int) -> Case:
    router = Router(model, tokens)

    def arguments(i: int) -> Any:
        return router.xs[i].paddle, router.bias, model.top_k, True, False

    def check(outputs: Any) -> None:
        router.check(*map(as_torch, outputs))

    return race(table, name, arguments, check, router.size, router.chosen_bytes)


def redundant_case(table: str, name: str, model: Model, tokens: int) -> Case:
    """The experts are placed in reverse. With a second copy, FastDeploy reads outside the table."""
    router, last = Router(model, tokens), model.experts - 1
    places = last - torch.arange(model.experts, device="cuda", dtype=torch.int32)
    replicas = Shared(torch.stack([places, torch.full_like(places, -1)], 1))
    lengths, loads = Shared(torch.ones_like(places)), Shared(torch.zeros_like(places))
    tables = replicas.paddle, lengths.paddle, loads.paddle

    def arguments(i: int) -> Any:
        return router.xs[i].paddle, *tables, router.bias, model.top_k, True, False, 2

    def check(outputs: Any) -> None:
        ids = last - as_torch(outputs[0])
        router.check(ids, as_torch(outputs[1]))
        assert torch.equal(loads.torch.long(), ids.flatten().bincount(minlength=model.experts))

    def restore() -> None:
        loads.torch.zero_()
        torch.cuda.synchronize()

    case = race(table, name, arguments, check, router.size, router.chosen_bytes)
    case.restore = restore
    return case


def grouped_case(table: str, name: str, model: Model, tokens: int, from_scores: bool) -> Case:
    router = Router(model, tokens)
    size = router.size * (1 + from_scores)
    options = model.n_group, model.topk_group, model.top_k, True, model.routed_scale
    sets = range(num_sets(size) if from_scores else 0)
    scores, keys = [Shared(router.scores(i)) for i in sets], [Shared(router.keys(i)) for i in sets]

    def arguments(i: int) -> Any:
        if from_scores:
            return scores[i].paddle, keys[i].paddle, *options
        return router.xs[i].paddle, router.bias, *options

    def check(outputs: Any) -> None:
        dense, weights, ids = map(as_torch, outputs)
        router.check(ids, weights)
        torch.testing.assert_close(dense, torch.zeros_like(dense).scatter_(1, ids, weights))

    # The weights overwrite the scores. That leaves the work the same, so only a check minds.
    def restore() -> None:
        scores[0].torch.copy_(router.scores())
        torch.cuda.synchronize()

    case = race(table, name, arguments, check, size, router.size + router.chosen_bytes)
    if from_scores:
        case.restore = restore
    return case


def count_case(table: str, name: str, model: Model, tokens: int, running: bool = False) -> Case:
    routing = Routing(model, tokens)
    ids, padded = Shared(routing.ids), round_up(routing.counts)
    expected = torch.stack([routing.counts, padded, padded.cumsum(0)])[: 2 + running].int()

    def arguments(i: int) -> Any:
        return ids.paddle, model.experts, running

    def check(counts: Any) -> None:
        assert torch.equal(as_torch(counts), expected)

    return race(table, name, arguments, check, ids.torch.nbytes, expected.nbytes)


def triton_case(table: str, name: str, model: Model, tokens: int) -> Case:
    routing = Routing(model, tokens)
    ids, rooms = Shared(routing.ids), round_up(routing.counts, TRITON_BLOCK)
    row_experts = torch.repeat_interleave(rooms)
    rows = len(row_experts)

    def arguments(i: int) -> Any:
        return ids.paddle, model.experts, TRITON_BLOCK

    def check(outputs: Any) -> None:
        order, block_experts, total = map(as_torch, outputs)
        assert int(total) == rows
        is_live = order[:rows] != routing.rows
        choices = order[:rows][is_live].long()
        assert torch.equal(choices.sort().values, torch.arange(routing.rows, device="cuda"))
        assert torch.equal(routing.ids.flatten()[choices], row_experts[is_live])
        assert torch.equal(
            block_experts[: rows // TRITON_BLOCK].long(), row_experts[::TRITON_BLOCK]
        )

    return race(table, name, arguments, check, ids.torch.nbytes, 4 * rows)


def cases() -> Iterator[Deferred]:
    softmax = [model for model in MODELS if model.scoring == "softmax"]
    sigmoid = some_sizes(model for model in MODELS if model.scoring == "sigmoid")
    yield from by_tokens(select_case, "moe_topk_select", every_size(softmax))
    yield from by_tokens(redundant_case, "moe_redundant_topk_select", some_sizes(softmax))
    yield from by_tokens(grouped_case, "grouped_topk", sigmoid, from_scores=False)
    yield from by_tokens(grouped_case, "noaux_tc", sigmoid, from_scores=True)

    models, table = distinct("experts top_k"), "count_tokens_per_expert_func"
    yield from by_tokens(count_case, table, every_size(models))
    yield from by_tokens(count_case, f"{table}, running sums", some_sizes(models), running=True)
    yield from by_tokens(triton_case, "tritonmoe_preprocess", some_sizes(models))
