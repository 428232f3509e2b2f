"""Routing, dispatch and combine. Rows are bfloat16."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import product
from typing import Any, NamedTuple

import torch

import paddle_fused
from paddle_fused.quant import Format, ScaleLayout
from paddle_fused.testing._moe_asserts import assert_replicated

from . import moe_peers
from .harness import LEVEL, Case, Deferred, Shared, as_torch, defer, normal_sets, within_stream
from .models import BY_NAME, MODELS, Model, distinct
from .moe_checks import check_combine, check_dispatch, check_route, check_sorted
from .native import Native
from .timing import CALLS

NEAR_STREAM = within_stream(1.15, 3)
TOKENS = [1, 128, 1024, 16384]
ROUTE_TOKENS = [1, 8, 128, 1024, 4096, 16384]
COMBINE_TOKENS = [1, 8, 32, 128, 256, 1024, 4096, 16384]
SORT_BLOCK = 64

# A prefill buffer sized for the worst case, and how many of its rows are live.
PADDED_ROWS, LIVE_ROWS = 131_072, [64, 2048, 8192]
PADDED_MODELS = ["ERNIE-4.5-21B", "DeepSeek-V3", "Qwen3-Next"]


class Batch(NamedTuple):
    model: Model
    tokens: int
    skewed: bool = False
    padded: bool = False

    def __str__(self) -> str:
        return f"{self.model.name}, {self.tokens} tokens" + (", skewed" if self.skewed else "")

    def row_bytes(self) -> int:
        return 2 * self.tokens * self.model.hidden

    def with_padding(self, table: torch.Tensor) -> torch.Tensor:
        extra = PADDED_ROWS - self.tokens if self.padded else 0
        return torch.nn.functional.pad(table, (0, 0, 0, extra), value=-1)

    def choices(self) -> torch.Tensor:
        """The experts of the live tokens."""
        ranks = torch.arange(1.0, self.model.experts + 1, device="cuda")
        odds = 1 / ranks if self.skewed else torch.ones_like(ranks)
        return torch.multinomial(odds.expand(self.tokens, -1), self.model.top_k)


def route_case(table: str, name: str, model: Model, tokens: int, dtype: torch.dtype) -> Case:
    size, options = tokens * model.experts * dtype.itemsize, model.router()
    xs, bias = normal_sets(size, tokens, model.experts, dtype=dtype), None
    if model.has_bias:
        shared = Shared(model.bias_scale() * torch.randn(model.experts, device="cuda"))
        options["bias"], bias = shared.paddle, shared.torch

    def ours(i: int) -> Any:
        return paddle_fused.route(xs[i].paddle, model.top_k, **options)

    def check() -> None:
        check_route(ours(0), xs[0].torch, bias, model)

    peers = moe_peers.route(xs, bias, model)
    return Case(table, name, size, 12 * tokens * model.top_k, ours, check, peers, [LEVEL])


def sort_case(table: str, name: str, model: Model, tokens: int) -> Case:
    choices = Batch(model, CALLS * tokens).choices().int()
    ids = [Shared(part) for part in choices.split(tokens)]

    def ours(i: int) -> Any:
        return paddle_fused.sort_by_expert(ids[i].paddle, model.experts, SORT_BLOCK)

    def check() -> None:
        check_sorted(ours(0), ids[0].torch, SORT_BLOCK, in_order=True)

    peers = moe_peers.sort_by_expert(ids, model.experts, SORT_BLOCK)
    written = 4 * ours(0).choices.shape[0]
    return Case(table, name, ids[0].torch.nbytes, written, ours, check, peers, [LEVEL])


def replica_case(table: str, name: str, model: Model, tokens: int) -> Case:
    ids, experts, copies = Shared(Batch(model, tokens).choices()), model.experts, model.experts // 8
    own = torch.arange(experts)
    replicas = Shared(torch.stack([own, (own + experts).where(own < copies, -1)], 1).int())

    def ours(i: int) -> Any:
        return paddle_fused.choose_replicas(ids.paddle, replicas.paddle, experts + copies)

    def check() -> None:
        given = ids.torch.cpu().numpy(), replicas.torch.cpu().numpy()
        assert_replicated(ours(0), *given, experts + copies)

    return Case(table, name, ids.torch.nbytes, ids.torch.nbytes, ours, check)


def quantized_case(
    table: str, name: str, model: Model, tokens: int, format: Format, layout: ScaleLayout
) -> Case:
    ids, experts, hidden = Shared(Batch(model, tokens).choices()), model.experts, model.hidden
    given: ScaleLayout = "row_major" if layout == "swizzled" else layout
    global_scale = 1.0 if format == "nvfp4" else None
    sources = normal_sets(tokens * hidden // 2, tokens, hidden)
    rows = [
        paddle_fused.quantize(x.paddle, format, scale_layout=given, global_scale=global_scale)
        for x in sources
    ]
    size = sum(as_torch(part).nbytes for part in rows[0])
    options: dict[str, Any] = {"align": 128, "scale_layout": layout, "return_row_experts": True}

    def ours(i: int) -> Any:
        return paddle_fused.dispatch(rows[i][0], ids.paddle, experts, x_scale=rows[i][1], **options)

    def check() -> None:
        sent = ours(0)
        check_dispatch(sent.x, sent.slots, as_torch(rows[0][0]), ids.torch)
        if layout != "swizzled":
            check_dispatch(sent.x_scale, sent.slots, as_torch(rows[0][1]), ids.torch)
        assert torch.equal(as_torch(sent.row_experts)[as_torch(sent.slots).long()], ids.torch.int())

    peers = {}
    if format == "fp8_block" and hidden % 128 == 0:
        values, scales = ([as_torch(part).contiguous() for part in parts] for parts in zip(*rows))
        peers = moe_peers.aligned_dispatch(values, scales, ids.torch, experts)
    return Case(table, name, size, model.top_k * size, ours, check, peers, [NEAR_STREAM])


def dispatch_case(table: str, name: str, batch: Batch, masked: bool) -> Case:
    model, size, choices = batch.model, batch.row_bytes(), batch.choices()
    ids = Shared(batch.with_padding(choices))
    capacity = int(choices.flatten().bincount().max()) if masked else None
    sets = 1 if batch.padded else None  # whose buffers take gigabytes
    xs = normal_sets(size, len(ids.torch), model.hidden, sets=sets)

    def ours(i: int) -> Any:
        return paddle_fused.dispatch(xs[i].paddle, ids.paddle, model.experts, capacity)

    def check() -> None:
        sent = ours(0)
        check_dispatch(sent.x, sent.slots, xs[0].torch, ids.torch)

    peers = (
        moe_peers.masked_dispatch(xs, ids.torch, model.experts, capacity)
        if capacity
        else moe_peers.aligned_dispatch([x.torch for x in xs], None, ids.torch, model.experts)
    )
    read, written, target = size, model.top_k * size, NEAR_STREAM
    if batch.padded:  # every row's ids are read, and its slots written
        read, written, target = read + ids.torch.nbytes, written + 4 * ids.torch.numel(), LEVEL
    return Case(table, name, read, written, ours, check, peers, [target], sets=sets)


def combine_case(table: str, name: str, batch: Batch, **options: bool) -> Case:
    model, size, choices = batch.model, batch.row_bytes(), batch.choices()
    places = choices.flatten().argsort(stable=True).argsort().view_as(choices)
    slots = Shared(batch.with_padding(places).int())
    weights = Shared(torch.rand(slots.torch.shape, device="cuda"))
    sets = 1 if batch.padded else None
    rows = normal_sets(model.top_k * size, choices.numel(), model.hidden, sets=sets)

    def ours(i: int) -> Any:
        return paddle_fused.combine(rows[i].paddle, slots.paddle, weights.paddle, **options)

    def check() -> None:
        check_combine(ours(0), rows[0].torch, slots.torch, weights.torch)

    peers = moe_peers.combine(rows, slots.torch, batch.with_padding(choices), weights.torch)
    read = model.top_k * size + batch.padded * slots.torch.nbytes
    targets = [LEVEL] if batch.padded else [LEVEL, NEAR_STREAM]
    written = size if options else 2 * len(slots.torch) * model.hidden
    return Case(table, name, read, written, ours, check, peers, targets, sets=sets)


def routing_cases() -> Iterator[Deferred]:
    for table, dtype, sizes in (
        ("route", torch.float32, ROUTE_TOKENS),
        ("route from bfloat16", torch.bfloat16, [1, 128, 4096]),
    ):
        for model, tokens in product(MODELS, sizes):
            yield defer(route_case, table, f"{model.name}, {tokens} tokens", model, tokens, dtype)
    for table, build in (
        (f"sort_by_expert, blocks of {SORT_BLOCK}", sort_case),
        ("choose_replicas, with an eighth of the experts copied", replica_case),
    ):
        routers = distinct(lambda model: (model.experts, model.top_k))
        for (label, model), tokens in product(routers.items(), [1, 128, 4096, 16384]):
            yield defer(build, table, f"{label}, {tokens} tokens", model, tokens)


def permute_cases() -> Iterator[Deferred]:
    deepseek = BY_NAME["DeepSeek-V3"]
    forms: list[tuple[Model, Format, ScaleLayout]] = [
        *((model, "fp8_block", "column_major") for model in MODELS),
        (deepseek, "nvfp4", "swizzled"),
    ]
    for (model, format, layout), tokens in product(forms, [1, 128, 4096]):
        name = f"{model.name}, {format}, {tokens} tokens"
        yield defer(quantized_case, "dispatch, aligned to 128", name, model, tokens, format, layout)

    for batch in (Batch(*each) for each in product(MODELS, TOKENS)):
        yield defer(dispatch_case, "dispatch, dropless", str(batch), batch, False)
        yield defer(dispatch_case, "dispatch, masked", str(batch), batch, True)
    for batch in (Batch(*each) for each in product(MODELS, COMBINE_TOKENS)):
        yield defer(combine_case, "combine", str(batch), batch)

    # A buffer as large as a padded one, but all live.
    yield defer(combine_case, "combine", str(full := Batch(BY_NAME["Qwen3-30B"], 65_536)), full)

    # No masked case, since a capacity that fits a skewed expert would be mostly padding.
    for batch in (Batch(deepseek, tokens, skewed=True) for tokens in TOKENS[1:]):
        yield defer(dispatch_case, "dispatch, dropless", str(batch), batch, False)
        yield defer(combine_case, "combine", str(batch), batch)

    for name, tokens in product(PADDED_MODELS, LIVE_ROWS):
        batch = Batch(BY_NAME[name], tokens, padded=True)
        yield defer(dispatch_case, "mostly padding: dispatch, dropless", str(batch), batch, False)
        yield defer(dispatch_case, "mostly padding: dispatch, masked", str(batch), batch, True)
        yield defer(combine_case, "mostly padding: combine, with zeros", str(batch), batch)
        yield defer(combine_case, "mostly padding: combine", str(batch), batch, zero_padding=False)


def cases(native: Native) -> Iterator[Deferred]:
    yield from routing_cases()
    yield from permute_cases()
