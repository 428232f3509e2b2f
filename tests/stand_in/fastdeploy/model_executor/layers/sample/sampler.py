"""Copies the Python wrappers on import, and renames one."""

from fastdeploy.model_executor.layers.sample.ops import min_p_sampling
from fastdeploy.model_executor.layers.sample.ops import top_k_top_p_sampling as draw


def sample(probs, min_p, top_p):
    return draw(min_p_sampling(probs, min_p, None), top_p)[1]
