"""Host time of one eager call, on tensors so small that the kernel adds almost nothing.

Each op is called through its public function, through the library's direct entry, which that
function uses when no gradient is wanted, and through Paddle's custom-op dispatch. The three take
turns, and each reports its best short run. It runs on the GPU if there is one.
"""

from __future__ import annotations

import argparse
import timeit
from collections.abc import Callable
from typing import Any
from unittest import mock

import numpy as np
import paddle

import paddle_fused as pf
from paddle_fused import _paddle
from paddle_fused._library import library
from paddle_fused.testing import to_tensor

CALLS = 20  # too few to fill the GPU's queue, which would make the host wait
TARGET_MICROSECONDS = 2

Call = Callable[[], Any]


def cases() -> dict[str, Call]:
    rows, masked = to_tensor(np.ones((1, 16))), to_tensor(np.ones((1, 1, 16)))
    counts, ids = to_tensor([1], "int32"), to_tensor([[0]], "int32")
    mask, weights = to_tensor(np.ones(16), "uint8"), to_tensor([[1.0]])
    probs, p, one = to_tensor(np.full((1, 16), 1 / 16)), to_tensor([0.9]), to_tensor([1], "int64")
    penalties = pf.Penalties(ids, one, repetition=p)
    return {
        "swiglu": lambda: pf.swiglu(rows),
        "group_swiglu_with_masked": lambda: pf.group_swiglu_with_masked(masked, counts),
        "quantize_fp8": lambda: pf.quantize_fp8(rows),
        "swiglu_fp8": lambda: pf.swiglu_fp8(masked, counts),
        "apply_dropout_mask": lambda: pf.apply_dropout_mask(rows, mask, 0.9),
        "route": lambda: pf.route(rows, 2),
        "dispatch": lambda: pf.dispatch(rows, ids, 2, 1),
        "combine": lambda: pf.combine(masked, ids, weights),
        "top_p_sampling": lambda: pf.top_p_sampling(probs, p),
        "sample, scalar options": lambda: pf.sample(rows, top_k=4, top_p=0.9),
        "sample, per-row options": lambda: pf.sample(
            rows, temperature=p, top_k=one, top_p=p, seed=one, offset=one
        ),
        "sample, with penalties": lambda: pf.sample(
            rows, temperature=p, top_k=one, top_p=p, seed=one, offset=one, penalties=penalties
        ),
    }


def three_ways(public: Call) -> list[Call]:
    """The call itself, and the op that it runs by each entry."""
    with mock.patch.object(_paddle, "_call_directly", wraps=library.call) as spy:
        public()
    op, arguments = spy.call_args.args
    direct, dispatch = library.call, paddle.base.core.eager._run_custom_op
    inputs, option_tensors, options = library.pack(op, arguments)
    dispatched = (f"static_op_pf_{op}", *inputs, option_tensors or None, options)
    return [public, lambda: direct(op, arguments), lambda: dispatch(*dispatched)]


def best_microseconds(calls: list[Call], runs: int, on_gpu: bool) -> list[float]:
    timers, best = [timeit.Timer(call) for call in calls], [np.inf] * len(calls)
    for _ in range(runs):
        for index, timer in enumerate(timers):
            calls[index]()  # or the call after Paddle's dispatch would pay for cold caches
            best[index] = min(best[index], timer.timeit(CALLS) / CALLS * 1e6)
            if on_gpu:
                paddle.device.synchronize()
    return best


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=500)
    runs = parser.parse_args().runs
    on_gpu = paddle.get_device().startswith("gpu")

    print(f"Paddle {paddle.__version__} on {paddle.get_device()}; microseconds of host time\n")
    print("| Op | Public function | Direct entry | Paddle's dispatch | Our Python | Target met |")
    print("|---|--:|--:|--:|--:|---|")
    for name, call in cases().items():
        public, direct, dispatch = best_microseconds(three_ways(call), runs, on_gpu)
        added = public - direct
        met = "yes" if added <= TARGET_MICROSECONDS else "no"
        print(f"| {name} | {public:.2f} | {direct:.2f} | {dispatch:.2f} | {added:.2f} | {met} |")
    print(f"\nThe target: our Python adds at most {TARGET_MICROSECONDS} us to the direct entry.")


if __name__ == "__main__":
    main()
