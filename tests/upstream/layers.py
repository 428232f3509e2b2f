"""The ops of each kind of MoE layer, in FastDeploy's order, around GEMMs that do nothing."""

import paddle

from .originals.arrays import HAS_FP8


def cutlass_tp(modules, x, gating, bias=None):
    """With a bias it routes as for DeepSeek, twice."""
    ops, is_routed = modules.ops, bias is not None
    if is_routed:
        gating, _, _ = modules.moe.get_moe_scores(gating, 2, 1, 2, 2.5, bias, True)
    rows, _, row_map, weights, ids, *_ = ops.moe_expert_dispatch(
        x, gating, None, None, 2, False, "w16a16", topk_only_mode=is_routed
    )
    return ops.moe_expert_reduce(
        rows, weights, row_map, ids, None, norm_topk_prob=not is_routed, routed_scaling_factor=1.0
    )


def cutlass_ep(ops, x, ids, weights, counts):
    rows, row_map, _, row_weights, chosen, *_ = ops.ep_moe_expert_dispatch(
        x, ids, weights, None, counts, sum(counts), "w16a16"
    )
    return ops.ep_moe_expert_combine(rows, row_weights, row_map, chosen, None, False, 1.0)


def deepgemm_masked(modules, x, logits, bias):
    """Two experts in fixed buffers."""
    ops = modules.ops
    _, weights, ids = modules.moe.get_moe_scores(logits, 1, 1, 1, 1.0, bias, True)
    rows, _, slots, counts = ops.prefill_permute_to_masked_gemm(x, x, ids, 2, len(x))
    hidden = ops.group_swiglu_with_masked(rows, counts)
    return ops.depermute_prefill_combine(hidden, slots, weights, len(x))


def deepgemm_tp(ops, x, gating, replicas, lengths, loads, gemm):
    ids, weights = ops.moe_redundant_topk_select(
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
    counts = ops.count_tokens_per_expert_func(ids, gating.shape[1] + 1, False)
    rows, scales, row_map, _, _, row_weights, chosen, _, _ = ops.ep_moe_expert_dispatch_fp8(
        q, scale[: x.shape[0]], ids, weights, counts[0], counts[1], False, -1
    )
    out = gemm(rows, scales)
    return ops.ep_moe_expert_combine(out, row_weights, row_map, chosen, None, False, 1.0)


def triton_inputs(ops, x, gating):
    """What the Triton layer prepares for its first GEMM."""
    ids, _ = ops.moe_topk_select(gating, None, 2, True, False)
    out = paddle.empty(x.shape, paddle.float8_e4m3fn if HAS_FP8 else "uint8")
    scales = paddle.empty([x.shape[0], 1], "float32")
    ops.dynamic_per_token_scaled_fp8_quant(out, x, scales, 0.0)
    return [out, scales, *ops.tritonmoe_preprocess_func(ids, gating.shape[1], 32)]
