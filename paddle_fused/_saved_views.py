"""Keeps views from what Paddle saves for a backward pass under `saved_tensors_hooks`.

Paddle reads the copy that such hooks give back with the offset and strides of the original.
"""

from __future__ import annotations

import paddle
from paddle import Tensor

from ._paddle import opaque, saves_under_hooks


@opaque
def savable(x: Tensor) -> Tensor:
    """Copies a view only under hooks, since a copy of the experts would double their memory."""
    if not (paddle.in_dynamic_mode() and paddle.is_grad_enabled() and saves_under_hooks()):
        return x
    return x.clone() if x.offset or not x.is_contiguous() else x
