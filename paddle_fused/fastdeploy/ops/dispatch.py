"""The ops that FastDeploy's CUTLASS, DeepGEMM and Triton layers run around their GEMMs."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any, Literal

import paddle
from paddle import Tensor

from ..._options import flag
from ..._paddle import dtype_name, is_tensor, require_strides, run

QuantType = Literal["w16a16", "weight_only_int8", "weight_only_int4", "w4w2", "w4a8", "w4afp8"]


def expert_dispatch_arguments(
    input: Tensor,
    gating_output: Tensor,
    gating_correction_bias: Tensor | None,
    w4a8_in_scale: Tensor | None,
    moe_topk: int,
    group_moe: bool,
    moe_quant_type: QuantType,
    topk_only_mode: bool,
) -> dict[str, Any]:
    if flag("moe_expert_dispatch", "group_moe", group_moe):
        raise ValueError("moe_expert_dispatch: group_moe is not supported")
    return {
        "input": input,
        "logits": gating_output,
        "bias": gating_correction_bias,
        "in_scale": w4a8_in_scale,
        "top_k": moe_topk,
        "moe_quant_type": moe_quant_type,
        "topk_only_mode": topk_only_mode,
    }


def moe_expert_dispatch(
    input: Tensor,
    gating_output: Tensor,
    gating_correction_bias: Tensor | None,
    w4a8_in_scale: Tensor | None,
    moe_topk: int,
    group_moe: bool,
    moe_quant_type: QuantType,
    topk_only_mode: bool,
) -> list[Tensor]:
    """Routes the tokens and sorts their rows by expert. Returns the eight outputs of FastDeploy
    2.5 and later: rows, running counts, the `[K, T]` map, weights, ids, the rows' experts, their
    ranges, and the largest count."""
    arguments = expert_dispatch_arguments(
        *(input, gating_output, gating_correction_bias, w4a8_in_scale),
        *(moe_topk, group_moe, moe_quant_type, topk_only_mode),
    )
    return list(run("moe_expert_dispatch", arguments))


def moe_expert_reduce(
    ffn_out: Tensor,
    top_k_weight: Tensor,
    permute_indices_per_token: Tensor,
    top_k_indices: Tensor,
    down_proj_bias: Tensor | None,
    norm_topk_prob: bool,
    routed_scaling_factor: float,
) -> Tensor:
    """The weighted sum of each token's rows, with their experts' biases."""
    arguments = {
        "x": ffn_out,
        "weights": top_k_weight,
        "slots": permute_indices_per_token,
        "expert_ids": top_k_indices,
        "bias": down_proj_bias,
        "norm_topk_prob": norm_topk_prob,
        "routed_scaling_factor": routed_scaling_factor,
    }
    return run("moe_expert_reduce", arguments)[0]


def ep_moe_expert_dispatch(
    input: Tensor,
    topk_ids: Tensor,
    topk_weights: Tensor,
    up_gate_proj_in_scale: Tensor | None,
    token_nums_per_expert: Sequence[int],
    token_nums_this_rank: int,
    moe_quant_type: QuantType,
) -> list[Tensor]:
    """Rows, the `[E, T]` map, running counts, the rows' weights, the `[T, E]` chosen experts,
    counts, the rows' experts, and their ranges. What exceeds an expert's count is dropped."""
    if not isinstance(token_nums_per_expert, (list, tuple)):
        raise TypeError("ep_moe_expert_dispatch: token_nums_per_expert must be a list")
    arguments = {
        "input": input,
        "topk_ids": topk_ids,
        "topk_weights": topk_weights,
        "in_scale": up_gate_proj_in_scale,
        "listed_rooms": list(map(operator.index, token_nums_per_expert)),
        "num_rows": token_nums_this_rank,
        "moe_quant_type": moe_quant_type,
    }
    return list(run("ep_moe_expert_dispatch", arguments))


def ep_moe_expert_dispatch_fp8(
    input: Tensor,
    scale: Tensor,
    topk_ids: Tensor,
    topk_weights: Tensor,
    counts: Tensor,
    padded_counts: Tensor,
    use_in_ep: bool,
    token_nums_this_rank_padded: int,
) -> list[Tensor]:
    """Rows, scales, the `[E, T]` map, running counts plain and padded, the rows' weights, the
    `[T, E]` chosen experts, counts, and `m_indices`. The op counts for itself."""
    if dtype_name(scale) == "int32":
        require_strides("ep_moe_expert_dispatch_fp8")
    arguments = {
        "input": input,
        "scale": scale,
        "topk_ids": topk_ids,
        "topk_weights": topk_weights,
        "counts": counts,
        "rooms": padded_counts,
        "use_in_ep": use_in_ep,
        "num_rows": token_nums_this_rank_padded,
    }
    rows, scales, running, row_map, *rest = run("ep_moe_expert_dispatch_fp8", arguments)
    return [rows, scales, row_map, running, *rest]


def ep_moe_expert_combine(
    ffn_out: Tensor,
    expert_scales_float: Tensor,
    permute_indices_per_token: Tensor,
    top_k_indices: Tensor,
    down_proj_bias: Tensor | None,
    norm_topk_prob: bool,
    routed_scaling_factor: float,
) -> Tensor:
    """The weighted sum of each token's rows, plus unweighted biases. As upstream does, it ignores
    the last two arguments."""
    arguments = {
        "x": ffn_out,
        "weights": expert_scales_float,
        "slots": permute_indices_per_token,
        "top_k_indices": top_k_indices,
        "bias": down_proj_bias,
    }
    return run("ep_moe_expert_combine", arguments)[0]


def count_tokens_per_expert_func(
    topk_ids: Tensor, num_experts: int, compute_padded_cumsum: bool = False
) -> Tensor:
    """int32 rows: the counts, each rounded up to 128, and if asked the running sum of those."""
    arguments = {
        "topk_ids": topk_ids,
        "num_experts": num_experts,
        "compute_padded_cumsum": compute_padded_cumsum,
    }
    return run("count_tokens_per_expert_func", arguments)[0]


def tritonmoe_preprocess(
    topk_ids: Tensor, num_experts: int, GEMM_BLOCK_SIZE_M: int
) -> list[Tensor]:
    """`sort_by_expert` in upstream's sizes. Ids of -1 form leading blocks of expert -1."""
    arguments = {
        "expert_ids": topk_ids,
        "num_experts": num_experts,
        "align": GEMM_BLOCK_SIZE_M,
    }
    return list(run("tritonmoe_preprocess", arguments))


