"""What a FastDeploy server runs once it is swapped, beside FastDeploy 2.6's own ops.

Those are raced wherever `fastdeploy.model_executor.ops.gpu` imports.
"""

from __future__ import annotations

from collections.abc import Iterator

from ..harness import Deferred
from ..native import Native
from . import activation, expert_parallel, padded, quant, routing, sampling, steps, tensor_parallel


def cases(native: Native) -> Iterator[Deferred]:
    moe = routing, tensor_parallel, expert_parallel, padded, activation, quant
    for part in steps, sampling, *moe:
        yield from part.cases()
