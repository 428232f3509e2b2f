"""Times the GPU ops beside peers and a streaming kernel, and writes JSON, tables and a plot."""

from __future__ import annotations

import argparse
import json
import sys
from importlib import import_module
from pathlib import Path

import paddle
import torch

from .harness import measure
from .native import Native
from .plot import plot
from .tables import tables

SUITES = ["activation", "dropout", "sampling", "moe"]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--suites", nargs="+", choices=SUITES, default=SUITES)
    parser.add_argument("--fastdeploy-source", type=Path, help="its group_swiglu_with_masked.cu")
    parser.add_argument("--out", type=Path, default=Path("build/benchmarks"))
    options = parser.parse_args()

    torch.manual_seed(0)
    paddle.seed(0)
    native = Native(options.fastdeploy_source)
    cases = []
    for suite in options.suites:
        print(f"Timing {suite}", file=sys.stderr)
        cases += [
            measure(case, native) for case in import_module(f"benchmarks.{suite}").cases(native)
        ]

    card = torch.cuda.get_device_name()
    results = {
        "card": card,
        "paddle": paddle.__version__,
        "torch": torch.__version__,
        "cases": cases,
    }
    options.out.mkdir(parents=True, exist_ok=True)
    (options.out / "results.json").write_text(json.dumps(results, indent=1))
    (options.out / "results.md").write_text(tables(results))
    plot(results, options.out / "speed.svg")
    print(tables(results))


if __name__ == "__main__":
    main()
