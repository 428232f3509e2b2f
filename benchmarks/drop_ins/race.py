"""One call made on our drop-in and on FastDeploy's op, and the shapes at which it is made."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from paddle_fused import fastdeploy

from ..harness import LEVEL, Case, Contender, Deferred, Target, checked, defer, within_stream
from ..models import MODELS, Model
from ..stand_in import installed_ops

TOKENS = 1, 8, 64, 256, 8192
NEAR_STREAM = within_stream(1.15, 6)

Check = Callable[[Any], None]
Shapes = list[tuple[Model, int]]


def race(
    table: str,
    name: str,
    arguments: Callable[[int], Sequence[Any]],
    check: Check,
    read_bytes: int,
    write_bytes: int,
    *targets: Target,
    is_padded: bool = False,
    can_capture_theirs: bool = True,
) -> Case:
    """The table's name starts with the op's. `arguments` gives those of an input set.

    Outputs that are mostly padding are too large to keep for each set, so they share memory.
    """
    op = table.partition(",")[0]

    def contender(function: Any) -> Contender:
        def call(i: int) -> Any:
            outputs = function(*arguments(i))
            return None if is_padded and i else outputs

        return call

    ours, theirs = contender(getattr(fastdeploy, op)), getattr(installed_ops(), op, None)
    calls = {"FastDeploy": contender(theirs)} if theirs and can_capture_theirs else {}
    peers = checked(calls, check, in_paddle=True)
    return Case(
        table, name, read_bytes, write_bytes, ours, lambda: check(ours(0)), peers, [LEVEL, *targets]
    )


def distinct(fields: str, models: Iterable[Model] = MODELS) -> list[Model]:
    """For an op that sees only these fields: the first of the models that agree in them."""
    first: dict[tuple[Any, ...], Model] = {}
    for model in models:
        first.setdefault(tuple(getattr(model, field) for field in fields.split()), model)
    return list(first.values())


def every_size(models: Iterable[Model], sizes: Sequence[int] = TOKENS) -> Shapes:
    return [(model, size) for model in models for size in sizes]


def some_sizes(models: Iterable[Model], sizes: Sequence[int] = TOKENS) -> Shapes:
    """To keep the suite short, each model gets the least size and one of the others, in turn from
    the largest. DeepSeek-V3 gets them all, as every model does with BENCHMARK_EVERY_SIZE=1."""
    if os.environ.get("BENCHMARK_EVERY_SIZE") == "1":
        return every_size(models, sizes)
    return [
        (model, size)
        for turn, model in enumerate(models)
        for size in sizes
        if model.name == "DeepSeek-V3" or size in (sizes[0], sizes[-1 - turn % (len(sizes) - 1)])
    ]


def by_tokens(
    build: Callable[..., Case], table: str, shapes: Shapes, **options: Any
) -> Iterator[Deferred]:
    for model, tokens in shapes:
        yield defer(build, table, f"{model.name}, {tokens} tokens", model, tokens, **options)
