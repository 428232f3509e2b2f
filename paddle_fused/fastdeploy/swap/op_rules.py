"""Fits our ops to a release, and says which of their calls the original must serve."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from ..._paddle import dtype_name, in_dynamic_mode, is_tensor, stands_in_for_upstream
from ..releases import OP_MODULE, Release
from .server import is_set

Function = Callable[..., Any]


def with_release(function: Function, release: Release) -> Function:
    return functools.wraps(function)(functools.partial(function, release))


def with_row_layout(function: Function, release: Release) -> Function:
    fitted = functools.partial(function, maps_by_padding=release.maps_by_padding)
    return functools.wraps(function)(fitted)


def with_declared_outputs(function: Function, release: Release) -> Function:
    """As many as callers unpack. Upstream unwraps a list of one only from a registered op."""
    declaration = release.declaration(OP_MODULE, function.__name__) or {}
    count = declaration.get("outputs")

    @functools.wraps(function)
    def fitted(*arguments: Any, **named: Any) -> Any:
        result = function(*arguments, **named)
        if isinstance(result, list):
            return result[:count]
        return result if count else [result]

    return fitted


def also_in_graphs(function: Function, _: Release) -> Function:
    """Upstream's graphs are never saved, and hand column-major scales only to DeepGEMM."""

    @functools.wraps(function)
    def in_any_mode(*arguments: Any, **named: Any) -> Any:
        if in_dynamic_mode():
            return function(*arguments, **named)
        before = stands_in_for_upstream.set(True)
        try:
            return function(*arguments, **named)
        finally:
            stands_in_for_upstream.reset(before)

    return in_any_mode


def is_not_float32(probs: Any = None, *_: Any, **named: Any) -> str | None:
    """Ours widens such probabilities, where upstream's wrapper may keep their type."""
    is_other = is_tensor(probs) and dtype_name(probs) != "float32"
    return "its probabilities are not float32" if is_other else None


def finishes_in_python(*_: Any, **__: Any) -> str | None:
    """`get_moe_scores` then leaves its first output raw."""
    return "FD_USE_PHI_MOE_TOPK is set" if is_set("FD_USE_PHI_MOE_TOPK") else None


def reseeds_the_generator(*_: Any, **__: Any) -> str | None:
    """`top_k_top_p_sampling` does so before each draw, and then reaches our ops."""
    return "FD_DETERMINISTIC_MODE is set" if is_set("FD_DETERMINISTIC_MODE") else None
