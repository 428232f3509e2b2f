"""`python -m paddle_fused`: checks and times the two main ops at a real model's shapes."""

from __future__ import annotations

import platform
from collections.abc import Callable
from typing import Any

import numpy as np
import paddle

import paddle_fused

from ._timing import back_end, microseconds
from .testing import activation, round_to, sampling, to_numpy, to_tensor

# A decode step of Qwen3-30B-A3B.
BATCH, EXPERTS, TOP_K, WIDTH, VOCAB = 32, 128, 8, 768, 151_936
TOP_P = 0.9
DRAWS = 20


def _report(title: str, finding: str, right: bool, call: Callable[[], Any]) -> bool:
    print(f"\n{title}\n  {'ok' if right else 'WRONG'}: {finding}")
    print(f"  {microseconds(call):,.1f} us a call", flush=True)
    return right


def _masked_swiglu(random: np.random.Generator) -> bool:
    choices = random.random((BATCH, EXPERTS)).argsort()[:, :TOP_K]
    sizes = np.bincount(choices.ravel(), minlength=EXPERTS)
    live = activation.live_rows(sizes, BATCH)
    values = np.full((EXPERTS, BATCH, 2 * WIDTH), np.nan, np.float32)
    values[live] = round_to(random.standard_normal((choices.size, 2 * WIDTH)), "bfloat16")
    x, counts = to_tensor(values, "bfloat16"), to_tensor(sizes, "int32")

    def call() -> paddle.Tensor:
        return paddle_fused.group_swiglu_with_masked(x, counts, zero_padding=False)

    expected = activation.swiglu(values[live])
    error = (abs(to_numpy(call())[live] - expected) / np.maximum(abs(expected), 1e-30)).max()
    rounding = 2.0**-8
    return _report(
        f"group_swiglu_with_masked, bfloat16 {list(x.shape)} with {choices.size} live rows",
        f"relative error {error:.2e} against float64; one rounding is up to {rounding:.2e}",
        error <= rounding + 1e-5,  # the arithmetic before that rounding is float32
        call,
    )


def _top_p_sampling(random: np.random.Generator) -> bool:
    # Zipf's law, as tokens roughly follow it. Rows are shifts of one, so one sort serves them all.
    weights = (1.0 + random.permutation(VOCAB)) ** -1.5
    row = round_to(weights / weights.sum(), "float32")
    shifts = random.integers(VOCAB, size=(BATCH, 1))
    x = to_tensor([np.roll(row, shift) for shift in shifts])
    ps = to_tensor(np.full(BATCH, TOP_P))
    expected = sampling.top_p_sampling_probs([row], TOP_P)[0]

    def call(seed: int = 0) -> paddle.Tensor:
        return paddle_fused.top_p_sampling(x, ps, seed=seed)[1]

    ids = (np.hstack([to_numpy(call(seed)) for seed in range(DRAWS)]) - shifts) % VOCAB
    outside = np.count_nonzero(expected[ids] == 0)
    share, chance = np.mean(ids == expected.argmax()), expected.max()
    return _report(
        f"top_p_sampling, float32 {list(x.shape)} with p = {TOP_P}",
        f"{outside} of {ids.size} draws outside the nucleus of a float64 sort; "
        f"{share:.0%} are the best token, expected {chance:.0%}",
        outside == 0 and abs(share - chance) < 3 / ids.size**0.5,  # six standard deviations
        call,
    )


def main() -> int:
    print(
        f"paddle_fused {paddle_fused.__version__}, Paddle {paddle.__version__}, "
        f"Python {platform.python_version()}\nBack end: {back_end()}\n"
        f"Shapes: a decode step of Qwen3-30B-A3B for {BATCH} requests"
    )
    random = np.random.default_rng(0)
    return 0 if all([_masked_swiglu(random), _top_p_sampling(random)]) else 1


if __name__ == "__main__":
    raise SystemExit(main())
