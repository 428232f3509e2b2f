"""Refuses wrong arguments of a call to `MoELayer`, and gives the others one row for each token."""

from __future__ import annotations

import math
from typing import Any

import paddle
from paddle import Tensor

from ._paddle import dtype_name, is_tensor, opaque

_FLOATS = ("float32", "float16", "bfloat16")


def _describe(value: Any) -> str:
    return dtype_name(value) or type(value).__name__


def _amp_may_cast() -> bool:
    if paddle.in_dynamic_mode():
        state = paddle.base.framework._dygraph_tracer()
    elif paddle.framework.in_pir_mode() and hasattr(paddle.base.core, "_get_amp_attrs"):
        state = paddle.base.core._get_amp_attrs()
    else:
        return True  # the older kind of graph gets its casts once it is built
    return bool(state._amp_level != paddle.base.core.AmpLevel.O0)


def _lacks_16_bit_products(weight: Tensor) -> bool:
    if not (paddle.in_dynamic_mode() and weight.place.is_cpu_place()):
        return False  # a graph may yet run on another device
    return not paddle.get_flags("FLAGS_use_mkldnn")["FLAGS_use_mkldnn"]


@opaque
def check_tokens(x: Any, hidden_size: int) -> None:
    if not is_tensor(x):
        raise TypeError(f"MoELayer: x must be a tensor, got {_describe(x)}")
    if x.ndim == 0 or x.shape[-1] != hidden_size:
        raise ValueError(f"MoELayer: the last axis of x must be {hidden_size}, got shape {x.shape}")


@opaque
def check_product(x: Tensor, weight: Tensor) -> None:
    """For a weight that Paddle's own matmul multiplies by."""
    wanted, got = dtype_name(weight), dtype_name(x)
    if got not in _FLOATS:
        raise TypeError(f"MoELayer: x must be float32, float16 or bfloat16, got {got}")
    if got != wanted and not _amp_may_cast():
        raise TypeError(
            f"MoELayer: x must have the experts' dtype, {wanted}, outside paddle.amp.auto_cast, "
            f"got {got}"
        )
    if wanted != "float32" and _lacks_16_bit_products(weight) and not _amp_may_cast():
        raise TypeError(
            f"MoELayer: Paddle has no {wanted} matmul on the CPU, so dtype must be float32 there"
        )


def ids_by_token(expert_ids: Any, x: Tensor, top_k: int) -> Tensor:
    if not (is_tensor(expert_ids) and _describe(expert_ids).startswith(("int", "uint"))):
        got = _describe(expert_ids)
        raise TypeError(f"MoELayer: expert_ids must be an integer tensor, got {got}")
    if paddle.in_dynamic_mode():  # a graph may not know its shapes
        leading = list(x.shape[:-1])
        shapes = [*leading, top_k], [math.prod(leading), top_k]
        if list(expert_ids.shape) not in shapes:
            allowed = shapes[0] if x.ndim == 2 else f"{shapes[0]} or {shapes[1]}"
            raise ValueError(
                f"MoELayer: expert_ids must have shape {allowed}, got {list(expert_ids.shape)}"
            )
    return expert_ids if expert_ids.ndim == 2 else expert_ids.reshape([-1, top_k])


def residual_by_token(residual: Any, x: Tensor) -> Tensor:
    if dtype_name(residual) not in _FLOATS:
        raise TypeError(f"MoELayer: residual must be a float tensor, got {_describe(residual)}")
    if paddle.in_dynamic_mode() and residual.shape != x.shape:
        wanted, got = list(x.shape), list(residual.shape)
        raise ValueError(f"MoELayer: residual must have shape {wanted}, got {got}")
    return residual if residual.ndim == 2 else residual.reshape([-1, x.shape[-1]])


def mask_by_token(token_mask: Any, x: Tensor) -> Tensor:
    if dtype_name(token_mask) != "bool":
        raise TypeError(f"MoELayer: token_mask must be a bool tensor, got {_describe(token_mask)}")
    if paddle.in_dynamic_mode():
        leading, shape = list(x.shape[:-1]), list(token_mask.shape)
        if shape not in (leading, [math.prod(leading)], [math.prod(leading), 1]):
            raise ValueError(f"MoELayer: token_mask must have shape {leading}, got {shape}")
    return token_mask if token_mask.ndim == 1 else token_mask.reshape([-1])
