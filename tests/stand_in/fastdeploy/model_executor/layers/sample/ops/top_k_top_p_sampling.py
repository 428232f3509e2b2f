"""Looks its ops up at each call."""

import numpy as np
from fastdeploy import envs
from fastdeploy.model_executor.ops.gpu import _sampling
from fastdeploy.platforms import current_platform
from fastdeploy.setting import column, counted

# Paddle's own op has no CPU kernel.
_PADDLES_MODES = {
    "base": lambda probs, ahead, p: np.clip(p - ahead, 0, probs),
    "base_non_truncated": lambda probs, ahead, p: np.where(ahead < p, probs, 0),
}


@counted
def top_k_top_p_sampling(x, top_p, top_k=None, top_k_list=None, topp_seed=None, seed=-1):
    from fastdeploy.model_executor.ops import gpu

    name = envs.FD_SAMPLING_CLASS.lower()
    if current_platform.is_dcu():
        from fastdeploy.model_executor.layers.backends import native_top_p_sampling

        return native_top_p_sampling(x, top_p)
    if top_k_list and max(top_k_list) > 0:
        x = gpu.top_k_renorm_probs(x, top_k)
    if name == "rejection":
        return None, gpu.rejection_top_p_sampling(x, top_p, None, seed)
    seeds = [None] * len(x) if topp_seed is None else column(topp_seed)
    return None, _sampling.draw(x, top_p, seeds, _PADDLES_MODES.get(name, _PADDLES_MODES["base"]))


def min_p_sampling(probs, min_p_arr, min_p_arr_cpu):
    from fastdeploy.model_executor.ops import gpu

    if min_p_arr_cpu and max(min_p_arr_cpu) <= 0:
        return probs
    op = _sampling.min_p_sampling if current_platform.is_dcu() else gpu.min_p_sampling
    return op(probs, min_p_arr)
