"""Merges the JSON of one or several runs, and writes its tables and its plot."""

from __future__ import annotations

import json
import sys
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from .tables import tables


def merge(runs: Sequence[dict[str, Any]]) -> dict[str, Any]:
    cases = {(case["table"], case["case"]): case for run in runs for case in run["cases"]}
    setup = {
        key: " and ".join(dict.fromkeys(run[key] for run in runs))
        for key in ("card", "paddle", "torch")
    }
    versions = {peer: version for run in runs for peer, version in run.get("versions", {}).items()}
    return {**setup, "versions": versions, "cases": [*cases.values()]}


def report(paths: Sequence[Path], folder: Path) -> None:
    results = merge([json.loads(path.read_text()) for path in paths])
    page = tables(results)
    (folder / "results.md").write_text(page)
    print(page)
    if not find_spec("matplotlib"):
        print("speed.svg was not written: it needs matplotlib", file=sys.stderr)
        return

    from .plot import plot

    plot(results, folder / "speed.svg")