def prefill_permute_to_masked_gemm(
    x: Tensor, scale: Tensor, topk_ids: Tensor, num_local_experts: int, max_token_num: int
) -> list[Tensor]:
    """`[permute_x, permute_scale, permuted_indice_map, token_nums_per_expert]`, in token order.

    The NVFP4 layer has no scales yet, and passes a tensor of shape `[0]`.
    """
    for name, value in ("scale", scale), ("max_token_num", max_token_num):
        if value is None:
            raise TypeError(f"prefill_permute_to_masked_gemm: {name} cannot be None")
    has_scales = not is_tensor(scale) or list(scale.shape) != [0]
    if has_scales:
        require_strides("prefill_permute_to_masked_gemm")
    arguments = {
        "x": x,
        "x_scale": scale if has_scales else None,
        "expert_ids": topk_ids,
        "num_experts": num_local_experts,
        "capacity": max_token_num,
    }
    rows, slots, counts, *rest = run("prefill_permute_to_masked_gemm", arguments)
    scales = rest[2] if has_scales else paddle.empty([*rows.shape[:2], 0], scale.dtype)
    return [rows, scales, slots, counts]


def depermute_prefill_combine(
    x: Tensor, indice_map: Tensor, topk_weights: Tensor, num_worst_tokens: int
) -> Tensor:
    """`combine`. A token with no valid slot stays unwritten, as upstream leaves it."""
    if is_tensor(indice_map) and list(indice_map.shape[:1]) not in ([num_worst_tokens], [-1]):
        raise ValueError(
            f"depermute_prefill_combine: indice_map must have {num_worst_tokens} rows, "
            f"got shape {indice_map.shape}"
        )
    arguments = {
        "caller": "depermute_prefill_combine",
        "x": x,
        "slots": indice_map,
        "weights": topk_weights,
        "zero_padding": False,
    }
    return run("combine", arguments)[0]
