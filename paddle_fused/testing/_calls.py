"""Calls an op on NumPy values, without a kernel of Paddle's."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import paddle
from numpy.typing import NDArray

from .activation import Floats
from .tensors import to_numpy, to_tensor


def map_arrays(function: Callable[[NDArray[Any]], Any], value: Any) -> Any:
    """Applies `function` to each array or list among some options, and leaves scalars alone."""
    if isinstance(value, dict):
        return {name: map_arrays(function, item) for name, item in value.items()}
    if isinstance(value, tuple):
        items = [map_arrays(function, item) for item in value]
        return getattr(value, "_make", tuple)(items)
    return function(np.asarray(value)) if isinstance(value, (list, np.ndarray)) else value


def on_device(value: Any) -> Any:
    """Options with a tensor for each array."""
    return map_arrays(
        lambda a: to_tensor(a, "float32" if a.dtype.kind == "f" else a.dtype.name), value
    )


def forward_and_backward(
    function: Callable[..., paddle.Tensor], inputs: Sequence[paddle.Tensor], d_out: paddle.Tensor
) -> tuple[Floats, list[Floats]]:
    """The output and the inputs' gradients."""
    for tensor in inputs:
        tensor.stop_gradient = False
    out = function(*inputs)
    return to_numpy(out), [to_numpy(grad) for grad in paddle.grad(out, inputs, d_out)]
