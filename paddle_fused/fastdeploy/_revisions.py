"""Tells FastDeploy's revisions apart, where one name has had several meanings.

A function that takes a call's arguments returns why the original must serve it, or None.
"""

from __future__ import annotations

import functools
import inspect
import os
import sys
from collections.abc import Callable
from typing import Any

from paddle.base.framework import OpProtoHolder

from .._paddle import dtype_name, is_tensor
from . import _dispatch

OP_MODULE = "fastdeploy.model_executor.ops.gpu"
LAYERS = "fastdeploy.model_executor.layers"
CUTLASS_MODULE = f"{LAYERS}.moe.fused_moe_cutlass_backend"


def _registered(op: str) -> Any:
    return OpProtoHolder.instance().op_proto_map.get(f"static_op_{op}")


def is_not_float32(probs: Any = None, *_: Any, **named: Any) -> str | None:
    """Ours widens such probabilities, where upstream's wrapper may keep their type."""
    is_other = is_tensor(probs) and dtype_name(probs) != "float32"
    return "its probabilities are not float32" if is_other else None


def scores_differently(*arguments: Any, **named: Any) -> str | None:
    if len(arguments) < 7 and "renormalize" not in named:
        return "the default of renormalize depends on the revision"
    if os.environ.get("FD_USE_PHI_MOE_TOPK", "0") != "0":  # its first output is then left raw
        return "FD_USE_PHI_MOE_TOPK is set"
    return None


def may_be_logits_and_bias(
    first: Any = None, second: Any = None, *_: Any, **named: Any
) -> str | None:
    """One revision of `noaux_tc` takes those. At one token they are shaped like scores, and only
    the names under which upstream registered its inputs tell them apart."""
    if is_tensor(first) and is_tensor(second):
        shape = first.shape
        if len(shape) > 1 and shape[0] != 1 and shape == second.shape:
            return None
    registered = _registered("noaux_tc")
    if registered is None or registered.inputs[-1].name != "scores_with_bias":
        return "this revision may take logits and a bias"
    return None


@functools.cache
def _extra_outputs(compute_ffn: Callable[..., Any]) -> int:
    parameters = inspect.signature(compute_ffn).parameters
    return ("dequant_scale" in parameters) + ("max_tokens_per_expert" in parameters)


def _num_dispatch_outputs() -> int:
    """Callers unpack 6, 7 or 8, and pass those after the sixth on to `compute_ffn`."""
    layer = getattr(sys.modules.get(CUTLASS_MODULE), "CutlassMoEMethod", None)
    if compute_ffn := getattr(layer, "compute_ffn", None):
        return 6 + _extra_outputs(compute_ffn)
    registered = _registered("moe_expert_dispatch")
    if registered is None or not 6 <= len(registered.outputs) <= 8:
        raise ValueError("the number of its outputs in this revision is unknown")
    return len(registered.outputs)


@functools.wraps(_dispatch.moe_expert_dispatch)
def moe_expert_dispatch(*arguments: Any, **named: Any) -> Any:
    count = _num_dispatch_outputs()
    return _dispatch.moe_expert_dispatch(*arguments, **named)[:count]


def lacks_dequant_scale(*_: Any, **__: Any) -> str | None:
    return "this revision has no dequant_scale" if _num_dispatch_outputs() < 7 else None


@functools.wraps(_dispatch.ep_moe_expert_combine)
def ep_moe_expert_combine(*arguments: Any, **named: Any) -> Any:
    """Upstream unwraps a list of one only from an op that it has also registered."""
    out = _dispatch.ep_moe_expert_combine(*arguments, **named)
    return out if "static_op_ep_moe_expert_combine" in vars(sys.modules[OP_MODULE]) else [out]
