"""Copies its routing ops on import."""

import contextlib

import numpy as np
from upstream.originals.arrays import column, make, read

with contextlib.suppress(ImportError):
    from fastdeploy.model_executor.ops.gpu import grouped_topk, noaux_tc, noaux_tc_redundant


def get_moe_scores(
    gating_output,
    n_group,
    topk_group,
    top_k,
    routed_scaling_factor,
    e_score_correction_bias,
    renormalize=False,
    expert_id_to_ep_rank_array=None,
    expert_in_rank_num_list=None,
    tokens_per_expert_stats_list=None,
    redundant_ep_rank_num_plus_one=1,
    topk_reduce_func=None,
    use_fused_cast=False,
):
    options = max(n_group, 1), max(topk_group, 1), top_k, renormalize, routed_scaling_factor
    if use_fused_cast and expert_id_to_ep_rank_array is None:
        return tuple(grouped_topk(gating_output, e_score_correction_bias, *options))
    scores = 1 / (1 + np.exp(-read(gating_output)))
    both = make(scores, "float32"), make(scores + column(e_score_correction_bias), "float32")
    if expert_id_to_ep_rank_array is None:
        return tuple(noaux_tc(*both, *options))
    tables = expert_id_to_ep_rank_array, expert_in_rank_num_list, tokens_per_expert_stats_list
    return tuple(noaux_tc_redundant(*both, *tables, *options, redundant_ep_rank_num_plus_one)[:3])
