"""DCU's sampler, which has no seeds and keeps tokens whole."""

import numpy as np
from fastdeploy.model_executor.ops.gpu._sampling import draw
from fastdeploy.setting import counted


@counted
def native_top_p_sampling(probs, top_p):
    seeds = [None] * len(probs)
    return None, draw(probs, top_p, seeds, lambda probs, ahead, p: np.where(ahead <= p, probs, 0))
