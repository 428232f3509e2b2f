"""Times the GPU ops beside peers and a streaming kernel, and writes JSON, tables and a plot."""

from __future__ import annotations

import argparse
import re
from pathlib import Path

from .report import publish, report

SUITES = [
    "activation",
    "formats",
    "dropout",
    "sampling",
    "server",
    "sampler",
    "sharded",
    "speculative",
    "scoring",
    "moe",
    "layer",
    "drop_ins",
]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--suites", nargs="+", choices=SUITES, default=SUITES)
    parser.add_argument(
        "--only",
        type=re.compile,
        default="",
        metavar="REGEX",
        help='time only the cases where it is found in "table, case"',
    )
    parser.add_argument(
        "--report",
        nargs="+",
        type=Path,
        metavar="JSON",
        help="time nothing, and report these results; a later file's case replaces an earlier's",
    )
    parser.add_argument("--no-peers", action="store_true", help="time only ours and the stream")
    parser.add_argument("--out", type=Path, default=Path("build/benchmarks"))
    parser.add_argument(
        "--publish", action="store_true", help="also rewrite the figures of the README and docs/"
    )
    options = parser.parse_args()

    options.out.mkdir(parents=True, exist_ok=True)
    if options.report:
        report(options.report, options.out)
    else:
        time_suites(options)
    if options.publish:
        publish(options.out)


def time_suites(options: argparse.Namespace) -> None:
    from .runner import run_suites  # needs a GPU, which a report does not

    path = options.out / "results.json"
    journal = run_suites(options.suites, options.only, not options.no_peers, path)
    report([path], options.out)
    if journal.failed:
        raise SystemExit("\n  ".join(["These failed:", *journal.failed]))
    if not journal.num_cases:
        raise SystemExit(f"No case matches {options.only.pattern!r}")


if __name__ == "__main__":
    main()
