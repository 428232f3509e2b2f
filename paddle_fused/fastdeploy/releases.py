"""FastDeploy's releases: what differs between them, and which one is running.

`signatures.json` records what each release's ops and functions take and return. `RELEASES` holds
the differences that a signature does not show, or that are easier to read here.
"""

from __future__ import annotations

import functools
import json
import re
import sys
from pathlib import Path
from typing import Any, NamedTuple

OP_MODULE = "fastdeploy.model_executor.ops.gpu"
LAYERS = "fastdeploy.model_executor.layers"

Declaration = dict[str, Any]


class Release(NamedTuple):
    name: str
    version: str  # what `fastdeploy.__version__` says, without the patch level
    joins_history: bool  # one buffer holds a request's prompt and its output
    passes_bad_word_lengths: bool  # or else they are only among the shared inputs
    pins_logprobs: bool  # or else it waits for their copy to the host
    maps_by_padding: bool  # a speculative row names its padding offset, and not its request
    verifies_by_strategy: bool  # or else by `speculate_verify`, whose rule we do not have
    skips_minus_one: bool  # in `tritonmoe_preprocess` and the speculative ops, -1 is padding
    defers_mask: bool  # a step returns its sampling mask as two tables, and not yet as lists
    drafts_by_argmax: bool  # or else MTP's draft step applies the penalties first

    def declaration(self, module: str, name: str) -> Declaration | None:
        """None if this release lacks the op or function."""
        variants = _record().get(module, {}).get(name, {})
        return next((each for key, each in variants.items() if self.name in key.split()), None)

    def parameters(self, module: str, name: str) -> list[str]:
        """As a running FastDeploy shows them: the registered names, if the op has any."""
        declaration = self.declaration(module, name) or {}
        kinds = [kind for kind in ("registered", "bound", "parameters") if kind in declaration]
        names = declaration[kinds[0]].replace("?", "").split() if kinds else []
        if kinds == ["bound"] and not declaration["keywords"]:
            return [f"arg{at}" for at in range(len(names))]
        return names


# The main target comes first.
# fmt: off
RELEASES = (
    #                             joins   bad word pins     maps by verifies skips  defers drafts by
    #       name       version    history lengths  logprobs padding by rule  -1     mask   argmax
    Release("2.6",     "2.6",     True,   True,    True,    False,  True,    True,  True,  True),
    Release("develop", "2.6-dev", True,   True,    True,    False,  True,    True,  True,  True),
    Release("2.5",     "2.5",     False,  True,    True,    False,  False,   False, False, False),
    Release("2.4",     "2.4",     False,  False,   False,   True,   False,   False, False, False),
)
# fmt: on


@functools.cache
def _record() -> dict[str, dict[str, dict[str, Declaration]]]:
    return json.loads(Path(__file__).with_name("signatures.json").read_text())


def running_version() -> str:
    """Plugins may load before `fastdeploy.__version__` is set, so this asks what sets it."""
    utils = sys.modules.get("fastdeploy.utils")
    return getattr(utils, "current_package_version", lambda: "Unknown")()


def numbered(version: str) -> Release | None:
    number = re.match(r"\d+\.\d+|", version)[0] + "-dev" * ("dev" in version)  # type: ignore[index]
    return next((release for release in RELEASES if release.version == number), None)


def describe_version() -> str:
    version = running_version()
    if release := numbered(version):
        return f"FastDeploy {version} is release {release.name}"
    return f"FastDeploy {version} is no release that we know, so each signature decides"
