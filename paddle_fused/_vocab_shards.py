"""Runs a sampling op on logits whose vocabulary is sharded over the ranks of a group.

One all-to-all gives each rank whole rows of its share of the batch, and one small gather returns
the results. The op makes both calls between its launches, and only once it has checked its
arguments.
"""

from __future__ import annotations

import contextlib
import math
import operator
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import paddle
from paddle import Tensor
from paddle.distributed import stream
from paddle.distributed.communication.group import Group

from ._paddle import copy_view, keep_untranslated, require_eager_mode, run

# Under so many rows, a second collective costs more than to gather all the logits.
_LEAST_SHARED_ROWS = 8


def is_split(function: str, group: Any) -> bool:
    if group is None:
        return False
    if not isinstance(group, Group):
        got = type(group).__name__
        raise TypeError(f"{function}: group must be a paddle.distributed group, got {got}")
    if group.nranks > 1 and group.rank < 0:  # Paddle gives a group of one no rank
        raise ValueError(f"{function}: this process is not a rank of the group")
    return group.nranks > 1


def _report_words(arguments: dict[str, Any]) -> int:
    """For each row, as sampling/core/exchange.h counts them."""
    num_top, num_kept = arguments.get("num_logprobs"), arguments.get("max_kept")
    return (
        (0 if num_top is None else 2 + 2 * operator.index(num_top))
        + (0 if num_kept is None else 2 + operator.index(num_kept))
        + bool(arguments.get("return_entropy"))
    )


def _empty(shape: list[int], dtype: Any, beside: Tensor) -> Tensor:
    return paddle._C_ops.empty(shape, dtype, beside.place)


def is_on_host(group: Group) -> bool:
    return group.backend == "GLOO"


def all_gather(out: Tensor, own: Tensor, group: Group) -> None:
    """On the stream of our kernels, where a CUDA graph can capture it."""
    stream.all_gather(out, own, group, use_calc_stream=not is_on_host(group))


class _Exchange:
    def __init__(self, function: str, group: Group) -> None:
        self.function, self.group = function, group
        self.on_host = is_on_host(group)
        self.buffers: dict[str, Tensor] = {}
        self.has_begun = False

    def plan(self, arguments: dict[str, Any], is_seeded: bool, may_share: bool) -> dict[str, Any]:
        """The op's further arguments."""
        logits, ranks, rank = arguments["logits"], self.group.nranks, self.group.rank
        if not isinstance(logits, Tensor) or logits.ndim < 2:
            return {}  # the op says what is wrong
        if self.on_host and not logits.place.is_cpu_place():
            raise ValueError(f"{self.function}: gloo cannot send logits on {logits.place}")
        *leading, width = logits.shape
        rows = math.prod(leading)
        self.logits, self.num_rows = logits, rows
        self.starts = [each * rows // ranks for each in range(ranks + 1)]
        self.gathers = not may_share or rows < max(ranks, _LEAST_SHARED_ROWS)
        held = rows if self.gathers else self.starts[rank + 1] - self.starts[rank]
        buffers = {"shards": _empty([ranks, held, width], logits.dtype, logits)}

        # Ranks that hold every row need not confer, unless their random numbers may differ.
        if rows and not (self.gathers and is_seeded):
            try:
                words = -(-rows // ranks) * (2 + _report_words(arguments))
                buffers["packet"] = _empty([max(words, 1)], paddle.int64, logits)
                buffers["packets"] = _empty([ranks * max(words, 1)], paddle.int64, logits)
            except (TypeError, ValueError):
                return {}  # the op says what is wrong with the reports
        self.buffers = buffers
        methods = {"exchange_logits": self.send_logits, "exchange_results": self.send_results}
        return {**buffers, **methods, "rank": rank}

    def send_logits(self) -> None:
        self.has_begun = True
        if self.on_host:
            self._compare_calls(is_refused=False)
        shards = self.buffers["shards"]
        if 0 in self.logits.shape:
            return
        rows = self.logits if self.logits.is_contiguous() else copy_view(self.logits)
        rows = rows.detach().reshape([self.num_rows, -1])
        if self.gathers:
            all_gather(shards, rows, self.group)
        elif self.on_host:
            self._gather_to_each(shards, rows)
        else:
            sent = [last - first for first, last in zip(self.starts, self.starts[1:])]
            received = [sent[self.group.rank]] * len(sent)
            stream.alltoall_single(
                shards.reshape([sum(received), -1]),
                rows,
                out_split_sizes=received,
                in_split_sizes=sent,
                group=self.group,
                use_calc_stream=True,
            )

    def send_results(self) -> None:
        all_gather(self.buffers["packets"], self.buffers["packet"], self.group)

    def withdraw(self) -> None:
        """After a refusal, makes the calls for which the other ranks would wait forever."""
        if self.has_begun:
            return
        if self.on_host:
            with contextlib.suppress(ValueError):
                self._compare_calls(is_refused=True)
        elif self.buffers:
            self.send_logits()
            if "packet" in self.buffers:
                # Zeros say that no row had a token.
                blank = np.zeros(self.buffers["packet"].shape, np.int64)
                self.buffers["packet"] = paddle.to_tensor(blank, place=self.logits.place)
                self.send_results()

    def _gather_to_each(self, shards: Tensor, rows: Tensor) -> None:
        """gloo has no all-to-all."""
        for rank, (first, last) in enumerate(zip(self.starts, self.starts[1:])):
            parts: Any = [] if rank == self.group.rank else None
            stream.gather(copy_view(rows[first:last]), parts, self.group.ranks[rank], self.group)
            if rank == self.group.rank:
                paddle.assign(paddle.stack(parts), shards)

    def _compare_calls(self, is_refused: bool) -> None:
        """gloo aborts if the ranks' sizes differ. On the host, to ask first costs no wait."""
        form = None
        if not is_refused:
            form = (
                self.logits.shape,
                self.logits.dtype,
                self.buffers.get("packet", self.logits).shape,
            )
        own = paddle.to_tensor([zlib.crc32(repr(form).encode())], "int64", paddle.CPUPlace())
        forms = _empty([self.group.nranks], paddle.int64, own)
        all_gather(forms, own, self.group)
        for rank, other in enumerate(forms.tolist()):
            if other != own.item():
                raise ValueError(
                    f"{self.function}: rank {rank} refused this call, or passed it other shapes, "
                    "dtypes or reports"
                )


def run_sharded(
    function: str,
    group: Any,
    op: str,
    arguments: dict[str, Any],
    is_seeded: bool = True,
    may_share: bool = True,
) -> Sequence[Tensor]:
    """`run`, over `group` if that is one. Without `may_share`, every rank draws every row."""
    if not is_split(function, group):
        return run(op, arguments)
    require_eager_mode(function, "group needs collectives between the op's kernels")
    exchange = _Exchange(function, group)
    try:
        return run(op, {**arguments, **exchange.plan(arguments, is_seeded, may_share)})
    except (TypeError, ValueError):
        exchange.withdraw()
        raise


keep_untranslated([run_sharded])
