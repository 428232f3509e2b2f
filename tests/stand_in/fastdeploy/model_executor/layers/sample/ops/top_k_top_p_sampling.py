"""Looks its ops up at each call."""

import paddle


def top_k_top_p_sampling(x, top_p, top_k=None, top_k_list=None):
    return paddle.tensor.top_p_sampling(x, top_p)


def min_p_sampling(probs, min_p_arr, min_p_arr_cpu):
    from fastdeploy.model_executor.ops import gpu

    return gpu.min_p_sampling(probs, min_p_arr)
