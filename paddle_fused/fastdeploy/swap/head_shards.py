"""The part `sharded`: the LM head leaves its output spread over the tensor-parallel ranks."""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from paddle import Tensor
from paddle.distributed.fleet.meta_parallel import ColumnParallelLinear

from paddle_fused_plugin import logger

# While a head may keep its shard, the layers whose gather has been turned off.
_turned_off: ContextVar[list[Any] | None] = ContextVar("turned_off", default=None)


@functools.cache
def _announce(ranks: int) -> None:
    logger.info("ParallelLMHead.forward leaves the logits sharded over %d ranks", ranks)


def skip_gather(head: Any, *_: Any, **__: Any) -> None:
    """Runs ahead of `ParallelLMHead.forward`."""
    layers, linear = _turned_off.get(), getattr(head, "linear", None)
    if layers is None or not isinstance(linear, ColumnParallelLinear):
        return
    if linear.is_mp and linear.gather_output:
        layers.append(linear)
        linear.gather_output = False
        _announce(linear.world_size)


def run_head(head: Callable[[Tensor], Tensor], hidden_states: Tensor) -> tuple[Tensor, Any]:
    """Its output, and the group over which that is sharded, or None."""
    layers: list[Any] = []
    token = _turned_off.set(layers)
    try:
        return head(hidden_states), layers[0].model_parallel_group if layers else None
    finally:
        _turned_off.reset(token)
        for linear in layers:
            linear.gather_output = True
