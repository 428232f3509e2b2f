"""The function that stands where an original stood, and passes each call to ours or to it."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

from ..._paddle import in_dynamic_mode, is_tensor, keep_untranslated, opaque
from .log import Log
from .table import Kind, Swap

# Our ops refuse with the first two. The others come from reading a server's objects that are not
# as we expect. Either way it is from host values, and before anything has changed.
_REFUSALS = TypeError, ValueError, AttributeError, LookupError


def _has_symbolic_number(*arguments: Any) -> bool:
    """SOT passes a number that changes as a 0-D tensor, and after a TypeError as the number."""
    return not in_dynamic_mode() and any(is_tensor(each) and each.ndim == 0 for each in arguments)


def _with_overrides(overrides: Any, original: Any, *arguments: Any, **named: Any) -> Any:
    for owner, name, method in overrides:
        vars(owner)[name] = method
    try:
        return original(*arguments, **named)
    finally:
        for owner, name, _ in overrides:
            del vars(owner)[name]


def make_replacement(
    module_name: str, swap: Swap, original: Any, is_in_force: Callable[[], bool], log: Log
) -> Callable[..., Any]:
    """A function of its own, so that `undo` can tell its copies from a user's import of ours.

    Raises `StaysTheirs` if ours cannot stand in for this original.
    """
    ours, has_served = swap.fitted(module_name), False
    plans, overrides = swap.kind is Kind.PLANS, swap.kind is Kind.OVERRIDES
    needs_original = None if original is None else swap.needs_original
    if swap.around_original:
        original = swap.around_original(original)

    def fall_back(reason: object, *arguments: Any, **named: Any) -> Any:
        log.falls_back(swap.name, repr(reason) if isinstance(reason, KeyError) else reason)
        return original(*arguments, **named)

    def function(*arguments: Any, **named: Any) -> Any:
        nonlocal has_served
        try:
            reason = needs_original and needs_original(*arguments, **named)
            result = None if reason else ours(*arguments, **named)
        except _REFUSALS as error:
            if original is None or _has_symbolic_number(*arguments, *named.values()):
                raise
            return fall_back(error, *arguments, **named)  # here, so that its error shows ours too
        if reason:
            return fall_back(reason, *arguments, **named)
        if not has_served:
            has_served = True
            log.serves(swap.name, overrides)
        if overrides:
            return _with_overrides(result, original, *arguments, **named)
        return result() if plans else result  # type: ignore[misc]

    def method(*arguments: Any, **named: Any) -> Any:
        """An instance keeps the method that it has bound, even after `undo`."""
        return (function if is_in_force() else original)(*arguments, **named)

    def observer(*arguments: Any, **named: Any) -> Any:
        ours(*arguments, **named)
        return original(*arguments, **named)

    chosen = observer if swap.kind is Kind.OBSERVES else method if "." in swap.name else function
    replacement = functools.wraps(ours)(chosen)
    vars(replacement)["takes_head_logits"] = swap.around_original is not None
    if inspect.isfunction(original):  # a swap that absorbs this one checks the signature later
        replacement.__signature__ = inspect.signature(original)  # type: ignore[attr-defined]

    # Pickle stores a function as its path. This one also loads where nothing is swapped.
    replacement.__module__, replacement.__qualname__ = module_name, swap.name
    replacement.__name__ = swap.name.rpartition(".")[2]
    return opaque(replacement)


keep_untranslated([make_replacement])
