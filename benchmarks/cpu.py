"""The CPU kernels in float32. SwiGLU faces Paddle's own ops, which have no top-p on the CPU.

Results are checked first. Contenders take turns, and each reports its best call.
`PADDLE_FUSED_NUM_THREADS=1` limits ours to one thread, which is what these ops of Paddle's use.
"""

from __future__ import annotations

import argparse
import os
import timeit
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import paddle
from paddle.nn import functional

import paddle_fused
from paddle_fused._library import library
from paddle_fused.testing import activation, sampling

from .models import VOCABS, distinct
from .rows import VOCAB, real_rows

TOP_P = 0.9
BATCHES = (1, 8, 64)

# Experts, capacity, width, live rows. A decode step is 128 tokens on one of 8 ranks.
MASKED = {
    f"{label}, decode": (
        model.experts // 8,
        max(128, 16 * live // model.experts),
        model.inner,
        live,
    )
    for label, model in distinct(lambda model: (model.experts, model.top_k, model.inner)).items()
    for live in [128 * model.top_k]
} | {"Qwen3-30B, every row live": (128, 64, 768, 8192)}


def best_milliseconds(calls: Sequence[Callable[[], Any]], runs: int) -> list[float]:
    times = [[min(timeit.repeat(call, number=1, repeat=2)) for call in calls] for _ in range(runs)]
    return list(1e3 * np.min(times, axis=0))


def print_row(name: str, ours: float, *peers: float) -> None:
    ratio = min(peers) / ours
    times = " | ".join(f"{time:.3f}" for time in (ours, *peers))
    print(f"| {name} | {times} | {ratio:.1f}x |", flush=True)


def composed_swiglu(x: paddle.Tensor) -> paddle.Tensor:
    g, u = paddle.chunk(x, 2, axis=-1)
    return functional.silu(g) * u


def time_swiglu(experts: int, capacity: int, width: int, num_live: int, runs: int) -> list[float]:
    random = np.random.default_rng(0)
    chosen = random.permutation(experts * capacity)[:num_live] // capacity
    sizes = np.bincount(chosen, minlength=experts)
    live = activation.live_rows(sizes, capacity)
    values = random.standard_normal((experts, capacity, 2 * width), np.float32)
    x, counts = paddle.to_tensor(values), paddle.to_tensor(sizes)

    def ours() -> paddle.Tensor:
        return paddle_fused.group_swiglu_with_masked(x, counts)

    def all_rows() -> paddle.Tensor:
        return composed_swiglu(x)

    def by_expert() -> paddle.Tensor:
        out = paddle.empty([experts, capacity, width])
        for expert, size in enumerate(counts.tolist()):
            if size:
                out[expert, :size] = composed_swiglu(x[expert, :size])
        return out

    calls, expected = [ours, all_rows, by_expert], activation.swiglu(values[live])
    for call in calls:
        np.testing.assert_allclose(call().numpy()[live], expected, rtol=1e-5, atol=1e-6)
    return best_milliseconds(calls, runs)


def time_top_p(batch: int, vocab: int, runs: int) -> float:
    probs = functional.softmax(paddle.to_tensor(np.resize(real_rows(vocab), (batch, vocab))))
    ps = paddle.full([batch, 1], TOP_P)

    def ours() -> Any:
        return paddle_fused.top_p_sampling(probs, ps)[1]

    nucleus = sampling.top_p_sampling_probs(probs.numpy(), TOP_P + 1e-4)
    assert np.take_along_axis(nucleus, ours().numpy(), 1).all()
    return best_milliseconds([ours], runs)[0]


def time_penalties(runs: int) -> list[float]:
    """One row: plain, with neutral penalties, and with active ones on two lengths of history."""
    logits, random = paddle.to_tensor(real_rows()[19:20]), np.random.default_rng(0)
    ids = paddle.to_tensor((VOCAB ** random.random((1, 131_072))).astype(np.int64) - 1)

    def call(length: int, *numbers: float) -> Callable[[], Any]:
        prompt, repetition, frequency, presence, lens = (
            paddle.to_tensor([number]) for number in (length // 2, *numbers, length)
        )
        seen = paddle_fused.Penalties(ids, prompt, repetition, frequency, presence, token_lens=lens)
        penalties = seen if length else None
        return lambda: paddle_fused.sample(logits, top_p=0.8, seed=1, offset=0, penalties=penalties)

    active = (call(length, 1.1, 0.1, 0.1) for length in (2048, 100_000))
    return best_milliseconds([call(0, 1.0, 0.0, 0.0), call(100_000, 1.0, 0.0, 0.0), *active], runs)


@paddle.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=5)
    runs = parser.parse_args().runs
    paddle.set_device("cpu")
    paddle.seed(0)
    threads = os.environ.get("PADDLE_FUSED_NUM_THREADS", "unset")
    print(
        f"Paddle {paddle.__version__}, {library.cpu_kernels} kernels, "
        f"{len(os.sched_getaffinity(0))} cores, PADDLE_FUSED_NUM_THREADS {threads}; milliseconds"
    )

    print(
        "\n| Masked SwiGLU | Ours | Paddle, all rows | Paddle, live rows by expert "
        "| Gain over the best |\n|---|--:|--:|--:|--:|"
    )
    for name, (experts, capacity, width, num_live) in MASKED.items():
        times = time_swiglu(experts, capacity, width, num_live, runs)
        label = f"{name}: {num_live} rows of [{experts}, {capacity}, {2 * width}]"
        print_row(label, *times)

    batches = " | ".join(f"Batch {batch}" for batch in BATCHES)
    print(f"\n| top_p_sampling, p = {TOP_P}, real rows | {batches} |\n|---|{'--:|' * len(BATCHES)}")
    for vocab, label in VOCABS.items():
        cells = " | ".join(f"{time_top_p(batch, vocab, runs):.3f}" for batch in BATCHES)
        print(f"| {label}: {vocab} | {cells} |", flush=True)

    print("\n| sample, one row | Neutral penalties | 2,048 ids | 100,000 ids |\n|--:|--:|--:|--:|")
    print(f"| {' | '.join(f'{time:.3f}' for time in time_penalties(10 * runs))} |")


if __name__ == "__main__":
    main()
