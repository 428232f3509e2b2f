"""`SpeculativeSampler.forward_cuda` as one call of our verifier."""

from __future__ import annotations

from typing import Any

from paddle import Tensor

from .._paddle import run
from . import _server

_GREEDY, _TARGET_MATCH = 1, 2
_BUFFERS = """accept_tokens accept_num draft_tokens stop_flags is_block_step seq_lens_encoder
    reasoning_status max_dec_len""".split()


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
    _server.require_plain_step(sampler, fields)
    if type(increment_value) is not int or fields.get("token_ids_all") is None:
        raise ValueError("this revision's speculative step is an earlier one")
    if fields.get("max_num_logprobs") is not None:
        raise ValueError("a speculative step with logprobs needs the penalised logits")
    output = _server.member(_server.OUTPUT_MODULE, "SamplerOutput")
    arguments = _server.draw_arguments(fields, _server.is_on_dcu())
    try:
        is_greedy = _strategy(sampler, accept_all_drafts) == _GREEDY
        rejects = sampler.config_reject_all or sampler.speculative_benchmark_mode
        arguments.update((name, share_inputs[name]) for name in _BUFFERS)
        arguments["row_starts"] = share_inputs["cu_seqlens_q_output"]
        arguments["batch_size"] = share_inputs["seq_lens_this_time"].shape[0]
    except (AttributeError, KeyError) as missing:
        raise ValueError(f"this revision differs: {missing}") from None
    arguments.update(
        logits=logits,
        token_ids=fields["token_ids_all"],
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
