"""The doctor's calls of the samplers' steps. Seeds give other tokens here, so most are greedy."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from importlib import import_module
from types import SimpleNamespace
from typing import Any

import numpy as np
import paddle

from ...testing import sampling as reference
from ...testing import to_numpy, to_tensor
from ...testing._compare import as_array
from ..releases import LAYERS
from ..swap import server
from . import requests
from .case import PADDED, Array, Call, Case, Fault, Inputs, Part, Sizes, part
from .requests import OUTPUT, ROWS_EACH

_IDLE = 3
_LARGEST_BATCH = Sizes(tokens=1024, width=0, experts=0, top_k=0, vocab=256)  # of upstream's kernels
_SHARE_TOLERANCE = 0.08  # five standard deviations; upstream's share is off by 0.21
_MIN_P, _TOP_P = 0.1, 0.95


def bare_sampler(name: str, **attributes: Any) -> Any:
    """Without its constructor, which needs a whole server's config."""
    kind = getattr(import_module(server.SAMPLER_MODULE), name)
    sampler = kind.__new__(kind)
    paddle.nn.Layer.__init__(sampler)
    vars(sampler).update(attributes, logprobs_mode="raw_logprobs")
    server.note_config(sampler)
    return sampler


def _metadata(values: dict[str, Any]) -> Any:
    kind = import_module(f"{LAYERS}.sample.meta_data").SamplingMetadata
    return kind(**{x.name: values[x.name] for x in dataclasses.fields(kind) if x.name in values})


def plain_step(
    inputs: Inputs, buffers: dict[str, Any], logits: paddle.Tensor | None = None
) -> Call:
    no_grammars = SimpleNamespace(apply_token_mask=lambda logits, _: logits, logits_processors=[])
    shared = {"bad_tokens_len": buffers["bad_words_token_len"]}
    return Call(
        bare_sampler("Sampler", guided_decoding=no_grammars),
        requests.logits(inputs, inputs.tokens) if logits is None else logits,
        _metadata({**buffers, "share_inputs": shared}),
        [],
    )


def _reporting_step(inputs: Inputs, idle_slots: int = 0) -> Call:
    return plain_step(inputs, {**requests.buffers(inputs, idle_slots), "max_num_logprobs": 5})


def _tokens_and_logprobs(result: Any, call: Call) -> Sequence[Part]:
    tokens = part(result.sampled_token_ids)  # first: it waits for the logprobs' copy to the host
    return [tokens, *map(part, result.logprobs_tensors or ())]


def _masking(inputs: Inputs, buffers: dict[str, Any]) -> dict[str, Any]:
    for name, value in ("top_p", 0.8), ("top_k", 20):
        buffers[name], buffers[f"{name}_list"] = inputs.each(value), [value] * inputs.tokens
    return {**buffers, "keep_sampling_mask": True}


def _has_masks(inputs: Inputs) -> bool:
    return hasattr(
        import_module(f"{LAYERS}.sample.meta_data").SamplingMetadata, "keep_sampling_mask"
    )


def _masks(result: Any, call: Call) -> Sequence[Part]:
    sets, log_masses = result.sampling_mask, as_array(result.logz_per_batch)
    if isinstance(sets, tuple):
        sets = [ids[is_kept] for ids, is_kept in zip(*map(to_numpy, sets[:2]))]
    return [Part(log_masses, 1e-4, 1e-5), Part(np.array([*map(len, sets)])), Part(np.hstack(sets))]


def _exact_tokens(call: Call) -> Sequence[Array]:
    _, logits, metadata, _ = call.arguments
    allowed = requests.without_bad_words(to_numpy(logits), to_numpy(metadata.bad_words_token_ids))
    return [allowed.argmax(axis=1)[:, None]]


def _min_p_step(inputs: Inputs) -> Call:
    """Min-p leaves two tokens, whose mass is less than top-p."""
    row = np.full(inputs.vocab, 0.5 / (inputs.vocab - 2))
    row[[9, 5]] = 0.3, 0.2
    buffers = requests.unpenalised(inputs, max_length=requests.PROMPT + OUTPUT)
    for name, value in ("min_p", _MIN_P), ("top_p", _TOP_P), ("top_k", 0):
        buffers[name], buffers[f"{name}_list"] = inputs.each(value), [value] * inputs.tokens
    return plain_step(inputs, buffers, to_tensor(np.tile(np.log(row), (inputs.tokens, 1))))


def _shares(result: Any, call: Call) -> Sequence[Part]:
    ids = to_numpy(result.sampled_token_ids).ravel()
    return [Part(np.bincount(ids, minlength=_LARGEST_BATCH.vocab) / len(ids), 0, _SHARE_TOLERANCE)]


def _exact_shares(call: Call) -> Sequence[Array]:
    logits = to_numpy(call.arguments[1])[:1]
    return [reference.sampling_probs(logits, min_p=_MIN_P, top_p=_TOP_P)[0]]


