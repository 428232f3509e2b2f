"""Holds what a running FastDeploy has against the record of the releases that we know."""

from __future__ import annotations

import inspect
import re
import sys
from typing import Any, NamedTuple

from paddle.utils.cpp_extension.extension_utils import parse_op_info

from ..releases import OP_MODULE, RELEASES, Release, numbered, running_version

Place = tuple[str, str]  # a module, and in it the name of a function or `Class.method`


class Signature(NamedTuple):
    parameters: tuple[str, ...]
    num_outputs: int | None = None  # only a registered op declares them

    def __str__(self) -> str:
        outputs = "" if self.num_outputs is None else f" -> {self.num_outputs} outputs"
        return f"({', '.join(self.parameters)}){outputs}"


class StaysTheirs(Exception):
    """Says why a function is not swapped at all."""


def find_original(module: Any, name: str) -> Any:
    """Past any `__getattr__`, which in FastDeploy may print, or answer None to everything."""
    for part in name.split("."):
        module = None if module is None else vars(module).get(part)
    return module


def _recorded(release: Release, place: Place) -> Signature | None:
    if (declaration := release.declaration(*place)) is None:
        return None
    return Signature(tuple(release.parameters(*place)), declaration.get("outputs"))


def _found(module_name: str, name: str) -> Signature | None:
    """None if this build lacks it."""
    module = sys.modules.get(module_name)
    function = find_original(module, name)
    if function is None:
        return None
    if module_name != OP_MODULE:
        return Signature(tuple(inspect.signature(function).parameters))
    if find_original(module, f"static_op_{name}"):
        inputs, attributes, outputs = parse_op_info(f"static_op_{name}")
        return Signature(tuple(x.partition("@")[0] for x in inputs + attributes), len(outputs))
    if str(inspect.unwrap(function).__module__).startswith("paddle_fused."):  # we added it
        return None
    first_line = (function.__doc__ or "").partition("\n")[0]  # where pybind writes the signature
    return Signature(tuple(re.findall(r"(?:\(|, )(\w+): ", first_line)))


def _mismatch(release: Release, found: dict[Place, Signature]) -> Place | None:
    return next((place for place in found if found[place] != _recorded(release, place)), None)


def release_of(own: Place, *absorbed: Place) -> Release:
    """The release whose rules hold for a function, and for those whose work we take over with it.

    A fork or a later release keeps most of its functions as they were, so each is judged alone.
    The version number decides among releases with the same signature.
    """
    named = numbered(running_version())
    found = {place: signature for place in (own, *absorbed) if (signature := _found(*place))}
    releases = sorted(RELEASES, key=lambda release: release is not named)
    for release in releases:
        if release.declaration(*own) and not _mismatch(release, found):
            return release
    odd = _mismatch(releases[0], found) or own
    subject = "its signature" if odd == own else f"the signature of {odd[1]}"
    raise StaysTheirs(f"{subject} is of no release that we know: {found[odd]}")


def is_in_release(place: Place) -> bool:
    """Whether the running release has this. One that we do not know may have anything."""
    named = numbered(running_version())
    return named is None or named.declaration(*place) is not None
