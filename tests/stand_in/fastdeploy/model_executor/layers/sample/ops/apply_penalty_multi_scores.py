"""Imports its op at each call."""


def apply_penalty_multi_scores(*tensors, eos_token_ids=None):
    from fastdeploy.model_executor.ops.gpu import get_token_penalty_multi_scores

    by_name = [] if eos_token_ids is None else [eos_token_ids]
    return get_token_penalty_multi_scores(*tensors, *by_name)
