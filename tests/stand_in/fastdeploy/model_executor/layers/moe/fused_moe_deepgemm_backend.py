"""Copies the permutation ops and the counting on import, and looks the rest up at each call."""

import fastdeploy
import paddle
from fastdeploy.model_executor.layers.moe.moe import get_moe_scores
from fastdeploy.setting import ON_DCU

if not ON_DCU:
    from fastdeploy.model_executor.ops.gpu import (
        count_tokens_per_expert_func,
        depermute_prefill_combine,
        prefill_permute_to_masked_gemm,
    )


def apply(x, logits, bias):
    """A layer of two experts in fixed buffers, whose GEMMs do nothing."""
    _, weights, ids = get_moe_scores(logits, 1, 1, 1, 1.0, bias, True)
    rows, _, slots, counts = prefill_permute_to_masked_gemm(x, x, ids, 2, len(x))
    rows = fastdeploy.model_executor.ops.gpu.group_swiglu_with_masked(rows, counts)
    return depermute_prefill_combine(rows, slots, weights, len(x))


def apply_tp(x, gating, replicas, lengths, loads, gemm):
    ids, weights = fastdeploy.model_executor.ops.gpu.moe_redundant_topk_select(
        gating_logits=gating,
        expert_id_to_ep_rank_array=replicas,
        expert_in_rank_num_list=lengths,
        tokens_per_expert_stats_list=loads,
        bias=None,
        moe_topk=2,
        apply_norm_weight=True,
        enable_softmax_top_k_fused=False,
        redundant_ep_rank_num_plus_one=2,
    )
    q, scale = paddle.incubate.nn.functional.fp8_quant_blockwise(
        x, using_pow2_scale=False, output_scale_transpose=False
    )
    counts = count_tokens_per_expert_func(ids, gating.shape[1] + 1)
    rows, scales, row_map, _, _, row_weights, chosen, _, _ = (
        fastdeploy.model_executor.ops.gpu.ep_moe_expert_dispatch_fp8(
            q, scale[: x.shape[0]], ids, weights, counts[0], counts[1], False, -1
        )
    )
    return fastdeploy.model_executor.ops.gpu.ep_moe_expert_combine(
        gemm(rows, scales), row_weights, row_map, chosen, None, False, 1.0
    )
