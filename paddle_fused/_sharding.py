"""What a layer needs when each rank of a group holds part of its weights, and computes one term
of a sum."""

from __future__ import annotations

from typing import Any

import paddle
from paddle import Tensor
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


# The next two are not PyLayers, since a second backward pass through one crashes Paddle.


def sum_over(group: Any, x: Tensor) -> Tensor:
    """Leaves the region: every rank gets the sum, and so holds the same gradient of it."""
    total = x.clone()
    if 0 not in x.shape:  # gloo refuses an empty tensor, and it is empty on every rank
        paddle.distributed.all_reduce(total, group=group)  # which autograd does not see
    return total


def sum_gradient_over(group: Any, x: Tensor) -> Tensor:
    """Enters the region: `x` is the same on every rank, and each contributes to its gradient."""
    if x.stop_gradient or not paddle.is_grad_enabled():
        return x
    inside = x.clone()
    inside.register_hook(lambda gradient: sum_over(group, gradient))
    return inside
