"""Routing, dispatch and combine, in bfloat16."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

import paddle_fused
from paddle_fused.quant import Format, ScaleLayout
from paddle_fused.testing import moe as reference
from paddle_fused.testing._moe_asserts import assert_replicated, assert_sorted

from . import moe_peers
from .harness import (
    CALLS,
    Case,
    Shared,
    as_torch,
    faster_than_peer,
    normal_sets,
    optional,
    within_stream,
)
from .native import Native

NEAR_STREAM = within_stream(1.15, 3)

# Experts, top-k, hidden size.
MODELS = {
    "DeepSeek-V3": (256, 8, 7168),
    "Qwen3-30B": (128, 8, 2048),
    "ERNIE-21B": (64, 6, 2560),
    "gpt-oss-120b": (128, 4, 2880),
}
TOKENS = [1, 128, 1024, 16384]


def route_case(tokens: int) -> Case:
    xs, bias = (
        normal_sets(1024 * tokens, tokens, 256, dtype=torch.float32),
        Shared(torch.randn(256) / 10),
    )

    def ours(i: int) -> Any:
        return paddle_fused.route(
            xs[i].paddle,
            8,
            scoring="sigmoid",
            bias=bias.paddle,
            n_group=8,
            topk_group=4,
            routed_scale=2.5,
        )

    def check() -> None:
        weights, ids = map(as_torch, ours(0))
        scores = xs[0].torch.double().sigmoid()
        groups = (scores + bias.torch).view(tokens, 8, 32)
        merit = groups.topk(2).values.sum(2, keepdim=True)
        allowed = groups.where(merit >= merit.topk(4, 1).values[:, -1:], -torch.inf).flatten(1)
        torch.testing.assert_close(
            allowed.gather(1, ids), allowed.topk(8).values, rtol=0, atol=1e-6
        )
        chosen = scores.gather(1, ids)
        torch.testing.assert_close(
            weights.double(), 2.5 * chosen / chosen.sum(1, keepdim=True), rtol=1e-5, atol=0
        )

    return Case(
        "Grouped route, DeepSeek-V3",
        f"{tokens} tokens",
        1024 * tokens,
        96 * tokens,
        ours,
        check,
        moe_peers.deepseek_route(xs, bias.torch),
        [faster_than_peer(0.98)],
    )


def sort_case(tokens: int) -> Case:
    ids = [Shared(torch.rand(tokens, 256).topk(8).indices.int()) for _ in range(CALLS)]
    sglang: Any = optional("sglang.srt.layers.moe.moe_runner.triton_utils.moe_align_block_size")

    def ours(i: int) -> Any:
        return paddle_fused.sort_by_expert(ids[i].paddle, 256, 64)

    def check() -> None:
        assert_sorted(ours(0), reference.sort_by_expert(ids[0].torch.cpu().numpy(), 256, 64))

    peers = {"SGLang": lambda i: sglang.moe_align_block_size(ids[i].torch, 64, 256)}
    return Case(
        "sort_by_expert, 8 of 256 experts, blocks of 64",
        f"{tokens} tokens",
        32 * tokens,
        4 * ours(0).choices.shape[0],
        ours,
        check,
        peers if sglang else {},
        [faster_than_peer(1)],
    )


def replica_case(tokens: int) -> Case:
    ids = Shared(torch.rand(tokens, 256).topk(8).indices)
    spare = torch.arange(256, 512).where(torch.arange(256) < 32, -1)
    table = Shared(torch.stack([torch.arange(256), spare], 1).int())

    def ours(i: int) -> Any:
        return paddle_fused.choose_replicas(ids.paddle, table.paddle, 288)

    def check() -> None:
        assert_replicated(ours(0), ids.torch.cpu().numpy(), table.torch.cpu().numpy(), 288)

    name = "choose_replicas, 256 experts and 32 copies"
    return Case(name, f"{tokens} tokens", 64 * tokens, 64 * tokens, ours, check)


def quantized_case(tokens: int, format: Format, layout: ScaleLayout) -> Case:
    experts, top_k, hidden = MODELS["DeepSeek-V3"]
    ids = Shared(torch.rand(tokens, experts).topk(top_k).indices)
    given: ScaleLayout = "row_major" if layout == "swizzled" else layout
    global_scale = 1.0 if format == "nvfp4" else None
    rows = [
        paddle_fused.quantize(x.paddle, format, scale_layout=given, global_scale=global_scale)
        for x in normal_sets(tokens * hidden // 2, tokens, hidden)
    ]
    size = sum(as_torch(part).nbytes for part in rows[0])
    options: dict[str, Any] = {"align": 128, "scale_layout": layout, "return_row_experts": True}

    def ours(i: int) -> Any:
        return paddle_fused.dispatch(rows[i][0], ids.paddle, experts, x_scale=rows[i][1], **options)

    def check() -> None:
        sent = ours(0)
        slots = as_torch(sent.slots).long()
        assert torch.equal(as_torch(sent.row_experts)[slots].long(), ids.torch)
        assert torch.equal(as_torch(sent.x)[slots[:, -1]], as_torch(rows[0][0]))

    table, name = "dispatch, aligned to 128", f"DeepSeek-V3, {format}, {tokens} tokens"
    peers = {}
    if format == "fp8_block":
        values, scales = ([as_torch(part).contiguous() for part in parts] for parts in zip(*rows))
        peers = moe_peers.aligned_dispatch(values, scales, ids.torch, experts)
    return Case(table, name, size, top_k * size, ours, check, peers, [NEAR_STREAM])


def permute_cases(model: str, tokens: int, skewed: bool) -> Iterator[Case]:
    experts, top_k, hidden = MODELS[model]
    odds = 1 / torch.arange(1.0, experts + 1) if skewed else torch.ones(experts)
    ids = Shared(torch.multinomial(odds.cuda().expand(tokens, -1), top_k))
    name = f"{model}, {tokens} tokens" + (", skewed" if skewed else "")
    size = 2 * tokens * hidden
    xs = normal_sets(size, tokens, hidden)

    # A capacity that fits a skewed expert would be mostly padding.
    layouts = (
        {"dropless": None}
        if skewed
        else {"dropless": None, "masked": int(ids.torch.flatten().bincount().max())}
    )

    def dispatch_case(layout: str, capacity: int | None) -> Case:
        def ours(i: int) -> Any:
            return paddle_fused.dispatch(xs[i].paddle, ids.paddle, experts, capacity)

        def check() -> None:
            sent = ours(0)
            assert torch.equal(
                as_torch(sent.x).view(-1, hidden)[as_torch(sent.slots).long()],
                xs[0].torch[:, None].expand(-1, top_k, -1),
            )

        peers = (
            moe_peers.masked_dispatch(xs, ids.torch, experts, capacity)
            if capacity
            else moe_peers.aligned_dispatch([x.torch for x in xs], None, ids.torch, experts)
        )
        table = f"dispatch, {layout}"
        return Case(table, name, size, top_k * size, ours, check, peers, [NEAR_STREAM])

    yield from (dispatch_case(*layout) for layout in layouts.items())

    slots = paddle_fused.dispatch(xs[0].paddle, ids.paddle, experts).slots
    rows, weights = (
        normal_sets(top_k * size, tokens * top_k, hidden),
        Shared(torch.rand(tokens, top_k)),
    )

    def ours(i: int) -> Any:
        return paddle_fused.combine(rows[i].paddle, slots, weights.paddle)

    def check() -> None:
        expected = (rows[0].torch[as_torch(slots).long()] * weights.torch[..., None]).sum(1)
        torch.testing.assert_close(
            as_torch(ours(0)).float(), expected, rtol=2**-8 + 1e-5, atol=1e-5
        )

    peers = moe_peers.combine(rows, as_torch(slots), ids.torch, weights.torch)
    yield Case("combine", name, top_k * size, size, ours, check, peers, [NEAR_STREAM])


def cases(native: Native) -> Iterator[Case]:
    for case in route_case, sort_case, replica_case:
        yield from map(case, [1, 128, 4096, 16384])
    yield from (quantized_case(tokens, "fp8_block", "column_major") for tokens in (1, 128, 4096))
    yield from (quantized_case(tokens, "nvfp4", "swizzled") for tokens in (1, 128, 4096))
    for model in MODELS:
        for tokens in TOKENS:
            yield from permute_cases(model, tokens, skewed=False)
    for tokens in TOKENS[1:]:
        yield from permute_cases("DeepSeek-V3", tokens, skewed=True)
