"""The results as Markdown: the ranges, every loss to a peer, and the tables that users ask for."""

from __future__ import annotations

import re
from collections.abc import Iterator

from . import markdown
from .headline import LAYER
from .markdown import Result, by_table, fastest_peer, is_loss, ranges, ratio, time
from .models import VOCABS
from .rows import VOCAB

# The tables that the page shows, and what it calls them.
SHOWN = {
    "FastDeploy's sampler step": "Beside FastDeploy alone: the sampler step",
    "FastDeploy's sampler step, at temperature 1": "Beside FastDeploy alone: at temperature 1",
    "FastDeploy's sampler step, with logprobs": "Beside FastDeploy alone: with logprobs",
    "FastDeploy's sampler step, with the sampling mask": "Beside FastDeploy alone: with the mask",
    "FastDeploy's sampler step, with entropy": "Beside FastDeploy alone: with entropy",
    "FastDeploy's speculative step": "Beside FastDeploy alone: the speculative step",
    "FastDeploy's prompt logprobs": "Beside FastDeploy alone: prompt logprobs",
    "FastDeploy's swapped Sampler": "Sampler step, with FastDeploy's buffers",
    "FastDeploy's swapped Sampler, bf16": "The same, from the LM head's bfloat16 logits",
    "Sampler: neutral penalties": "`Sampler.step`",
    "Sampler: penalties on 32,768 ids": "`Sampler.step`, penalties on 32,768 ids",
    "Sampler: penalties on 131,072 ids": "`Sampler.step`, penalties on 131,072 ids",
    "One of 8 ranks, bf16": "`sample`, one of 8 ranks' kernels",
    "server: plain": "`sample`, a server's top-p call",
    "server: active penalties, 2,048 of 131,072, token_lens": "`sample`, penalties on 2,048 ids",
    "server: mixed requests": "`sample`, mixed requests",
    "server: 20 raw logprobs": "`sample`, 20 logprobs",
    "server: the filtered logprob": "`sample`, the filtered logprob",
    "sample: the kept set, bf16": "`sample`, the kept set",
    "sample: raw entropy, bf16": "`sample`, the entropy",
    "token_logprobs": "`token_logprobs`",
    "token_logprobs, backward": "`token_logprobs`, backward",
    "sample: top-p, real rows, fp32": "`sample`, top-p",
    "server: top-p 0.95, GPT-2 rows, fp32": "`sample`, top-p 0.95 on GPT-2's rows",
    "server: top-p 0.95, XLM-RoBERTa rows, fp32": "`sample`, top-p 0.95 on XLM-RoBERTa's rows",
    "sample: top-p, flat rows, fp32": "`sample`, top-p on flat rows",
    "sample: top-k and top-p, real rows, fp32": "`sample`, top-k and top-p",
    "sample: k = 1,000": "`sample`, top-k of 1,000 and top-p",
    "sample: no filter": "`sample`, no filter",
    "sample: greedy, fp32": "`sample`, greedy",
    "top_p_sampling, truncated, real rows": "`top_p_sampling`, from probabilities",
    "top_k_top_p_sampling, real rows": "`top_k_top_p_sampling`, from probabilities",
    "verify: top-p, packed with FastDeploy's buffers": "`verify`, top-p, with FastDeploy's buffers",
    "verify: greedy": "`verify`, greedy",
    "verify: top-p, with draft_probs": "`verify`, top-p, with `draft_probs`",
    "verify: no filter, with draft_probs": "`verify`, no filter, with `draft_probs`",
    "route": "`route`",
    "sort_by_expert, blocks of 64": "`sort_by_expert`",
    "dispatch, masked": "`dispatch`, masked",
    "dispatch, dropless": "`dispatch`, dropless",
    "dispatch, aligned to 128": "`dispatch`, quantised rows aligned to 128",
    "route_and_dispatch, masked FP8": "`route_and_dispatch`, masked FP8",
    "combine": "`combine`",
    "combine with one addend": "`combine`, with one addend",
    "combine with two addends": "`combine`, with two addends",
    "mostly padding: dispatch, masked": "`dispatch`, masked, with few of 131,072 rows live",
    "mostly padding: combine": "`combine`, with few of 131,072 rows live",
    "moe_expert_dispatch": "`moe_expert_dispatch`, with routing",
    "moe_expert_reduce": "`moe_expert_reduce`",
    "Masked SwiGLU": "Masked SwiGLU",
    "Masked SwiGLU with FP8, float scales": "Masked SwiGLU with FP8",
    "swiglu_quantize, contiguous FP8": "SwiGLU with FP8, contiguous",
    "Masked SiTU": "Masked SiTU",
    "Masked SiTU with FP8": "Masked SiTU with FP8",
    "quantize: fp8_token": "`quantize`, FP8 per token",
    "swiglu_quantize: nvfp4": "`swiglu_quantize`, NVFP4",
}
# These count in the ranges, but would only repeat their neighbours in the tables.
REPETITIVE = re.compile(
    r"^7 drafts|tokens, skewed|nvfp4, |(?<!ranks), (decode|prefill)$|all experts"
)
HEADER = ["Case", "Ours", "Stream", "Fastest peer", "Speed-up", "Spaced", "Our missed target"]


