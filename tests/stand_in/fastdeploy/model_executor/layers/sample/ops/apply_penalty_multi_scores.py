"""Each imports its op at each call. Their parameters differ by revision."""

import inspect

from fastdeploy.setting import REVISION

_PENALTIES = "repetition_penalties frequency_penalties presence_penalties temperature"
_BAD = "bad_words_token_ids" + " bad_words_token_len" * (REVISION > 3)
_LIMITS = "step_idx min_dec_lens eos_token_ids"


def _with_parameters(names):
    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    signature = inspect.Signature([inspect.Parameter(name, kind) for name in names.split()])

    def decorate(function):
        def wrapper(*arguments, **named):
            return function(*signature.bind(*arguments, **named).args)

        wrapper.__signature__ = signature
        return wrapper

    return decorate


@_with_parameters(
    f"token_ids_all logits {_PENALTIES} {_BAD} prompt_lens {_LIMITS} pre_token_ids"
    if REVISION == 5
    else f"pre_token_ids prompt_ids prompt_lens logits {_PENALTIES} {_BAD} {_LIMITS}"
)
def apply_penalty_multi_scores(*tensors):
    from fastdeploy.model_executor.ops.gpu import get_token_penalty_multi_scores

    return get_token_penalty_multi_scores(*tensors[: 12 if REVISION == 5 else None])


@_with_parameters(
    f"{'token_ids_all prompt_lens' if REVISION == 5 else 'pre_token_ids'} logits {_PENALTIES} "
    f"{_BAD} {_LIMITS} seq_lens_this_time row_map starts max_len"
)
def apply_speculative_penalty_multi_scores(*arguments):
    from fastdeploy.model_executor.ops.gpu import speculate_get_token_penalty_multi_scores

    return speculate_get_token_penalty_multi_scores(*arguments)
