"""Gated activations. Each is computed in fp32, rounded once, and has a fused gradient."""

from __future__ import annotations

from typing import Any

from paddle import Tensor

from ._paddle import opaque, run, run_padded

__all__ = ["geglu", "glu", "group_swiglu_with_masked", "swiglu"]

_SWIGLU_OPTIONS = frozenset(["beta", "limit", "up_bias", "interleaved"])


def _check_swiglu_options(function: str, options: dict[str, Any]) -> None:
    if not _SWIGLU_OPTIONS.issuperset(options):
        raise TypeError(f"{function}: has no option {min(options.keys() - _SWIGLU_OPTIONS)!r}")


@opaque  # SOT would break its graph at `is None` on a tensor
def _run_gated(op: str, y: Tensor | None, arguments: dict[str, Any]) -> Tensor:
    if y is not None:
        op, arguments = f"{op}_pair", {**arguments, "y": y}
    return (run if arguments["counts"] is None else run_padded)(op, arguments)[0]


def swiglu(
    x: Tensor,
    y: Tensor | None = None,
    *,
    beta: float = 1.0,
    limit: float | None = None,
    up_bias: float = 0.0,
    interleaved: bool = False,
    counts: Tensor | None = None,
    zero_padding: bool | None = None,
) -> Tensor:
    """`(u + up_bias) * g * sigmoid(beta * g)`.

    Args:
        x: g; or, without `y`, g and u as the two halves of the last axis.
        y: u, of the shape and dtype of `x`.
        limit: first take `g = min(g, limit)` and `u = clip(u, -limit, limit)`. It must be positive.
        interleaved: g and u are the even and odd columns of `x`.
        counts, zero_padding: as in `group_swiglu_with_masked`.

    >>> swiglu(paddle.to_tensor([1.0, 2.0])).numpy()
    array([1.4621172], dtype=float32)
    """
    arguments = {
        "x": x,
        "beta": beta,
        "limit": limit,
        "up_bias": up_bias,
        "interleaved": interleaved,
        "counts": counts,
        "zero_padding": zero_padding,
    }
    return _run_gated("swiglu", y, arguments)


def geglu(
    x: Tensor,
    y: Tensor | None = None,
    *,
    approximate: bool = False,
    counts: Tensor | None = None,
    zero_padding: bool | None = None,
) -> Tensor:
    """`u * gelu(g)`, with the inputs of `swiglu`. `approximate` selects gelu's tanh form."""
    arguments = {"x": x, "approximate": approximate, "counts": counts, "zero_padding": zero_padding}
    return _run_gated("geglu", y, arguments)


def glu(
    x: Tensor, axis: int = -1, *, counts: Tensor | None = None, zero_padding: bool | None = None
) -> Tensor:
    """`first * sigmoid(second)`, for the two halves of any axis. `counts` needs the last axis.

    >>> glu(paddle.to_tensor([[4.0], [0.0]]), axis=0).tolist()
    [[2.0]]
    """
    return run_padded(
        "glu", {"x": x, "axis": axis, "counts": counts, "zero_padding": zero_padding}
    )[0]


@opaque
def group_swiglu_with_masked(
    input: Tensor,
    token_nums_per_expert: Tensor,
    *,
    zero_padding: bool | None = None,
    **swiglu_options: Any,
) -> Tensor:
    """`swiglu` on the live rows of each expert, at a cost that follows those rows.

    Args:
        input: `[E, M, 2H]`. Row m of expert e is live when `m < token_nums_per_expert[e]`.
        token_nums_per_expert: `[E]` or `[E, 1]`, int32 or int64; clamped to `[0, M]`.
        zero_padding: write zeros to the other rows, which are otherwise left unwritten. By default
            it does so unless this is an eager call under `paddle.no_grad()`.
        swiglu_options: `beta`, `limit`, `up_bias` and `interleaved`.

    Returns:
        `[E, M, H]`.
    """
    arguments = {
        "input": input,
        "token_nums_per_expert": token_nums_per_expert,
        "zero_padding": zero_padding,
    }
    if swiglu_options:
        _check_swiglu_options("group_swiglu_with_masked", swiglu_options)
        arguments.update(swiglu_options)
    return run_padded("group_swiglu_with_masked", arguments)[0]