def _table(title: str, header: list[str], rows: list[list[str]]) -> Iterator[str]:
    if rows:
        yield f"## {title}\n"
        yield from markdown.table(header, rows)


def _row(case: Result) -> list[str]:
    raced = bool(case["peers"])
    return [
        case["case"],
        time(case["ours"]),
        time(case["stream"]),
        f"{time(case['peer'])} ({fastest_peer(case)})" if raced else "",
        ratio(case["peer"] / case["ours"]) if raced else "",
        " vs ".join(time(case[key]) for key in ("ours_spaced", "peer_spaced") if key in case),
        ", ".join(text for text, limit in case["limits"].items() if case["ours"] > limit),
    ]


def _model_and_size(name: str) -> tuple[str, str]:
    if found := re.fullmatch(r"(\d+) x \d+ \((.*)\)", name):
        return found[2], f"{found[1]} tokens"
    model, _, size = name.rpartition(", ")
    return model, size


def _grid(title: str, cases: list[Result]) -> Iterator[str]:
    """A row for each model and a column for each size."""
    cells = {
        _model_and_size(case["case"]): " / ".join(
            time(case[key]) for key in ("ours", "peer") if key in case
        )
        for case in cases
    }
    models, sizes = (list(dict.fromkeys(key[axis] for key in cells)) for axis in (0, 1))
    rows = [[model, *(cells.get((model, size), "") for size in sizes)] for model in models]
    if len(rows) > 1:
        usual = VOCABS[VOCAB]
        for row in rows:
            row[0] = re.sub(r"^(?=\d+ drafts|$)", f"{usual}, ", row[0]).rstrip(", ")
    return _table(title, ["Model", *sizes], rows)


def _layer(cases: list[Result]) -> Iterator[str]:
    rows = [
        [case["case"], time(case["baseline"]), time(case["ours"] - case["baseline"])]
        for case in cases
    ]
    return _table("A whole layer", ["Case", "DeepGEMM's two GEMMs", "What our ops add"], rows)


def _left_out(results: Result) -> Iterator[str]:
    groups: dict[tuple[str, str], list[Result]] = {}
    for case in results["cases"]:
        for peer in case.get("left_out", ()):
            groups.setdefault((peer, case["table"]), []).append(case)
    rows = [
        [peer, table, f"{len(cases)}, such as {cases[0]['case']}", cases[0]["left_out"][peer]]
        for (peer, table), cases in groups.items()
    ]
    rows += [[module, "all", "all", why] for module, why in results["absent"].items()]
    return _table(
        "Peers that were wrong or did not run",
        ["Peer", "Table", "Cases", "Why"],
        [[cell.replace("|", "/") for cell in row] for row in rows],
    )


def _failed(results: Result) -> Iterator[str]:
    return _table("Cases that failed", ["Case"], [[label] for label in results["failed"]])


def all_cases(results: Result) -> str:
    """For the terminal."""
    lines: list[str] = []
    for table, cases in by_table(results["cases"]).items():
        lines += _table(table, HEADER, [_row(case) for case in cases])
    return "\n".join([*lines, *_left_out(results), *_failed(results)])


def tables(results: Result) -> str:
    cases, groups = results["cases"], by_table(results["cases"])
    shown = {title: groups[table] for table, title in SHOWN.items() if table in groups}
    drop_ins = {
        table: members
        for table, members in groups.items()
        if table not in SHOWN and any("FastDeploy" in " ".join(case["peers"]) for case in members)
    }
    losses = list(filter(is_loss, cases))
    versions = ", ".join(map(" ".join, results["versions"].items()))
    lines = [
        "# GPU results\n",
        f"Microseconds a call on an {results['card']}, with Paddle {results['paddle']} and PyTorch "
        f"{results['torch']}.",
        *([f"Peers: {versions}."] if versions else []),
        "\n`python -m benchmarks` writes this page, and [results.json](results.json) with every "
        "case and peer.\n[Performance](performance.md#method) explains stream and spaced times. "
        "A range covers every model and size.\nOf two times, ours is first and the fastest peer's "
        "second.\n",
        *_table(
            "Ranges",
            ["Op", "Speed-up over the fastest peer", "Which is", "Our time over the stream's"],
            [ranges(title, members) for title, members in (shown | drop_ins).items()],
        ),
        *_table(
            "Every case where a peer is more than 2% faster",
            ["Table", *HEADER],
            [[case["table"], *_row(case)] for case in losses],
        ),
        *_left_out(results),
        *_failed(results),
        *_layer(groups.get(LAYER, [])),
    ]
    for title, members in shown.items():
        lines += _grid(title, [case for case in members if not REPETITIVE.search(case["case"])])
    return "\n".join(lines)
