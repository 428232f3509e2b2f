"""FastDeploy's samplers and filters on probabilities."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any, Literal

import paddle
from paddle import Tensor

from ..._options import choice
from ..._paddle import in_dynamic_mode, nonce, run
from ...sampling import TopPMode

_RULES = {"base_non_truncated": "non-truncated", "rejection": "rejection"}


def _may_filter(function: str, name: str, host_copy: Sequence[Any] | None, unknown: bool) -> bool:
    """FastDeploy keeps host copies of some options, to skip work without a sync. `unknown` is
    what it assumes without one."""
    try:
        if host_copy is None or len(host_copy) == 0:
            return unknown
        return any(value > 0 for value in host_copy)
    except (TypeError, ValueError):
        raise TypeError(f"{function}: {name} must be a list of numbers") from None


def beside(x: Tensor, tensor: Tensor | None) -> Tensor | None:
    """FastDeploy keeps some tensors on the host. This copies one to the GPU if `x` is there."""
    if not isinstance(tensor, Tensor) or not in_dynamic_mode() or tensor.place.is_gpu_place():
        return tensor
    if not isinstance(x, Tensor) or not x.place.is_gpu_place() or 0 in tensor.shape:
        return tensor
    return tensor._copy_to(x.place, False)


def rejection_top_p_sampling(
    probs: Tensor, top_p: Tensor, top_k: Tensor | None = None, seed: int = -1
) -> Tensor:
    """`[B, 1]` ids. Top-k and top-p both judge the original probabilities, and ties all stay."""
    arguments = {
        "caller": "rejection_top_p_sampling",
        "x": probs,
        "ps": top_p,
        "top_k": top_k,
        "seed": seed,
        "nonce": nonce(seed),
        "rule": "rejection",
        "joint": True,
        "greedy_top_1": False,
    }
    return run("top_p_sampling", arguments)[1]


def top_k_renorm_probs(probs: Tensor, top_k: Tensor) -> Tensor:
    """Keeps what is at least the k-th largest value and renormalises. k <= 0 copies the row."""
    return run("top_k_renorm_probs", {"probs": probs, "top_k": top_k})[0]


def min_p_sampling(
    probs: Tensor, min_p_arr: Tensor, min_p_arr_cpu: Sequence[float] | None = None
) -> Tensor:
    """Zeroes what is under `min_p` times the row's maximum, and does not renormalise.

    With two arguments this is upstream's op, and with three its Python wrapper.
    """
    if not _may_filter("min_p_sampling", "min_p_arr_cpu", min_p_arr_cpu, unknown=True):
        return probs
    return run("min_p_sampling", {"probs": probs, "min_p": min_p_arr})[0]


def top_k_top_p_sampling(
    x: Tensor,
    top_p: Tensor,
    top_k: Tensor | None = None,
    top_k_list: Sequence[int] | None = None,
    threshold: Tensor | None = None,
    topp_seed: Tensor | None = None,
    seed: int = -1,
    k: int = 0,
    mode: TopPMode = "truncated",
    order: Literal["top_k_first", "joint"] = "top_k_first",
) -> tuple[Tensor | None, Tensor]:
    """`(probabilities or None, ids)`, by the rule that `FD_SAMPLING_CLASS` names.

    `top_k` applies if `top_k_list` holds a positive k, and in the class `rejection` also without a
    list. k = 1 gives the lowest id of tied maxima. Every class applies `topp_seed`.
    """
    choice("top_k_top_p_sampling", "mode", mode, "truncated", "non-truncated")
    choice("top_k_top_p_sampling", "order", order, "top_k_first", "joint")
    sampling_class = os.environ.get("FD_SAMPLING_CLASS", "base").lower()
    rule = _RULES.get(sampling_class, "truncated")
    if sampling_class == "air":
        rule = mode
    elif rule == "truncated" and paddle.is_compiled_with_rocm():
        rule = "non-truncated"  # upstream's own sampler for DCU keeps the last token whole

    rejection = rule == "rejection"
    has_top_k = _may_filter("top_k_top_p_sampling", "top_k_list", top_k_list, unknown=rejection)
    arguments = {
        "caller": "top_k_top_p_sampling",
        "x": x,
        "ps": top_p,
        "top_k": top_k if has_top_k else None,
        "threshold": None if rejection else threshold,
        "topp_seed": beside(x, topp_seed),
        "seed": seed,
        "nonce": nonce(seed) if topp_seed is None else None,
        "rule": rule,
        "joint": rejection and order == "joint",
    }
    scores, ids, *_ = run("top_p_sampling", arguments)
    return None if rejection else scores, ids
