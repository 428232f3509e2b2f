"""The function that stands where an original stood, and passes each call to ours or to it."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from .._paddle import in_dynamic_mode, is_tensor, keep_untranslated, opaque
from ._swaps import Kind, Swap


def _has_symbolic_number(*arguments: Any) -> bool:
    """SOT passes a number that changes as a 0-D tensor, and after a TypeError as the number."""
    return not in_dynamic_mode() and any(is_tensor(each) and each.ndim == 0 for each in arguments)


def make_replacement(
    module_name: str,
    swap: Swap,
    original: Any,
    is_in_force: Callable[[], bool],
    log: Callable[[str], None],
) -> Callable[..., Any]:
    """A function of its own, so that `undo` can tell its copies from a user's import of ours."""
    ours, plans = swap.ours, swap.kind is Kind.PLANS
    needs_original = None if original is None else swap.needs_original

    def fall_back(reason: object, *arguments: Any, **named: Any) -> Any:
        log(f"{swap.name} goes to the original: {reason}")
        return original(*arguments, **named)

    def function(*arguments: Any, **named: Any) -> Any:
        try:
            reason = needs_original and needs_original(*arguments, **named)
            result = None if reason else ours(*arguments, **named)
        except (TypeError, ValueError) as error:
            # Our ops refuse from host values, before they change anything.
            if original is None or _has_symbolic_number(*arguments, *named.values()):
                raise
            return fall_back(error, *arguments, **named)  # here, so that its error shows ours too
        if reason:
            return fall_back(reason, *arguments, **named)
        return result() if plans else result  # type: ignore[misc]

    def method(*arguments: Any, **named: Any) -> Any:
        """An instance keeps the method that it has bound, even after `undo`."""
        return (function if is_in_force() else original)(*arguments, **named)

    def observer(*arguments: Any, **named: Any) -> Any:
        ours(*arguments, **named)
        return original(*arguments, **named)

    chosen = observer if swap.kind is Kind.OBSERVES else method if "." in swap.name else function
    replacement = functools.wraps(ours)(chosen)

    # Pickle stores a function as its path. This one also loads where nothing is swapped.
    replacement.__module__, replacement.__qualname__ = module_name, swap.name
    replacement.__name__ = swap.name.rpartition(".")[2]
    return opaque(replacement)


keep_untranslated([make_replacement])
