"""Copies `noaux_tc` on import. Its `get_moe_scores` renormalises by default, as early ones did."""

import paddle
from fastdeploy.model_executor.ops.gpu import noaux_tc


def get_moe_scores(logits, n_group, topk_group, top_k, factor, bias, renormalize=True, ranks=None):
    scores = paddle.nn.functional.sigmoid(logits)
    routing = noaux_tc(scores, scores + bias, n_group, topk_group, top_k, renormalize, factor)
    return routing if ranks is None else (*routing, ranks)
