"""The samplers, beside the fastest of FlashInfer's routes from the same input."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import torch

import paddle_fused
from paddle_fused import fastdeploy

from .harness import (
    Case,
    Contender,
    Shared,
    Target,
    as_torch,
    faster_than_peer,
    num_sets,
    optional,
    within_stream,
)
from .native import Native
from .rows import VOCAB, real_rows

BATCHES = [1, 8, 64, 256, 1024]
TOP_P, TOP_K, HISTORY = 0.9, 50, 2048
CHECKED_ROWS = 24

flashinfer: Any = optional("flashinfer.sampling")
cake: Any = optional("flashinfer.cake_sampling")


def logit_sets(
    kind: str, batch: int, dtype: torch.dtype = torch.float32, vocab: int = VOCAB
) -> list[Shared]:
    def rows(first: int) -> torch.Tensor:
        if kind == "real":
            real = torch.from_numpy(real_rows(vocab)).cuda()
            return real[(first + torch.arange(batch)) % len(real)]
        return torch.randn(batch, vocab, device="cuda", dtype=torch.bfloat16) * (kind == "flat")

    return [
        Shared(rows(i * batch).to(dtype)) for i in range(num_sets(batch * vocab * dtype.itemsize))
    ]


def size_of(xs: Sequence[Shared]) -> int:
    return xs[0].torch.nbytes


def check_support(ids: Any, probs: torch.Tensor, top_k: int = 0, top_p: float = 1.0) -> None:
    ranked, order = probs.double().sort(descending=True, stable=True)
    rank = (order == as_torch(ids).view(-1, 1)[: len(probs)]).int().argmax(1, keepdim=True)
    kept = ranked[:, : top_k or None]
    assert (rank < kept.shape[1]).all()
    assert (
        (kept.cumsum(1) - kept).gather(1, rank) < (top_p + 1e-5) * kept.sum(1, keepdim=True)
    ).all()


def routes(
    xs: Sequence[Shared], temperature: float = 1.0, top_k: int = 0, top_p: float = 1.0
) -> dict[str, Contender]:
    if temperature == 0:
        return {"PyTorch argmax": lambda i: xs[i].torch.argmax(1)}
    if not flashinfer:
        return {}

    def probs(i: int) -> torch.Tensor:
        return flashinfer.softmax(xs[i].torch, temperature)

    if top_k:
        return {
            "FlashInfer from logits": lambda i: flashinfer.top_k_top_p_sampling_from_logits(
                xs[i].torch, top_k, top_p, seed=i, offset=0
            ),
            "FlashInfer softmax, cake": lambda i: cake.top_k_top_p_sampling_from_probs(
                probs(i), top_k, top_p, philox_seed=i, philox_offset=0
            ),
        }
    if top_p < 1:
        return {
            "FlashInfer softmax, top-p": lambda i: flashinfer.top_p_sampling_from_probs(
                probs(i), top_p, seed=i, offset=0
            )
        }
    return {
        "FlashInfer from logits": lambda i: flashinfer.sampling_from_logits(
            xs[i].torch, seed=i, offset=0
        )
    }


def sample_case(
    table: str, name: str, xs: Sequence[Shared], targets: list[Target], **options: Any
) -> Case:
    def ours(i: int) -> Any:
        return paddle_fused.sample(xs[i].paddle, **options)

    def check() -> None:
        temperature = options.get("temperature", 1.0)
        probs = (xs[0].torch[:CHECKED_ROWS].double() / (temperature or 1)).softmax(1)
        check_support(
            ours(0).token_ids,
            probs,
            options.get("top_k", 0) if temperature else 1,
            options.get("top_p", 1.0),
        )

    return Case(
        f"sample: {table}", name, size_of(xs), 0, ours, check, routes(xs, **options), targets
    )


def loaded_case(name: str, xs: Sequence[Shared]) -> Case:
    """Half of the history is prompt, its ids follow Zipf's law, and the mask allows 3 in 4."""
    batch = len(xs[0].torch)
    history = Shared((VOCAB ** torch.rand(batch, HISTORY, device="cuda")).long() - 1)
    words = torch.randint(
        -(2**31), 2**31, (2, batch, VOCAB // 32), device="cuda", dtype=torch.int32
    )
    bitmask = Shared(words[0] | words[1])
    penalties = paddle_fused.Penalties(history.paddle, HISTORY // 2, 1.1, 0.1, 0.1)

    def plain(i: int, **options: Any) -> Any:
        return paddle_fused.sample(xs[i].paddle, top_k=TOP_K, top_p=TOP_P, **options)

    def ours(i: int) -> Any:
        return plain(i, penalties=penalties, token_bitmask=bitmask.paddle, num_logprobs=5)

    def check() -> None:
        drawn, logprobs = ours(0), xs[0].torch.double().log_softmax(1)
        ids = as_torch(drawn.token_ids)[:, None]
        assert (bitmask.torch.gather(1, ids // 32) >> ids % 32 & 1).all()
        torch.testing.assert_close(
            as_torch(drawn.top_logprobs).double(), logprobs.topk(5).values, rtol=1e-5, atol=1e-5
        )

    target = Target("1.5x plain + 5", lambda times: 1.5 * times["baseline"] + 5)
    return Case(
        "sample: penalties, bitmask and 5 logprobs",
        name,
        size_of(xs),
        0,
        ours,
        check,
        {},
        [target],
        plain,
    )


def probability_cases(kind: str, batch: int) -> Iterator[Case]:
    xs = [Shared(x.torch.softmax(1)) for x in logit_sets(kind, batch)]
    ps, ks = Shared(torch.full([batch], TOP_P)), Shared(torch.full([batch], TOP_K))
    name, first_rows = f"batch {batch}", xs[0].torch[:CHECKED_ROWS]

    def drawing(table: str, ours: Contender, peers: dict[str, Contender], factor: float) -> Case:
        targets = [faster_than_peer(factor)] if kind == "real" else []
        return Case(
            f"{table}, {kind} rows",
            name,
            size_of(xs),
            0,
            ours,
            lambda: check_support(ours(0), first_rows, 0, TOP_P),
            peers if flashinfer else {},
            targets,
        )

    def top_p(mode: str) -> Contender:
        return lambda i: paddle_fused.top_p_sampling(xs[i].paddle, ps.paddle, mode=mode)[1]

    peers: dict[str, Contender] = {
        "FlashInfer": lambda i: flashinfer.top_p_sampling_from_probs(
            xs[i].torch, TOP_P, seed=i, offset=0
        )
    }
    for mode in ("truncated", "non-truncated"):
        yield drawing(
            f"top_p_sampling, {mode}", top_p(mode), peers, 1.8 if batch in (64, 256) else 1.2
        )
    if kind != "real":
        return

    peers = {
        "FlashInfer joint": lambda i: flashinfer.top_k_top_p_sampling_from_probs(
            xs[i].torch, TOP_K, TOP_P, filter_apply_order="joint", seed=i, offset=0
        )
    }
    yield drawing(
        "rejection_top_p_sampling",
        lambda i: fastdeploy.rejection_top_p_sampling(xs[i].paddle, ps.paddle, ks.paddle),
        peers,
        1,
    )
    peers = {
        "FlashInfer cake": lambda i: cake.top_k_top_p_sampling_from_probs(
            xs[i].torch, TOP_K, TOP_P, philox_seed=i, philox_offset=0
        )
    }
    yield drawing(
        "top_k_top_p_sampling",
        lambda i: fastdeploy.top_k_top_p_sampling(xs[i].paddle, ps.paddle, ks.paddle)[1],
        peers,
        1,
    )

    def renorm(i: int) -> Any:
        return fastdeploy.top_k_renorm_probs(xs[i].paddle, ks.paddle)

    def check_renorm() -> None:
        kept = first_rows * (first_rows >= first_rows.topk(TOP_K).values[:, -1:])
        torch.testing.assert_close(
            as_torch(renorm(0))[:CHECKED_ROWS], kept / kept.sum(1, keepdim=True), rtol=1e-5, atol=0
        )

    peers = (
        {"FlashInfer": lambda i: flashinfer.top_k_renorm_probs(xs[i].torch, TOP_K)}
        if flashinfer
        else {}
    )
    yield Case(
        "top_k_renorm_probs",
        name,
        size_of(xs),
        size_of(xs),
        renorm,
        check_renorm,
        peers,
        [faster_than_peer(2)],
    )


def logprobs_case(name: str, xs: Sequence[Shared]) -> Case:
    def ours(i: int) -> Any:
        return fastdeploy.compute_logprobs(xs[i].paddle)

    def check() -> None:
        torch.testing.assert_close(as_torch(ours(0)), xs[0].torch.log_softmax(1))

    return Case(
        "compute_logprobs",
        name,
        size_of(xs),
        size_of(xs),
        ours,
        check,
        {"PyTorch": lambda i: xs[i].torch.log_softmax(1)},
        [faster_than_peer(1)],
    )


def logit_cases(batch: int) -> Iterator[Case]:
    name, no_slower = f"batch {batch}", [faster_than_peer(1)]
    for kind in ("real", "flat"):
        targets = [faster_than_peer(3 if kind == "real" else 1.5)]
        targets += [within_stream(1.3)] if kind == "real" and batch == 1024 else []
        for label, dtype in [("fp32", torch.float32), ("bf16", torch.bfloat16)]:
            xs = logit_sets(kind, batch, dtype)
            yield sample_case(f"top-p, {kind} rows, {label}", name, xs, targets, top_p=TOP_P)
            yield sample_case(
                f"top-k and top-p, {kind} rows, {label}",
                name,
                xs,
                targets,
                top_k=TOP_K,
                top_p=TOP_P,
            )
            if kind == "real" and label == "bf16":
                yield sample_case("greedy, bf16", name, xs, no_slower, temperature=0.0)
            if kind == "real" and label == "fp32":
                yield sample_case("no filter", name, xs, no_slower)
                yield sample_case("k = 5,000", name, xs, no_slower, top_k=5000, top_p=TOP_P)
                yield sample_case(
                    "p = 0.99 at temperature 2", name, xs, no_slower, temperature=2.0, top_p=0.99
                )
                yield loaded_case(name, xs)
                yield logprobs_case(name, xs)
    xs = logit_sets("equal", batch)
    yield sample_case("all logits equal, top-p", name, xs, no_slower, top_p=TOP_P)
    yield sample_case(
        "all logits equal, top-k and top-p", name, xs, no_slower, top_k=TOP_K, top_p=TOP_P
    )


def cases(native: Native) -> Iterator[Case]:
    for batch in BATCHES:
        yield from probability_cases("real", batch)
        yield from probability_cases("flat", batch)
        yield from logit_cases(batch)

    shapes = [
        (batch, vocab) for vocab in (32_000, 50_257, 201_088, 262_144) for batch in (2, 33, 133)
    ]
    shapes.append((128, 129_280))
    for batch, vocab in [*shapes, (256, 1 << 18), (256, 1 << 20), (10_000, VOCAB)]:
        xs = logit_sets("real", batch, torch.bfloat16, vocab)
        case = sample_case(
            "top-k and top-p off the grid, bf16",
            f"{batch} x {vocab}",
            xs,
            [],
            top_k=TOP_K,
            top_p=TOP_P,
        )
        case.peers = case.peers if (batch, vocab) in shapes else {}
        yield case
