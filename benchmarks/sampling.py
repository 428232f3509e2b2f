"""The samplers, beside the fastest of their peers' routes from the same input."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from itertools import product
from typing import Any, get_args

import torch

import paddle_fused
from paddle_fused import fastdeploy
from paddle_fused.sampling import TopPMode

from . import sampling_peers as peers
from .harness import (
    Case,
    Deferred,
    Peers,
    Shared,
    Target,
    as_torch,
    defer,
    faster_than_peer,
    within_peer,
    within_stream,
)
from .logit_sets import logit_sets, size_of
from .native import Native
from .rows import XLM_ROBERTA, VOCAB
from .sampling_checks import CHECKED_ROWS, check_support

BATCHES = [1, 8, 64, 256, 1024]
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}
TOP_P, TOP_K = 0.9, 50

NO_SLOWER = [faster_than_peer(1)]
REAL_TOP_P = [within_stream(1.2, 5), faster_than_peer(2)]

Rows = tuple[str, int, torch.dtype, int]  # the arguments of logit_sets


def sample_case(
    table: str,
    name: str,
    rows: Rows,
    targets: list[Target],
    has_peers: bool = True,
    **options: Any,
) -> Case:
    xs, temperature = logit_sets(*rows), options.get("temperature", 1.0)

    def ours(i: int) -> Any:
        return paddle_fused.sample(xs[i].paddle, **options)

    def check() -> None:
        probs = (xs[0].torch[:CHECKED_ROWS].double() / (temperature or 1)).softmax(1)
        top_k = options.get("top_k", 0) if temperature else 1
        check_support(ours(0).token_ids, probs, top_k, options.get("top_p", 1.0))

    routes = peers.from_logits(xs, **options) if temperature else peers.greedy(xs)
    return Case(table, name, size_of(xs), 0, ours, check, routes if has_peers else {}, targets)


@lru_cache(maxsize=1)
def probability_sets(kind: str, batch: int) -> list[Shared]:
    return [Shared(x.torch.softmax(1)) for x in logit_sets(kind, batch)]


def drawing_case(
    table: str,
    name: str,
    kind: str,
    batch: int,
    draw: Callable[[Any, Any, Any], Any],
    routes: Callable[[list[Shared]], Peers],
    speed_up: float,
) -> Case:
    """`draw` takes probabilities, p and k, and gives ids."""
    xs = probability_sets(kind, batch)
    ps, ks = Shared(torch.full([batch], TOP_P)), Shared(torch.full([batch], TOP_K))

    def ours(i: int) -> Any:
        return draw(xs[i].paddle, ps.paddle, ks.paddle)

    def check() -> None:
        check_support(ours(0), xs[0].torch[:CHECKED_ROWS], 0, TOP_P)

    return Case(table, name, size_of(xs), 0, ours, check, routes(xs), [faster_than_peer(speed_up)])


def renorm_case(table: str, name: str, batch: int) -> Case:
    xs, ks = probability_sets("real", batch), Shared(torch.full([batch], TOP_K))

    def ours(i: int) -> Any:
        return fastdeploy.top_k_renorm_probs(xs[i].paddle, ks.paddle)

    def check() -> None:
        probs = xs[0].torch[:CHECKED_ROWS]
        kept = probs * (probs >= probs.topk(TOP_K).values[:, -1:])
        torch.testing.assert_close(
            as_torch(ours(0))[:CHECKED_ROWS], kept / kept.sum(1, keepdim=True), rtol=1e-5, atol=0
        )

    size, routes = size_of(xs), peers.top_k_renorm(xs, TOP_K)
    return Case(table, name, size, size, ours, check, routes, [faster_than_peer(2)])


def logprobs_case(table: str, name: str, rows: Rows) -> Case:
    xs = logit_sets(*rows)

    def ours(i: int) -> Any:
        return fastdeploy.compute_logprobs(xs[i].paddle)

    def pytorch(i: int) -> torch.Tensor:
        return xs[i].torch.log_softmax(1)

    def check() -> None:
        expected = xs[0].torch[:CHECKED_ROWS].double().log_softmax(1)
        torch.testing.assert_close(as_torch(ours(0))[:CHECKED_ROWS], expected.float())

    return Case(table, name, size_of(xs), size_of(xs), ours, check, {"PyTorch": pytorch}, NO_SLOWER)


def probability_cases(kind: str, batch: int) -> Iterator[Deferred]:
    name = f"batch {batch}"

    def drawing(op: str, *arguments: Any) -> Deferred:
        return defer(drawing_case, f"{op}, {kind} rows", name, kind, batch, *arguments)

    def top_p(mode: TopPMode) -> Callable[[Any, Any, Any], Any]:
        return lambda x, ps, ks: paddle_fused.top_p_sampling(x, ps, mode=mode)[1]

    speed_up = 1 if kind == "flat" else 1.8 if batch in (64, 256) else 1.2
    for mode in get_args(TopPMode):
        routes = partial(peers.top_p_from_probs, top_p=TOP_P)
        yield drawing(f"top_p_sampling, {mode}", top_p(mode), routes, speed_up)
    if kind == "flat":
        return

    routes = partial(peers.top_k_top_p_from_probs, top_k=TOP_K, top_p=TOP_P)
    joint = partial(routes, only_joint=True)
    yield drawing("rejection_top_p_sampling", fastdeploy.rejection_top_p_sampling, joint, 1)
    yield drawing(
        "top_k_top_p_sampling",
        lambda x, ps, ks: fastdeploy.top_k_top_p_sampling(x, ps, ks, [TOP_K])[1],
        routes,
        1,
    )
    yield defer(renorm_case, "top_k_renorm_probs", name, batch)


def logit_cases(kind: str, batch: int, label: str) -> Iterator[Deferred]:
    name, rows = f"batch {batch}", (kind, batch, DTYPES[label], VOCAB)

    def case(table: str, *arguments: Any, **options: Any) -> Deferred:
        return defer(sample_case, f"sample: {table}", name, rows, *arguments, **options)

    source, both = f"{kind} rows, {label}", {"top_k": TOP_K, "top_p": TOP_P}
    if kind == "equal":
        yield case("all logits equal, top-p", NO_SLOWER, top_p=TOP_P)
        yield case("all logits equal, top-k and top-p", NO_SLOWER, **both)
        return
    if kind == "flat":
        yield case(f"top-p, {source}", [faster_than_peer(1.5)], top_p=TOP_P)
        yield case(f"top-k and top-p, {source}", [faster_than_peer(1.5)], **both)
        return

    yield case(f"top-p, {source}", REAL_TOP_P, top_p=TOP_P)
    if kind == XLM_ROBERTA:
        return
    near_stream = [within_stream(1.3)] if batch == 1024 else []
    yield case(f"top-k and top-p, {source}", [faster_than_peer(3), *near_stream], **both)
    yield case(f"greedy, {label}", [within_peer("SGLang", 1.03)], temperature=0.0)
    if label == "fp32":
        yield case("no filter", [within_peer("vLLM", 1), *NO_SLOWER])
        yield case("k = 5,000", NO_SLOWER, top_k=5000, top_p=TOP_P)
        yield case("p = 0.99 at temperature 2", NO_SLOWER, temperature=2.0, top_p=0.99)
        yield defer(logprobs_case, "compute_logprobs", name, rows)


def off_grid_cases() -> Iterator[Deferred]:
    shapes = [
        (batch, vocab) for vocab in (32_000, 50_257, 201_088, 262_144) for batch in (2, 33, 133)
    ]
    shapes.append((128, 129_280))
    for batch, vocab in [*shapes, (256, 1 << 18), (256, 1 << 20), (10_000, VOCAB)]:
        yield defer(
            sample_case,
            "sample: top-k and top-p off the grid, bf16",
            f"{batch} x {vocab}",
            ("real", batch, torch.bfloat16, vocab),
            [],
            (batch, vocab) in shapes,
            top_k=TOP_K,
            top_p=TOP_P,
        )


def cases(native: Native) -> Iterator[Deferred]:
    for batch in BATCHES:
        for kind in ("real", "flat"):
            yield from probability_cases(kind, batch)
        for kind, label in product(("real", "flat"), DTYPES):
            yield from logit_cases(kind, batch, label)
        yield from logit_cases("equal", batch, "fp32")
    yield from off_grid_cases()
    for batch, label in product(BATCHES, DTYPES):
        yield from logit_cases(XLM_ROBERTA, batch, label)
