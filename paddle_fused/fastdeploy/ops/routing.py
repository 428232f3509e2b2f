"""FastDeploy's routing ops."""

from __future__ import annotations

from numbers import Real
from typing import Any

from paddle import Tensor

from ..._options import flag
from ..._paddle import is_tensor, run


def moe_topk_select(
    gating_logits: Tensor,
    bias: Tensor | None,
    moe_topk: int,
    apply_norm_weight: bool,
    enable_softmax_top_k_fused: bool = False,
) -> list[Tensor]:
    """`[ids, weights]` by softmax. The last flag only chooses a kernel upstream, and is ignored."""
    arguments = {
        "caller": "moe_topk_select",
        "logits": gating_logits,
        "top_k": moe_topk,
        "bias": bias,
        "renormalize": apply_norm_weight,
    }
    weights, ids = run("route", arguments)
    return [ids, weights]


def _to_replicas(function: str, ids: Tensor, tables: dict[str, Any], width: int) -> Tensor:
    """Adds each choice to the loads, in place, and gives the physical ids."""
    replicas = tables["replicas"]
    if is_tensor(replicas) and list(replicas.shape[1:]) not in ([width], [-1]):
        raise ValueError(
            f"{function}: expert_id_to_ep_rank_array must have {width} columns, "
            f"got shape {replicas.shape}"
        )
    arguments = {"caller": function, "expert_ids": ids, **tables}
    return run("choose_and_count_replicas", arguments)[1]


def moe_redundant_topk_select(
    gating_logits: Tensor,
    expert_id_to_ep_rank_array: Tensor,
    expert_in_rank_num_list: Tensor,
    tokens_per_expert_stats_list: Tensor,
    bias: Tensor | None,
    moe_topk: int,
    apply_norm_weight: bool,
    enable_softmax_top_k_fused: bool,
    redundant_ep_rank_num_plus_one: int,
) -> list[Tensor]:
    """`moe_topk_select` with physical ids. It adds to `tokens_per_expert_stats_list` in place."""
    function = "moe_redundant_topk_select"
    is_fused = flag(function, "enable_softmax_top_k_fused", enable_softmax_top_k_fused)
    if not flag(function, "apply_norm_weight", apply_norm_weight) or is_fused:
        raise ValueError(f"{function}: with these flags upstream skips the table")
    ids, weights = moe_topk_select(gating_logits, bias, moe_topk, True)
    tables = {
        "replicas": expert_id_to_ep_rank_array,
        "lengths": expert_in_rank_num_list,
        "loads": tokens_per_expert_stats_list,
    }
    width = redundant_ep_rank_num_plus_one
    return [_to_replicas(function, ids, tables, width), weights]


def noaux_tc(
    scores: Tensor,
    scores_with_bias: Tensor,
    n_group: int,
    topk_group: int,
    topk: int,
    renormalize: bool,
    routed_scaling_factor: float,
) -> list[Tensor]:
    """`[scores, weights, ids]` by grouped top-k. `scores` is overwritten with the weights."""
    options = {
        "top_k": topk,
        "n_group": n_group,
        "topk_group": topk_group,
        "renormalize": renormalize,
        "routed_scale": routed_scaling_factor,
    }
    return list(
        run("noaux_tc", {"scores": scores, "scores_with_bias": scores_with_bias, **options})
    )


def _at_least_one(count: Any) -> Any:
    return 1 if isinstance(count, Real) and count < 1 else count


def grouped_topk(
    gating_output: Tensor,
    e_score_correction_bias: Tensor,
    n_group: int,
    topk_group: int,
    topk: int,
    renormalize: bool,
    routed_scaling_factor: float,
) -> list[Tensor]:
    """`[scores, weights, ids]`, as `noaux_tc` gives from the sigmoids of these logits."""
    arguments = {
        "caller": "grouped_topk",
        "logits": gating_output,
        "bias": e_score_correction_bias,
        "top_k": topk,
        "n_group": n_group,
        "topk_group": topk_group,
        "renormalize": renormalize,
        "routed_scale": routed_scaling_factor,
        "as_grouped_topk": True,
    }
    weights, ids, scores = run("get_moe_scores", arguments)
    return [scores, weights, ids]


def get_moe_scores(
    gating_output: Tensor,
    n_group: int,
    topk_group: int,
    top_k: int,
    routed_scaling_factor: float,
    e_score_correction_bias: Tensor | None,
    renormalize: bool = False,
    expert_id_to_ep_rank_array: Tensor | None = None,
    expert_in_rank_num_list: Tensor | None = None,
    tokens_per_expert_stats_list: Tensor | None = None,
    redundant_ep_rank_num_plus_one: int = 1,
    topk_reduce_func: Any = None,
    use_fused_cast: bool = False,
) -> tuple[Tensor, Tensor, Tensor]:
    """Sigmoid, bias and `noaux_tc` in one launch, and redundant experts in a second.

    Upstream reads `topk_reduce_func` only under `FD_USE_PHI_MOE_TOPK`, and it is ignored here.
    """
    arguments = {
        "logits": gating_output,
        "bias": e_score_correction_bias,
        "top_k": top_k,
        "n_group": _at_least_one(n_group),
        "topk_group": _at_least_one(topk_group),
        "renormalize": renormalize,
        "routed_scale": routed_scaling_factor,
        "as_grouped_topk": use_fused_cast if expert_id_to_ep_rank_array is None else False,
    }
    weights, ids, scores = run("get_moe_scores", arguments)
    if expert_id_to_ep_rank_array is not None:
        tables = {
            "replicas": expert_id_to_ep_rank_array,
            "lengths": expert_in_rank_num_list,
            "loads": tokens_per_expert_stats_list,
        }
        ids = _to_replicas("get_moe_scores", ids, tables, redundant_ep_rank_num_plus_one)
    return scores, weights, ids
