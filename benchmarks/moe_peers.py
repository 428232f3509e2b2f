"""The routers of SGLang, FlashInfer and vLLM, and SGLang's kernels around the experts' GEMMs."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from .harness import Contender, Peer, Peers, Shared, checked, optional
from .models import Model
from .moe_checks import check_combine, check_dispatch, check_route, check_sorted

KERNELS = "sglang.kernels.ops.moe.ep_moe_kernels"


def _int32(*shape: int) -> torch.Tensor:
    return torch.empty(shape, device="cuda", dtype=torch.int32)


def _sglang_routers(xs: Sequence[Shared], bias: torch.Tensor | None, model: Model) -> Peers:
    warp: Any = optional("sglang.kernels.ops.moe.moe_route_warp")
    gate: Any = optional("sglang.kernels.ops.moe.moe_fused_gate")
    rule = bias, model.top_k, model.scoring, 0, True, model.routed_scale, True
    groups = {"num_expert_group": model.n_group, "topk_group": model.topk_group}
    fits_warp = model.experts % 32 == 0 and model.experts <= 512

    # SGLang itself turns to Triton under 128 experts, though the warp kernel serves fewer.
    calls: dict[str, Contender] = {}
    if warp and fits_warp:
        calls["SGLang"] = lambda i: warp.moe_route_warp(xs[i].torch, *rule, **groups)
    if gate and (not fits_warp or model.experts < 128):
        calls["SGLang Triton"] = lambda i: gate.moe_fused_gate(xs[i].torch, *rule, **groups)

    def check(outputs: Any) -> None:
        if model.scoring == "softmax" and bias is not None:  # it biases the logits, not the scores
            check_route(outputs, xs[0].torch.double() + bias, None, model, is_peer=True)
        else:
            check_route(outputs, xs[0].torch, bias, model, is_peer=True)

    return checked(calls, check)


def route(xs: Sequence[Shared], bias: torch.Tensor | None, model: Model) -> Peers:
    flashinfer: Any = optional("flashinfer.fused_moe.fused_routing_dsv3")
    shape, choice = (len(xs[0].torch), model.top_k), (model.n_group, model.topk_group, model.top_k)
    is_sigmoid = model.scoring == "sigmoid"

    def by_flashinfer(i: int) -> Any:
        outputs = xs[i].torch.new_empty(shape), _int32(*shape)
        # Its check wants as many groups as choices, but its kernel also serves a single group.
        flashinfer.fused_topk_deepseek(
            xs[i].torch, bias, *choice, model.routed_scale, *outputs, skip_check=model.n_group == 1
        )
        return outputs

    def by_vllm(i: int) -> Any:
        ops = torch.ops._moe_C
        if is_sigmoid:
            return ops.grouped_topk(xs[i].torch, *choice, True, model.routed_scale, bias, 1)
        outputs = xs[i].torch.new_empty(shape), _int32(*shape)
        ops.topk_softmax(*outputs, _int32(*shape), xs[i].torch, True, bias, None)
        return outputs

    calls: dict[str, Contender] = {}
    if flashinfer and is_sigmoid and model.experts <= 384 and model.top_k <= 8:
        calls["FlashInfer"] = by_flashinfer
    if xs[0].torch.dtype == torch.float32 and optional("vllm._C"):
        calls["vLLM"] = by_vllm
    check = partial(check_route, logits=xs[0].torch, bias=bias, model=model, is_peer=True)
    return _sglang_routers(xs, bias, model) | checked(calls, check)


def sort_by_expert(ids: Sequence[Shared], experts: int, block: int) -> Peers:
    sglang: Any = optional("sglang.srt.layers.moe.moe_runner.triton_utils.moe_align_block_size")
    peer = Peer(
        lambda i: sglang.moe_align_block_size(ids[i].torch, block, experts),
        lambda outputs: check_sorted(outputs, ids[0].torch, block, in_order=False),
    )
    return {"SGLang": peer} if sglang else {}


def masked_dispatch(xs: Sequence[Shared], ids: torch.Tensor, experts: int, capacity: int) -> Peers:
    sglang: Any = optional(KERNELS)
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
        return out, slots, counts

    def check(outputs: Any) -> None:
        check_dispatch(outputs[0], outputs[1], xs[0].torch, ids)

    return {"SGLang": Peer(call, check)} if sglang else {}


def aligned_dispatch(
    xs: Sequence[torch.Tensor],
    scales: Sequence[torch.Tensor] | None,
    ids: torch.Tensor,
    experts: int,
) -> Peers:
    """It is given the counts, and its atomics order the rows differently at each call."""
    sglang: Any = optional(KERNELS)
    if not sglang:
        return {}
    counts = ids[ids >= 0].bincount(minlength=experts).int()
    padded, ids = (counts + 127) // 128 * 128, ids.int()
    rows = int(padded.sum())

    def call(i: int) -> Any:
        out, slots = xs[i].new_empty(rows, xs[i].shape[1]), _int32(*ids.shape)
        scale = out_scale = None
        if scales:
            scale, out_scale = scales[i], scales[i].new_empty(rows, scales[i].shape[1])
        starts, row_experts = _int32(experts), _int32(rows)
        sglang.ep_scatter(
            xs[i], scale, ids, padded, counts, starts, out, out_scale, row_experts, slots
        )
        return out, sglang.tma_align_input_scale(out_scale) if scales else None, slots

    def check(outputs: Any) -> None:
        out, out_scale, slots = outputs
        check_dispatch(out, slots, xs[0], ids)
        if scales:
            check_dispatch(out_scale, slots, scales[0], ids)

    return {"SGLang": Peer(call, check)}


def combine(
    rows: Sequence[Shared], slots: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor
) -> Peers:
    """`slots`, `ids` and `weights` are `[T, K]`. A choice to skip has a slot and an id of -1."""
    sglang: Any = optional(KERNELS)
    fused: Any = optional("sglang.kernels.ops.moe.moe_finalize_fuse_shared")
    (tokens, top_k), hidden = ids.shape, rows[0].torch.shape[-1]
    slots, ids, weights = (t.contiguous() for t in (slots.int(), ids.int(), weights.float()))
    ys = [y.torch.view(-1, hidden) for y in rows]

    def finalize(i: int) -> torch.Tensor:
        # Like ours, it must wait for the previous kernel before it reads the slots.
        return fused.moe_finalize_fuse_shared(
            ys[i], slots.view(-1), weights, None, top_k, enable_pdl=True, routing_ready=False
        )

    def reorder(i: int) -> torch.Tensor:
        out = ys[i].new_empty(tokens, hidden)
        sglang.post_reorder_deepgemm(ys[i], out, slots, ids, weights, top_k, tokens, hidden, 1)
        return out

    def gather(i: int) -> torch.Tensor:
        out = ys[i].new_empty(tokens, hidden)
        sglang.ep_gather(ys[i], ids, weights, slots, out)
        return out

    calls: dict[str, Contender] = {"SGLang finalize": finalize} if fused else {}
    if sglang:
        calls["SGLang reorder"] = reorder
    if sglang and hidden % 128 == 0:
        calls["SGLang gather"] = gather
    return checked(calls, lambda out: check_combine(out, ys[0], slots, weights))
