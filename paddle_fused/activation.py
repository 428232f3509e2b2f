"""Gated activations. Each is computed in fp32, rounded once, and has a fused gradient."""

from __future__ import annotations

from typing import Any

from paddle import Tensor

from ._paddle import opaque, run

__all__ = ["geglu", "glu", "group_swiglu_with_masked", "swiglu"]

_NO_LIMIT = 3.4028234663852886e38  # the largest float32


def _gate(
    activation: str = "swiglu",
    axis: int = -1,
    /,
    *,
    beta: float = 1.0,
    limit: float | None = None,
    up_bias: float = 0.0,
    interleaved: bool = False,
    **unknown: Any,
) -> tuple[Any, ...]:
    """The attributes that every gated op starts with."""
    if unknown:
        raise TypeError(f"swiglu has no option {min(unknown)!r}")
    if limit is None or (isinstance(limit, (int, float)) and limit > _NO_LIMIT):
        limit = _NO_LIMIT
    return activation, axis, beta, limit, up_bias, interleaved


_SWIGLU = _gate()  # made once, as host time counts in a decode step


@opaque  # SOT would break its graph at `is None` on a tensor
def _gated(
    x: Tensor, y: Tensor | None, counts: Tensor | None, gate: tuple[Any, ...], zero_padding: bool
) -> Tensor:
    if y is None:
        return run("gated", x, counts, *gate, zero_padding)[0]
    return run("gated_pair", x, y, counts, *gate, zero_padding)[0]


def swiglu(
    x: Tensor,
    y: Tensor | None = None,
    *,
    beta: float = 1.0,
    limit: float | None = None,
    up_bias: float = 0.0,
    interleaved: bool = False,
    counts: Tensor | None = None,
    zero_padding: bool = False,
) -> Tensor:
    """`(u + up_bias) * g * sigmoid(beta * g)`.

    Args:
        x: g; or, without `y`, g and u as the two halves of the last axis.
        y: u, of the shape and dtype of `x`.
        limit: first take `g = min(g, limit)` and `u = clip(u, -limit, limit)`.
        interleaved: g and u are the even and odd columns of `x`.
        counts, zero_padding: as in `group_swiglu_with_masked`.

    >>> swiglu(paddle.to_tensor([1.0, 2.0])).numpy()
    array([1.4621172], dtype=float32)
    """
    gate = _gate(beta=beta, limit=limit, up_bias=up_bias, interleaved=interleaved)
    return _gated(x, y, counts, gate, zero_padding)


def geglu(
    x: Tensor,
    y: Tensor | None = None,
    *,
    approximate: bool = False,
    counts: Tensor | None = None,
    zero_padding: bool = False,
) -> Tensor:
    """`u * gelu(g)`, with the inputs of `swiglu`. `approximate` selects gelu's tanh form."""
    return _gated(x, y, counts, _gate("geglu_tanh" if approximate else "geglu"), zero_padding)


def glu(
    x: Tensor, axis: int = -1, *, counts: Tensor | None = None, zero_padding: bool = False
) -> Tensor:
    """`first * sigmoid(second)`, for the two halves of any axis. `counts` needs the last axis.

    >>> glu(paddle.to_tensor([[4.0], [0.0]]), axis=0).tolist()
    [[2.0]]
    """
    return _gated(x, None, counts, _gate("glu", axis), zero_padding)


@opaque
def group_swiglu_with_masked(
    input: Tensor,
    token_nums_per_expert: Tensor,
    *,
    zero_padding: bool = False,
    **swiglu_options: Any,
) -> Tensor:
    """`swiglu` on the live rows of each expert, at a cost that follows those rows.

    Args:
        input: `[E, M, 2H]`. Row m of expert e is live when `m < token_nums_per_expert[e]`.
        token_nums_per_expert: `[E]` or `[E, 1]`, int32 or int64; clamped to `[0, M]`.
        zero_padding: write zeros to the other rows, which are otherwise left unwritten.
        swiglu_options: `beta`, `limit`, `up_bias` and `interleaved`.

    Returns:
        `[E, M, H]`.
    """
    if token_nums_per_expert is None:
        raise TypeError("group_swiglu_with_masked: token_nums_per_expert must be a paddle.Tensor")
    gate = _gate(**swiglu_options) if swiglu_options else _SWIGLU
    return _gated(input, None, token_nums_per_expert, gate, zero_padding)