def _speculative_step(inputs: Inputs, idle_slots: int = 0, **fields: Any) -> Call:
    module, slots = import_module(server.SAMPLER_MODULE), inputs.tokens + idle_slots
    sampler = bare_sampler(
        "SpeculativeSampler",
        spec_method=module.SpecMethod.MTP,
        verify_strategy=module.VerifyStrategy.TARGET_MATCH,
        speculative_verify_window=2,
        num_speculative_tokens=ROWS_EACH - 1,
        speculative_benchmark_mode=False,
        enf_gen_phase_tag=False,
        config_accept_all=False,
        config_reject_all=False,
    )
    logits = requests.logits(inputs, inputs.tokens * ROWS_EACH)
    best = np.resize(to_numpy(logits).argmax(axis=1), (slots, ROWS_EACH))
    shared = {
        **requests.packed_rows(inputs),
        "draft_tokens": to_tensor(np.roll(best, 1, axis=1), "int64"),
        "accept_tokens": to_tensor(0 * best, "int64"),
        "step_idx": inputs.each(OUTPUT, slots),
        "max_dec_len": to_tensor(OUTPUT + 1 + np.arange(slots)[:, None], "int64"),
        "stop_flags": inputs.each(False, slots),
        "is_block_step": inputs.each(False, slots),
    }
    shared["cu_batch_token_offset"] = to_tensor(np.zeros(slots + 1), "int32")
    for name in "accept_num", "seq_lens_encoder", "reasoning_status":
        shared[name] = to_tensor(np.zeros(slots), "int32")
    metadata = _metadata({**requests.buffers(inputs, idle_slots), "share_inputs": shared, **fields})
    rest = requests.MAX_LENGTH, shared, len(logits), 4 * ROWS_EACH
    return Call(sampler, logits, metadata, *rest, real_bsz=inputs.tokens)


def _speculative_reports(inputs: Inputs) -> Call:
    """No stop id is held back, since Paddle's log-softmax on the CPU cuts such a logprob at -64."""
    no_minimum = inputs.each(0, inputs.tokens + _IDLE)
    return _speculative_step(inputs, _IDLE, max_num_logprobs=5, min_dec_lens=no_minimum)


def _accepted(result: Any, call: Call) -> Sequence[Part]:
    outputs = result.sampled_token_ids, result.token_num_per_batch, call.arguments[2].seed
    return [part(each) for each in outputs]


def _accepted_logprobs(result: Any, call: Call) -> Sequence[Part]:
    accepted = _accepted(result, call)  # first: it waits for the copies to the host
    starts = part(result.cu_batch_token_offset, slice(call.named["real_bsz"] + 1))
    used = slice(starts.values[-1])
    return [*accepted, starts, *(part(each, used) for each in result.logprobs_tensors)]


def draft_step(inputs: Inputs) -> Call:
    shared = {**requests.packed_rows(inputs), "substep": 0}
    shared["batch_token_num"] = shared["seq_lens_this_time"]
    shared["cu_batch_token_offset"] = shared["cu_seqlens_q_output"]
    sampler = bare_sampler("MTPSampler", enable_draft_logprob=False)
    logits, metadata = requests.logits(inputs, inputs.tokens), _metadata(requests.buffers(inputs))
    return Call(sampler, logits, metadata, requests.MAX_LENGTH, shared)


def _drafts(result: Any, call: Call) -> Sequence[Part]:
    return [part(result[0]), part(result[1].token_num_per_batch)]


CASES = {
    "layers Sampler.forward_cuda": [
        Case(_reporting_step, _tokens_and_logprobs),
        Case(lambda inputs: _reporting_step(inputs, _IDLE), _tokens_and_logprobs, PADDED),
        Case(
            lambda inputs: plain_step(inputs, requests.with_own_bad_words(inputs)),
            _tokens_and_logprobs,
            requests.OWN_BAD_WORDS,
            fault=Fault(requests.SHARED_BAD_WORDS, _exact_tokens),
        ),
        Case(
            lambda inputs: plain_step(inputs, _masking(inputs, requests.buffers(inputs))),
            _masks,
            "the sampling mask",
            applies=_has_masks,
        ),
        Case(
            _min_p_step,
            _shares,
            "min-p with top-p",
            _LARGEST_BATCH,
            Fault("gives one token all the mass that min-p removed", _exact_shares),
        ),
    ],
    "layers SpeculativeSampler.forward_cuda": [
        Case(_speculative_step, _accepted),
        Case(lambda inputs: _speculative_step(inputs, _IDLE), _accepted, PADDED),
        Case(
            _speculative_reports,
            _accepted_logprobs,
            "logprobs",
        ),
    ],
    "layers MTPSampler.forward_cuda": [Case(draft_step, _drafts)],
}
