"""Each imports its op at each call, and passes its own arguments on."""

import functools
import inspect

from upstream.declarations import recorded


def _with_recorded_parameters(function):
    """The last, `pre_token_ids`, is optional and for other devices."""
    *names, last = recorded("2.6", __name__)[function.__name__]["parameters"].split()
    parameter = functools.partial(inspect.Parameter, kind=inspect.Parameter.POSITIONAL_OR_KEYWORD)
    signature = inspect.Signature([*map(parameter, names), parameter(last, default=None)])

    @functools.wraps(function)
    def wrapper(*arguments, **named):
        return function(*signature.bind(*arguments, **named).args[: len(names)])

    wrapper.__signature__ = signature
    return wrapper


@_with_recorded_parameters
def apply_penalty_multi_scores(*tensors):
    from fastdeploy.model_executor.ops.gpu import get_token_penalty_multi_scores

    return get_token_penalty_multi_scores(*tensors)


@_with_recorded_parameters
def apply_speculative_penalty_multi_scores(*arguments):
    from fastdeploy.model_executor.ops.gpu import speculate_get_token_penalty_multi_scores

    speculate_get_token_penalty_multi_scores(*arguments)
    return arguments[2]
