"""The results as Markdown: the ranges, every loss to a peer, and the tables that users ask for."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from typing import Any

Result = dict[str, Any]

# The tables that the page shows, and what it calls them.
SHOWN = {
    "FastDeploy's swapped Sampler": "Sampler step, with FastDeploy's buffers",
    "server: active penalties, 2,048 of 131,072, token_lens": "`sample`, penalties on 2,048 ids",
    "server: mixed requests": "`sample`, mixed requests",
    "server: 20 raw logprobs": "`sample`, 20 logprobs",
    "sample: top-p, real rows, fp32": "`sample`, top-p",
    "sample: top-p, flat rows, fp32": "`sample`, top-p on flat rows",
    "sample: top-k and top-p, real rows, fp32": "`sample`, top-k and top-p",
    "sample: greedy, fp32": "`sample`, greedy",
    "top_p_sampling, truncated, real rows": "`top_p_sampling`, from probabilities",
    "top_k_top_p_sampling, real rows": "`top_k_top_p_sampling`, from probabilities",
    "verify: top-p, packed with FastDeploy's buffers": "`verify`, top-p, with FastDeploy's buffers",
    "verify: greedy": "`verify`, greedy",
    "verify: top-p, with draft_probs": "`verify`, top-p, with `draft_probs`",
    "Grouped route, DeepSeek-V3": "`route`, DeepSeek-V3",
    "sort_by_expert, 8 of 256 experts, blocks of 64": "`sort_by_expert`",
    "dispatch, masked": "`dispatch`, masked",
    "dispatch, dropless": "`dispatch`, dropless",
    "dispatch, aligned to 128": "`dispatch`, quantised rows aligned to 128",
    "combine": "`combine`",
    "moe_expert_dispatch": "`moe_expert_dispatch`, with routing",
    "moe_expert_reduce": "`moe_expert_reduce`",
    "Masked SwiGLU": "Masked SwiGLU",
    "Masked SwiGLU with FP8, float scales": "Masked SwiGLU with FP8",
    "quantize: fp8_token": "`quantize`, FP8 per token",
    "swiglu_quantize: nvfp4": "`swiglu_quantize`, NVFP4",
}
# These count in the ranges, but would only repeat their neighbours in the tables.
REPETITIVE = re.compile(r"^7 drafts|^(ERNIE-21B|gpt-oss-120b), \d+ tokens|tokens, skewed")
NOISE = 1.02
HEADER = ["Case", "Ours", "Stream", "Fastest peer", "Speed-up", "Spaced"]


def _time(microseconds: float) -> str:
    return f"{microseconds:.{2 if microseconds < 10 else 1 if microseconds < 100 else 0}f}"


def _ratio(ratio: float) -> str:
    return f"{ratio:.{2 if ratio < 2 else 1 if ratio < 10 else 0}f}x"


def _span(ratios: Iterable[float]) -> str:
    ordered = sorted(ratios)
    return " to ".join(dict.fromkeys(map(_ratio, ordered[:1] + ordered[-1:])))


def fastest_peer(case: Result) -> str:
    return str(min(case["peers"], key=case["peers"].get))


def _table(title: str, header: list[str], rows: list[list[str]]) -> Iterator[str]:
    if not rows:
        return
    used = [column for column in range(len(header)) if any(row[column] for row in rows)]
    yield f"## {title}\n"
    for row in (header, ["---"] * len(header), *rows):
        yield "| " + " | ".join(row[column] for column in used) + " |"
    yield ""


def _ranges(title: str, cases: list[Result]) -> list[str]:
    raced = [case for case in cases if case["peers"]]
    makers = re.findall(
        "FastDeploy|FlashInfer|SGLang|vLLM|PyTorch", " ".join(map(fastest_peer, raced))
    )
    return [
        title,
        _span(case["peer"] / case["ours"] for case in raced),
        ", ".join(sorted(set(makers))),
        _span(case["ours"] / case["stream"] for case in cases),
    ]


def _row(case: Result) -> list[str]:
    raced = bool(case["peers"])
    return [
        case["case"],
        _time(case["ours"]),
        _time(case["stream"]),
        f"{_time(case['peer'])} ({fastest_peer(case)})" if raced else "",
        _ratio(case["peer"] / case["ours"]) if raced else "",
        " vs ".join(_time(case[key]) for key in ("ours_spaced", "peer_spaced") if key in case),
    ]


def all_cases(results: Result) -> str:
    """For the terminal, with the targets that each case misses."""

    def missed(case: Result) -> str:
        return ", ".join(text for text, limit in case["limits"].items() if case["ours"] > limit)

    lines: list[str] = []
    for table in dict.fromkeys(case["table"] for case in results["cases"]):
        rows = [[*_row(case), missed(case)] for case in results["cases"] if case["table"] == table]
        lines += _table(table, [*HEADER, "Misses"], rows)
    return "\n".join(lines)


def tables(results: Result) -> str:
    cases = results["cases"]
    shown = {title: [c for c in cases if c["table"] == table] for table, title in SHOWN.items()}
    losses = [case for case in cases if case["peers"] and case["ours"] > NOISE * case["peer"]]
    versions = ", ".join(map(" ".join, results["versions"].items()))
    lines = [
        "# GPU results\n",
        f"Microseconds a call on an {results['card']}, with Paddle {results['paddle']} and PyTorch "
        f"{results['torch']}.",
        *([f"Peers: {versions}."] if versions else []),
        "\n`python -m benchmarks` writes this page, and [results.json](results.json) with every "
        "case and peer.\n[Performance](performance.md#method) explains stream and spaced times. "
        "Of two spaced times, ours is first.\n",
        *_table(
            "Ranges",
            ["Op", "Speed-up over the fastest peer", "Which is", "Our time over the stream's"],
            [_ranges(title, members) for title, members in shown.items() if members],
        ),
        *_table(
            "Every case where a peer is more than 2% faster",
            ["Table", *HEADER],
            [[case["table"], *_row(case)] for case in losses],
        ),
    ]
    for title, members in shown.items():
        lines += _table(
            title, HEADER, [_row(c) for c in members if not REPETITIVE.search(c["case"])]
        )
    return "\n".join(lines)
