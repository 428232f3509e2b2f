"""Loads the plugins last, when the layers have already copied their ops, and only those named."""

import os
from importlib.metadata import distributions

from fastdeploy.model_executor.layers.moe import moe  # noqa: F401

_entries = {
    entry.name: entry
    for distribution in distributions()
    for entry in distribution.entry_points
    if entry.group == "fastdeploy.model_register_plugins"
}
for _name in _entries.keys() & os.environ.get("FD_PLUGINS", "").split(","):
    _entries[_name].load()()
