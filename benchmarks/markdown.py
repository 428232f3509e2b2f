"""Times, ratios and tables as the results' pages write them."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from typing import Any

Result = dict[str, Any]

NOISE = 1.02


def time(microseconds: float) -> str:
    return f"{microseconds:,.{2 if microseconds < 10 else 1 if microseconds < 100 else 0}f}"


def ratio(factor: float) -> str:
    return f"{factor:.{2 if factor < 2 else 1 if factor < 10 else 0}f}x"


def span(factors: Iterable[float]) -> str:
    ordered = sorted(factors)
    return " to ".join(dict.fromkeys(map(ratio, ordered[:1] + ordered[-1:])))


def fastest_peer(case: Result) -> str:
    return str(min(case["peers"], key=case["peers"].get))


def ranges(title: str, cases: list[Result]) -> list[str]:
    """A row: the speed-ups, who makes the fastest peers, and our times over the stream's."""
    raced = [case for case in cases if case["peers"]]
    makers = re.findall(
        "FastDeploy|FlashInfer|SGLang|vLLM|PyTorch", " ".join(map(fastest_peer, raced))
    )
    return [
        title,
        span(case["peer"] / case["ours"] for case in raced),
        ", ".join(sorted(set(makers))),
        span(case["ours"] / case["stream"] for case in cases),
    ]


def table(header: list[str], rows: list[list[str]]) -> Iterator[str]:
    """Without its empty columns."""
    used = [column for column in range(len(header)) if any(row[column] for row in rows)]
    for row in (header, ["---"] * len(header), *rows):
        yield "| " + " | ".join(row[column] for column in used) + " |"
    yield ""


def by_table(cases: Iterable[Result]) -> dict[str, list[Result]]:
    groups: dict[str, list[Result]] = {}
    for case in cases:
        groups.setdefault(case["table"], []).append(case)
    return groups


def is_loss(case: Result) -> bool:
    return bool(case["peers"]) and case["ours"] > NOISE * case["peer"]
