"""Rows and routings for the drop-ins, made on the GPU."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import paddle
import torch

from ..harness import Shared, as_torch, num_sets
from ..models import Model

FP8 = "float8_e4m3fn" if hasattr(paddle, "float8_e4m3fn") else "uint8"
BLOCK = 128  # of FP8 scales along a row, and of an expert's rows in DeepGEMM
RANKS = 8
ROTATED_MEMORY = 2 << 30


class Blank(Shared):
    """An input to be written in place, since a large one is slow to copy."""

    def __init__(self, shape: Sequence[int], dtype: str) -> None:
        self.paddle = paddle.empty(list(shape), dtype)
        self.torch = as_torch(self.paddle)


def _release_memory() -> None:
    """Paddle keeps the memory of earlier cases, which PyTorch cannot claim."""
    free, total = torch.cuda.mem_get_info()
    if free < total // 2:
        paddle.device.cuda.empty_cache()


def _sets(
    read_bytes: int, shape: Sequence[int], dtype: str, fill: Callable[[torch.Tensor], Any]
) -> list[Shared]:
    """Buffers that are mostly padding repeat, rather than fill the card."""
    _release_memory()
    count, size = num_sets(read_bytes), math.prod(shape) * (1 if dtype == FP8 else 2)
    made = [Blank(shape, dtype) for _ in range(max(1, min(count, ROTATED_MEMORY // size)))]
    for buffer in made:
        fill(buffer.torch)
    torch.cuda.synchronize()
    return [made[i % len(made)] for i in range(count)]


def bfloat16_sets(read_bytes: int, *shape: int) -> list[Shared]:
    return _sets(read_bytes, shape, "bfloat16", lambda values: values.normal_())


def fp8_sets(read_bytes: int, rows: int, width: int, live: int | None = None) -> list[Shared]:
    """Finite codes in the first `live` rows."""
    return _sets(read_bytes, (rows, width), FP8, lambda codes: codes[:live].random_(0x7F))


def uniform(*shape: int) -> torch.Tensor:
    return torch.rand(shape, device="cuda")


def round_up(count: Any, multiple: int = BLOCK) -> Any:
    return (count + multiple - 1) // multiple * multiple


class Routing:
    """Random choices, and where their rows lie once sorted by expert.

    With `on_rank` they are what one rank receives under expert parallelism: each token has chosen
    at least one of the rank's experts, and its other ids are -1.
    """

    def __init__(self, model: Model, tokens: int, on_rank: bool = False) -> None:
        # FastDeploy has no kernel for a rank with one expert.
        self.experts = max(2, model.experts // RANKS) if on_rank else model.experts
        scores = uniform(tokens, model.experts)
        scores.scatter_(1, torch.randint(self.experts, (tokens, 1), device="cuda"), 2.0)
        ids = scores.topk(model.top_k).indices.gather(1, uniform(tokens, model.top_k).argsort(1))
        weights = uniform(tokens, model.top_k) + 0.1

        self.is_live = ids < self.experts
        self.ids = ids.where(self.is_live, -1)
        self.weights = weights / weights.sum(1, keepdim=True)
        self._chosen = torch.zeros_like(scores, dtype=torch.int32).scatter_(1, ids, 1)
        self.counts = self._chosen[:, : self.experts].sum(0)
        self.rows = int(self.counts.sum())

    def slots(self, rooms: torch.Tensor) -> torch.Tensor:
        """`[T, K]`, in token order, if the experts have that many rows each. -1 is no row."""
        starts = rooms.cumsum(0) - rooms
        places = self._chosen.T[: self.experts].contiguous().cumsum(1).T - 1 + starts
        return places.gather(1, self.ids.clamp(min=0)).where(self.is_live, -1).int()

    def capacity(self, least: int) -> int:
        """Rows for each expert in a masked buffer."""
        return int(max(least, round_up(int(self.counts.max()))))
