"""A step of `Sampler`, its bookkeeping included, against the server's plain call of `sample`."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import product
from typing import Any

import torch

import paddle_fused

from .harness import Case, Deferred, Shared, as_torch, defer, faster_than_peer
from .logit_sets import DTYPES, Rows, size_of
from .native import Native
from .rows import OTHER_VOCABS, VOCAB, batch_name
from .sampling_checks import CHECKED_ROWS, check_support
from .server import BATCHES, NEUTRAL, PLAIN, History, step_of, within_plain

# A timing repeats its logits hundreds of times, so a usual frequency penalty would flatten them.
ACTIVE = (1.1, 0.001, 0.1)
MAX_LENGTH = 1 << 20


def step_case(table: str, name: str, rows: Rows, history: History) -> Case:
    step, half = step_of(*rows), history.length // 2
    token_ids = history.token_ids(step.batch, step.vocab)
    histories = token_ids.torch.cpu().numpy()
    sampler = paddle_fused.Sampler(step.batch, step.vocab, MAX_LENGTH)
    slots = Shared(torch.randperm(step.batch))
    options: dict[str, Any] = {name: cycle[0] for name, cycle in PLAIN.items()}
    names = "repetition_penalty", "frequency_penalty", "presence_penalty"
    options.update(zip(names, history.penalties), stop_token_ids=[step.vocab - 1])
    for row in slots.torch.argsort().tolist():
        sampler.add(histories[row, :half], output_ids=histories[row, half:], seed=row, **options)
    edited = history.applied(step.xs[0].torch[:CHECKED_ROWS], token_ids)

    def ours(i: int) -> Any:
        return sampler.step(step.xs[i].paddle, slots.paddle)

    def check() -> None:
        probs = (edited / options["temperature"]).softmax(1)
        check_support(as_torch(ours(0).token_ids)[:, 0], probs, top_p=options["top_p"])

    if history.penalties == NEUTRAL:
        routes, targets = step.plain_routes, within_plain(1.1, 4)
    else:
        routes = step.routes(PLAIN, history.in_vllm(token_ids, step.vocab), edited)
        targets = [*within_plain(1.4, 6), faster_than_peer(1)]
    if rows[2] != torch.float32:  # the peers take only that
        routes = {}
    return Case(table, name, size_of(step.xs), 0, ours, check, routes, targets, step.plain)


def cases(native: Native) -> Iterator[Deferred]:
    for vocab, batch, label in product([VOCAB, *OTHER_VOCABS], BATCHES, DTYPES):
        lengths = [2048, 32_768, 131_072] if vocab == VOCAB else [32_768]
        if vocab != VOCAB and label != "fp32":
            continue
        rows, suffix = ("real", batch, DTYPES[label], vocab), "" if label == "fp32" else ", bf16"
        histories = {"neutral penalties": History(NEUTRAL, 2048, 2048)}
        histories |= {f"penalties on {n:,} ids": History(ACTIVE, n, n) for n in lengths}
        for title, history in histories.items():
            table = f"Sampler: {title}{suffix}"
            yield defer(step_case, table, batch_name(batch, vocab), rows, history)
