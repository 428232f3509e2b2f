"""The choice of experts."""

import numpy as np

from .arrays import best_first, column, make, overwrite, read, softmax

__all__ = [
    "grouped_topk",
    "moe_redundant_topk_select",
    "moe_topk_select",
    "noaux_tc",
    "noaux_tc_redundant",
]


def choose(scores, bias, top_k):
    ids = best_first(scores if bias is None else scores + column(bias))[:, :top_k]
    return np.take_along_axis(scores, ids, 1), ids


def _in_groups(scores, biased, n_group, topk_group, top_k, renormalize, factor):
    groups = biased.reshape(len(biased), n_group, biased.shape[1] // n_group)
    ranks = np.argsort(best_first(np.sort(groups)[..., -2:].sum(-1)))
    ids = best_first(np.where(ranks[..., None] < topk_group, groups, -np.inf).reshape(biased.shape))
    weights = np.take_along_axis(scores, ids[:, :top_k], 1)
    weights *= factor / (1e-20 + weights.sum(1, keepdims=True) if renormalize else 1)
    dense = np.zeros(scores.shape)
    np.put_along_axis(dense, ids[:, :top_k], weights, 1)
    return dense, make(weights, "float32"), make(ids[:, :top_k], "int64")


def _random_words(seed, count):
    """The kernels' xorshift, as the signed integers that they take it for."""
    for _ in range(count):
        seed ^= seed >> 7
        seed ^= seed << 9 & 0xFFFFFFFF
        seed ^= seed >> 13
        yield seed - (seed >> 31 << 32)


def _replicas(ids, table, lengths, stats):
    """A negative word leaves a negative remainder, and so reads the table's previous row."""
    ids, table = read(ids), read(table)
    overwrite(stats, column(stats) + np.bincount(ids.ravel(), minlength=len(table)))
    words = [list(_random_words(257 * token, ids.shape[1])) for token in range(len(ids))]
    copies = np.fmod(np.array(words, int).reshape(ids.shape), column(lengths)[ids])
    return make(table.ravel()[ids * table.shape[1] + copies], "int64")


def _softmax_choice(gating_logits, bias, top_k, renormalize, shift=0):
    """`shift` is added to the bias, but not taken off the weights again."""
    scores = softmax(read(gating_logits).reshape(-1, gating_logits.shape[-1])) + shift
    weights, ids = choose(scores, bias, top_k)
    weights /= weights.sum(1, keepdims=True) if renormalize else 1
    return [make(ids, "int64"), make(weights, "float32")]


def moe_topk_select(gating_logits, bias, moe_topk, apply_norm_weight):
    """With 256 experts, each of the upper half gets the bias of the expert 124 before it."""
    shift = 0
    if bias is not None and gating_logits.shape[-1] == 256:
        shift = np.r_[np.zeros(128), column(bias)[4:132] - column(bias)[128:]]
    return _softmax_choice(gating_logits, bias, moe_topk, apply_norm_weight, shift)


def moe_redundant_topk_select(
    gating_logits,
    expert_id_to_ep_rank_array,
    expert_in_rank_num_list,
    tokens_per_expert_stats_list,
    bias,
    moe_topk,
    apply_norm_weight,
    enable_softmax_top_k_fused,
):
    ids, weights = _softmax_choice(gating_logits, bias, moe_topk, apply_norm_weight)
    if not apply_norm_weight or enable_softmax_top_k_fused:
        return [ids, weights]
    tables = expert_id_to_ep_rank_array, expert_in_rank_num_list, tokens_per_expert_stats_list
    return [_replicas(ids, *tables), weights]


def noaux_tc(
    scores, scores_with_bias, n_group, topk_group, topk, renormalize, routed_scaling_factor
):
    options = n_group, topk_group, topk, renormalize, routed_scaling_factor
    dense, weights, ids = _in_groups(read(scores), read(scores_with_bias), *options)
    return [overwrite(scores, dense), weights, ids]


def noaux_tc_redundant(
    expert_id_to_ep_rank_array,
    expert_in_rank_num_list,
    tokens_per_expert_stats_list,
    redundant_ep_rank_num_plus_one,
    **rest,
):
    scores, weights, ids = noaux_tc(**rest)
    tables = expert_id_to_ep_rank_array, expert_in_rank_num_list, tokens_per_expert_stats_list
    return [scores, weights, _replicas(ids, *tables), tokens_per_expert_stats_list]


def grouped_topk(gating_output, e_score_correction_bias, **options):
    scores = 1 / (1 + np.exp(-read(gating_output)))
    biased = scores + column(e_score_correction_bias)
    return noaux_tc(make(scores, "float32"), make(biased, "float32"), **options)
