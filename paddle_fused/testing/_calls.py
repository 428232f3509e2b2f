"""Calls an op on NumPy values, without a kernel of Paddle's."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import paddle
from numpy.typing import NDArray

import paddle_fused
from paddle_fused import fastdeploy

from .activation import Floats
from .tensors import to_numpy, to_tensor


class Ops:
    """The ops under test, as attributes: a user's own implementations, and otherwise ours."""

    def __init__(self, implementations: Mapping[str, Callable[..., Any]]) -> None:
        # A misspelt name would leave our op to pass in place of the user's.
        known = [*filter(str.islower, paddle_fused.__all__), "MoELayer", "apply_token_mask"]
        for name in implementations:
            if name not in known:
                raise ValueError(f"OpChecks: implementations takes {known}, got {name!r}")
        self._own = implementations

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name.startswith("_"):
            raise AttributeError(name)
        if name in self._own:
            return self._own[name]
        return getattr(fastdeploy if name == "apply_token_mask" else paddle_fused, name)


OURS = Ops({})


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


def on_used_memory(op: Callable[[], Any]) -> Any:
    """Calls `op` once memory of its results' sizes has been filled with ones and freed.

    Fresh memory is zero, and would hide that an op leaves its padding unwritten.
    """
    results = op()
    parts = [results] if isinstance(results, paddle.Tensor) else results
    sizes = [part.numpy().nbytes for part in parts if part is not None]
    sizes += [size for size in sizes if size < 2**16] * 8  # small ones have many free places
    used = [paddle.to_tensor(np.full(size, 255, np.uint8)) for size in sizes * 2]
    del used
    return op()


def forward_and_backward(
    function: Callable[..., paddle.Tensor], inputs: Sequence[paddle.Tensor], d_out: paddle.Tensor
) -> tuple[Floats, list[Floats]]:
    """The output and the inputs' gradients."""
    for tensor in inputs:
        tensor.stop_gradient = False
    out = function(*inputs)
    return to_numpy(out), [to_numpy(grad) for grad in paddle.grad(out, inputs, d_out)]
