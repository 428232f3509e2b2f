"""What `install` replaces, by the module that defines it."""

from __future__ import annotations

import enum
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from ..._paddle import keep_untranslated
from ..ops import activation, dispatch, logits, quant, routing, sampling, speculative
from ..releases import LAYERS, OP_MODULE, Release
from . import (
    entropy,
    head_shards,
    op_rules,
    paddle_functions,
    reports,
    routed_once,
    runner_step,
    sampler_step,
    server,
    speculative_step,
)
from .op_rules import Function, also_in_graphs, with_declared_outputs, with_release, with_row_layout
from .signatures import Place, release_of

DEFAULT_PARTS = ("sampler", "speculative", "moe", "activation")
PARTS = (*DEFAULT_PARTS, "sharded")
PARTS_BY_NAME = {
    **{part: (part,) for part in DEFAULT_PARTS},
    "sharded": ("sampler", "sharded"),
    "default": DEFAULT_PARTS,
}
RUNNER_MODULE, MTP_MODULE = "fastdeploy.worker.gpu_model_runner", "fastdeploy.spec_decode.mtp"


def parts_named(names: Collection[str] | None) -> list[str]:
    """Raises ValueError for a name that stands for none."""
    chosen = ["default"] if names is None else list(names)
    if not set(chosen) <= PARTS_BY_NAME.keys():
        raise ValueError(
            f"install: parts must be a list of {', '.join(PARTS_BY_NAME)}, got {names!r}"
        )
    return list(dict.fromkeys(part for name in chosen for part in PARTS_BY_NAME[name]))


class Kind(enum.Enum):
    REPLACES = enum.auto()
    ADDS = enum.auto()  # also where the build lacks the op, as the one for DCU does
    PLANS = enum.auto()  # ours may refuse, and returns a function that does the rest
    OBSERVES = enum.auto()  # ours sees the arguments, and then the original runs
    OVERRIDES = (
        enum.auto()
    )  # ours returns methods of other objects, to hold while the original runs


class Swap(NamedTuple):
    name: str  # of a function, or Class.method
    part: str
    ours: Function
    kind: Kind = Kind.REPLACES
    fit: Callable[[Function, Release], Function] | None = None  # ours, for one release
    needs_original: Callable[..., str | None] | None = None  # why ours would accept, but differ
    absorbs: tuple[Place, ...] = ()  # what the original calls and ours does not
    around_original: Callable[[Function], Function] | None = None  # for a step with HeadLogits

    def has_signature(self) -> bool:
        """Whether we rely on it. Otherwise the original gets its arguments unread."""
        return self.kind not in (Kind.OBSERVES, Kind.OVERRIDES)

    def fitted(self, module_name: str) -> Function:
        """Ours, for the running FastDeploy. Raises `StaysTheirs` if it cannot stand in there."""
        if not self.has_signature() or module_name.startswith("paddle."):
            return self.ours
        release = release_of((module_name, self.name), *self.absorbs)
        return self.fit(self.ours, release) if self.fit else self.ours


def _by_name(part: str, *functions: Function, **options: Any) -> list[Swap]:
    return [Swap(function.__name__, part, function, **options) for function in functions]


def _ops(*names: str) -> tuple[Place, ...]:
    return tuple((OP_MODULE, name) for name in names)


_OPS = [
    *_by_name(
        "activation",
        activation.group_swiglu_with_masked,
        activation.gelu_tanh,
        activation.swigluoai,
        kind=Kind.ADDS,
    ),
    *_by_name(
        "moe",
        dispatch.depermute_prefill_combine,
        quant.per_token_quant,
        routing.moe_topk_select,
        routing.noaux_tc,
        kind=Kind.ADDS,
    ),
    *_by_name(
        "moe",
        dispatch.prefill_permute_to_masked_gemm,
        quant.fused_mask_swiglu_fp8_quant,
        quant.masked_per_token_quant,
        quant.per_token_quant_padding,
        kind=Kind.ADDS,
        fit=also_in_graphs,
    ),
    *_by_name(
        "moe",
        dispatch.count_tokens_per_expert_func,
        dispatch.ep_moe_expert_dispatch,
        dispatch.moe_expert_reduce,
        dispatch.tritonmoe_preprocess,
        routing.grouped_topk,
        routing.moe_redundant_topk_select,
    ),
    Swap("tritonmoe_preprocess_func", "moe", dispatch.tritonmoe_preprocess),
    *_by_name(
        "moe",
        dispatch.ep_moe_expert_dispatch_fp8,
        quant.dynamic_per_token_scaled_fp8_quant,
        fit=also_in_graphs,
    ),
    *_by_name(
        "moe",
        dispatch.ep_moe_expert_combine,
        routed_once.moe_expert_dispatch,
        fit=with_declared_outputs,
    ),
    *_by_name(
        "sampler",
        logits.get_token_penalty_multi_scores,
        sampling.min_p_sampling,
        sampling.rejection_top_p_sampling,
        sampling.top_k_renorm_probs,
        kind=Kind.ADDS,
    ),
    *_by_name("speculative", speculative.speculate_get_token_penalty_multi_scores),
    *_by_name("speculative", speculative.top_p_candidates, fit=with_row_layout),
]

