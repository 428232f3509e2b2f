"""The choice of experts."""

import numpy as np
from fastdeploy.setting import best_first, column, counted, make, overwrite, read, softmax


def choose(scores, bias, top_k):
    ids = best_first(scores if bias is None else scores + column(bias))[:, :top_k]
    return np.take_along_axis(scores, ids, 1), ids


def _in_groups(scores, biased, n_group, topk_group, top_k, renormalize, factor):
    groups = biased.reshape(len(biased), n_group, -1)
    ranks = np.argsort(best_first(np.sort(groups)[..., -2:].sum(-1)))
    ids = best_first(np.where(ranks[..., None] < topk_group, groups, -np.inf).reshape(biased.shape))
    weights = np.take_along_axis(scores, ids[:, :top_k], 1)
    weights *= factor / (1e-20 + weights.sum(1, keepdims=True) if renormalize else 1)
    dense = np.zeros(scores.shape)
    np.put_along_axis(dense, ids[:, :top_k], weights, 1)
    return dense, make(weights, "float32"), make(ids[:, :top_k], "int64")


def _replicas(ids, table, lengths, stats):
    ids = read(ids)
    overwrite(stats, column(stats) + np.bincount(ids.ravel(), minlength=len(table)))
    return make(read(table)[ids, np.arange(len(ids))[:, None] % column(lengths)[ids]], "int64")


@counted
def moe_topk_select(gating_logits, bias, moe_topk, apply_norm_weight, enable_softmax_top_k_fused):
    weights, ids = choose(softmax(read(gating_logits)), bias, moe_topk)
    weights /= weights.sum(1, keepdims=True) if apply_norm_weight else 1
    return [make(ids, "int64"), make(weights, "float32")]


@counted
def moe_redundant_topk_select(
    gating_logits,
    expert_id_to_ep_rank_array,
    expert_in_rank_num_list,
    tokens_per_expert_stats_list,
    bias,
    moe_topk,
    apply_norm_weight,
    enable_softmax_top_k_fused,
    redundant_ep_rank_num_plus_one,
):
    ids, weights = moe_topk_select.__wrapped__(gating_logits, bias, moe_topk, apply_norm_weight, 0)
    if not apply_norm_weight or enable_softmax_top_k_fused:
        return [ids, weights]
    tables = expert_id_to_ep_rank_array, expert_in_rank_num_list, tokens_per_expert_stats_list
    return [_replicas(ids, *tables), weights]


@counted
def noaux_tc(scores, scores_with_bias, n_group, topk_group, topk, *rest):
    """Takes `renormalize` before the factor, or in the older form only the factor."""
    options = n_group, topk_group, topk, *(True, *rest)[-2:]
    dense, weights, ids = _in_groups(read(scores), read(scores_with_bias), *options)
    return [overwrite(scores, dense), weights, ids]


@counted
def noaux_tc_redundant(scores, scores_with_bias, table, lengths, stats, *options):
    dense, weights, ids = _in_groups(read(scores), read(scores_with_bias), *options[:-1])
    return [overwrite(scores, dense), weights, _replicas(ids, table, lengths, stats), stats]


@counted
def grouped_topk(gating_output, e_score_correction_bias, *options):
    scores = 1 / (1 + np.exp(-read(gating_output)))
    dense, weights, ids = _in_groups(scores, scores + column(e_score_correction_bias), *options)
    return [make(dense, "float32"), weights, ids]
