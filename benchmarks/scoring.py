"""What RL needs around the sampler: `token_logprobs`, the kept sets and the entropy."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import product
from typing import Any

import torch

import paddle_fused
from paddle_fused._paddle import run

from .harness import (
    Case,
    Deferred,
    Peer,
    Peers,
    Shared,
    Target,
    as_torch,
    defer,
    optional,
    within_peer,
    within_stream,
)
from .logit_sets import DTYPES, Rows, logit_sets, size_of
from .native import Native
from .rows import GPT2, GPT2_VOCAB, OTHER_VOCABS, VOCAB, batch_name
from .sampling_checks import CHECKED_ROWS, FAST_MATH
from .server import BATCHES, PLAIN, WIDE_NUCLEUS, Filters, step_of, within_plain

SCORED_ROWS = [1, 8, 64, 256, 2048, 8192]
KEPT_WIDTH = 512  # what the swap asks for first
ODD_VOCAB = 50_257  # whose rows are not aligned


def _assert_close(actual: Any, expected: torch.Tensor, atol: float = 1e-5) -> None:
    values = as_torch(actual)[: len(expected)].double().reshape(expected.shape)
    torch.testing.assert_close(values, expected, rtol=1e-5, atol=atol)


def _entropy(logprobs: torch.Tensor) -> torch.Tensor:
    return -(logprobs.exp() * logprobs.nan_to_num(neginf=0)).sum(1)


def drawn_ids(logits: torch.Tensor) -> torch.Tensor:
    return torch.cat([rows.float().softmax(1).multinomial(1)[:, 0] for rows in logits.split(256)])


def _given_ids(xs: list[Shared], are_drawn: bool) -> list[Shared]:
    """A rollout's tokens are likely ones. Random ones are behind the best of every tile."""

    def ids(x: torch.Tensor) -> torch.Tensor:
        return drawn_ids(x) if are_drawn else torch.randint(x.shape[1], [len(x)], device="cuda")

    return [Shared(ids(x.torch)) for x in xs]


def _scoring_peers(xs: list[Shared], ids: list[Shared], expected: torch.Tensor) -> Peers:
    """vLLM's kernel gives neither the ranks nor the entropy."""
    vllm: Any = optional("vllm.v1.worker.gpu.sample.logprob")
    peer = Peer(
        lambda i: vllm.compute_token_logprobs(xs[i].torch, ids[i].torch[:, None]),
        lambda logprobs: _assert_close(logprobs, expected, FAST_MATH),
    )
    return {"vLLM": peer} if vllm else {}


def forward_case(table: str, name: str, rows: Rows, are_drawn: bool, num_top: int = 0) -> Case:
    xs = logit_sets(*rows)
    ids, logprobs = _given_ids(xs, are_drawn), xs[0].torch[:CHECKED_ROWS].double().log_softmax(1)
    own = logprobs.gather(1, ids[0].torch[:CHECKED_ROWS, None])

    def ours(i: int) -> Any:
        return paddle_fused.token_logprobs(xs[i].paddle, ids[i].paddle, num_top=num_top)

    def check() -> None:
        scored = ours(0)
        _assert_close(scored.logprobs, own)
        _assert_close(scored.entropy, _entropy(logprobs))
        _assert_close(scored.ranks, (logprobs >= own).sum(1).double(), 0)
        if num_top:
            _assert_close(scored.top_logprobs, logprobs.topk(num_top).values)

    targets = [within_stream(1.35, 5), within_peer("vLLM", 1)] * (rows[1] >= 256 and not num_top)
    return Case(table, name, size_of(xs), 0, ours, check, _scoring_peers(xs, ids, own), targets)


def backward_case(table: str, name: str, rows: Rows) -> Case:
    xs, ones = logit_sets(*rows), Shared(torch.ones(rows[1])).paddle
    ids, calls = _given_ids(xs, are_drawn=True), []
    for x, own in zip(xs, ids):
        inputs = {"logits": x.paddle, "token_ids": own.paddle}
        logprobs, *_, sums = run("token_logprobs", inputs)
        calls.append({**inputs, "logprobs": logprobs, "sums": sums})

    def ours(i: int) -> Any:
        return run("token_logprobs_grad", {**calls[i], "logprobs@GRAD": ones, "entropy@GRAD": ones})

    def check() -> None:
        x = xs[0].torch[:CHECKED_ROWS].double().requires_grad_()
        logprobs = x.log_softmax(1)
        (
            logprobs.gather(1, ids[0].torch[:CHECKED_ROWS, None]) + _entropy(logprobs)[:, None]
        ).sum().backward()
        actual = as_torch(ours(0)[0])[:CHECKED_ROWS].double()
        torch.testing.assert_close(actual, x.grad, rtol=2**-7, atol=1e-6)

    return Case(table, name, size_of(xs), size_of(xs), ours, check, {}, [within_stream(1.2, 5)])


