"""Imports its op at each call."""


def apply_penalty_multi_scores(*tensors, eos_token_ids=None):
    from fastdeploy.model_executor.ops.gpu import get_token_penalty_multi_scores

    if len(tensors) == 13:  # the newest revision, whose op does not take the last
        tensors = tensors[:12]
    by_name = [] if eos_token_ids is None else [eos_token_ids]
    return get_token_penalty_multi_scores(*tensors, *by_name)
