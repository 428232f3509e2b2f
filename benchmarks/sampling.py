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
    LEVEL,
    Case,
    Deferred,
    Peer,
    Peers,
    Shared,
    Target,
    as_torch,
    defer,
    faster_than_peer,
    within_peer,
    within_stream,
)
from .logit_sets import DTYPES, Rows, logit_sets, size_of
from .native import Native
from .rows import GPT2, OTHER_VOCABS, VOCAB, XLM_ROBERTA, batch_name
from .sampling_checks import CHECKED_ROWS, FAST_MATH, check_renormalized, check_support

BATCHES = [1, 8, 64, 256, 1024]
MODEL_BATCHES = BATCHES[:-1]
TOP_P, TOP_K = 0.9, 50

NO_SLOWER = [faster_than_peer(1)]
REAL_TOP_P = [within_stream(1.2, 5), faster_than_peer(2)]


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
def probability_sets(kind: str, batch: int, vocab: int) -> list[Shared]:
    return [Shared(x.torch.softmax(1)) for x in logit_sets(kind, batch, torch.float32, vocab)]


def drawing_case(
    table: str,
    name: str,
    kind: str,
    batch: int,
    vocab: int,
    draw: Callable[[Any, Any, Any], Any],
    routes: Callable[[list[Shared]], Peers],
    target: Target,
) -> Case:
    """`draw` takes probabilities, p and k, and gives ids."""
    xs = probability_sets(kind, batch, vocab)
    ps, ks = Shared(torch.full([batch], TOP_P)), Shared(torch.full([batch], TOP_K))

    def ours(i: int) -> Any:
        return draw(xs[i].paddle, ps.paddle, ks.paddle)

    def check() -> None:
        check_support(ours(0), xs[0].torch[:CHECKED_ROWS], 0, TOP_P)

    return Case(table, name, size_of(xs), 0, ours, check, routes(xs), [target])


def renorm_case(table: str, name: str, batch: int, vocab: int) -> Case:
    xs, ks = probability_sets("real", batch, vocab), Shared(torch.full([batch], TOP_K))

    def ours(i: int) -> Any:
        return fastdeploy.top_k_renorm_probs(xs[i].paddle, ks.paddle)

    def check() -> None:
        check_renormalized(ours(0), xs[0].torch, TOP_K, rtol=1e-5)

    size, routes = size_of(xs), peers.top_k_renorm(xs, TOP_K)
    return Case(table, name, size, size, ours, check, routes, [faster_than_peer(2)])


def logprobs_case(table: str, name: str, rows: Rows) -> Case:
    xs = logit_sets(*rows)

    def ours(i: int) -> Any:
        return fastdeploy.compute_logprobs(xs[i].paddle)

    def check(out: Any, atol: float = FAST_MATH) -> None:
        expected = xs[0].torch[:CHECKED_ROWS].double().log_softmax(1)
        torch.testing.assert_close(
            as_torch(out)[:CHECKED_ROWS], expected.float(), rtol=1.3e-6, atol=atol
        )

    size, routes = size_of(xs), {"PyTorch": Peer(lambda i: xs[i].torch.log_softmax(1), check)}
    return Case(table, name, size, size, ours, lambda: check(ours(0), 1e-5), routes, NO_SLOWER)


def probability_cases(kind: str, batch: int, vocab: int = VOCAB) -> Iterator[Deferred]:
    name = batch_name(batch, vocab)

    def drawing(op: str, *arguments: Any) -> Deferred:
        return defer(drawing_case, f"{op}, {kind} rows", name, kind, batch, vocab, *arguments)

    def top_p(mode: TopPMode) -> Callable[[Any, Any, Any], Any]:
        return lambda x, ps, ks: paddle_fused.top_p_sampling(x, ps, mode=mode)[1]

    target = LEVEL if kind == "flat" else faster_than_peer(1.8 if batch in (64, 256) else 1.2)
    modes: tuple[TopPMode, ...] = get_args(TopPMode) if vocab == VOCAB else ("truncated",)
    for mode in modes:
        routes = partial(peers.top_p_from_probs, top_p=TOP_P)
        yield drawing(f"top_p_sampling, {mode}", top_p(mode), routes, target)
    if kind == "flat":
        return

    routes = partial(peers.top_k_top_p_from_probs, top_k=TOP_K, top_p=TOP_P)
    joint = partial(routes, only_joint=True)
    yield drawing("rejection_top_p_sampling", fastdeploy.rejection_top_p_sampling, joint, LEVEL)
    yield drawing(
        "top_k_top_p_sampling",
        lambda x, ps, ks: fastdeploy.top_k_top_p_sampling(x, ps, ks, [TOP_K])[1],
        routes,
        LEVEL,
    )
    yield defer(renorm_case, "top_k_renorm_probs", name, batch, vocab)


def logit_cases(kind: str, batch: int, label: str, vocab: int = VOCAB) -> Iterator[Deferred]:
    name, rows = batch_name(batch, vocab), (kind, batch, DTYPES[label], vocab)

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
    if kind != "real":
        return
    near_stream = [within_stream(1.3)] if batch == 1024 else []
    yield case(f"top-k and top-p, {source}", [faster_than_peer(3), *near_stream], **both)
    yield case(f"greedy, {label}", [within_peer("SGLang", 1.03)], temperature=0.0)
    if label != "fp32":
        return
    yield case("no filter", [LEVEL])
    yield defer(logprobs_case, "compute_logprobs", name, rows)
    if vocab == VOCAB or batch <= 8:
        yield from (case(f"k = {k:,}", [LEVEL], top_k=k, top_p=TOP_P) for k in (1000, 5000))
    if vocab == VOCAB:
        yield case("p = 0.99 at temperature 2", NO_SLOWER, temperature=2.0, top_p=0.99)


def off_grid_cases() -> Iterator[Deferred]:
    raced = [(batch, vocab) for vocab in (32_000, 50_257, 262_144) for batch in (2, 33, 133)]
    for batch, vocab in [*raced, (256, 1 << 18), (256, 1 << 20), (10_000, VOCAB)]:
        yield defer(
            sample_case,
            "sample: top-k and top-p off the grid, bf16",
            f"{batch} x {vocab}",
            ("real", batch, torch.bfloat16, vocab),
            [],
            (batch, vocab) in raced,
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
        yield from logit_cases(GPT2, batch, "fp32")
    for vocab, batch in product(OTHER_VOCABS, MODEL_BATCHES):
        yield from probability_cases("real", batch, vocab)
        yield from logit_cases("real", batch, "fp32", vocab)
        yield from logit_cases(GPT2, batch, "fp32", vocab)
        if batch <= 8:
            yield from probability_cases("flat", batch, vocab)
    yield from off_grid_cases()
    for batch, label in product(BATCHES, DTYPES):
        yield from logit_cases(XLM_ROBERTA, batch, label)
