"""What a layer needs when each rank of a group holds part of its weights, and computes one term
of a sum."""

from __future__ import annotations

from typing import Any

import paddle
from paddle import Tensor
from paddle.autograd import PyLayer
from paddle.base.framework import EagerParamBase


class ShardInitializer(paddle.nn.initializer.Initializer):
    """Draws the shard of every rank in turn, and keeps this rank's.

    Ranks with one seed so get distinct shards, and still agree on all that they draw later.
    """

    def __init__(self, initializer: Any, group: Any) -> None:
        super().__init__()
        self._initializer, self._ranks, self._rank = initializer, group.nranks, group.rank

    def forward(self, weight: Tensor, block: Any = None) -> Any:
        if not paddle.in_dynamic_mode():
            return self._initializer(weight, block)
        for rank in range(self._ranks):
            is_ours = rank == self._rank
            shard = weight if is_ours else EagerParamBase(weight.shape, weight.dtype)
            self._initializer(shard, block)
        return None


def _all_reduce(group: Any, x: Tensor) -> Tensor:
    total = x.clone()
    if 0 not in x.shape:  # gloo refuses an empty tensor, and it is empty on every rank
        paddle.distributed.all_reduce(total, group=group)
    return total


class _SumGradient(PyLayer):
    @staticmethod
    def forward(ctx: Any, group: Any, x: Tensor) -> Tensor:  # type: ignore[override]
        ctx.group = group
        return x.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:  # type: ignore[override]
        return _all_reduce(ctx.group, gradient)


class _Sum(PyLayer):
    @staticmethod
    def forward(ctx: Any, group: Any, x: Tensor) -> Tensor:  # type: ignore[override]
        return _all_reduce(group, x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:  # type: ignore[override]
        return gradient


def sum_gradient_over(group: Any, x: Tensor) -> Tensor:
    """Enters the region: `x` is the same on every rank, and each contributes to its gradient."""
    return _SumGradient.apply(group, x) if paddle.is_grad_enabled() and not x.stop_gradient else x


def sum_over(group: Any, x: Tensor) -> Tensor:
    """Leaves the region: every rank gets the sum, and so holds the same gradient of it."""
    return _Sum.apply(group, x)
