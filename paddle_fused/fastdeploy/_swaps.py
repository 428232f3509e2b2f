"""What `install` replaces, by the module that defines it."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from typing import Any, NamedTuple

import paddle
from paddle import Tensor
from paddle.base.framework import OpProtoHolder

from .. import activation
from .._paddle import graph_may_hold_strides, in_dynamic_mode, is_tensor, keep_untranslated
from . import _activation, _logits, _moe, _paddle_functions, _sampling


class Swap(NamedTuple):
    name: str
    ours: Callable[..., Any]
    needs_original: Callable[..., bool] | None = None  # ours would accept the call, but differ


def _by_name(*functions: Callable[..., Any]) -> list[Swap]:
    return [Swap(function.__name__, function) for function in functions]


def _keeping_strides(function: Callable[..., Any]) -> Callable[..., Any]:
    """Upstream puts its column-major scales into a graph too, and hands them only to DeepGEMM."""

    @functools.wraps(function)
    def in_any_mode(*arguments: Any, **named: Any) -> Any:
        if in_dynamic_mode():
            return function(*arguments, **named)
        before = graph_may_hold_strides.set(True)
        try:
            return function(*arguments, **named)
        finally:
            graph_may_hold_strides.reset(before)

    return in_any_mode


def _is_not_float32(probs: Any = None, *_: Any, **named: Any) -> bool:
    """Ours widens such probabilities, where upstream's wrapper may keep their type."""
    return is_tensor(probs) and "32" not in str(probs.dtype)


_SCORING_ARGUMENTS = [
    *("gating_output", "n_group", "topk_group", "top_k", "routed_scaling_factor"),
    *("e_score_correction_bias", "renormalize"),
]


def _depends_on_revision(*arguments: Any, **named: Any) -> bool:
    """Without `renormalize`, early revisions of `get_moe_scores` do and later ones do not."""
    if len(arguments) < len(_SCORING_ARGUMENTS) and "renormalize" not in named:
        return True
    if os.environ.get("FD_USE_PHI_MOE_TOPK", "0") != "0":  # its first output is then left raw
        return True
    later = {name: value for name, value in named.items() if name not in _SCORING_ARGUMENTS}
    return _moe.sets_later_options(arguments[len(_SCORING_ARGUMENTS) :], later)


def _may_be_logits_and_bias(first: Any = None, second: Any = None, *_: Any, **named: Any) -> bool:
    """One revision of `noaux_tc` takes those. At one token they are shaped like scores, and only
    the names under which upstream registered its inputs tell them apart."""
    if is_tensor(first) and is_tensor(second):
        shape = first.shape
        if len(shape) > 1 and shape[0] != 1 and shape == second.shape:
            return False
    registered = OpProtoHolder.instance().op_proto_map.get("static_op_noaux_tc")
    return registered is None or registered.inputs[-1].name != "scores_with_bias"


_LAYERS = "fastdeploy.model_executor.layers"
_SWIGLU = [Swap("swiglu", _paddle_functions.swiglu, _paddle_functions.swiglu_needs_paddle)]
_TOP_P_SAMPLING = Swap(
    "top_p_sampling",
    _paddle_functions.top_p_sampling,
    _paddle_functions.top_p_sampling_needs_paddle,
)

# A FastDeploy build may lack some of these ops, as the DCU one does, and then gains them.
OP_MODULE = "fastdeploy.model_executor.ops.gpu"

SWAPS: dict[str, list[Swap]] = {
    OP_MODULE: _by_name(
        activation.group_swiglu_with_masked,
        _keeping_strides(_activation.fused_mask_swiglu_fp8_quant),
        _activation.gelu_tanh,
        _keeping_strides(_activation.masked_per_token_quant),
        _activation.per_token_quant,
        _keeping_strides(_activation.per_token_quant_padding),
        _activation.swigluoai,
        _logits.get_token_penalty_multi_scores,
        _moe.depermute_prefill_combine,
        _moe.moe_topk_select,
        _keeping_strides(_moe.prefill_permute_to_masked_gemm),
        _sampling.min_p_sampling,
        _sampling.rejection_top_p_sampling,
        _sampling.top_k_renorm_probs,
    )
    + [Swap("noaux_tc", _moe.noaux_tc, _may_be_logits_and_bias)],
    f"{_LAYERS}.moe.moe": [Swap("get_moe_scores", _moe.get_moe_scores, _depends_on_revision)],
    f"{_LAYERS}.sample.ops.top_k_top_p_sampling": [
        Swap("min_p_sampling", _sampling.min_p_sampling, _is_not_float32),
        *_by_name(_sampling.top_k_top_p_sampling),
    ],
    "paddle.tensor": [_TOP_P_SAMPLING],
    "paddle.nn.functional": _SWIGLU,
    "paddle.incubate.nn.functional": _SWIGLU,
}

# Paddle copies its tensor functions into these, as methods.
TENSOR_CLASSES = {
    "paddle.Tensor": Tensor,
    "paddle.pir.Value": paddle.pir.Value,
    "paddle.static.Variable": paddle.static.Variable,
}

keep_untranslated(
    function
    for swaps in SWAPS.values()
    for swap in swaps
    for function in (swap.ours, swap.needs_original)
)
