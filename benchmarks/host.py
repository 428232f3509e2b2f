"""Host time of one eager call, on tensors so small that the kernel adds almost nothing.

Each op is called through its public function, through the library's direct entry, which that
function uses when no gradient is wanted, and through Paddle's custom-op dispatch. The three take
turns, and each reports its best short run. It runs on the GPU if there is one.

`--public-only` uses nothing but the public functions, so it can also time an earlier release.
"""

from __future__ import annotations

import argparse
import sys
import timeit
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import paddle

import paddle_fused as pf
from paddle_fused import fastdeploy
from paddle_fused.testing import to_tensor

from .rows import VOCAB
from .stand_in import sampling_metadata, swapped_sampler

CALLS = 20  # too few to fill the GPU's queue, which would make the host wait
TARGET_MICROSECONDS = 2

Call = Callable[[], Any]


class Case(NamedTuple):
    build: Callable[[], Call]
    grad_enabled: bool = False
    # Paddle's dispatch copies a view with a kernel that its GPU wheel lacks for newer cards.
    strided: bool = False


def small_calls() -> dict[str, Call]:
    rows, masked = to_tensor(np.ones((1, 16))), to_tensor(np.ones((1, 1, 16)))
    counts, ids = to_tensor([1], "int32"), to_tensor([[0]], "int32")
    mask, weights = to_tensor(np.ones(16), "uint8"), to_tensor([[1.0]])
    probs, p, one = to_tensor(np.full((1, 16), 1 / 16)), to_tensor([0.9]), to_tensor([1], "int64")
    penalties, pair = pf.Penalties(ids, one, repetition=p), to_tensor(np.ones((1, 2, 16)))
    return {
        "swiglu": lambda: pf.swiglu(rows),
        "group_swiglu_with_masked": lambda: pf.group_swiglu_with_masked(masked, counts),
        "quantize": lambda: pf.quantize(rows, "fp8_block"),
        "swiglu_quantize": lambda: pf.swiglu_quantize(masked, "fp8_block", counts=counts),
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
        "verify": lambda: pf.verify(pair, ids, temperature=p, top_p=p, seed=one, offset=one),
    }


def column(batch: int, value: float) -> paddle.Tensor:
    return to_tensor(np.full((batch, 1), value), "int64" if isinstance(value, int) else "float32")


