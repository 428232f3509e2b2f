"""How a case is described, and its inputs.

PyTorch makes the inputs and runs most peers; both frameworks read the same memory.
"""

from __future__ import annotations

import importlib
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from types import ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import paddle
import torch

from .timing import Contender, num_sets, paddles_stream

SPREAD_ROWS = 256

Times = dict[str, float]


class Peer(NamedTuple):
    call: Contender
    check: Callable[[Any], None]  # of what `call(0)` returns; a wrong peer's time does not count
    in_paddle: bool = False  # or else in PyTorch


Peers = dict[str, Peer]


def checked(
    calls: dict[str, Contender], check: Callable[[Any], None], in_paddle: bool = False
) -> Peers:
    return {name: Peer(call, check, in_paddle) for name, call in calls.items()}


@dataclass
class Target:
    text: str
    limit: Callable[[Times], float]  # the most that "ours" may take, given the other times
    needs: str = "stream"  # without this time, such as an absent peer's, the target is left out


def within_stream(factor: float, slack: float = 0.0) -> Target:
    return Target(
        f"{factor}x stream" + (f" + {slack:g}" if slack else ""),
        lambda times: factor * times["stream"] + slack,
    )


def over_baseline(text: str, factor: float, slack: float) -> Target:
    return Target(text, lambda times: factor * times["baseline"] + slack, "baseline")


def faster_than_peer(factor: float) -> Target:
    return Target(f"{factor:g}x peer", lambda times: times["peer"] / factor, "peer")


LEVEL = Target("level", lambda times: max(1.03 * times["peer"], times["peer"] + 0.15), "peer")


def within_peer(name: str, factor: float) -> Target:
    return Target(f"{factor:g}x {name}'s time", lambda times: factor * times[name], name)


@dataclass
class Case:
    table: str
    name: str
    read_bytes: int
    write_bytes: int
    ours: Contender
    check: Callable[[], None]
    peers: Peers = field(default_factory=dict)
    targets: list[Target] = field(default_factory=list)
    baseline: Contender | None = None  # another call of ours that a target refers to
    restore: Callable[[], None] = lambda: None  # undoes what earlier calls did to the inputs
    sets: int | None = None  # of inputs, if not as many as `read_bytes` calls for


class Deferred(NamedTuple):
    """A case whose inputs are made only if it is to be timed."""

    table: str
    name: str
    build: Callable[[], Case]


def defer(
    build: Callable[..., Case], table: str, name: str, *rest: Any, **options: Any
) -> Deferred:
    return Deferred(table, name, partial(build, table, name, *rest, **options))


def describe(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"


class _PeerModules:
    """Called with a module's name, it gives the module, or None if that is not to be had."""

    def __init__(self) -> None:
        self.enabled = True
        self.absent: dict[str, str] = {}  # with the reasons

    def __call__(self, module: str) -> ModuleType | None:
        if self.enabled and module not in self.absent:
            try:
                return importlib.import_module(module)
            except Exception as error:
                self.absent[module] = describe(error)
                print(f"Left out {module}: {self.absent[module]}", file=sys.stderr)
        return None


optional = _PeerModules()


def as_torch(tensor: paddle.Tensor | torch.Tensor) -> torch.Tensor:
    """A view of the same memory, once it is written."""
    if isinstance(tensor, torch.Tensor):
        return tensor
    torch.cuda.synchronize()
    return torch_view(tensor)


def torch_view(tensor: paddle.Tensor) -> torch.Tensor:
    """It has the same strides. Paddle's FP8 comes as uint8."""
    name = str(tensor.dtype).split(".")[-1].lower()
    dtype = torch.uint8 if "float8" in name else getattr(torch, name)
    strides = tensor.get_strides()
    span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, strides))
    interface = {
        "shape": (span * dtype.itemsize,),
        "typestr": "|u1",
        "data": (tensor.data_ptr(), False),
        "version": 2,
    }
    memory = torch.as_tensor(
        SimpleNamespace(__cuda_array_interface__=interface, owner=tensor), device="cuda"
    )
    return memory.view(dtype).as_strided(tensor.shape, strides)


def on_paddles_stream() -> Any:
    """A context in which PyTorch's kernels keep their place among Paddle's, in a graph too."""
    return torch.cuda.stream(paddles_stream())


class Shared:
    """One input as both frameworks see it."""

    def __init__(self, values: torch.Tensor) -> None:
        self._allocate(values.shape, values.dtype).copy_(values)
        torch.cuda.synchronize()

    @classmethod
    def normal(cls, shape: Sequence[int], dtype: torch.dtype) -> Shared:
        shared = cls.__new__(cls)
        shared._allocate(shape, dtype).normal_()
        torch.cuda.synchronize()
        return shared

    def _allocate(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        self.paddle = paddle.empty(list(shape), str(dtype).split(".")[-1])
        self.torch = as_torch(self.paddle)
        return self.torch


def normal_sets(
    read_bytes: int, *shape: int, dtype: torch.dtype = torch.bfloat16, sets: int | None = None
) -> list[Shared]:
    return [Shared.normal(shape, dtype) for _ in range(sets or num_sets(read_bytes))]


def spread(rows: torch.Tensor) -> torch.Tensor:
    """Enough of the rows for a check, evenly spaced from the first to the last."""
    if len(rows) <= SPREAD_ROWS:
        return rows
    steps = torch.arange(SPREAD_ROWS, device=rows.device)
    return rows[steps * (len(rows) - 1) // (SPREAD_ROWS - 1)]
