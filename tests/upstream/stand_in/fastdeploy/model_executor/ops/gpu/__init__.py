"""The ops as the record declares them. STAND_IN_OPS may name another release than 2.6."""

import functools
import os

from fastdeploy.platforms import current_platform
from upstream import originals
from upstream.declarations import recorded
from upstream.library import make_library


def _unify(bound, registered):
    @functools.wraps(registered)
    def op(*arguments, **named):
        result = bound(*arguments, **named)
        return result[0] if isinstance(result, list) and len(result) == 1 else result

    return op


def _load():
    ops = recorded(os.environ.get("STAND_IN_OPS", "2.6"), __name__)
    if current_platform.is_dcu():
        ops = {
            name: ops[name] for name in ("get_token_penalty_multi_scores", "tritonmoe_preprocess")
        }
    members = vars(make_library(ops, originals.OPS))
    for name in ops:
        bound, registered = members.get(name), members.get(f"static_op_{name}")
        globals()[name] = _unify(bound, registered) if bound and registered else bound or registered
        if registered:
            globals()[f"static_op_{name}"] = registered


_load()
