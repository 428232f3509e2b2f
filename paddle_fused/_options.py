"""Checks the options that Python itself reads. The ops check all others."""

from __future__ import annotations

import numbers
from typing import Any

import numpy as np

from ._paddle import keep_untranslated


def flag(function: str, name: str, value: Any) -> bool:
    if value is None or isinstance(value, (int, numbers.Real, np.bool_)):
        return bool(value)
    given = repr(value) if isinstance(value, str) else f"a {type(value).__name__}"
    raise TypeError(f"{function}: {name} cannot be {given}; it must be True or False")


def choice(function: str, name: str, value: Any, *choices: str) -> str:
    if not isinstance(value, str):
        raise TypeError(
            f"{function}: {name} cannot be a {type(value).__name__}; it must be a string"
        )
    if value not in choices:
        raise ValueError(
            f"{function}: {name} must be {' or '.join(map(repr, choices))}, got {value!r}"
        )
    return value


def is_text(value: Any, text: str) -> bool:
    """`value == text`, even for an array, which the op then refuses."""
    return isinstance(value, str) and value == text


keep_untranslated([flag])
