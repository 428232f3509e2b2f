"""The results as Markdown."""

from __future__ import annotations

import math
import statistics
from collections.abc import Iterator
from typing import Any

Result = dict[str, Any]

# The cases that make up a DeepSeek-V3 decode step of 128 tokens.
DECODE_STEP = [
    ("Grouped route, DeepSeek-V3", "128 tokens"),
    ("dispatch, masked", "DeepSeek-V3, 128 tokens"),
    ("Masked SwiGLU with FP8, float scales", "DeepSeek-V3, 8 ranks, decode"),
    ("combine", "DeepSeek-V3, 128 tokens"),
    ("sample: top-k and top-p off the grid, bf16", "128 x 129280"),
]


def _time(microseconds: float) -> str:
    return f"{microseconds:.{2 if microseconds < 10 else 1 if microseconds < 100 else 0}f}"


def _table(header: list[str], rows: list[list[str]]) -> Iterator[str]:
    used = [column for column in range(len(header)) if any(row[column] for row in rows)]
    for row in (header, ["---"] * len(header), *rows):
        yield "| " + " | ".join(row[column] for column in used) + " |"
    yield ""


def _row(case: Result) -> list[str]:
    missed = [text for text, limit in case["limits"].items() if case["ours"] > limit]
    peer = min(case["peers"], key=case["peers"].get, default=None)
    return [
        case["case"],
        _time(case["ours"]),
        _time(case["stream"]),
        _time(case["baseline"]) if "baseline" in case else "",
        f"{_time(case['peer'])} ({peer})" if peer else "",
        f"{case['peer'] / case['ours']:.2f}x" if peer else "",
        " vs ".join(_time(case[key]) for key in ("ours_spaced", "peer_spaced") if key in case),
        f"**misses** {', '.join(missed)}" if missed else ", ".join(case["limits"]),
    ]


def _section(title: str, cases: list[Result]) -> Iterator[str]:
    yield f"## {title}\n"
    baseline = "`sample`" if title.startswith("verify") else "Plain call"
    yield from _table(
        ["Case", "Ours", "Stream", baseline, "Fastest peer", "Speed-up", "Spaced", "Target"],
        [*map(_row, cases)],
    )
    if all(case["peers"] for case in cases):
        mean = statistics.geometric_mean(case["peer"] / case["ours"] for case in cases)
        yield f"Geometric mean speed-up: {mean:.2f}x.\n"


def _layer_totals(cases: list[Result]) -> Iterator[str]:
    by_name = {(case["table"], case["case"]): case for case in cases}
    if not by_name.keys() >= set(DECODE_STEP):
        return
    parts, columns = [by_name[name] for name in DECODE_STEP], ("ours", "stream", "peer")
    rows = [
        [
            f"{part['table']}: {part['case']}",
            *(_time(part[c]) if c in part else "" for c in columns),
        ]
        for part in parts
    ]
    totals = (math.fsum({"peer": part["stream"], **part}[c] for part in parts) for c in columns)
    yield "## A DeepSeek-V3 layer without its GEMMs, and a sampling step\n"
    yield "A part with no peer counts at its stream time in the peers' total.\n"
    yield from _table(
        ["Part", "Ours", "Stream", "Fastest peer"], [*rows, ["Total", *map(_time, totals)]]
    )


def tables(results: Result) -> str:
    cases = results["cases"]
    versions = ", ".join(map(" ".join, results["versions"].items()))
    lines = [
        "# GPU results\n",
        f"Microseconds a call on an {results['card']}, with Paddle {results['paddle']} and PyTorch "
        f"{results['torch']}.\n`python -m benchmarks` writes this page.\n",
        *([f"Peers: {versions}.\n"] if versions else []),
        "Spaced times, ours and then the fastest peer's, have a plain kernel between the calls, "
        "whose own\ntime is subtracted.\n",
        *_layer_totals(cases),
    ]
    for title in dict.fromkeys(case["table"] for case in cases):
        lines += _section(title, [case for case in cases if case["table"] == title])
    return "\n".join(lines)
