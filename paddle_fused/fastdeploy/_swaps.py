"""What `install` replaces, by the module that defines it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import paddle
from paddle import Tensor

from .. import activation, sampling
from .._paddle import in_dynamic_mode
from . import _activation, _logits, _moe, _sampling


class Swap(NamedTuple):
    name: str
    ours: Callable[..., Any]
    needs_original: Callable[..., bool] | None = None  # for the calls that ours does not cover


def _by_name(*functions: Callable[..., Any]) -> list[Swap]:
    return [Swap(function.__name__, function) for function in functions]


def _swiglu(x: Tensor, y: Tensor | None = None, name: str | None = None) -> Tensor:
    return activation.swiglu(x, y)


def _is_double_or_sharded(x: Tensor, y: Tensor | None = None, name: str | None = None) -> bool:
    return "64" in str(x.dtype) or (in_dynamic_mode() and x.is_dist())


_SCORING_ARGUMENTS = [
    *("gating_output", "n_group", "topk_group", "top_k", "routed_scaling_factor"),
    *("e_score_correction_bias", "renormalize"),
]


def _depends_on_revision(*arguments: Any, **named: Any) -> bool:
    """Without `renormalize`, early revisions of `get_moe_scores` do and later ones do not."""
    if len(arguments) < len(_SCORING_ARGUMENTS) and "renormalize" not in named:
        return True
    later = {name: value for name, value in named.items() if name not in _SCORING_ARGUMENTS}
    return _moe.sets_later_options(arguments[len(_SCORING_ARGUMENTS) :], later)


def _uses_keywords(*arguments: Any, **named: Any) -> bool:
    return bool(named)  # each revision has its own names


_LAYERS = "fastdeploy.model_executor.layers"
_SWIGLU = [Swap("swiglu", _swiglu, _is_double_or_sharded)]

# A FastDeploy build may lack some of these ops, as the DCU one does, and then gains them.
OP_MODULE = "fastdeploy.model_executor.ops.gpu"

SWAPS: dict[str, list[Swap]] = {
    OP_MODULE: _by_name(
        activation.group_swiglu_with_masked,
        _activation.fused_mask_swiglu_fp8_quant,
        _activation.gelu_tanh,
        _activation.masked_per_token_quant,
        _activation.per_token_quant,
        _activation.per_token_quant_padding,
        _activation.swigluoai,
        _logits.get_token_penalty_multi_scores,
        _moe.depermute_prefill_combine,
        _moe.moe_topk_select,
        _moe.noaux_tc,
        _moe.prefill_permute_to_masked_gemm,
        _sampling.min_p_sampling,
        _sampling.rejection_top_p_sampling,
        _sampling.top_k_renorm_probs,
    ),
    f"{_LAYERS}.moe.moe": [Swap("get_moe_scores", _moe.get_moe_scores, _depends_on_revision)],
    f"{_LAYERS}.sample.ops.apply_penalty_multi_scores": [
        Swap("apply_penalty_multi_scores", _logits.apply_penalty_multi_scores, _uses_keywords)
    ],
    f"{_LAYERS}.sample.ops.top_k_top_p_sampling": _by_name(
        _sampling.min_p_sampling, _sampling.top_k_top_p_sampling
    ),
    "paddle.tensor": _by_name(sampling.top_p_sampling),
    "paddle.nn.functional": _SWIGLU,
    "paddle.incubate.nn.functional": _SWIGLU,
}

# Paddle copies its tensor functions into these, as methods.
TENSOR_CLASSES = {
    "paddle.Tensor": Tensor,
    "paddle.pir.Value": paddle.pir.Value,
    "paddle.static.Variable": paddle.static.Variable,
}
