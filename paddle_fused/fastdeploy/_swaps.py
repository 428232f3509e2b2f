"""What `install` replaces, by the module that defines it."""

from __future__ import annotations

import enum
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import paddle
from paddle import Tensor

from .. import activation
from .._paddle import in_dynamic_mode, keep_untranslated, stands_in_for_upstream
from . import (
    _activation,
    _dispatch,
    _logits,
    _moe,
    _paddle_functions,
    _revisions,
    _sampler_step,
    _sampling,
    _server,
    _speculative,
    _speculative_step,
)
from ._revisions import LAYERS, OP_MODULE

PARTS = ("sampler", "speculative", "moe", "activation")


class Kind(enum.Enum):
    REPLACES = enum.auto()
    ADDS = enum.auto()  # also where the build lacks the op, as the one for DCU does
    PLANS = enum.auto()  # ours changes nothing, and returns a function that does the work
    OBSERVES = enum.auto()  # ours sees the arguments, and then the original runs


class Swap(NamedTuple):
    name: str  # of a function, or Class.method
    part: str
    ours: Callable[..., Any]
    needs_original: Callable[..., str | None] | None = None  # why ours would accept, but differ
    kind: Kind = Kind.REPLACES


def _by_name(part: str, *functions: Callable[..., Any], kind: Kind = Kind.REPLACES) -> list[Swap]:
    return [Swap(function.__name__, part, function, kind=kind) for function in functions]


def _also_in_graphs(function: Callable[..., Any]) -> Callable[..., Any]:
    """Upstream's graphs are never saved, and hand column-major scales only to DeepGEMM."""

    @functools.wraps(function)
    def in_any_mode(*arguments: Any, **named: Any) -> Any:
        if in_dynamic_mode():
            return function(*arguments, **named)
        before = stands_in_for_upstream.set(True)
        try:
            return function(*arguments, **named)
        finally:
            stands_in_for_upstream.reset(before)

    return in_any_mode


_OPS = [
    *_by_name(
        "activation",
        activation.group_swiglu_with_masked,
        _activation.gelu_tanh,
        _activation.swigluoai,
        kind=Kind.ADDS,
    ),
    *_by_name(
        "moe",
        _also_in_graphs(_activation.fused_mask_swiglu_fp8_quant),
        _also_in_graphs(_activation.masked_per_token_quant),
        _activation.per_token_quant,
        _also_in_graphs(_activation.per_token_quant_padding),
        _moe.depermute_prefill_combine,
        _moe.moe_topk_select,
        _also_in_graphs(_moe.prefill_permute_to_masked_gemm),
        kind=Kind.ADDS,
    ),
    Swap("noaux_tc", "moe", _moe.noaux_tc, _revisions.may_be_logits_and_bias, Kind.ADDS),
    *_by_name(
        "moe",
        _also_in_graphs(_activation.dynamic_per_token_scaled_fp8_quant),
        _dispatch.count_tokens_per_expert_func,
        _also_in_graphs(_dispatch.ep_moe_expert_dispatch_fp8),
        _dispatch.moe_expert_reduce,
        _dispatch.tritonmoe_preprocess,
        _moe.grouped_topk,
        _moe.moe_redundant_topk_select,
        _revisions.ep_moe_expert_combine,
        _revisions.moe_expert_dispatch,
    ),
    Swap("tritonmoe_preprocess_func", "moe", _dispatch.tritonmoe_preprocess),
    Swap(
        "ep_moe_expert_dispatch",
        "moe",
        _dispatch.ep_moe_expert_dispatch,
        _revisions.lacks_dequant_scale,
    ),
    *_by_name(
        "sampler",
        _logits.get_token_penalty_multi_scores,
        _sampling.min_p_sampling,
        _sampling.rejection_top_p_sampling,
        _sampling.top_k_renorm_probs,
        kind=Kind.ADDS,
    ),
    *_by_name(
        "speculative",
        _speculative.speculate_get_token_penalty_multi_scores,
        _speculative.top_p_candidates,
    ),
]
_SWIGLU = Swap(
    "swiglu", "activation", _paddle_functions.swiglu, _paddle_functions.swiglu_needs_paddle
)
_FUSED = _paddle_functions.fused_op_needs_paddle

SWAPS: dict[str, list[Swap]] = {
    OP_MODULE: _OPS,
    f"{LAYERS}.moe.moe": [
        Swap("get_moe_scores", "moe", _moe.get_moe_scores, _revisions.scores_differently)
    ],
    f"{LAYERS}.sample.ops.top_k_top_p_sampling": [
        Swap("min_p_sampling", "sampler", _sampling.min_p_sampling, _revisions.is_not_float32),
        *_by_name("sampler", _sampling.top_k_top_p_sampling),
    ],
    _server.SAMPLER_MODULE: [
        Swap("Sampler.__init__", "sampler", _server.note_config, kind=Kind.OBSERVES),
        Swap("Sampler.forward_cuda", "sampler", _sampler_step.plan_step, kind=Kind.PLANS),
        Swap("SpeculativeSampler.__init__", "speculative", _server.note_config, kind=Kind.OBSERVES),
        Swap("SpeculativeSampler.forward_cuda", "speculative", _speculative_step.speculative_step),
    ],
    "paddle.tensor": [
        Swap(
            "top_p_sampling",
            "sampler",
            _paddle_functions.top_p_sampling,
            _paddle_functions.top_p_sampling_needs_paddle,
        )
    ],
    "paddle.nn.functional": [_SWIGLU],
    "paddle.incubate.nn.functional": [
        _SWIGLU,
        Swap("fused_bias_act", "activation", _activation.fused_bias_act, _FUSED),
        Swap("fp8_quant_blockwise", "moe", _activation.fp8_quant_blockwise, _FUSED),
    ],
}


def find_original(module: Any, name: str) -> Any:
    """Past any `__getattr__`, which in FastDeploy may print, or answer None to everything."""
    for part in name.split("."):
        module = None if module is None else vars(module).get(part)
    return module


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
