"""`SpeculativeSampler.forward_cuda` as one call of our verifier."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from paddle import Tensor

from ..._paddle import run
from ..releases import Release
from . import server
from .signatures import StaysTheirs

_GREEDY, _TARGET_MATCH = 1, 2
_BUFFERS = """accept_tokens accept_num draft_tokens stop_flags is_block_step seq_lens_encoder
    seq_lens_this_time reasoning_status max_dec_len""".split()


def require_strategies(step: Callable[..., Any], release: Release) -> Callable[..., Any]:
    if not release.verifies_by_strategy:
        raise StaysTheirs(
            f"{release.name} verifies drafts by another rule, so only its ops are ours"
        )
    return step


def _strategy(sampler: Any, accepts_all: bool) -> int:
    if sampler.config_accept_all or accepts_all:
        raise ValueError("all drafts are to be accepted")
    if sampler.enf_gen_phase_tag:
        raise ValueError("the reasoning constraint is on")
    if sampler.spec_method is None or sampler.spec_method.name == "NAIVE":
        raise ValueError("the speculative method has no drafts")
    if sampler.verify_strategy.value not in (_GREEDY, _TARGET_MATCH):
        raise ValueError(f"the strategy is {sampler.verify_strategy.name.lower()}")
    return sampler.verify_strategy.value


def speculative_step(
    sampler: Any,
    logits: Tensor,
    sampling_metadata: Any,
    max_model_len: int,
    share_inputs: Any,
    token_num_output_cpu: int,
    increment_value: int,
    accept_all_drafts: bool = False,
    reject_all_drafts: bool = False,
    real_bsz: int = 0,
) -> Any:
    """Fills `accept_tokens` and `accept_num`, and advances the seeds as upstream's step does."""
    fields = vars(sampling_metadata)
    server.require_plain_step(sampler, fields)
    if fields["max_num_logprobs"] is not None:
        raise ValueError("a speculative step with logprobs needs the penalised logits")
    output = sys.modules[server.OUTPUT_MODULE].SamplerOutput
    is_greedy = _strategy(sampler, accept_all_drafts) == _GREEDY
    rejects = sampler.config_reject_all or sampler.speculative_benchmark_mode
    arguments = server.draw_arguments(fields, "token_ids_all", server.is_on_dcu())
    arguments.update((name, share_inputs[name]) for name in _BUFFERS)
    arguments.update(
        logits=logits,
        row_starts=share_inputs["cu_seqlens_q_output"],
        greedy=is_greedy,
        reject_all=rejects or reject_all_drafts,
        seed_step=0 if is_greedy else increment_value,
    )
    run("speculative_step", arguments)
    return output(
        sampled_token_ids=arguments["accept_tokens"],
        logprobs_tensors=None,
        token_num_per_batch=arguments["accept_num"],
    )
