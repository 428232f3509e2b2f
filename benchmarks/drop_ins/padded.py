"""The drop-ins for `ep_prefill_use_worst_num_tokens`, whose buffers have room for every token of
every rank. The live tokens come first, and the others have ids of -1."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

from ..harness import Case, Deferred, Shared, as_torch
from ..models import MODELS, Model
from .checks import check_slots, check_sum, sampled_choices
from .inputs import BLOCK, Routing, bfloat16_sets, fp8_sets, uniform
from .race import by_tokens, every_size, race

BUFFER = 131_072
LIVE_TOKENS = 64, 2048, 8192
LEAST_CAPACITY = 256  # a server gives each expert the whole buffer, which would fill the card


def _padded(values: torch.Tensor, filler: float) -> Any:
    buffer = values.new_full((BUFFER, values.shape[1]), filler)
    buffer[: len(values)] = values
    return Shared(buffer).paddle


def permute_case(table: str, name: str, model: Model, tokens: int) -> Case:
    routing, blocks = Routing(model, tokens, on_rank=True), model.hidden // BLOCK
    capacity, row_bytes = routing.capacity(LEAST_CAPACITY), model.hidden + 4 * blocks
    size = tokens * (row_bytes + 8 * model.top_k)
    xs, scales = fp8_sets(size, BUFFER, model.hidden, live=tokens), uniform(tokens, blocks)
    rest = _padded(scales, 0), _padded(routing.ids, -1), routing.experts, capacity

    def check(outputs: Any) -> None:
        rows, row_scales, slots, counts = map(as_torch, outputs)
        assert torch.equal(counts.flatten().long(), routing.counts)
        assert int((slots != -1).sum()) == routing.rows, "a dead choice has a row"
        check_slots(slots[:tokens], routing, torch.full_like(routing.counts, capacity))
        some = sampled_choices(routing)
        places = routing.ids[some], slots[some].long() % capacity
        assert torch.equal(rows[places], xs[0].torch[some[0]])
        assert torch.equal(row_scales[places], scales[some[0]])

    written = routing.rows * row_bytes + 4 * BUFFER * model.top_k
    return race(table, name, lambda i: (xs[i].paddle, *rest), check, size, written, is_padded=True)


def depermute_case(table: str, name: str, model: Model, tokens: int) -> Case:
    routing = Routing(model, tokens, on_rank=True)
    capacity = routing.capacity(LEAST_CAPACITY)
    size = 2 * routing.rows * model.hidden + 4 * BUFFER * model.top_k
    ys = bfloat16_sets(size, routing.experts, capacity, model.hidden)
    slots = routing.slots(torch.full_like(routing.counts, capacity))
    rest = _padded(slots, -1), _padded(routing.weights, 0), BUFFER

    def check(out: Any) -> None:
        check_sum(out, ys[0].torch.flatten(0, 1), slots, routing.weights)

    written = 2 * tokens * model.hidden
    return race(table, name, lambda i: (ys[i].paddle, *rest), check, size, written, is_padded=True)


def cases() -> Iterator[Deferred]:
    # FastDeploy has kernels for only these top-k.
    in_fp8 = [model for model in MODELS if model.top_k in (4, 8) and model.hidden % BLOCK == 0]
    in_bfloat16 = [model for model in MODELS if model.top_k in (4, 6, 8)]
    for build, op, models in (
        (permute_case, "prefill_permute_to_masked_gemm", in_fp8),
        (depermute_case, "depermute_prefill_combine", in_bfloat16),
    ):
        yield from by_tokens(build, f"{op}, {BUFFER:,} rows", every_size(models, LIVE_TOKENS))
