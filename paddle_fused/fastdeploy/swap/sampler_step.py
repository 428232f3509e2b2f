"""`Sampler.forward_cuda` as one call of our sampler."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from paddle import Tensor

from ..._paddle import run
from ..._vocab_shards import run_sharded
from ..ops.logprobs import REQUEST_LENGTHS, gather_logprobs
from ..ops.sampling import beside
from ..releases import Release
from . import entropy, reports, server
from .head_logits import HeadLogits, gathered, group_of, logits_arguments, widened

_FUSED_MODES = {"raw_logprobs": "raw", "processed_logprobs": "processed"}


def step_arguments(release: Release, logits: Any, fields: dict[str, Any]) -> dict[str, Any]:
    history = "token_ids_all" if release.joins_history else "pre_token_ids"
    arguments = server.draw_arguments(fields, history)
    arguments.update(logits_arguments(logits), min_p=fields["min_p"])
    arguments["seed"] = beside(arguments["logits"], fields["seed"])
    if not release.joins_history:
        if fields["prompt_ids"] is None:
            raise ValueError("the sampling metadata has no prompt_ids")
        arguments["prompt_ids"] = fields["prompt_ids"]
    if not release.passes_bad_word_lengths:  # stale ids follow a list, so its length matters
        arguments["bad_tokens_lens"] = fields["share_inputs"]["bad_tokens_len"]
    return arguments


def logprob_options(fields: dict[str, Any]) -> dict[str, Any]:
    """Those that some request may have set, as `compute_logprobs` takes them."""

    def may_be_set(name: str) -> bool:
        return fields[name] is not None and fields[f"{name}_flag"]

    options: dict[str, Any] = {}
    if may_be_set("temp_scaled_logprobs"):
        options.update((name, fields[name]) for name in ("temp_scaled_logprobs", "temperature"))
    shared = fields["share_inputs"]
    if may_be_set("top_p_normalized_logprobs") and shared is not None:
        options.update((name, fields[name]) for name in ("top_p_normalized_logprobs", "top_p"))
        options.update((name, shared[name]) for name in REQUEST_LENGTHS)
    return options


def _needs_whole_rows(mode: str, fields: dict[str, Any]) -> bool:
    """Whether there are logprobs that the step cannot report."""
    if fields["max_num_logprobs"] is None:
        return False
    follows_processors = fields["logits_processors"] and mode == "raw_logprobs"
    return bool(mode not in _FUSED_MODES or follows_processors or logprob_options(fields))


def _plan_logprobs(
    mode: str, fields: dict[str, Any], arguments: dict[str, Any]
) -> Callable[[Any], Tensor] | None:
    """Has the step report them if it can. Otherwise returns what makes their whole rows."""
    count, logits = fields["max_num_logprobs"], arguments["logits"]
    if not _needs_whole_rows(mode, fields):
        arguments["num_logprobs"], arguments["logprobs_mode"] = count, _FUSED_MODES[mode]
        return None
    options, has_processors = logprob_options(fields), bool(fields["logits_processors"])
    if not 0 <= count <= logits.shape[-1]:
        raise ValueError(f"max_num_logprobs is {count}")
    if mode == "raw_logits":
        return Tensor.clone if has_processors else widened
    if mode != "raw_logprobs":
        raise ValueError(f"{mode} needs the penalised logits")
    run("compute_logprobs", {"logits": logits, **options, "only_check": True})
    return lambda logits: run("compute_logprobs", {**logits_arguments(logits), **options})[0]


def plan_step(
    release: Release, sampler: Any, logits: Any, sampling_metadata: Any, p_done_idxs: Any = None
) -> Callable[[], Any]:
    """Raises if we cannot serve the step. It changes nothing, since a grammar and logits processors
    cannot run twice. What it returns does the work."""
    fields, grammars = vars(sampling_metadata), sampler.guided_decoding
    server.require_plain_step(sampler, fields)
    output_type, processors = server.outputs().SamplerOutput, fields["logits_processors"] or ()
    has_other_readers = isinstance(logits, HeadLogits) and (
        processors or any(each is not None for each in grammars.logits_processors)
    )
    if group_of(logits) and (has_other_readers or _needs_whole_rows(sampler.logprobs_mode, fields)):
        logits = gathered(logits)
    arguments = step_arguments(release, logits, fields)
    reports.ask(sampler, fields, entropy.calculate_logits_entropy, arguments)
    count = fields["max_num_logprobs"]
    make_rows = None if count is None else _plan_logprobs(sampler.logprobs_mode, fields, arguments)
    arguments["only_check"] = True
    draw = functools.partial(
        run_sharded, "sampler_step", group_of(logits), "sampler_step", arguments
    )
    draw()

    def step() -> Any:
        masked = widened(logits) if has_other_readers else logits
        masked = grammars.apply_token_mask(masked, [] if p_done_idxs is None else p_done_idxs)
        rows = make_rows(masked) if make_rows else None
        for processor in processors:
            masked = processor.apply(masked)
        arguments.update(logits_arguments(masked), only_check=False)
        results = draw()

        output = output_type(sampled_token_ids=results[0], logprobs_tensors=None)
        if count is not None:
            parts = results[1:4] if rows is None else gather_logprobs(rows, count, results[0])
            output.logprobs_tensors = reports.logprobs_table(parts, release)
        reports.add_to_output(output, release, arguments, results, draw)
        return output

    return step
