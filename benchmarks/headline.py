"""The README's figures: beside FastDeploy, beside the other peers, as shares, and every loss."""

from __future__ import annotations

import re
from collections.abc import Iterator

from .markdown import Result, by_table, is_loss, ranges, ratio, span, table, time

BLOCK = re.compile(r"(?s)(?<=<!-- headline -->\n).*(?=<!-- end of headline -->)")

# A row's range covers the tables that match its patterns, and its times are from the first.
BESIDE_FASTDEPLOY = {
    "A sampler step, from the LM head's output": ["FastDeploy's sampler step"],
    "The same at its default temperature, 1": ["FastDeploy's sampler step, at temperature 1"],
    "A speculative step with one draft": ["FastDeploy's speculative step"],
    "For RL: a step with logprobs": ["FastDeploy's sampler step, with logprobs"],
    "For RL: a step with the sampling mask": ["FastDeploy's sampler step, with the sampling mask"],
    "For RL: a step with entropy": ["FastDeploy's sampler step, with entropy"],
    "For RL: prompt logprobs": ["FastDeploy's prompt logprobs"],
    "MoE routing": ["grouped_topk", "noaux_tc|moe_(redundant_)?topk_select"],
    "MoE dispatch": ["moe_expert_dispatch", "ep_moe_expert_dispatch.*|count_tokens.*|tritonmoe.*"],
    "MoE SwiGLU, alone or with FP8": ["group_swiglu_with_masked", "fused_mask_swiglu_fp8_quant"],
    "MoE quantisation": ["per_token_quant", "per_token_quant_padding|dynamic_per_token.*"],
    "MoE combine": ["moe_expert_reduce", "ep_moe_expert_combine.*"],
    "MoE permute and depermute, in fixed buffers": ["prefill_permute.*|depermute_prefill.*"],
}
EXAMPLE, EXAMPLE_SIZES = "DeepSeek-V3", (1, 256)

BESIDE_OTHERS = {
    "`sample`, a server's top-p call": "server: plain",
    "`sample`, penalties on 2,048 ids": "server: active penalties, 2,048 of 131,072, token_lens",
    "`Sampler.step`, penalties on 32,768 ids": "Sampler: penalties on 32,768 ids",
    "`verify`, top-p, with FastDeploy's buffers": "verify: top-p, packed with FastDeploy's buffers",
    "`token_logprobs`": "token_logprobs",
    "`route`": "route",
    "`dispatch`, masked": "dispatch, masked",
    "`combine`": "combine",
    "Masked SwiGLU": "Masked SwiGLU",
    "Masked SwiGLU with FP8": "Masked SwiGLU with FP8, float scales",
}

# What the README calls the tables that have a loss. Any other goes by its own name.
LOSS_NAMES = {
    "route(,| from|$)": "`route`",
    "sort_by_expert": "`sort_by_expert`",
    "dispatch, dropless": "dropless `dispatch`",
    "(mostly padding: )?combine|moe_expert_reduce": "forms of `combine`",
    "prefill_permute": "the prefill permute",
    "Masked SwiGLU with FP8|fused_mask_swiglu": "masked SwiGLU with FP8",
    "Dense SwiGLU": "dense SwiGLU",
    "server: active penalties, 32,768": "`sample` with penalties on 32,768 ids",
    r"server: top-k \d,000.*GPT-2": "a top-k in the thousands on a base model's logits",
    "sample: greedy": "greedy sampling",
    "sample: no filter": "sampling with no filter",
    "compute_logprobs": "`compute_logprobs`",
    "top_p_sampling.*flat rows": "`top_p_sampling` on flat rows",
}

LAYER, QWEN3_LAYERS = "An FP8 layer on DeepGEMM", 48


def _beside_fastdeploy(cases: list[Result]) -> Iterator[str]:
    def matching(pattern: str) -> list[Result]:
        raced = (case for case in cases if "FastDeploy" in case["peers"])
        return [case for case in raced if re.fullmatch(pattern, case["table"])]

    def example(pattern: str, size: int) -> str:
        names = f"{EXAMPLE}, batch {size}", f"{EXAMPLE}, {size} tokens"
        found = [case for case in matching(pattern) if case["case"] in names]
        return "".join(f"{time(c['ours'])} / {time(c['peers']['FastDeploy'])}" for c in found)

    rows = [
        [
            title,
            span(case["peers"]["FastDeploy"] / case["ours"] for case in members),
            *(example(patterns[0], size) for size in EXAMPLE_SIZES),
        ]
        for title, patterns in BESIDE_FASTDEPLOY.items()
        if (members := matching("|".join(patterns)))
    ]
    first, second = EXAMPLE_SIZES
    times = [f"{EXAMPLE} at batch {first}, ours / theirs in µs", f"At batch {second}"]
    return table(["Against FastDeploy 2.6", "Speed-up", *times], rows)


def _beside_others(groups: dict[str, list[Result]]) -> Iterator[str]:
    rows = [
        ranges(title, raced)
        for title, name in BESIDE_OTHERS.items()
        if (raced := [case for case in groups.get(name, []) if case["peers"]])
    ]
    header = ["Against the fastest other peer", "Speed-up", "Which is"]
    return table([*header, "Our time over the stream's"], rows)


def _losses(cases: list[Result]) -> Iterator[str]:
    worst: dict[str, float] = {}
    losses = sorted(filter(is_loss, cases), key=lambda case: case["peer"] / case["ours"])
    for case in losses:
        names = (name for pattern, name in LOSS_NAMES.items() if re.match(pattern, case["table"]))
        worst.setdefault(next(names, case["table"]), case["peer"] / case["ours"])
    raced = sum(bool(case["peers"]) for case in cases)
    listed = "; ".join(f"{name} ({ratio(factor)})" for name, factor in worst.items())
    yield f"**We lose** by over 2% in {len(losses)} of {raced:,} cases. At worst: {listed}.\n"


def _shares(groups: dict[str, list[Result]]) -> Iterator[str]:
    """A model's expert layers are a lower bound on its decode step."""

    def named(name: str, pattern: str) -> list[Result]:
        return [case for case in groups.get(name, []) if re.fullmatch(pattern, case["case"])]

    if shares := [1 - case["baseline"] / case["ours"] for case in groups.get(LAYER, [])]:
        yield (
            f"**These ops are a small part of the whole.** In a decode step, ours are "
            f"{min(shares):.0%} to {max(shares):.0%} of an FP8 expert layer, and DeepGEMM the rest."
        )
    for layer in named(LAYER, "Qwen3-30B, .*, 1 tokens"):
        for step in named("FastDeploy's sampler step", "batch 1"):
            layers = QWEN3_LAYERS * layer["ours"]
            yield (
                f"At batch 1, Qwen3-30B's {QWEN3_LAYERS} expert layers alone take "
                f"{layers / 1000:.1f} ms. FastDeploy's sampler step adds "
                f"{step['peer'] / layers:.1%} to that, and ours {step['ours'] / layers:.1%}."
            )
    yield ""


def headline(results: Result) -> str:
    cases, groups = results["cases"], by_table(results["cases"])
    parts = _beside_fastdeploy(cases), _beside_others(groups), _losses(cases), _shares(groups)
    return "\n".join(["", *(line for part in parts for line in part), ""])
