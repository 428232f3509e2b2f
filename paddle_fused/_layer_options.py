"""Refuses wrong options of `MoELayer` when it is built, rather than at its first call."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import paddle
from paddle import Tensor
from paddle.base.data_feeder import convert_dtype

from ._fp8_experts import BLOCK
from ._paddle import is_tensor
from .activation import SWIGLU_OPTIONS, swiglu
from .moe import route

_MAX_EXPERTS = 4096


def _as_integer(name: str, value: Any) -> int:
    if not (isinstance(value, (bool, np.bool_)) or is_tensor(value)):
        with contextlib.suppress(TypeError):
            return operator.index(value)
    raise TypeError(f"MoELayer: {name} must be an integer, got {value!r}")


def _check_integer(name: str, value: Any, least: int, most: int | None = None) -> None:
    number = _as_integer(name, value)
    if number < least or (most is not None and number > most):
        bounds = f"at least {least}" if most is None else f"in [{least}, {most}]"
        raise ValueError(f"MoELayer: {name} must be {bounds}, got {number}")


def _try_on_no_tokens(subject: str, op: Callable[..., Any], width: int, **options: Any) -> None:
    """Lets an op judge its own options, so that its rules are written once."""
    with contextlib.nullcontext() if paddle.in_dynamic_mode() else paddle.base.dygraph.guard():
        no_tokens = paddle.to_tensor(np.zeros((0, width), np.float32), place=paddle.CPUPlace())
        try:
            op(no_tokens, **options)
        except (TypeError, ValueError) as refusal:
            reason = str(refusal).removeprefix(f"{op.__name__}: ")
            raise type(refusal)(f"{subject}: {reason}") from None


def check_sizes(hidden: int, intermediate: int, experts: int, shared: int) -> None:
    _check_integer("hidden_size", hidden, 1)
    _check_integer("intermediate_size", intermediate, 1)
    _check_integer("num_experts", experts, 1, _MAX_EXPERTS)
    _check_integer("num_shared_experts", shared, 0)


def check_group(group: Any, num_experts: int) -> None:
    if group is None:
        return
    if not (hasattr(group, "nranks") and hasattr(group, "rank")):
        raise TypeError(f"MoELayer: group must be a paddle.distributed group, got {group!r}")
    if group.rank < 0:
        raise ValueError("MoELayer: this process is not in the group")
    if num_experts % group.nranks:
        raise ValueError(
            f"MoELayer: num_experts must divide among {group.nranks} ranks, got {num_experts}"
        )


def check_capacity(capacity: int | None, num_local_experts: int) -> None:
    if capacity is not None:  # rows are numbered in int32
        _check_integer("capacity", capacity, 0, (2**31 - 1) // int(num_local_experts))


def check_flags(**flags: Any) -> None:
    for name, value in flags.items():
        if not (value is None or isinstance(value, (int, np.bool_))):
            raise TypeError(f"MoELayer: {name} must be True or False, got {type(value).__name__}")


def check_routing(num_experts: int, **route_options: Any) -> None:
    _check_integer("num_routers", route_options["num_routers"], 1, _MAX_EXPERTS)
    for name in "top_k", "n_group", "topk_group":
        _as_integer(name, route_options[name])
    _try_on_no_tokens(
        "MoELayer", route, num_experts * route_options["num_routers"], **route_options
    )


def check_router_can_learn(top_k: int, renormalize: bool | None) -> None:
    if top_k == 1 and renormalize is None:
        raise ValueError(
            "MoELayer: top_k=1 needs an explicit renormalize. Pass renormalize=False to train the "
            "router, or renormalize=True to give every token the same weight, which leaves the "
            "router without a gradient"
        )


def check_swiglu_options(options: Any) -> None:
    if options is None:
        return
    if not isinstance(options, Mapping):
        raise TypeError(f"MoELayer: swiglu_options must be a dict, got {options!r}")
    for name in options:
        if name not in SWIGLU_OPTIONS:
            raise TypeError(f"MoELayer: swiglu_options takes {SWIGLU_OPTIONS}, got {name!r}")
    _try_on_no_tokens("MoELayer: swiglu_options", swiglu, 2, **options)


def check_products(**products: Any) -> None:
    for name, product in products.items():
        if product is not None and not callable(product):
            raise TypeError(f"MoELayer: {name} must be a function, got {product!r}")


def check_fp8(down_weight: Tensor | None, has_gemm: bool) -> None:
    if down_weight is None:
        raise ValueError("MoELayer: the experts are in FP8 already")
    _, intermediate, hidden = down_weight.shape
    if hidden % BLOCK or intermediate % BLOCK:
        raise ValueError(
            f"MoELayer: FP8 needs hidden_size and intermediate_size to be multiples of {BLOCK}, "
            f"got {hidden} and {intermediate}"
        )
    if down_weight.place.is_cpu_place():
        return
    if not has_gemm:
        raise ValueError(
            "MoELayer: on a GPU, to_fp8 needs a masked GEMM, a contiguous one, or both"
        )
    card = down_weight.place.gpu_device_id()
    if paddle.device.cuda.get_device_capability(card)[0] >= 10:
        raise NotImplementedError(
            "MoELayer: from Blackwell on, DeepGEMM would cut these float32 scales to powers of two"
        )


def check_weights(dtype: Any, weight_attr: Any) -> None:
    name = None
    if not (isinstance(dtype, np.ndarray) or is_tensor(dtype)):  # Paddle would compare elements
        with contextlib.suppress(TypeError):
            name = convert_dtype(dtype)
    if name not in ("float32", "float16", "bfloat16", "uint16"):
        raise TypeError(f"MoELayer: dtype must be float32, float16 or bfloat16, got {dtype!r}")

    try:
        attr = paddle.ParamAttr._to_attr(weight_attr)
    except TypeError:
        attr = None
    if not isinstance(attr, paddle.ParamAttr):
        raise TypeError(
            f"MoELayer: weight_attr must be an initializer or a ParamAttr, got {weight_attr!r}"
        )
    if attr.name is not None:
        raise ValueError("MoELayer: weight_attr serves several weights, so it cannot have a name")
