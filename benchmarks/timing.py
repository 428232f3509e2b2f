"""How a call is timed on the GPU.

Twenty calls are captured in a CUDA graph, and the median replay is divided by twenty. The calls
rotate over up to twenty input sets or 200 MB, so large inputs come from memory and small ones from
L2.

Calls in a row overlap through dependent launch, which a GEMM between them would prevent. So they
can also be timed spaced: with a plain kernel after each call, and that kernel's time subtracted.
"""

from __future__ import annotations

import gc
import math
import statistics
from collections.abc import Callable
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import paddle
import torch
from paddle.device.cuda.graphs import CUDAGraph

from .native import Native

CALLS = 20
ROTATION_BYTES = 200_000_000
MOST_REPLAYS = 41
REPLAY_MILLISECONDS = 5
SHORT_MILLISECONDS = 0.5
SPACER_BYTES = 4096

Contender = Callable[[int], Any]  # takes the number of an input set


def num_sets(read_bytes: int) -> int:
    return max(1, min(CALLS, -(-ROTATION_BYTES // read_bytes)))


def paddles_stream() -> Any:
    """As a stream of PyTorch's."""
    return torch.cuda.ExternalStream(paddle.device.cuda.current_stream().cuda_stream)


def _capture(graph: Any, contender: Contender, sets: int, **options: Any) -> None:
    torch.cuda.synchronize()  # the inputs may have been written on another stream
    contender(0)
    torch.cuda.synchronize()
    outputs: list[Any] = [None] * sets  # each set keeps its own, so that they rotate as inputs do
    graph.capture_begin(**options)
    try:
        for call in range(CALLS):
            outputs[call % sets] = None
            outputs[call % sets] = contender(call % sets)
        outputs.clear()
    finally:  # a stream left capturing would fail every later case
        graph.capture_end()


class Clock:
    """Gives microseconds a call. It keeps what is slow to set up, and the times that it took."""

    def __init__(self, native: Native) -> None:
        self._native = native
        self._events = [torch.cuda.Event(enable_timing=True) for _ in range(MOST_REPLAYS + 1)]
        self._torch_stream = torch.cuda.Stream()
        self._last_graph: Any = None  # keeps its pool alive, whose memory the next graph reuses
        self._known: WeakKeyDictionary[Contender, dict[bool, float]] = WeakKeyDictionary()
        self._streams: dict[tuple[int, int], float] = {}
        buffer = torch.zeros(SPACER_BYTES, device="cuda", dtype=torch.uint8)
        self._space = partial(native.call, "stream", buffer, SPACER_BYTES, buffer, 0, 1)
        self._space_time = self._in_torch(lambda i: self._space(), 1)

    def knows(self, contender: Contender) -> bool:
        return contender in self._known

    def time(
        self,
        contender: Contender,
        sets: int,
        in_paddle: bool = True,
        spaced: bool = False,
        rough_above: float = math.inf,
    ) -> float:
        """Cases that share a contender share its time. One replay settles a rough time."""
        known = self._known.get(contender, {})
        if spaced not in known:
            queue = paddle.device.cuda.current_stream().cuda_stream if in_paddle else None

            def with_spacer(i: int) -> Any:
                outputs = contender(i)
                self._space(queue=queue)
                return outputs

            timer = self._in_paddle if in_paddle else self._in_torch
            time = timer(with_spacer if spaced else contender, sets, rough_above)
            known[spaced] = time - spaced * self._space_time
            self._known[contender] = known
        return known[spaced]

    def stream(self, read_bytes: int, write_bytes: int) -> float:
        """The best of three block sizes of a kernel that only reads and writes these bytes."""
        if (read_bytes, write_bytes) not in self._streams:
            sets = num_sets(read_bytes)
            inputs = torch.randn(sets, (read_bytes // 512 + 1) * 128, device="cuda").unbind()
            outputs = torch.empty(sets, (write_bytes // 512 + 1) * 128, device="cuda").unbind()

            def call(vectors: int, i: int) -> None:
                self._native.call("stream", inputs[i], read_bytes, outputs[i], write_bytes, vectors)

            best = math.inf
            for vectors in 1, 2, 4:
                best = min(best, self._in_torch(partial(call, vectors), sets, best))
            self._streams[read_bytes, write_bytes] = best
        return self._streams[read_bytes, write_bytes]

    def make_room(self) -> None:
        """Each framework hoards what the other may need, but giving it back is slow."""
        free, total = torch.cuda.mem_get_info()
        if free < 0.6 * total:
            self._last_graph = None
            gc.collect()
            torch.cuda.empty_cache()
            paddle.device.cuda.empty_cache()

    def _in_paddle(self, contender: Contender, sets: int, rough_above: float = math.inf) -> float:
        graph = CUDAGraph(mode="relaxed")  # a GEMM of PyTorch's may allocate
        _capture(graph, contender, sets)
        time = self._median_replay(graph.replay, paddles_stream(), rough_above)
        graph.reset()
        return time

    def _in_torch(self, contender: Contender, sets: int, rough_above: float = math.inf) -> float:
        # A capture that fails may spoil its pool, which is therefore passed on only after success.
        graph, last, self._last_graph = torch.cuda.CUDAGraph(), self._last_graph, None
        with torch.cuda.stream(self._torch_stream):
            _capture(graph, contender, sets, pool=None if last is None else last.pool())
            time = self._median_replay(graph.replay, self._torch_stream, rough_above)
        self._last_graph = graph
        return time

    def _median_replay(self, replay: Callable[[], None], stream: Any, rough_above: float) -> float:
        def median(count: int) -> float:
            events = self._events[: count + 1]
            events[0].record(stream)
            for event in events[1:]:
                replay()
                event.record(stream)
            torch.cuda.synchronize()
            return statistics.median(a.elapsed_time(b) for a, b in zip(events, events[1:]))

        # Only beside a long replay are the upload of the graph and the host's delays negligible.
        guess, scale = median(1), 1000 / CALLS
        if SHORT_MILLISECONDS < rough_above / scale < guess - SHORT_MILLISECONDS:
            return guess * scale
        if guess > REPLAY_MILLISECONDS and (guess := median(1)) > REPLAY_MILLISECONDS:
            return guess * scale
        replay()  # keeps the card busy while the rest is queued
        return median(max(3, min(MOST_REPLAYS, int(REPLAY_MILLISECONDS / guess)))) * scale