def server_call(on_gpu: bool) -> Call:
    """At full size on a GPU, where the size decides the launches and the scratch."""
    batch, vocab, width = (8, VOCAB, 8192) if on_gpu else (1, 16, 8)
    random, length, each = np.random.default_rng(0), width // 4, partial(column, batch)
    logits = to_tensor(4 * random.standard_normal((batch, vocab)))
    history = np.full((batch, width), -1)
    history[:, :length] = vocab ** random.random((batch, length)) - 1
    penalties = pf.Penalties(
        to_tensor(history, "int64"), each(length // 2), each(1.1), each(0.1), each(0.1)
    )
    temperature, top_k, top_p, min_p, seed, offset = map(each, (0.8, 0, 0.8, 0.0, 1, 0))
    return lambda: pf.sample(
        logits,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        min_p=min_p,
        seed=seed,
        offset=offset,
        penalties=penalties,
    )


def sampler_call(on_gpu: bool) -> Call:
    """The same requests as in `server_call`."""
    batch, vocab, length = (8, VOCAB, 1024) if on_gpu else (1, 16, 1)
    random, sampler = np.random.default_rng(0), pf.Sampler(batch, vocab, 1 << 20)
    logits = to_tensor(4 * random.standard_normal((batch, vocab)))
    penalties = {"repetition_penalty": 1.1, "frequency_penalty": 0.1, "presence_penalty": 0.1}
    options: dict[str, Any] = {"temperature": 0.8, "top_p": 0.8, **penalties}
    ids = (vocab ** random.random((batch, 2, length)) - 1).astype(int)
    slots = to_tensor([sampler.add(a, output_ids=b, **options) for a, b in ids], "int64")
    return lambda: sampler.step(logits, slots)


def swapped_step_call(on_gpu: bool) -> Call:
    batch, vocab, width = (8, VOCAB, 8192) if on_gpu else (1, 16, 8)
    logits = to_tensor(4 * np.random.default_rng(0).standard_normal((batch, vocab)))
    sampler, metadata = swapped_sampler(), sampling_metadata(batch, vocab, width)
    return lambda: sampler.forward(logits, metadata, [])


def penalty_op_call() -> Call:
    """Neutral options, so that the logits do not drift."""
    history, logits = column(1, 0), to_tensor(np.ones((1, 16)))
    options = [column(1, value) for value in (1.0, 0.0, 0.0, 1.0, -1, 1, 1, 1, 1, 2)]
    return lambda: fastdeploy.get_token_penalty_multi_scores(history, logits, *options)


def parameter_call() -> Call:
    rows = to_tensor(np.ones((1, 16)))
    # `create_parameter` would run an initialiser's kernel.
    bias = paddle.base.framework.EagerParamBase.from_tensor(to_tensor(np.zeros(16)))
    return lambda: pf.route(rows, 2, bias=bias)


def gradient_call() -> Call:
    rows = to_tensor(np.ones((1, 16)), stop_gradient=False)
    return lambda: pf.swiglu(rows)


def strided_logits_call() -> Call:
    view = paddle.as_strided(to_tensor(np.ones((2, 32))), [2, 16], [32, 1])
    return lambda: pf.sample(view, top_k=4, top_p=0.9)


def column_major_scales_call() -> Call:
    rows, scales = pf.quantize(
        to_tensor(np.ones((4, 256))), "fp8_block", scale_layout="column_major"
    )
    ids = to_tensor([[0], [1], [0], [1]], "int32")
    return lambda: pf.dispatch(
        rows, ids, 2, 4, x_scale=scales, scale_layout="column_major", align=4
    )


def cases(on_gpu: bool) -> dict[str, Case]:
    def ready(call: Call) -> Case:
        return Case(lambda: call)

    # Each op that enters Paddle's dispatch slows it for the next, so the gradient comes first.
    # Views come last: where one needs a missing kernel, the error may surface in the next call.
    return {
        "swiglu, with a gradient": Case(gradient_call, grad_enabled=True),
        **{name: ready(call) for name, call in small_calls().items()},
        "sample, a server's call with penalties": Case(partial(server_call, on_gpu)),
        "Sampler.step, the same requests": Case(partial(sampler_call, on_gpu)),
        "FastDeploy's swapped Sampler": Case(partial(swapped_step_call, on_gpu)),
        "get_token_penalty_multi_scores": Case(penalty_op_call),
        "route, a Parameter under no_grad": Case(parameter_call),
        "dispatch, column-major scales": Case(column_major_scales_call, strided=True),
        "sample, a strided view": Case(strided_logits_call, strided=True),
    }


def three_ways(public: Call) -> list[Call]:
    """The call itself, and the op that it runs by each entry."""
    from paddle_fused import _paddle
    from paddle_fused._library import eager_name, library

    with mock.patch.object(_paddle, "_call_directly", wraps=library.call) as spy:
        public()
    op, arguments = spy.call_args.args
    direct, dispatch = library.call, paddle.base.core.eager._run_custom_op
    inputs, option_tensors, options = library.pack(op, arguments)
    dispatched = (eager_name(_paddle.OPS[op].name), *inputs, option_tensors or None, options)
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


def cells(case: Case, runs: int, on_gpu: bool, public_only: bool) -> list[str]:
    calls = [case.build()]
    with paddle.set_grad_enabled(case.grad_enabled):
        if not public_only:
            calls = three_ways(calls[0])[: 2 if case.strided else 3]
        times = best_microseconds(calls, runs, on_gpu)
    texts = [f"{time:.2f}" for time in times]
    if public_only:
        return texts
    added = times[0] - times[1]
    met = "yes" if added <= TARGET_MICROSECONDS else "no"
    return [*texts, *[""] * case.strided, f"{added:.2f}", met]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=500)
    parser.add_argument("--public-only", action="store_true", help="time no other entry")
    options = parser.parse_args()
    on_gpu = paddle.get_device().startswith("gpu")

    print(f"Paddle {paddle.__version__} on {paddle.get_device()}; microseconds of host time\n")
    if options.public_only:
        print("| Op | Public function |\n|---|--:|")
    else:
        print(
            "| Op | Public function | Direct entry | Paddle's dispatch | Our Python | Target met |"
        )
        print("|---|--:|--:|--:|--:|---|")
    for name, case in cases(on_gpu).items():
        try:
            row = cells(case, options.runs, on_gpu, options.public_only)
        except Exception as error:
            print(f"Skipped {name}: {type(error).__name__}: {error}", file=sys.stderr)
        else:
            print(f"| {' | '.join([name, *row])} |", flush=True)
    if not options.public_only:
        print(
            f"\nThe target: our Python adds at most {TARGET_MICROSECONDS} us to the direct entry."
        )


if __name__ == "__main__":
    main()
