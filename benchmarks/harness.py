"""How a case is described and timed on the GPU.

Twenty calls are captured in a CUDA graph, and the median replay is divided by twenty. The calls
rotate over up to twenty input sets or 200 MB, so large inputs come from memory and small ones from
L2. PyTorch makes the inputs and runs the peers; both frameworks read the same memory.

Calls in a row overlap through dependent launch, which a GEMM between them would prevent. So small
cases are also timed spaced: with a plain kernel after each call, and that kernel's time subtracted.
"""

from __future__ import annotations

import importlib
import statistics
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache, partial
from types import ModuleType, SimpleNamespace
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import paddle
import torch
from paddle.device.cuda.graphs import CUDAGraph

from .native import Native

CALLS = 20
ROTATION_BYTES = 200_000_000
REPLAY_MILLISECONDS = 20
SPACED_UNDER_MICROSECONDS = 30
SPACER_BYTES = 4096

Times = dict[str, float]
Contender = Callable[[int], Any]  # takes the number of an input set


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


class Deferred(NamedTuple):
    """A case whose inputs are made only if it is to be timed."""

    table: str
    name: str
    build: Callable[[], Case]


def defer(
    build: Callable[..., Case], table: str, name: str, *rest: Any, **options: Any
) -> Deferred:
    return Deferred(table, name, partial(build, table, name, *rest, **options))


def num_sets(read_bytes: int) -> int:
    return max(1, min(CALLS, -(-ROTATION_BYTES // read_bytes)))


@contextmanager
def _left_out_if_failing(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        print(f"Left out {what}: {type(error).__name__}: {error}", file=sys.stderr)


@cache
def optional(module: str) -> ModuleType | None:
    with _left_out_if_failing(module):
        return importlib.import_module(module)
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


def _capture(graph: Any, contender: Contender, sets: int) -> None:
    torch.cuda.synchronize()  # the inputs may have been written on another stream
    contender(0)
    torch.cuda.synchronize()
    graph.capture_begin()
    try:
        _rotate(contender, sets)
    finally:  # a stream left capturing would fail every later case
        graph.capture_end()


def _paddle_queue() -> int:
    """The stream that Paddle launches on, captures and replays."""
    return paddle.device.cuda.current_stream().cuda_stream


def time_paddle(contender: Contender, sets: int) -> float:
    graph = CUDAGraph()
    _capture(graph, contender, sets)
    time = _median_replay(graph.replay, torch.cuda.ExternalStream(_paddle_queue()))
    graph.reset()
    return time


def time_torch(contender: Contender, sets: int) -> float:
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    with torch.cuda.stream(stream):
        _capture(graph, contender, sets)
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


class Spacer:
    """A small kernel without dependent launch, to go between calls."""

    def __init__(self, native: Native) -> None:
        buffer = torch.zeros(SPACER_BYTES, device="cuda", dtype=torch.uint8)
        self._launch = partial(native.call, "stream", buffer, SPACER_BYTES, buffer, 0, 1)
        self._own_time = time_torch(lambda i: self._launch(), 1)

    def _after(self, contender: Contender, queue: int | None) -> Contender:
        def spaced(i: int) -> Any:
            outputs = contender(i)
            self._launch(queue=queue)
            return outputs

        return spaced

    def time_paddle(self, contender: Contender, sets: int) -> float:
        return time_paddle(self._after(contender, _paddle_queue()), sets) - self._own_time

    def time_torch(self, contender: Contender, sets: int) -> float:
        return time_torch(self._after(contender, None), sets) - self._own_time


_spacer = cache(Spacer)
_known_times: WeakKeyDictionary[Contender, float] = WeakKeyDictionary()


def _time_once(timer: Callable[[Contender, int], float], contender: Contender, sets: int) -> float:
    """Cases that share a baseline or a peer share its time."""
    if contender not in _known_times:
        _known_times[contender] = timer(contender, sets)
    return _known_times[contender]


def measure(case: Case, native: Native) -> dict[str, Any]:
    torch.cuda.synchronize()
    case.check()
    sets, label = num_sets(case.read_bytes), f"{case.table}, {case.name}"
    peers: Times = {}
    for name, peer in case.peers.items():
        with _left_out_if_failing(f"{name} in {label}"):
            case.restore()
            output = peer.call(0)
            torch.cuda.synchronize()
            peer.check(output)
            peers[name] = _time_once(time_paddle if peer.in_paddle else time_torch, peer.call, sets)

    case.restore()
    times = {
        "ours": _time_once(time_paddle, case.ours, sets),
        "stream": time_stream(native, case.read_bytes, case.write_bytes),
    }
    if peers:
        times["peer"] = min(peers.values())
    if case.baseline:
        times["baseline"] = _time_once(time_paddle, case.baseline, sets)
    if times["ours"] < SPACED_UNDER_MICROSECONDS:
        case.restore()
        with _left_out_if_failing(f"a spaced time of {label}"):
            times["ours_spaced"] = _spacer(native).time_paddle(case.ours, sets)
            if peers:
                fastest = case.peers[min(peers, key=peers.__getitem__)]
                spacer = _spacer(native)
                timer = spacer.time_paddle if fastest.in_paddle else spacer.time_torch
                times["peer_spaced"] = timer(fastest.call, sets)

    known = peers | times
    limits = {target.text: target.limit(known) for target in case.targets if target.needs in known}
    torch.cuda.empty_cache()
    result = {"table": case.table, "case": case.name, **times, "peers": peers, "limits": limits}
    left_out = [name for name in case.peers if name not in peers]
    return result | {"left_out": left_out} if left_out else result
