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
from typing import Any, BinaryIO

import paddle
import torch

from .harness import Deferred, optional
from .measure import measure
from .native import Native
from .timing import Clock

# A peer's module, and its distribution.
PEERS = {
    "flashinfer": "flashinfer-python",
    "sglang": "sglang",
    "vllm": "vllm",
    "deep_gemm": "sgl-deep-gemm",
}


def peer_versions() -> dict[str, str]:
    versions = {}
    for module, distribution in PEERS.items():
        if module in sys.modules:
            with suppress(metadata.PackageNotFoundError):
                stated = getattr(sys.modules[module], "__version__", None)
                versions[module] = str(stated or metadata.version(distribution))
    return versions


class Journal:
    """A file that is whole JSON after each case, though only its end is written again."""

    def __init__(self, file: BinaryIO, setup: dict[str, str]) -> None:
        self._file = file
        self._end = file.write(json.dumps(setup)[:-1].encode() + b', "cases": [')
        self.num_cases = 0
        self.versions: dict[str, str] = {}
        self.failed: list[str] = []

    def save(self, case: dict[str, Any] | None = None) -> None:
        line = f"{',' if self.num_cases else ''}\n{json.dumps(case)}" if case else ""
        rest = {"versions": self.versions, "failed": self.failed, "absent": optional.absent}
        self._file.seek(self._end)
        self._file.write(f"{line}\n], {json.dumps(rest)[1:]}\n".encode())
        self._file.truncate()
        self._end += len(line)
        self.num_cases += bool(case)

    @contextmanager
    def noting_failure(self, label: str) -> Iterator[None]:
        try:
            yield
        except Exception:
            print(f"{label} failed:\n{traceback.format_exc()}", file=sys.stderr)
            self.failed.append(label)
            self.save()


def _card_answers() -> bool:
    try:
        torch.cuda.synchronize()
    except RuntimeError:
        return False
    return True


def run_suites(
    suites: Sequence[str], only: re.Pattern[str], with_peers: bool, path: Path
) -> Journal:
    paddle.seed(0)
    paddle.set_grad_enabled(False)  # as in a server, so that padding stays unwritten
    optional.enabled = with_peers
    native = Native()
    clock = Clock(native)
    setup = {
        "card": torch.cuda.get_device_name(),
        "paddle": paddle.__version__,
        "torch": str(torch.__version__),
    }

    def time_case(item: Deferred) -> dict[str, Any]:
        clock.make_room()
        torch.manual_seed(0)  # so that a case has the same inputs whatever else is timed
        case = item.build()
        if not with_peers:
            case.peers = {}
        return measure(case, clock)

    with path.open("wb", buffering=0) as file:
        journal = Journal(file, setup)
        for suite in suites:
            print(f"Timing {suite}", file=sys.stderr)
            start = time.monotonic()
            with journal.noting_failure(f"The rest of the suite {suite}"):
                for item in import_module(f"benchmarks.{suite}").cases(native):
                    label = f"{item.table}, {item.name}"
                    if only.search(label):
                        with journal.noting_failure(label):
                            journal.save(time_case(item))
                        if not _card_answers():  # after a kernel's fault, nothing else can run
                            return journal
            journal.versions = peer_versions()
            journal.save()
            print(f"It took {time.monotonic() - start:.0f} s", file=sys.stderr)
    return journal
