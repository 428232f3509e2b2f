"""The function that stands where an original stood, and passes each call to ours or to it."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from .._paddle import in_dynamic_mode, is_tensor, keep_untranslated, opaque
from ._swaps import Swap


def _has_symbolic_number(*arguments: Any) -> bool:
    """SOT passes a number that changes as a 0-D tensor, and after a TypeError as the number."""
    return not in_dynamic_mode() and any(is_tensor(each) and each.ndim == 0 for each in arguments)


def make_replacement(module_name: str, swap: Swap, original: Any) -> Callable[..., Any]:
    """A function of its own, so that `undo` can tell its copies from a user's import of ours."""
    ours = swap.ours
    needs_original = None if original is None else swap.needs_original

    @functools.wraps(ours)
    def replacement(*arguments: Any, **named: Any) -> Any:
        try:
            if needs_original is None or not needs_original(*arguments, **named):
                return ours(*arguments, **named)
        except (TypeError, ValueError):
            # Our ops refuse from host values, before they change anything.
            if original is None or _has_symbolic_number(*arguments, *named.values()):
                raise
            return original(*arguments, **named)  # here, so that its error would show ours too
        return original(*arguments, **named)

    # Pickle stores a function as its path. This one also loads where nothing is swapped.
    replacement.__module__ = module_name
    replacement.__name__ = replacement.__qualname__ = swap.name
    return opaque(replacement)


keep_untranslated([make_replacement])
