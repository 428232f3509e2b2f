"""Looks its ops up at each call."""

import os

from fastdeploy.model_executor.ops import gpu
from fastdeploy.platforms import current_platform
from upstream.originals import sampling


def top_k_top_p_sampling(
    x,
    top_p,
    top_k=None,
    top_k_list=None,
    threshold=None,
    topp_seed=None,
    seed=-1,
    k=0,
    mode="truncated",
    order="top_k_first",
):
    name = os.environ.get("FD_SAMPLING_CLASS", "base").lower()
    if any(each > 0 for each in top_k_list) if top_k_list else name == "rejection":
        x = getattr(gpu, "top_k_renorm_probs", lambda x, _: x)(x, top_k)
    if name == "rejection":
        return None, gpu.rejection_top_p_sampling(x, top_p, None, seed)
    is_whole = name == "base_non_truncated" or current_platform.is_dcu()
    mode = "non-truncated" if is_whole else "truncated"
    return sampling.top_p_sampling(x, top_p, topp_seed=topp_seed, mode=mode)


def min_p_sampling(probs, min_p_arr, min_p_arr_cpu):
    if min_p_arr_cpu and max(min_p_arr_cpu) <= 0:
        return probs
    return (gpu if current_platform.is_cuda() else sampling).min_p_sampling(probs, min_p_arr)
