"""FastDeploy's routing and permutation ops."""

from __future__ import annotations

from typing import Any

from paddle import Tensor

from .._paddle import is_tensor, require_strides, run
from ..moe import combine, route


def moe_topk_select(
    gating_logits: Tensor,
    bias: Tensor | None,
    moe_topk: int,
    apply_norm_weight: bool,
    enable_softmax_top_k_fused: bool = False,
) -> list[Tensor]:
    """`[ids, weights]` by softmax. The last flag only chooses a kernel upstream, and is ignored."""
    weights, ids = route(gating_logits, moe_topk, bias=bias, renormalize=apply_norm_weight)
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
    options = topk, n_group, topk_group, renormalize, routed_scaling_factor
    if is_tensor(scores) and 0 in scores.shape:  # Paddle 2 cannot update an empty tensor in place
        return [scores, *run("moe_scores", scores, None, *options)[:2]]
    return list(run("noaux_tc", scores, scores_with_bias, *options))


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
    weights, ids, scores = run(
        "moe_scores", gating_output, e_score_correction_bias,
        top_k, max(n_group, 1), max(topk_group, 1), renormalize, routed_scaling_factor,
    )  # fmt: skip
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
    if max_token_num < 0:
        raise ValueError(
            "prefill_permute_to_masked_gemm: max_token_num must not be negative, "
            f"got {max_token_num}"
        )
    if not make_scale_interleaved:
        require_strides("prefill_permute_to_masked_gemm")
    layout = "fastdeploy_interleaved" if make_scale_interleaved else "fastdeploy"
    rows, slots, counts, _, _, scales = run(
        "dispatch_scaled", x, topk_ids, scale, num_local_experts, max_token_num, 0, False, layout
    )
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
    return combine(x, indice_map, topk_weights)
