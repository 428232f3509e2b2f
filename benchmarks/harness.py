"""How a case is described and timed on the GPU.

Twenty calls are captured in a CUDA graph, and the median replay is divided by twenty. The calls
rotate over up to twenty input sets or 200 MB, so large inputs come from memory and small ones from
L2. PyTorch makes the inputs and runs the peers; both frameworks read the same memory.
"""

from __future__ import annotations

import importlib
import statistics
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from types import ModuleType, SimpleNamespace
from typing import Any

import paddle
import torch
from paddle.device.cuda.graphs import CUDAGraph

from .native import Native

CALLS = 20
ROTATION_BYTES = 200_000_000
REPLAY_MILLISECONDS = 20

Times = dict[str, float]
Contender = Callable[[int], Any]  # takes the number of an input set


@dataclass
class Target:
    text: str
    limit: Callable[[Times], float]  # the most that "ours" may take, given the other times


def within_stream(factor: float, slack: float = 0.0) -> Target:
    return Target(
        f"{factor}x stream" + (f" + {slack:g}" if slack else ""),
        lambda times: factor * times["stream"] + slack,
    )


def faster_than_peer(factor: float) -> Target:
    return Target(f"{factor:g}x peer", lambda times: times["peer"] / factor)


@dataclass
class Case:
    table: str
    name: str
    read_bytes: int
    write_bytes: int
    ours: Contender
    check: Callable[[], None]
    peers: dict[str, Contender] = field(default_factory=dict)
    targets: list[Target] = field(default_factory=list)
    baseline: Contender | None = None  # another call of ours that a target refers to


def num_sets(read_bytes: int) -> int:
    return max(1, min(CALLS, -(-ROTATION_BYTES // read_bytes)))


def optional(module: str) -> ModuleType | None:
    try:
        return importlib.import_module(module)
    except ImportError:
        return None


def as_torch(tensor: paddle.Tensor) -> torch.Tensor:
    """A view of the same memory, with the same strides. FP8 comes as uint8."""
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
    torch.cuda.synchronize()
    return memory.view(dtype).as_strided(tensor.shape, strides)


class Shared:
    """One input as both frameworks see it."""

    def __init__(self, values: torch.Tensor) -> None:
        self.paddle = paddle.empty(list(values.shape), str(values.dtype).split(".")[-1])
        self.torch = as_torch(self.paddle).copy_(values)
        torch.cuda.synchronize()


def normal_sets(read_bytes: int, *shape: int, dtype: torch.dtype = torch.bfloat16) -> list[Shared]:
    return [
        Shared(torch.randn(shape, device="cuda", dtype=dtype)) for _ in range(num_sets(read_bytes))
    ]


def _rotate(contender: Contender, sets: int) -> None:
    # Each set keeps its own outputs, so that they rotate as the inputs do.
    outputs: list[Any] = [None] * sets
    for call in range(CALLS):
        outputs[call % sets] = None
        outputs[call % sets] = contender(call % sets)


def _median_replay(replay: Callable[[], None], stream: torch.cuda.Stream) -> float:
    def replays(count: int) -> list[float]:
        events = [torch.cuda.Event(enable_timing=True) for _ in range(count + 1)]
        replay()  # keeps the card busy while the rest is queued
        events[0].record(stream)
        for event in events[1:]:
            replay()
            event.record(stream)
        torch.cuda.synchronize()
        return [start.elapsed_time(end) for start, end in zip(events, events[1:])]

    count = max(3, min(41, int(REPLAY_MILLISECONDS / replays(1)[0])))
    return statistics.median(replays(count)) * 1000 / CALLS


def time_paddle(contender: Contender, sets: int) -> float:
    contender(0)
    torch.cuda.synchronize()
    graph = CUDAGraph()
    graph.capture_begin()
    _rotate(contender, sets)
    graph.capture_end()
    time = _median_replay(
        graph.replay, torch.cuda.ExternalStream(paddle.device.cuda.current_stream().cuda_stream)
    )
    graph.reset()
    return time


def time_torch(contender: Contender, sets: int) -> float:
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    with torch.cuda.stream(stream):
        contender(0)
        torch.cuda.synchronize()
        graph.capture_begin()
        _rotate(contender, sets)
        graph.capture_end()
        return _median_replay(graph.replay, stream)


@cache
def time_stream(native: Native, read_bytes: int, write_bytes: int) -> float:
    """The best of three block sizes of a kernel that only reads and writes these bytes."""
    sets = num_sets(read_bytes)
    inputs = [torch.randn(read_bytes // 4 + 4, device="cuda") for _ in range(sets)]
    outputs = [torch.empty(write_bytes // 4 + 4, device="cuda") for _ in range(sets)]

    def contender(vectors_per_thread: int) -> Contender:
        return lambda i: native.call(
            "stream", inputs[i], read_bytes, outputs[i], write_bytes, vectors_per_thread
        )

    return min(time_torch(contender(vectors), sets) for vectors in (1, 2, 4))


def measure(case: Case, native: Native) -> dict[str, Any]:
    case.check()
    sets = num_sets(case.read_bytes)
    peers = {name: time_torch(peer, sets) for name, peer in case.peers.items()}
    times = {
        "ours": time_paddle(case.ours, sets),
        "stream": time_stream(native, case.read_bytes, case.write_bytes),
    }
    if peers:
        times["peer"] = min(peers.values())
    if case.baseline:
        times["baseline"] = time_paddle(case.baseline, sets)
    limits = {
        target.text: target.limit(times)
        for target in case.targets
        if peers or "peer" not in target.text
    }
    torch.cuda.empty_cache()
    return {"table": case.table, "case": case.name, **times, "peers": peers, "limits": limits}
