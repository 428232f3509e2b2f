"""Copies the permutation ops and `get_moe_scores` on import, and looks the rest up at each call."""

import fastdeploy
from fastdeploy.model_executor.layers.moe.moe import get_moe_scores
from fastdeploy.model_executor.ops.gpu import (
    depermute_prefill_combine,
    prefill_permute_to_masked_gemm,
)


def apply(x, logits, bias):
    """A layer of two experts, whose GEMMs do nothing."""
    _, weights, ids = get_moe_scores(logits, 1, 1, 1, 1.0, bias, True)
    rows, _, slots, counts = prefill_permute_to_masked_gemm(x, x, ids, 2, len(x))
    rows = fastdeploy.model_executor.ops.gpu.group_swiglu_with_masked(rows, counts)
    return depermute_prefill_combine(rows, slots, weights, len(x))
