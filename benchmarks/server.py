"""Sampling as a server calls it: per-row tensors, mixed requests, and buffers that are mostly idle.

Most targets are relative to the plain call, which has no penalties, masks or logprobs.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property, lru_cache
from itertools import product
from typing import Any, NamedTuple

import torch

import paddle_fused
from paddle_fused import fastdeploy

from . import sampling_peers as peers
from .harness import (
    LEVEL,
    Case,
    Contender,
    Deferred,
    Peers,
    Shared,
    Target,
    as_torch,
    defer,
    over_baseline,
    within_stream,
)
from .logit_sets import DTYPES, Rows, logit_sets, size_of
from .native import Native
from .rows import GPT2, GPT2_VOCAB, OTHER_VOCABS, VOCAB, XLM_ROBERTA, batch_name
from .sampling_checks import (
    CHECKED_ROWS,
    check_nucleus_logprob,
    check_raw_logprobs,
    check_support,
    penalized,
)

BATCHES = [1, 8, 64, 256]
SHORT_BUFFER, LONG_BUFFER = 8_192, 131_072
EOS_IDS = [2, 7]

# The rows cycle through each list on its own.
Filters = dict[str, list[Any]]
PLAIN: Filters = {"temperature": [0.8], "top_k": [0], "top_p": [0.8], "min_p": [0.0]}
MIXED: Filters = {
    "temperature": [0.7, 1.0, 1.0, 0.6, 1.3],
    "top_k": [0, 20, 0, 50, 0, 0, 0, 1000],
    "top_p": [0.95, 0.0, 0.8, 1.0, 0.3, 0.9, 0.7],
    "min_p": [0.0, 0.0, 0.05],
}
NARROW_AND_HOT: Filters = {**PLAIN, "temperature": [1.5], "top_p": [0.1]}
LARGE_K: dict[str, Filters] = {
    f"top-k {k:,} and top-p 0.95": {**PLAIN, "top_k": [k], "top_p": [0.95]} for k in (1000, 5000)
}

# For rows whose best tokens spread over many tiles. The batches straddle the card's waves.
WIDE_NUCLEUS: Filters = {**PLAIN, "temperature": [1.0], "top_p": [0.95]}
WIDE_BATCHES = {"fp32": [1, 2, 8, 16, 32, 64, 96, 133, 256, 300], "bf16": [1, 16, 64, 133, 300]}

# Repetition, frequency and presence.
NEUTRAL, ACTIVE = (1.0, 0.0, 0.0), (1.1, 0.1, 0.1)


class History(NamedTuple):
    """Half of the ids are prompt, all follow Zipf's law, and the rest of the buffer is -1."""

    penalties: tuple[float, float, float]
    length: int
    width: int

    def __str__(self) -> str:
        kind = "neutral" if self.penalties == NEUTRAL else "active"
        return f"{kind} penalties, {self.length:,} of {self.width:,}"

    def token_ids(self, batch: int, vocab: int) -> Shared:
        ids = torch.full((batch, self.width), -1, device="cuda")
        ids[:, : self.length] = (vocab ** torch.rand(batch, self.length, device="cuda")).long() - 1
        return Shared(ids)

    def applied(self, logits: torch.Tensor, token_ids: Shared) -> torch.Tensor:
        ids = token_ids.torch[: len(logits), : self.length]
        return penalized(logits, ids, self.length // 2, self.penalties)

    def in_vllm(self, token_ids: Shared, vocab: int) -> peers.Step | None:
        if self.penalties == NEUTRAL:  # the engines skip those on the host
            return None
        ids = token_ids.torch[:, : self.length]
        return peers.vllm_penalties(ids, self.length // 2, vocab, self.penalties)


def within_plain(factor: float, slack: float) -> list[Target]:
    return [over_baseline(f"{factor:g}x plain + {slack:g}", factor, slack)]


def column(batch: int, *cycle: float) -> Shared:
    """`[batch, 1]`, int64 or float32 as the values are."""
    return Shared(torch.tensor([[cycle[row % len(cycle)]] for row in range(batch)]))


def empty_ban_lists(batch: int, vocab: int) -> tuple[Any, Any]:
    """FastDeploy's ids and lengths: each list has room for every token, and holds one -1."""
    ids, lengths = torch.full((batch, vocab), -1, device="cuda"), torch.full([batch], 1)
    return Shared(ids).paddle, Shared(lengths).paddle


def grammar(batch: int, vocab: int, tokens: int) -> tuple[torch.Tensor, Shared]:
    """That many random tokens of each row, as booleans and as a bitmask."""
    scores = torch.rand(batch, vocab, device="cuda")
    chosen = scores.topk(tokens, sorted=False).indices
    allowed = torch.zeros_like(scores, dtype=torch.bool).scatter_(1, chosen, True)
    return allowed, Shared(peers.as_bitmask(allowed))


class Step:
    """One batch of logits, with its seeds and its plain call."""

    def __init__(
        self, kind: str, batch: int, dtype: torch.dtype = torch.float32, vocab: int = VOCAB
    ) -> None:
        self.xs = logit_sets(kind, batch, dtype, vocab)
        self.batch, self.vocab = self.xs[0].torch.shape
        self.seeds = column(batch, *range(1000, 1000 + batch)).paddle
        # The work of top-p depends on the draw, so each input set has another.
        self.offsets = [column(batch, i).paddle for i in range(len(self.xs))]
        self.plain = self.sampler(self.columns(PLAIN), {})

    @cached_property
    def plain_routes(self) -> Peers:
        return self.routes(PLAIN)

    def columns(self, filters: Filters) -> dict[str, Shared]:
        return {name: column(self.batch, *cycle) for name, cycle in filters.items()}

    def sampler(self, filters: dict[str, Shared], options: dict[str, Any]) -> Contender:
        xs, tensors = self.xs, {name: values.paddle for name, values in filters.items()}
        options, offsets = {**tensors, "seed": self.seeds, **options}, self.offsets
        return lambda i: paddle_fused.sample(xs[i].paddle, offset=offsets[i], **options)

    def routes(
        self, filters: Filters, penalize: peers.Step | None = None, penalized: Any = None
    ) -> Peers:
        """They are spared min-p."""

        def option(cycle: list[Any]) -> Any:
            return cycle[0] if len(cycle) == 1 else column(self.batch, *cycle).torch[:, 0]

        ks = filters["top_k"][: self.batch]
        top_k = option([k or self.vocab for k in ks]) if any(ks) else None
        top_p = option([max(p, 1e-6) for p in filters["top_p"]])
        temperature = option(filters["temperature"])
        return peers.from_logits(self.xs, temperature, top_k, top_p, penalize, penalized)


step_of = lru_cache(maxsize=1)(Step)


def penalty_options(
    vocab: int, history: History, token_ids: Shared, token_lens: bool, like_fastdeploy: bool
) -> dict[str, Any]:
    batch = len(token_ids.torch)

    def each(value: float) -> Any:
        return column(batch, value).paddle

    options: dict[str, Any] = {}
    fields = {"token_lens": each(history.length)} if token_lens else {}
    if like_fastdeploy:
        options["banned_ids"], options["banned_lens"] = empty_ban_lists(batch, vocab)
        fields["min_new_tokens"], fields["steps"] = each(1), each(history.length // 2)
        fields["eos_ids"] = Shared(torch.tensor(EOS_IDS)).paddle
    options["penalties"] = paddle_fused.Penalties(
        token_ids.paddle, each(history.length // 2), *map(each, history.penalties), **fields
    )
    return options


def sample_case(
    table: str,
    name: str,
    rows: Rows,
    targets: list[Target],
    filters: Filters = PLAIN,
    history: History | None = None,
    token_lens: bool = False,
    like_fastdeploy: bool = False,
    allowed_tokens: int = 0,
    **options: Any,
) -> Case:
    step = step_of(*rows)
    columns, raw = step.columns(filters), step.xs[0].torch[:CHECKED_ROWS]
    edited, penalize = raw.double(), None
    if history:
        token_ids = history.token_ids(step.batch, step.vocab)
        options |= penalty_options(step.vocab, history, token_ids, token_lens, like_fastdeploy)
        edited, penalize = history.applied(raw, token_ids), history.in_vllm(token_ids, step.vocab)
    if allowed_tokens:
        allowed, bitmask = grammar(step.batch, step.vocab, allowed_tokens)
        options["token_bitmask"] = bitmask.paddle
        edited = edited.where(allowed[:CHECKED_ROWS], -torch.inf)
    is_plain = filters is PLAIN and not options
    ours = step.plain if is_plain else step.sampler(columns, options)

    def check() -> None:
        limits = {name: values.torch[:CHECKED_ROWS] for name, values in columns.items()}
        sampled, probs = ours(0), (edited / limits.pop("temperature")).softmax(1)
        check_support(sampled.token_ids, probs, **limits)
        if options.get("logprobs_mode") == "filtered":
            check_nucleus_logprob(sampled, probs, limits["top_p"])
        elif "num_logprobs" in options:
            check_raw_logprobs(sampled, raw, options["num_logprobs"])

    if allowed_tokens or "logprobs_mode" in options:
        routes = {}
    elif penalize or filters is not PLAIN:
        routes = step.routes(filters, penalize, edited)
    elif "num_logprobs" in options:
        routes = peers.with_logprobs(step.plain_routes, step.xs, options["num_logprobs"])
    else:
        routes = step.plain_routes
    baseline = None if is_plain or filters is WIDE_NUCLEUS else step.plain
    return Case(table, name, size_of(step.xs), 0, ours, check, routes, targets, baseline)


def penalty_op_case(table: str, name: str, rows: Rows, history: History) -> Case:
    """The newest form of FastDeploy's op, on its own copies of the logits."""
    step, half, temperature = step_of(*rows), history.length // 2, PLAIN["temperature"][0]
    batch = step.batch
    xs, token_ids = [Shared(x.torch) for x in step.xs], history.token_ids(batch, step.vocab)
    options = [
        *(column(batch, value).paddle for value in (*history.penalties, temperature)),
        *empty_ban_lists(batch, step.vocab),
        *(column(batch, length).paddle for length in (half, half, 1)),  # prompt, output, least
        column(len(EOS_IDS), *EOS_IDS).paddle,
    ]

    def ours(i: int) -> Any:
        return fastdeploy.get_token_penalty_multi_scores(token_ids.paddle, xs[i].paddle, *options)

    def check() -> None:
        expected = history.applied(step.xs[0].torch[:CHECKED_ROWS], token_ids) / temperature
        actual = as_torch(ours(0))[:CHECKED_ROWS].double()
        torch.testing.assert_close(actual, expected, rtol=1e-5, atol=1e-5)

    # Each call grows the logits by up to 1.4 times, and 280 calls would overflow them. One timing
    # makes at most 180 calls on a set.
    def restore() -> None:
        for x, original in zip(xs, step.xs):
            x.torch.copy_(original.torch)

    size, targets = size_of(xs), [within_stream(1.2, 5)]
    return Case(table, name, size, size, ours, check, {}, targets, restore=restore)


def batch_cases(kind: str, batch: int, vocab: int) -> Iterator[Deferred]:
    """Real rows get the main forms at every vocabulary, and all forms at the usual one."""
    name = batch_name(batch, vocab if kind == "real" else VOCAB)
    rows, suffix = (kind, batch, torch.float32, vocab), "" if kind == "real" else f", {kind} rows"

    def case(table: str, targets: list[Target], **options: Any) -> Deferred:
        return defer(sample_case, f"server: {table}{suffix}", name, rows, targets, **options)

    def penalty_op(history: History) -> Deferred:
        table = f"get_token_penalty_multi_scores: {history}"
        return defer(penalty_op_case, table, name, rows, history)

    short, long = History(ACTIVE, 2048, LONG_BUFFER), History(ACTIVE, 32_768, LONG_BUFFER)
    yield case("plain", [])
    yield case("mixed requests", within_plain(1.5, 8), filters=MIXED)
    yield case(
        "the filtered logprob", within_plain(1.25, 5), num_logprobs=0, logprobs_mode="filtered"
    )
    if kind == "real":
        yield case(f"{short}, token_lens", within_plain(1.25, 5), history=short, token_lens=True)
        yield case("20 raw logprobs", within_plain(1.2, 4), num_logprobs=20)
        yield penalty_op(History(ACTIVE, 2048, SHORT_BUFFER))
        if vocab != VOCAB:
            return

    yield case("top-p 0.1 at temperature 1.5", within_plain(1.5, 8), filters=NARROW_AND_HOT)
    for table, filters in LARGE_K.items():
        yield case(table, [LEVEL] if batch <= 8 else within_plain(1.5, 8), filters=filters)
    if kind != "real":
        yield case("top-k 20 and top-p 0.8", [], filters={**PLAIN, "top_k": [20]})
        return

    free = within_plain(1.1, 2)
    for width in (SHORT_BUFFER, LONG_BUFFER):
        idle = History(NEUTRAL, 2048, width)
        yield case(f"{idle}", free, history=idle)
        yield case(f"{idle}, token_lens", free, history=idle, token_lens=True)
        yield penalty_op(idle)
    yield case(
        f"{idle}, FastDeploy's ban lists and EOS hold",
        free,
        history=idle,
        token_lens=True,
        like_fastdeploy=True,
    )
    yield case(f"{long}, token_lens", within_plain(2.5, 10), history=long, token_lens=True)
    yield case(
        "penalties, bitmask and 5 logprobs",
        within_plain(1.5, 5),
        history=short,
        token_lens=True,
        allowed_tokens=vocab * 3 // 4,
        num_logprobs=5,
    )
    yield case("a grammar of 80 tokens", [], allowed_tokens=80)
    yield penalty_op(short)


def wide_nucleus_cases(kind: str) -> Iterator[Deferred]:
    for label, batches in WIDE_BATCHES.items():
        for batch in batches:
            table, name = f"server: top-p 0.95, {kind} rows, {label}", f"batch {batch}"
            rows, targets = (kind, batch, DTYPES[label], GPT2_VOCAB), [within_stream(1.25, 6)]
            yield defer(sample_case, table, name, rows, targets, WIDE_NUCLEUS)


def cases(native: Native) -> Iterator[Deferred]:
    for vocab, batch in product([VOCAB, *OTHER_VOCABS], BATCHES):
        yield from batch_cases("real", batch, vocab)
    for kind in GPT2, XLM_ROBERTA:
        for batch in BATCHES:
            yield from batch_cases(kind, batch, GPT2_VOCAB)
        yield from wide_nucleus_cases(kind)
