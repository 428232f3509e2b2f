"""Says whether a server started from this shell would run our ops, and how to make it."""

from __future__ import annotations

import os
from importlib import metadata

from paddle_fused_plugin import NAME, is_listed, wanted_parts

from ..swap.table import PARTS, PARTS_BY_NAME, parts_named

_GROUP = "fastdeploy.model_register_plugins"


def _is_registered() -> bool:
    entries = (entry for each in metadata.distributions() for entry in each.entry_points)
    return any((entry.group, entry.name) == (_GROUP, NAME) for entry in entries)


def _obstacles() -> list[str]:
    parts, found = wanted_parts(), []
    if not _is_registered():
        found.append("This Python has no entry point of ours. Run `pip install .` in our checkout.")
    if not is_listed():
        others = [name.strip() for name in os.environ.get("FD_PLUGINS", "").split(",")]
        names = ",".join([*(name for name in others if name not in ("", NAME)), NAME])
        found.append(f"FD_PLUGINS does not name us. Run `export FD_PLUGINS={names}`.")
    if parts == [] and os.environ.get("PADDLE_FUSED_INSTALL", "").strip():
        found.append("PADDLE_FUSED_INSTALL is 0. Run `unset PADDLE_FUSED_INSTALL`.")
    if unknown := [part for part in parts or () if part not in PARTS_BY_NAME]:
        found.append(
            f"PADDLE_FUSED_INSTALL names {unknown[0]!r}, but the parts are {', '.join(PARTS)}."
        )
    return found


def describe() -> str:
    if obstacles := _obstacles():
        return "\n  ".join(["The swap is OFF for a server started from this shell.", *obstacles])
    parts = ", ".join(parts_named(wanted_parts()))
    return f"The swap is on for a server started from this shell, with the parts {parts}."
