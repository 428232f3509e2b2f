"""Merges the JSON of one or several runs, and writes it with its tables and its plot."""

from __future__ import annotations

import json
import shutil
import sys
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from .headline import BLOCK, headline
from .tables import all_cases, tables

ROOT = Path(__file__).resolve().parent.parent


def merge(runs: Sequence[dict[str, Any]]) -> dict[str, Any]:
    cases = {(case["table"], case["case"]): case for run in runs for case in run["cases"]}
    setup = {
        key: " and ".join(dict.fromkeys(run[key] for run in runs))
        for key in ("card", "paddle", "torch")
    }
    versions = {peer: version for run in runs for peer, version in run.get("versions", {}).items()}
    failed = [label for run in runs for label in run.get("failed", [])]
    timed = {f"{table}, {name}" for table, name in cases}
    failed = [label for label in failed if label not in timed]
    absent = {module: why for run in runs for module, why in run.get("absent", {}).items()}
    absent = {module: why for module, why in absent.items() if module not in versions}
    notes = {"versions": versions, "failed": failed, "absent": absent}
    return {**setup, **notes, "cases": [*cases.values()]}


def as_json(results: dict[str, Any]) -> str:
    """A line for each case, so that a new run makes a diff that can be read."""
    setup = json.dumps({key: value for key, value in results.items() if key != "cases"})
    return setup[:-1] + ', "cases": [\n' + ",\n".join(map(json.dumps, results["cases"])) + "\n]}\n"


def _four_digits(number: str) -> float:
    return float(f"{float(number):.4g}")


def report(paths: Sequence[Path], folder: Path) -> None:
    results = merge([json.loads(path.read_text(), parse_float=_four_digits) for path in paths])
    (folder / "results.json").write_text(as_json(results))
    (folder / "results.md").write_text(tables(results))
    print(all_cases(results))
    if not find_spec("matplotlib"):
        print("speed.svg was not written: it needs matplotlib", file=sys.stderr)
        return

    from .plot import plot

    plot(results, folder / "speed.svg")


def publish(folder: Path) -> None:
    """Copies a report into the manual, and its headline figures into the README."""
    for name in "speed.svg", "results.json", "results.md":  # the first may be missing
        shutil.copyfile(folder / name, ROOT / "docs" / name)
    readme, results = ROOT / "README.md", json.loads((folder / "results.json").read_text())
    readme.write_text(BLOCK.sub(lambda _: headline(results), readme.read_text()))
