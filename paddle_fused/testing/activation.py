"""What the gated activations mean, in float64.

The options are those of the ops, with NumPy arrays in place of tensors. Rows past `counts` are
always zero here; the ops write them only under `zero_padding`.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

__all__ = ["geglu", "glu", "group_swiglu_with_masked", "live_rows", "row_experts", "swiglu"]

Floats = NDArray[np.float64]


def live_rows(
    counts: ArrayLike, capacity: int, offsets: ArrayLike | None = None
) -> NDArray[np.bool_]:
    """`[E, M]`, or with offsets `[R]`: which rows an op reads and writes."""
    if offsets is not None:
        return row_experts(counts, offsets, capacity) >= 0
    return np.arange(capacity) < np.reshape(counts, (-1, 1))


def row_experts(counts: Any, offsets: Any, num_rows: int) -> NDArray[np.int64]:
    """`[R]`: the expert of each live row of the contiguous layout, and otherwise -1."""
    experts = np.full(num_rows, -1)
    for expert, (count, first) in enumerate(zip(np.ravel(counts), np.clip(offsets, 0, num_rows))):
        experts[first : int(first) + max(int(count), 0)] = expert
    return experts


def _zero_padded(
    rows: Floats, counts: ArrayLike | None, offsets: ArrayLike | None = None
) -> Floats:
    if counts is None:
        return rows
    return np.where(live_rows(counts, rows.shape[-2], offsets)[..., None], rows, 0.0)


def _operands(x: ArrayLike, y: ArrayLike | None, interleaved: bool = False) -> list[Floats]:
    values = np.asarray(x, np.float64)
    if y is not None:
        return [values, np.asarray(y, np.float64)]
    return [values[..., 0::2], values[..., 1::2]] if interleaved else np.split(values, 2, -1)


def _sigmoid(z: Floats) -> Floats:
    return 1 / (1 + np.exp(-z))


def _capped(x: Floats, cap: float | None) -> Floats:
    return x if cap is None or cap == math.inf else cap * np.tanh(x / cap)


def swiglu(
    x: ArrayLike,
    y: ArrayLike | None = None,
    *,
    beta: float = 1.0,
    limit: float | None = None,
    limit_mode: str = "before",
    gate_cap: float | None = None,
    up_cap: float | None = None,
    up_bias: float = 0.0,
    interleaved: bool = False,
    counts: ArrayLike | None = None,
    offsets: ArrayLike | None = None,
    zero_padding: bool | None = None,
) -> Floats:
    g, u = _operands(x, y, interleaved)
    most = np.inf if limit is None else limit
    if limit_mode == "before":
        g = np.minimum(g, most)
    with np.errstate(over="ignore", invalid="ignore"):
        u = _capped(np.clip(u, -most, most), up_cap)
        gated = _capped(g, gate_cap) * _sigmoid(beta * g)
        if limit_mode == "after":
            gated = np.minimum(gated, most)
        return _zero_padded((u + up_bias if up_bias else u) * gated, counts, offsets)


def geglu(
    x: ArrayLike,
    y: ArrayLike | None = None,
    *,
    approximate: bool = False,
    counts: ArrayLike | None = None,
    offsets: ArrayLike | None = None,
    zero_padding: bool | None = None,
) -> Floats:
    g, u = _operands(x, y)
    with np.errstate(over="ignore", invalid="ignore"):
        # sigmoid(2t) is (1 + tanh(t)) / 2, and erfc(-t) is 1 + erf(t), without the cancellation.
        if approximate:
            share = _sigmoid(2 * math.sqrt(2 / math.pi) * (g + 0.044715 * g**3))
        else:
            share = np.vectorize(math.erfc, [np.float64])(-g / math.sqrt(2)) / 2
        return _zero_padded(u * g * share, counts, offsets)


def glu(
    x: ArrayLike,
    axis: int = -1,
    *,
    counts: ArrayLike | None = None,
    offsets: ArrayLike | None = None,
    zero_padding: bool | None = None,
) -> Floats:
    first, second = np.split(np.asarray(x, np.float64), 2, axis)
    with np.errstate(over="ignore", invalid="ignore"):
        return _zero_padded(first * _sigmoid(second), counts, offsets)


def group_swiglu_with_masked(
    input: ArrayLike, token_nums_per_expert: ArrayLike, **options: Any
) -> Floats:
    return swiglu(input, counts=token_nums_per_expert, **options)
