"""The `ep_moe` drop-ins. The DeepGEMM layer also calls them on a rank that has every expert."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

from ..harness import Case, Deferred, Shared, as_torch
from ..models import MODELS, Model
from ..stand_in import installed_ops
from .checks import check_expert_map, check_near, check_sum, sampled_choices
from .inputs import BLOCK, Routing, bfloat16_sets, fp8_sets, round_up, uniform
from .race import NEAR_STREAM, by_tokens, every_size, race, some_sizes

WHOLE_LAYER_TOKENS = 1, 128, 4096


def _can_capture_their_dispatch() -> bool:
    """FastDeploy copies the counts from a host vector that it frees on return. A graph would read
    it again and scatter rows anywhere, so only a build that says it avoids this is raced."""
    return bool(getattr(installed_ops(), "DISPATCH_CAN_BE_CAPTURED", False))


def dispatch_case(table: str, name: str, model: Model, tokens: int, quant_type: str) -> Case:
    routing, size = Routing(model, tokens, on_rank=True), 2 * tokens * model.hidden
    xs = bfloat16_sets(size, tokens, model.hidden)
    in_scales = Shared(0.2 + 0.1 * uniform(routing.experts))
    rest = (
        Shared(routing.ids).paddle,
        Shared(routing.weights).paddle,
        in_scales.paddle if quant_type == "w4a8" else None,
        routing.counts.tolist(),
        routing.rows,
        quant_type,
    )

    def check(outputs: Any) -> None:
        rows, ends, row_weights = (as_torch(outputs[i]) for i in (0, 2, 3))
        assert torch.equal(ends, routing.counts.cumsum(0))
        some = sampled_choices(routing)
        slots = check_expert_map(outputs[1], routing, routing.counts)[some]
        assert torch.equal(row_weights[slots], routing.weights[some])
        rows, x = rows[slots], xs[0].torch[some[0]].float()
        if quant_type == "w4a8":
            scaled = 127 * in_scales.torch[routing.ids[some], None] * x
            check_near(rows, scaled.clamp(-127, 127), 0.501)
        elif quant_type == "w4afp8":
            ranges = x.abs().amax(1)
            assert torch.equal(as_torch(outputs[7])[slots], ranges)
            scaled = 440 / ranges[:, None] * x
            check_near(rows.view(torch.float8_e4m3fn), scaled, 0.063 * scaled.abs() + 2**-9)
        else:
            check_near(rows, x, 0)

    return race(
        *(table, name, lambda i: (xs[i].paddle, *rest), check, size),
        routing.rows * model.hidden * (2 if quant_type == "w16a16" else 1),
        can_capture_theirs=_can_capture_their_dispatch(),
    )


def fp8_dispatch_case(table: str, name: str, model: Model, tokens: int, on_rank: bool) -> Case:
    routing, blocks = Routing(model, tokens, on_rank), model.hidden // BLOCK
    row_bytes, rooms = model.hidden + 4 * blocks, round_up(routing.counts)
    xs, scales = fp8_sets(tokens * row_bytes, tokens, model.hidden), uniform(tokens, blocks)
    tensors = scales, routing.ids, routing.weights, routing.counts.int(), rooms.int()
    rest = *(Shared(t).paddle for t in tensors), on_rank, int(rooms.sum()) if on_rank else -1

    def check(outputs: Any) -> None:
        rows, row_scales, row_weights, row_experts = (as_torch(outputs[i]) for i in (0, 1, 5, 8))
        some = sampled_choices(routing)
        slots = check_expert_map(outputs[2], routing, rooms)[some]
        assert torch.equal(rows[slots], xs[0].torch[some[0]])
        assert torch.equal(row_scales[slots], scales[some[0]])
        assert torch.equal(row_weights[slots], routing.weights[some])
        assert torch.equal(row_experts[slots].long(), routing.ids[some])
        assert int((row_experts >= 0).sum()) == routing.rows

    return race(
        *(table, name, lambda i: (xs[i].paddle, *rest), check, tokens * row_bytes),
        routing.rows * row_bytes + 8 * tokens * routing.experts,
        *([] if on_rank else [NEAR_STREAM]),
        is_padded=routing.rows < BLOCK * routing.experts,
    )


def combine_case(table: str, name: str, model: Model, tokens: int, on_rank: bool) -> Case:
    """On a rank the rows lie as the CUTLASS layer has them, and otherwise as DeepGEMM does."""
    routing = Routing(model, tokens, on_rank)
    rooms = routing.counts if on_rank else round_up(routing.counts)
    slots, rows, live = routing.slots(rooms), int(rooms.sum()), routing.is_live
    size = 2 * routing.rows * model.hidden + 4 * tokens * routing.experts
    ys = bfloat16_sets(size, rows, model.hidden)

    row_weights = torch.zeros(rows, device="cuda")
    row_weights[slots[live].long()] = routing.weights[live]
    row_map = torch.full((routing.experts, tokens), -1, device="cuda", dtype=torch.int32)
    row_map[routing.ids[live], live.nonzero()[:, 0]] = slots[live]
    chosen = torch.arange(routing.experts, device="cuda", dtype=torch.int32).expand(tokens, -1)
    tables = [Shared(values).paddle for values in (row_weights, row_map, chosen)]

    def arguments(i: int) -> Any:
        return ys[i].paddle, *tables, None, False, 1.0

    def check(out: Any, roundings: int = model.top_k) -> None:  # FastDeploy adds in bfloat16
        check_sum(out, ys[0].torch, slots, routing.weights, roundings)

    targets = [] if on_rank else [NEAR_STREAM]
    case = race(table, name, arguments, check, size, 2 * tokens * model.hidden, *targets)
    case.check = lambda: check(case.ours(0), roundings=0)
    return case


def cases() -> Iterator[Deferred]:
    table = "ep_moe_expert_dispatch"
    ernie = [model for model in MODELS if model.name.startswith("ERNIE")]  # it has 4-bit weights
    yield from by_tokens(dispatch_case, table, some_sizes(MODELS), quant_type="w16a16")
    yield from by_tokens(dispatch_case, f"{table}, w4a8", every_size(ernie), quant_type="w4a8")
    yield from by_tokens(dispatch_case, f"{table}, w4afp8", some_sizes(ernie), quant_type="w4afp8")

    # FastDeploy copies a row's scales four at a time, and faults unless they divide so.
    in_fp8 = [model for model in MODELS if model.hidden % (4 * BLOCK) == 0]
    whole_layers = some_sizes(in_fp8, WHOLE_LAYER_TOKENS)
    table = "ep_moe_expert_dispatch_fp8"
    yield from by_tokens(fp8_dispatch_case, table, whole_layers, on_rank=False)
    yield from by_tokens(fp8_dispatch_case, f"{table}, one rank", some_sizes(in_fp8), on_rank=True)
    table = "ep_moe_expert_combine"
    yield from by_tokens(combine_case, table, whole_layers, on_rank=False)
    yield from by_tokens(combine_case, f"{table}, one rank", every_size(MODELS), on_rank=True)
