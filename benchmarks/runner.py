"""Runs the suites, and saves the results after each case, so that a fault loses only that case."""

from __future__ import annotations

import json
import re
import sys
import time
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from importlib import import_module, metadata
from pathlib import Path
from typing import Any

import paddle
import torch

from .harness import Deferred, measure
from .native import Native

# A peer's module, and its distribution.
PEERS = {"flashinfer": "flashinfer-python", "sglang": "sglang", "vllm": "vllm"}


def peer_versions() -> dict[str, str]:
    versions = {}
    for module, distribution in PEERS.items():
        if module in sys.modules:
            with suppress(metadata.PackageNotFoundError):
                stated = getattr(sys.modules[module], "__version__", None)
                versions[module] = str(stated or metadata.version(distribution))
    return versions


def run_suites(
    suites: Sequence[str], only: re.Pattern[str], fastdeploy_source: Path | None, path: Path
) -> dict[str, Any]:
    torch.manual_seed(0)
    paddle.seed(0)
    paddle.set_grad_enabled(False)  # as in a server, so that padding stays unwritten
    native = Native(fastdeploy_source)
    results: dict[str, Any] = {
        "card": torch.cuda.get_device_name(),
        "paddle": paddle.__version__,
        "torch": torch.__version__,
        "versions": {},
        "failed": [],
        "cases": [],
    }

    @contextmanager
    def recorded(label: str) -> Iterator[None]:
        try:
            yield
        except Exception:
            print(f"{label} failed:\n{traceback.format_exc()}", file=sys.stderr)
            results["failed"].append(label)
        # Renamed into place, in case the run is killed while it writes.
        draft = path.with_suffix(".tmp")
        draft.write_text(json.dumps(results, indent=1))
        draft.replace(path)

    for suite in suites:
        print(f"Timing {suite}", file=sys.stderr)
        start = time.monotonic()
        with recorded(f"The rest of the suite {suite}"):
            for item in import_module(f"benchmarks.{suite}").cases(native):
                label = f"{item.table}, {item.name}"
                if only.search(label):
                    with recorded(label):
                        case = item.build() if isinstance(item, Deferred) else item
                        results["cases"].append(measure(case, native))
            results["versions"] = peer_versions()
        print(f"It took {time.monotonic() - start:.0f} s", file=sys.stderr)
    return results
