"""What both samplers' steps need to know of the server around them. Nothing here imports it."""

from __future__ import annotations

import functools
import os
import sys
from typing import Any

import paddle
from numpy.typing import NDArray

from ..._paddle import in_dynamic_mode

SAMPLER_MODULE = "fastdeploy.model_executor.layers.sample.sampler"
OUTPUT_MODULE = "fastdeploy.worker.output"
_PROFILING_MODULE = "fastdeploy.model_executor.graph_optimization.utils"
_WANTS_ENTROPY = "_paddle_fused_wants_entropy"

# The fields of SamplingMetadata whose meaning we know.
_KNOWN_FIELDS = frozenset(
    """temperature top_p top_k min_p top_p_list top_k_list min_p_list seed step_idx prompt_lens
    repetition_penalties frequency_penalties presence_penalties min_dec_lens eos_token_ids
    token_ids_all pre_token_ids prompt_ids bad_words_token_ids bad_words_token_len stop_flags
    max_num_logprobs temp_scaled_logprobs top_p_normalized_logprobs temp_scaled_logprobs_flag
    top_p_normalized_logprobs_flag logits_processors share_inputs seq_lens_encoder
    seq_lens_decoder fake_prompt_lens keep_sampling_mask""".split()
)


def is_set(variable: str) -> bool:
    return os.environ.get(variable, "0") not in ("0", "")


def note_config(sampler: Any, fd_config: Any = None, *_: Any, **__: Any) -> None:
    """A sampler does not keep its config, which says whether the server computes entropies."""
    model = getattr(fd_config, "model_config", None)
    vars(sampler)[_WANTS_ENTROPY] = bool(getattr(model, "enable_entropy", False))


def wants_entropy(sampler: Any) -> bool:
    return vars(sampler).get(_WANTS_ENTROPY, False)


def outputs() -> Any:
    """The module of `SamplerOutput` and `LogprobsTensors`."""
    return sys.modules[OUTPUT_MODULE]


def on_host(array: NDArray[Any]) -> paddle.Tensor:
    return paddle.to_tensor(array, place=paddle.CPUPlace())


def is_on_dcu() -> bool:
    platform = sys.modules["fastdeploy.platforms"].current_platform
    if platform.is_cuda():
        return False
    if not platform.is_dcu():
        raise ValueError("the platform is neither CUDA nor DCU")
    return True


def top_p_mode(on_dcu: bool) -> str:
    """Upstream tests for `triton` in a copy of the variable that it made on import."""
    name = os.environ.get("FD_SAMPLING_CLASS", "base").lower()
    at_import = vars(sys.modules[SAMPLER_MODULE]).get("FD_SAMPLING_CLASS", "")
    if name in ("triton", "air") or at_import.lower() == "triton":
        raise ValueError("FD_SAMPLING_CLASS is triton or air")
    whole = on_dcu or name in ("base_non_truncated", "rejection")
    return "non-truncated" if whole else "truncated"


@functools.cache
def _other_fields(names: tuple[str, ...]) -> list[str]:
    return [name for name in names if name not in _KNOWN_FIELDS]


def require_plain_step(sampler: Any, fields: dict[str, Any]) -> None:
    """Refuses a step that must leave its logits or probabilities behind, or that we cannot tell."""
    if not in_dynamic_mode():
        raise ValueError("the sampler is in a static graph")
    for name in _other_fields(tuple(fields)):  # such as enable_early_stop
        if fields[name] is not None and fields[name] is not False:
            raise ValueError(f"the sampling metadata sets {name}")
    if is_set("FD_DETERMINISTIC_LOG_MODE"):
        raise ValueError("FD_DETERMINISTIC_LOG_MODE is set")
    if _WANTS_ENTROPY not in vars(sampler):
        raise ValueError("the sampler was built before the swap")

    # The cache is sized by that run, and must leave room for a later step that falls back.
    is_profiling = getattr(sys.modules.get(_PROFILING_MODULE), "in_profile_run_mode", None)
    if is_profiling and is_profiling():
        raise ValueError("this is the profile run")


def draw_arguments(fields: dict[str, Any], history: str) -> dict[str, Any]:
    """What the ops of both steps read from the sampling metadata. `history` names a field."""
    if fields[history] is None:
        raise ValueError(f"the sampling metadata has no {history}")
    return {
        "temperatures": fields["temperature"],
        "top_p": fields["top_p"],
        "top_k": fields["top_k"],
        "top_p_mode": top_p_mode(is_on_dcu()),
        "seed": fields["seed"],
        "token_ids": fields[history],
        "prompt_lens": fields["prompt_lens"],
        "penalty_scores": fields["repetition_penalties"],
        "frequency_scores": fields["frequency_penalties"],
        "presence_scores": fields["presence_penalties"],
        "bad_tokens": fields["bad_words_token_ids"],
        "bad_tokens_lens": fields.get("bad_words_token_len"),
        "cur_dec_lens": fields["step_idx"],
        "min_dec_lens": fields["min_dec_lens"],
        "eos_token_id": fields["eos_token_ids"],
    }