_DRAWS = f"{LAYERS}.sample.ops.top_k_top_p_sampling"
_PENALTIES = f"{LAYERS}.sample.ops.apply_penalty_multi_scores"
_DRAW = _DRAWS, "top_k_top_p_sampling"
_SAMPLERS = [
    Swap("Sampler.__init__", "sampler", server.note_config, Kind.OBSERVES),
    Swap(
        "Sampler.forward_cuda",
        "sampler",
        sampler_step.plan_step,
        Kind.PLANS,
        with_release,
        absorbs=((_PENALTIES, "apply_penalty_multi_scores"), (_DRAWS, "min_p_sampling"), _DRAW),
        around_original=reports.around_original(entropy.calculate_logits_entropy),
    ),
    Swap("SpeculativeSampler.__init__", "speculative", server.note_config, Kind.OBSERVES),
    Swap(
        "SpeculativeSampler.forward_cuda",
        "speculative",
        speculative_step.plan_step,
        Kind.PLANS,
        speculative_step.require_strategies,
        absorbs=(
            (_PENALTIES, "apply_speculative_penalty_multi_scores"),
            _DRAW,
            *_ops("build_sampling_params", "verify_draft_tokens"),
        ),
        around_original=reports.around_original(entropy.speculate_calculate_logits_entropy),
    ),
    Swap(
        "MTPSampler.forward_cuda",
        "speculative",
        speculative_step.draft_step,
        fit=speculative_step.require_argmax,
        around_original=reports.around_original(),
    ),
]

_SWIGLU = _by_name(
    "activation", paddle_functions.swiglu, needs_original=paddle_functions.swiglu_needs_paddle
)
_FUSED = paddle_functions.fused_op_needs_paddle

SWAPS: dict[str, list[Swap]] = {
    OP_MODULE: _OPS,
    f"{LAYERS}.moe.moe": _by_name(
        "moe",
        routed_once.get_moe_scores,
        needs_original=op_rules.finishes_in_python,
        absorbs=_ops("grouped_topk", "noaux_tc", "noaux_tc_redundant"),
    ),
    _DRAWS: [
        *_by_name("sampler", sampling.min_p_sampling, needs_original=op_rules.is_not_float32),
        *_by_name(
            "sampler", sampling.top_k_top_p_sampling, needs_original=op_rules.reseeds_the_generator
        ),
    ],
    server.SAMPLER_MODULE: _SAMPLERS,
    entropy.MODULE: [
        *_by_name("sampler", entropy.calculate_logits_entropy, kind=Kind.PLANS),
        *_by_name("speculative", entropy.speculate_calculate_logits_entropy, kind=Kind.PLANS),
    ],
    RUNNER_MODULE: [
        Swap("GPUModelRunner.execute_model", "sampler", runner_step.plan_overrides, Kind.OVERRIDES)
    ],
    f"{LAYERS}.lm_head": [
        Swap("ParallelLMHead.forward", "sharded", head_shards.skip_gather, Kind.OBSERVES)
    ],
    MTP_MODULE: [
        Swap("MTPProposer._run_impl", "speculative", runner_step.plan_overrides, Kind.OVERRIDES)
    ],
    "paddle.tensor": _by_name(
        "sampler",
        paddle_functions.top_p_sampling,
        needs_original=paddle_functions.top_p_sampling_needs_paddle,
    ),
    "paddle.nn.functional": _SWIGLU,
    "paddle.incubate.nn.functional": [
        *_SWIGLU,
        *_by_name("activation", activation.fused_bias_act, needs_original=_FUSED),
        *_by_name("moe", quant.fp8_quant_blockwise, needs_original=_FUSED),
    ],
}

keep_untranslated(
    function
    for swaps in SWAPS.values()
    for swap in swaps
    for function in (swap.ours, swap.needs_original)
)
