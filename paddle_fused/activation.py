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
        x: g; or, without `y`, g and u as the two halves of the last axis. If it has several rows,
            each half of one must hold under 2^32 values.
        y: u, of the shape and dtype of `x`.
        limit: first take `g = min(g, limit)` and `u = clip(u, -limit, limit)`. A value on the limit
            has a gradient, and one past it has none. It must be positive, so pass None where a
            config has 0 for "off".
        limit_mode: "after" limits `g * sigmoid(beta * g)` in place of g, as Step-3.5 and Ling 3.0
            do.
        gate_cap, up_cap: SiTU, in place of a limit. The factor g becomes
            `gate_cap * tanh(g / gate_cap)`, and u likewise. The sigmoid keeps g as it is. Either
            cap may stand alone. ERNIE 5.5 and Kimi K3 have 4 and 25.
        interleaved: g and u are the even and odd columns of `x`.
        counts, offsets, zero_padding: work only on the live rows of each expert. See
            docs/guarantees.md#masked-rows.

    A NaN or an infinity reaches only its own output. gpt-oss has
    `beta=1.702, limit=7.0, up_bias=1.0, interleaved=True`.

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
    """`first * sigmoid(second)`, for the two halves of any axis, with no copy.

    `counts` needs the last axis.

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
    """`swiglu` with `counts`, under FastDeploy's names. It maps `[E, M, 2H]` to `[E, M, H]`.

    Args:
        token_nums_per_expert, zero_padding: see docs/guarantees.md#masked-rows.
        swiglu_options: those of `swiglu`, from `beta` to `interleaved`.

    >>> x, counts = paddle.full([2, 3, 2], 20.0), paddle.to_tensor([1, 99])
    >>> group_swiglu_with_masked(x, counts, zero_padding=True).squeeze().tolist()
    [[400.0, 0.0, 0.0], [400.0, 400.0, 400.0]]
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