def report_case(
    table: str, name: str, rows: Rows, filters: Filters, targets: list[Target], **options: Any
) -> Case:
    step = step_of(*rows)
    columns = step.columns(filters)
    ours = step.sampler(columns, options)
    plain = step.plain if filters is PLAIN else step.sampler(columns, {})

    def check() -> None:
        sampled, logits = ours(0), step.xs[0].torch[:CHECKED_ROWS].double()
        assert torch.equal(as_torch(sampled.token_ids), as_torch(plain(0).token_ids))
        mode = options.get("logprobs_mode", "raw")
        ranked, order = (logits / filters["temperature"][0]).sort(descending=True, stable=True)
        ranked[:, filters["top_k"][0] or ranked.shape[1] :] = -torch.inf
        probs = ranked.softmax(1)
        ahead, top_p = probs.cumsum(1) - probs, filters["top_p"][0]
        if "max_kept" in options:
            counts = as_torch(sampled.kept_counts)[:CHECKED_ROWS]
            least, most = ((ahead < top_p + error).sum(1) for error in (-1e-5, 1e-5))
            assert ((least <= counts) & (counts <= most)).all(), "a wrong count"
            is_listed = torch.arange(KEPT_WIDTH, device="cuda") < counts[:, None]
            listed = order[:, :KEPT_WIDTH].where(is_listed, -1)
            assert torch.equal(as_torch(sampled.kept_ids)[:CHECKED_ROWS], listed), "a wrong id"
        elif mode == "filtered":
            nucleus = ranked.where(ahead < top_p, -torch.inf)
            _assert_close(sampled.entropy, _entropy(nucleus.log_softmax(1)), FAST_MATH)
        else:
            _assert_close(
                sampled.entropy, _entropy((logits if mode == "raw" else ranked).log_softmax(1))
            )

    return Case(table, name, size_of(step.xs), 0, ours, check, {}, targets, plain)


def scoring_cases(count: int, vocab: int) -> Iterator[Deferred]:
    name = f"GPT-2, batch {count}" if vocab == ODD_VOCAB else batch_name(count, vocab)
    rows = "real", count, torch.bfloat16, vocab
    yield defer(forward_case, "token_logprobs", name, rows, True)
    yield defer(backward_case, "token_logprobs, backward", name, rows)
    if vocab == VOCAB:
        yield defer(forward_case, "token_logprobs, random ids", name, rows, False)
        yield defer(forward_case, "token_logprobs, 20 best", name, rows, True, 20)


def report_cases(batch: int, label: str, vocab: int, kind: str = "real") -> Iterator[Deferred]:
    name = batch_name(batch, vocab if kind == "real" else VOCAB)

    def case(table: str, filters: Filters, targets: list[Target], **options: Any) -> Deferred:
        rows = kind, batch, DTYPES[label], vocab
        return defer(
            report_case, f"sample: {table}, {label}", name, rows, filters, targets, **options
        )

    kept, entropy = within_plain(1.5, 10), within_plain(1.15, 3)
    if kind != "real":
        yield case(f"the kept set, {kind} rows", PLAIN, kept, max_kept=KEPT_WIDTH)
        yield case(
            f"the kept set, top-p 0.95, {kind} rows", WIDE_NUCLEUS, kept, max_kept=KEPT_WIDTH
        )
        return
    yield case("the kept set", PLAIN, kept, max_kept=KEPT_WIDTH)
    yield case("raw entropy", PLAIN, entropy, return_entropy=True)
    if vocab == VOCAB:
        yield case("the kept set, top-k 20", {**PLAIN, "top_k": [20]}, kept, max_kept=KEPT_WIDTH)
        for mode in "processed", "filtered":
            yield case(f"{mode} entropy", PLAIN, entropy, return_entropy=True, logprobs_mode=mode)


def cases(native: Native) -> Iterator[Deferred]:
    for count in SCORED_ROWS:
        yield from scoring_cases(count, VOCAB)
    for vocab, count in product([*OTHER_VOCABS, ODD_VOCAB], (256, 2048)):
        yield from scoring_cases(count, vocab)
    for label, batch in product(DTYPES, BATCHES):
        yield from report_cases(batch, label, VOCAB)
    for vocab, batch in product(OTHER_VOCABS, BATCHES):
        yield from report_cases(batch, "bf16", vocab)
    for batch in BATCHES:
        yield from report_cases(batch, "bf16", GPT2_VOCAB, GPT2)
