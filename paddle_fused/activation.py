"""Gated activations. Each is computed in fp32, rounded once, and has a fused gradient."""

from __future__ import annotations

from typing import Any, Literal

from paddle import Tensor

from ._paddle import opaque, run, run_padded

__all__ = ["geglu", "glu", "group_swiglu_with_masked", "swiglu"]

LimitMode = Literal["before", "after"]
SWIGLU_OPTIONS = ("beta", "limit", "limit_mode", "gate_cap", "up_cap", "up_bias", "interleaved")


def _check_swiglu_options(function: str, options: dict[str, Any]) -> None:
    for name in options:
        if name not in SWIGLU_OPTIONS:
            raise TypeError(f"{function}: has no option {name!r}")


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
    limit_mode: LimitMode = "before",
    gate_cap: float | None = None,
    up_cap: float | None = None,
    up_bias: float = 0.0,
    interleaved: bool = False,
    counts: Tensor | None = None,
    offsets: Tensor | None = None,
    zero_padding: bool | None = None,
) -> Tensor:
    """`(u + up_bias) * g * sigmoid(beta * g)`.

    Args:
        x: g; or, without `y`, g and u as the two halves of the last axis.
        y: u, of the shape and dtype of `x`.
        limit: first take `g = min(g, limit)` and `u = clip(u, -limit, limit)`. It must be positive.
        limit_mode: "after" limits `g * sigmoid(beta * g)` in place of g.
        gate_cap, up_cap: SiTU, in place of a limit. The factor g becomes
            `gate_cap * tanh(g / gate_cap)`, and u likewise. The sigmoid keeps g as it is.
        interleaved: g and u are the even and odd columns of `x`.
        counts, zero_padding: as in `group_swiglu_with_masked`.
        offsets: int32 `[E]` or `[E + 1]`, for `counts` in the contiguous layout. `x` is then
            `[R, 2H]`, and expert e has `counts[e]` live rows from `offsets[e]` on.

    >>> swiglu(paddle.to_tensor([1.0, 2.0])).numpy()
    array([1.4621172], dtype=float32)
    """
    arguments = {
        "x": x,
        "beta": beta,
        "limit": limit,
        "limit_mode": limit_mode,
        "gate_cap": gate_cap,
        "up_cap": up_cap,
        "up_bias": up_bias,
        "interleaved": interleaved,
        "counts": counts,
        "offsets": offsets,
        "zero_padding": zero_padding,
    }
    return _run_gated("swiglu", y, arguments)


def geglu(
    x: Tensor,
    y: Tensor | None = None,
    *,
    approximate: bool = False,
    counts: Tensor | None = None,
    offsets: Tensor | None = None,
    zero_padding: bool | None = None,
) -> Tensor:
    """`u * gelu(g)`, with the inputs of `swiglu`. `approximate` selects gelu's tanh form."""
    arguments = {
        "x": x,
        "approximate": approximate,
        "counts": counts,
        "offsets": offsets,
        "zero_padding": zero_padding,
    }
    return _run_gated("geglu", y, arguments)


def glu(
    x: Tensor,
    axis: int = -1,
    *,
    counts: Tensor | None = None,
    offsets: Tensor | None = None,
    zero_padding: bool | None = None,
) -> Tensor:
    """`first * sigmoid(second)`, for the two halves of any axis. `counts` needs the last axis.

    >>> glu(paddle.to_tensor([[4.0], [0.0]]), axis=0).tolist()
    [[2.0]]
    """
    arguments = {
        "x": x,
        "axis": axis,
        "counts": counts,
        "offsets": offsets,
        "zero_padding": zero_padding,
    }
    return run_padded("glu", arguments)[0]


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
        swiglu_options: those of `swiglu`, from `beta` to `interleaved`.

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
