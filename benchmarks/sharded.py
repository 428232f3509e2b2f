"""One rank's kernels under tensor parallelism, on one card, from the layout that it receives.

The collectives are left out. The baseline is the plain call on as many whole rows.
"""

from __future__ import annotations

from collections.abc import Iterator
from itertools import product
from typing import Any

import paddle
import torch

from paddle_fused._paddle import run

from .harness import Case, Deferred, Shared, as_torch, defer
from .logit_sets import DTYPES, Rows, size_of
from .native import Native
from .rows import OTHER_VOCABS, VOCAB, batch_name
from .server import PLAIN, column, step_of, within_plain

RANKS = 8
BATCHES = [64, 128, 256, 512, 1024]


class NoCollectives:
    def exchange(self) -> None:
        pass


def rank_case(table: str, name: str, rows: Rows) -> Case:
    step = step_of(*rows)
    batch, width = RANKS * step.batch, step.vocab // RANKS
    received = [Shared(x.torch.view(-1, RANKS, width).transpose(0, 1)) for x in step.xs]
    offsets = [column(batch, i).paddle for i in range(len(received))]

    # The rank's packet is the first of those that it gathers, so the result has its tokens.
    packets = Shared(torch.zeros(RANKS * 2 * step.batch, dtype=torch.int64)).paddle
    arguments = {
        "logits": paddle.empty([batch, width], step.xs[0].paddle.dtype),
        **{option: column(batch, *cycle).paddle for option, cycle in PLAIN.items()},
        "seed": column(batch, *range(1000, 1000 + batch)).paddle,
        "rank": 0,
        "packet": paddle.as_strided(packets, [2 * step.batch], [1]),
        "packets": packets,
        **dict.fromkeys(["exchange_logits", "exchange_results"], NoCollectives().exchange),
    }

    def ours(i: int) -> Any:
        return run("sample", {**arguments, "shards": received[i].paddle, "offset": offsets[i]})

    def check() -> None:
        expected = as_torch(step.plain(0).token_ids)
        assert torch.equal(as_torch(ours(0)[0])[: step.batch], expected)

    return Case(table, name, size_of(step.xs), 0, ours, check, {}, within_plain(1.2, 3), step.plain)


def cases(native: Native) -> Iterator[Deferred]:
    for vocab, label, batch in product([VOCAB, *OTHER_VOCABS], DTYPES, BATCHES):
        if vocab == VOCAB or (label == "bf16" and batch in (64, 256, 1024)):
            table, rows = (
                f"One of {RANKS} ranks, {label}",
                ("real", batch // RANKS, DTYPES[label], vocab),
            )
            yield defer(rank_case, table, batch_name(batch, vocab), rows)
