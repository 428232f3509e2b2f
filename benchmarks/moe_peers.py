"""The routers of SGLang, FlashInfer and vLLM, and SGLang's kernels around DeepGEMM."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from .harness import Peers, Shared, optional

_KERNELS = "sglang.kernels.ops.moe.ep_moe_kernels"


def _int32(*shape: int) -> torch.Tensor:
    return torch.empty(shape, device="cuda", dtype=torch.int32)


def deepseek_route(xs: Sequence[Shared], bias: torch.Tensor) -> Peers:
    flashinfer: Any = optional("flashinfer.fused_moe.fused_routing_dsv3")
    sglang: Any = optional("sglang.kernels.ops.moe.moe_route_warp")
    tokens = len(xs[0].torch)

    def by_flashinfer(i: int) -> Any:
        weights, ids = bias.new_empty(tokens, 8), _int32(tokens, 8)
        flashinfer.fused_topk_deepseek(xs[i].torch, bias, 8, 4, 8, 2.5, weights, ids)
        return weights, ids

    peers: Peers = {"FlashInfer": by_flashinfer} if flashinfer else {}
    if sglang:
        rule = 8, "sigmoid", 0, True, 2.5, True, 8, 4
        peers["SGLang"] = lambda i: sglang.moe_route_warp(xs[i].torch, bias, *rule)
    if optional("vllm._C"):
        grouped = torch.ops._moe_C.grouped_topk
        peers["vLLM"] = lambda i: grouped(xs[i].torch, 8, 4, 8, True, 2.5, bias, 1)
    return peers


def masked_swiglu(xs: Sequence[Shared], counts: torch.Tensor) -> Peers:
    sglang: Any = optional(_KERNELS)
    experts, capacity, both_halves = xs[0].torch.shape

    def call(i: int) -> Any:
        out = xs[i].torch.new_empty(experts, capacity, both_halves // 2)
        return sglang.silu_and_mul_masked_fwd(xs[i].torch, out, counts)

    return {"SGLang": call} if sglang else {}


def masked_dispatch(xs: Sequence[Shared], ids: torch.Tensor, experts: int, capacity: int) -> Peers:
    sglang: Any = optional(_KERNELS)
    (tokens, hidden), top_k, ids = xs[0].torch.shape, ids.shape[1], ids.int()

    def call(i: int) -> Any:
        counts, slots = sglang.fused_moe_dispatch_index(ids, experts, capacity)
        out = xs[i].torch.new_empty(experts, capacity, hidden)
        sglang.fill_gateup_input_triton_kernel[(tokens,)](
            *(xs[i].torch, None, out, None, slots, ids, top_k, hidden, 0, capacity, 0, 0),
            BLOCK_SIZE=1024,
            IS_FP8=False,
            SCALE_MN_MAJOR=False,
        )
        return out, counts, slots

    return {"SGLang": call} if sglang else {}


def aligned_dispatch(
    xs: Sequence[torch.Tensor],
    scales: Sequence[torch.Tensor] | None,
    ids: torch.Tensor,
    experts: int,
) -> Peers:
    """It is given the counts, and its atomics order the rows differently at each call."""
    sglang: Any = optional(_KERNELS)
    counts = ids.flatten().bincount(minlength=experts).int()
    padded, ids = (counts + 127) // 128 * 128, ids.int()
    rows = int(padded.sum())

    def call(i: int) -> Any:
        out, slots, row_experts = (
            xs[i].new_empty(rows, xs[i].shape[1]),
            _int32(*ids.shape),
            _int32(rows),
        )
        scale = out_scale = None
        if scales:
            scale, out_scale = scales[i], scales[i].new_empty(rows, scales[i].shape[1])
        starts = _int32(experts)
        sglang.ep_scatter(
            xs[i], scale, ids, padded, counts, starts, out, out_scale, row_experts, slots
        )
        return out, sglang.tma_align_input_scale(out_scale) if scales else None, slots

    return {"SGLang": call} if sglang else {}


def combine(
    rows: Sequence[Shared], slots: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor
) -> Peers:
    sglang: Any = optional(_KERNELS)
    if not sglang:
        return {}
    (tokens, top_k), hidden = ids.shape, rows[0].torch.shape[1]
    slots, ids = slots.int().contiguous(), ids.int()

    def reorder(i: int) -> torch.Tensor:
        out = rows[i].torch.new_empty(tokens, hidden)
        sglang.post_reorder_deepgemm(
            rows[i].torch, out, slots, ids, weights, top_k, tokens, hidden, 1
        )
        return out

    def gather(i: int) -> torch.Tensor:
        out = rows[i].torch.new_empty(tokens, hidden)
        sglang.ep_gather(rows[i].torch, ids, weights, slots, out)
        return out

    peers: Peers = {"SGLang reorder": reorder}
    return peers if hidden % 128 else {**peers, "SGLang gather": gather}
