"""Gradients of the float64 references, by central differences."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from .activation import Floats

STEP = 1e-6


def slope_along(function: Callable[[Floats], Any], x: Floats, direction: Any, step: float) -> Any:
    return (function(x + step * direction) - function(x - step * direction)) / (2 * step)


def elementwise_gradients(
    function: Callable[..., Floats], operands: Sequence[Floats], d_out: Floats
) -> list[Floats]:
    """The gradient for each operand of a function that works value by value."""

    def of_operand(index: int) -> Callable[[Floats], Floats]:
        return lambda x: function(*operands[:index], x, *operands[index + 1 :])

    return [d_out * slope_along(of_operand(i), x, 1, STEP) for i, x in enumerate(operands)]


def loss_gradient(loss: Callable[[Floats], Any], x: Floats, step: float = 1e-5) -> Floats:
    """The gradient of a scalar function, to about 1e-9. It takes two calls for each value."""
    gradient = np.zeros(x.shape)
    for index in np.ndindex(x.shape):
        direction = np.zeros(x.shape)
        direction[index] = 1
        gradient[index] = slope_along(loss, x, direction, step)
    return gradient
