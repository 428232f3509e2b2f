"""What the gated activations mean, in float64.

The options are those of the ops, with NumPy arrays in place of tensors. Rows past `counts` are
always zero here; the ops write them only under `zero_padding`.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

__all__ = ["geglu", "glu", "group_swiglu_with_masked", "live_rows", "swiglu"]

Floats = NDArray[np.float64]


def live_rows(counts: ArrayLike, capacity: int) -> NDArray[np.bool_]:
    """`[E, M]`: which rows a masked op reads and writes."""
    return np.arange(capacity) < np.reshape(counts, (-1, 1))


def _zero_padded(rows: Floats, counts: ArrayLike | None) -> Floats:
    if counts is None:
        return rows
    return np.where(live_rows(counts, rows.shape[1])[..., None], rows, 0.0)


def _operands(x: ArrayLike, y: ArrayLike | None, interleaved: bool = False) -> list[Floats]:
    values = np.asarray(x, np.float64)
    if y is not None:
        return [values, np.asarray(y, np.float64)]
    return [values[..., 0::2], values[..., 1::2]] if interleaved else np.split(values, 2, -1)


def _sigmoid(z: Floats) -> Floats:
    return 1 / (1 + np.exp(-z))


def swiglu(
    x: ArrayLike,
    y: ArrayLike | None = None,
    *,
    beta: float = 1.0,
    limit: float | None = None,
    up_bias: float = 0.0,
    interleaved: bool = False,
    counts: ArrayLike | None = None,
    zero_padding: bool | None = None,
) -> Floats:
    g, u = _operands(x, y, interleaved)
    if limit is not None:
        g, u = np.minimum(g, limit), np.clip(u, -limit, limit)
    with np.errstate(over="ignore", invalid="ignore"):
        return _zero_padded((u + up_bias if up_bias else u) * g * _sigmoid(beta * g), counts)


def geglu(
    x: ArrayLike,
    y: ArrayLike | None = None,
    *,
    approximate: bool = False,
    counts: ArrayLike | None = None,
    zero_padding: bool | None = None,
) -> Floats:
    g, u = _operands(x, y)
    with np.errstate(over="ignore", invalid="ignore"):
        # sigmoid(2t) is (1 + tanh(t)) / 2, and erfc(-t) is 1 + erf(t), without the cancellation.
        if approximate:
            share = _sigmoid(2 * math.sqrt(2 / math.pi) * (g + 0.044715 * g**3))
        else:
            share = np.vectorize(math.erfc, [np.float64])(-g / math.sqrt(2)) / 2
        return _zero_padded(u * g * share, counts)


def glu(
    x: ArrayLike,
    axis: int = -1,
    *,
    counts: ArrayLike | None = None,
    zero_padding: bool | None = None,
) -> Floats:
    first, second = np.split(np.asarray(x, np.float64), 2, axis)
    with np.errstate(over="ignore", invalid="ignore"):
        return _zero_padded(first * _sigmoid(second), counts)


def group_swiglu_with_masked(
    input: ArrayLike, token_nums_per_expert: ArrayLike, **options: Any
) -> Floats:
    return swiglu(input, counts=token_nums_per_expert, **options)
