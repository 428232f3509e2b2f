"""`SpeculativeSampler.forward_cuda` as one call of our verifier, and MTP's draft step."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ..._paddle import in_dynamic_mode
from ..._vocab_shards import run_sharded
from ...sampling import sample
from ..releases import Release
from . import entropy, reports, server
from .head_logits import group_of, logits_arguments
from .op_rules import with_release
from .sampler_step import logprob_options
from .signatures import StaysTheirs

_GREEDY, _TARGET_MATCH = 1, 2
_BUFFERS = """accept_tokens accept_num draft_tokens stop_flags is_block_step seq_lens_encoder
    seq_lens_this_time reasoning_status max_dec_len""".split()


def require_strategies(step: Callable[..., Any], release: Release) -> Callable[..., Any]:
    if not release.verifies_by_strategy:
        raise StaysTheirs(
            f"{release.name} verifies drafts by another rule, so only its ops are ours"
        )
    return with_release(step, release)


def require_argmax(step: Callable[..., Any], release: Release) -> Callable[..., Any]:
    if not release.drafts_by_argmax:
        raise StaysTheirs(f"{release.name} penalises its drafts, so only that op is ours")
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


def _logprob_arguments(
    sampler: Any, fields: dict[str, Any], shared: Any, num_running: int
) -> dict[str, Any]:
    """In every mode but one, upstream takes the log-softmax of the penalised logits."""
    if sampler.logprobs_mode == "raw_logits":
        raise ValueError("raw_logits needs the penalised logits")
    if sampler.logprobs_mode == "raw_logprobs" and logprob_options(fields):
        raise ValueError("logprobs that a request scales or normalises need the penalised logits")
    requests = num_running or len(shared["seq_lens_this_time"])
    return {
        "num_logprobs": fields["max_num_logprobs"],
        "logprobs_mode": "processed",
        "table_rows": requests * shared["accept_tokens"].shape[1],
        "table_starts": shared["cu_batch_token_offset"],
    }


def plan_step(
    release: Release,
    sampler: Any,
    logits: Any,
    sampling_metadata: Any,
    max_model_len: int,
    share_inputs: Any,
    token_num_output_cpu: int,
    increment_value: int,
    accept_all_drafts: bool = False,
    reject_all_drafts: bool = False,
    real_bsz: int = 0,
) -> Callable[[], Any]:
    """Fills `accept_tokens` and `accept_num`, and advances the seeds as upstream's step does. What
    it returns makes the output, and cannot refuse."""
    fields = vars(sampling_metadata)
    server.require_plain_step(sampler, fields)
    output_type = server.outputs().SamplerOutput
    is_greedy = _strategy(sampler, accept_all_drafts) == _GREEDY
    rejects = sampler.config_reject_all or sampler.speculative_benchmark_mode
    arguments = server.draw_arguments(fields, "token_ids_all")
    arguments.update((name, share_inputs[name]) for name in _BUFFERS)
    arguments.update(
        logits_arguments(logits),
        row_starts=share_inputs["cu_seqlens_q_output"],
        greedy=is_greedy,
        reject_all=rejects or reject_all_drafts,
        seed_step=0 if is_greedy else increment_value,
    )
    reports.ask(sampler, fields, entropy.speculate_calculate_logits_entropy, arguments)
    if fields["max_num_logprobs"] is not None:
        arguments.update(_logprob_arguments(sampler, fields, share_inputs, real_bsz))
    seeds = fields["seed"]
    old_seeds = seeds._copy_to(seeds.place, False) if "max_kept" in arguments else None

    # Logprobs follow the emitted tokens, and would need a third collective to be shared out.
    def run_step(given: dict[str, Any]) -> Any:
        op, may_share = "speculative_step", "num_logprobs" not in given
        return run_sharded(op, group_of(logits), op, given, may_share=may_share)

    results = run_step(arguments)

    def run_again() -> Any:
        return run_step({**arguments, "seed": old_seeds, "seed_step": 0})

    def make_output() -> Any:
        lengths = arguments["accept_num"]
        output = output_type(arguments["accept_tokens"], None, token_num_per_batch=lengths)
        if "num_logprobs" in arguments:
            output.logprobs_tensors = reports.logprobs_table(results[1:4], release)
            output.cu_batch_token_offset = reports.to_host(arguments["table_starts"], release)
        reports.add_to_output(output, release, arguments, results, run_again, lengths)
        return output

    return make_output


def draft_step(
    sampler: Any, logits: Any, sampling_metadata: Any, max_model_len: int, share_inputs: Any
) -> tuple[Any, Any]:
    """`MTPSampler.forward_cuda`: each row's best token."""
    if not in_dynamic_mode():
        raise ValueError("the sampler is in a static graph")
    has_logprobs = sampler.enable_draft_logprob and sampling_metadata.max_num_logprobs is not None
    if has_logprobs and share_inputs["substep"] == 0:
        raise ValueError("the drafts have logprobs")
    output = server.outputs().SamplerOutput(
        sampled_token_ids=None,
        logprobs_tensors=None,
        token_num_per_batch=share_inputs["batch_token_num"][
            : len(share_inputs["seq_lens_this_time"])
        ],
        cu_batch_token_offset=share_inputs["cu_batch_token_offset"],
    )
    # With a seed, the call leaves Paddle's generator as it is.
    best = sample(
        **logits_arguments(logits), temperature=0.0, seed=0, offset=0, group=group_of(logits)
    )
    return best.token_ids, output
