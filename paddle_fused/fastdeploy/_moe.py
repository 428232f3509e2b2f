"""FastDeploy's routing and permutation ops."""

from __future__ import annotations

from numbers import Real
from typing import Any

from paddle import Tensor

from .._paddle import caller, is_tensor, require_strides, run

_TOPK_SELECT = caller(
    "moe_topk_select", logits="gating_logits", top_k="moe_topk", renormalize="apply_norm_weight"
)
_NOAUX = caller("noaux_tc", logits="scores", top_k="topk", routed_scale="routed_scaling_factor")
_MOE_SCORES = caller(
    "get_moe_scores",
    logits="gating_output",
    bias="e_score_correction_bias",
    routed_scale="routed_scaling_factor",
)
_PERMUTE = caller(
    "prefill_permute_to_masked_gemm",
    x_scale="scale",
    expert_ids="topk_ids",
    num_experts="num_local_experts",
    capacity="max_token_num",
)
_DEPERMUTE = caller("depermute_prefill_combine", slots="indice_map", weights="topk_weights")


def moe_topk_select(
    gating_logits: Tensor,
    bias: Tensor | None,
    moe_topk: int,
    apply_norm_weight: bool,
    enable_softmax_top_k_fused: bool = False,
) -> list[Tensor]:
    """`[ids, weights]` by softmax. The last flag only chooses a kernel upstream, and is ignored."""
    arguments = {
        "caller": _TOPK_SELECT,
        "logits": gating_logits,
        "top_k": moe_topk,
        "bias": bias,
        "renormalize": apply_norm_weight,
    }
    weights, ids = run("route_v2", arguments)
    return [ids, weights]


def noaux_tc(
    scores: Tensor,
    scores_with_bias: Tensor,
    n_group: int,
    topk_group: int,
    topk: int,
    renormalize: bool | float = True,
    routed_scaling_factor: float | None = None,
) -> list[Tensor]:
    """`[scores, weights, ids]` by grouped top-k. `scores` is overwritten with the weights.

    The older form has no `renormalize`, and always renormalises.
    """
    if routed_scaling_factor is None:
        if isinstance(renormalize, bool):
            raise TypeError("noaux_tc: routed_scaling_factor is missing")
        renormalize, routed_scaling_factor = True, renormalize
    options = {
        "caller": _NOAUX,
        "top_k": topk,
        "n_group": n_group,
        "topk_group": topk_group,
        "renormalize": renormalize,
        "routed_scale": routed_scaling_factor,
    }
    return list(
        run("noaux_tc_v2", {"scores": scores, "scores_with_bias": scores_with_bias, **options})
    )


def _at_least_one(count: Any) -> Any:
    return 1 if isinstance(count, Real) and count < 1 else count


def get_moe_scores(
    gating_output: Tensor,
    n_group: int,
    topk_group: int,
    top_k: int,
    routed_scaling_factor: float,
    e_score_correction_bias: Tensor | None,
    renormalize: bool = False,
    *later_options: Any,
    **named_later_options: Any,
) -> tuple[Tensor, Tensor, Tensor]:
    """Sigmoid, bias and `noaux_tc` in one launch. Options of later revisions must be unset."""
    if sets_later_options(later_options, named_later_options):
        raise ValueError(
            "get_moe_scores: redundant experts and other later options are not supported"
        )
    arguments = {
        "caller": _MOE_SCORES,
        "logits": gating_output,
        "bias": e_score_correction_bias,
        "top_k": top_k,
        "n_group": _at_least_one(n_group),
        "topk_group": _at_least_one(topk_group),
        "renormalize": renormalize,
        "routed_scale": routed_scaling_factor,
    }
    weights, ids, scores = run("get_moe_scores", arguments)
    return scores, weights, ids


def sets_later_options(options: tuple[Any, ...], named: dict[str, Any]) -> bool:
    # The count of redundant ranks defaults to 1 upstream, and means nothing without its tensors.
    return any(
        not (option is None or option is False or (type(option) is int and option == 1))
        for option in (*options, *named.values())
    )


def prefill_permute_to_masked_gemm(
    x: Tensor,
    scale: Tensor,
    topk_ids: Tensor,
    num_local_experts: int,
    max_token_num: int,
    make_scale_interleaved: bool = False,
) -> list[Tensor]:
    """`[permute_x, permute_scale, permuted_indice_map, token_nums_per_expert]`, in token order."""
    for name, value in ("scale", scale), ("max_token_num", max_token_num):
        if value is None:
            raise TypeError(f"prefill_permute_to_masked_gemm: {name} cannot be None")
    if not make_scale_interleaved:
        require_strides("prefill_permute_to_masked_gemm")
    arguments = {
        "caller": _PERMUTE,
        "x": x,
        "x_scale": scale,
        "expert_ids": topk_ids,
        "num_experts": num_local_experts,
        "capacity": max_token_num,
        "as_fastdeploy": True,
        "make_scale_interleaved": make_scale_interleaved,
    }
    rows, slots, counts, _, _, scales = run("dispatch_v2", arguments)
    return [rows, scales, slots, counts]


def depermute_prefill_combine(
    x: Tensor, indice_map: Tensor, topk_weights: Tensor, num_worst_tokens: int
) -> Tensor:
    """`combine`. A token with no valid slot gets zeros."""
    if is_tensor(indice_map) and list(indice_map.shape[:1]) not in ([num_worst_tokens], [-1]):
        raise ValueError(
            f"depermute_prefill_combine: indice_map must have {num_worst_tokens} rows, "
            f"got shape {indice_map.shape}"
        )
    arguments = {"caller": _DEPERMUTE, "x": x, "slots": indice_map, "weights": topk_weights}
    return run("combine_v2", arguments)[0]
