"""The doctor's calls of the sampling ops and of both samplers' steps.

A seed gives other tokens here than upstream. So the steps are greedy, and the ops that draw are
compared by their tokens' shares of many rows.
"""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Sequence
from importlib import import_module
from types import SimpleNamespace
from typing import Any

import numpy as np
import paddle

from ..._paddle import dtype_name
from ...testing import to_numpy, to_tensor
from .. import _server
from .._revisions import LAYERS
from .case import Call, Case, Inputs, Part, Sizes, part

_MANY_ROWS = Sizes(tokens=8192, width=0, experts=0, top_k=0, vocab=256)
_SHARE_TOLERANCE = 0.05  # over six standard deviations, and half the gap between the two nuclei
_PROMPT, _OUTPUT, _MAX_LENGTH = 64, 64, 8192
_ROWS_EACH = 4


def _probs(inputs: Inputs) -> paddle.Tensor:
    weights = inputs.random.random((inputs.tokens, inputs.vocab)) ** -1.2
    return to_tensor(weights / weights.sum(axis=1, keepdims=True))


def _nucleus(inputs: Inputs, *rest: Any, **named: Any) -> Call:
    row = np.full(inputs.vocab, 0.05 / (inputs.vocab - 3))
    row[[9, 1, 5]] = 0.5, 0.3, 0.15
    return Call(to_tensor(np.tile(row, (inputs.tokens, 1))), inputs.each(0.7), *rest, **named)


def _shares(result: Any, call: Call) -> Sequence[Part]:
    ids = to_numpy(result[1] if isinstance(result, (list, tuple)) else result).ravel()
    return [Part(np.bincount(ids, minlength=_MANY_ROWS.vocab) / len(ids), 0, _SHARE_TOLERANCE)]


def _buffers(inputs: Inputs) -> dict[str, Any]:
    """Greedy requests with penalties, under every name that some revision gives them."""
    batch, each = inputs.tokens, inputs.each
    ids = inputs.random.integers(32, size=(batch, _PROMPT + _OUTPUT))

    def padded(values: Any) -> paddle.Tensor:
        spare = [(0, 0), (0, _MAX_LENGTH - values.shape[1])]
        return to_tensor(np.pad(values, spare, constant_values=-1), "int64")

    return {
        "token_ids_all": padded(ids),
        "prompt_ids": padded(ids[:, :_PROMPT]),
        "pre_token_ids": padded(ids[:, _PROMPT:]),
        "prompt_lens": each(_PROMPT),
        "step_idx": each(_OUTPUT),
        "repetition_penalties": each(1.1),
        "frequency_penalties": each(0.1),
        "presence_penalties": each(0.1),
        "temperature": each(0.8),
        "bad_words_token_ids": to_tensor(np.tile([3, 4], (batch, 1)), "int64"),
        "bad_words_token_len": to_tensor(np.full(batch, 2), "int64"),
        "min_dec_lens": each(_OUTPUT + 2),
        "eos_token_ids": to_tensor([[2]], "int64"),
        "top_p": each(1e-5),
        "top_k": each(1),
        "min_p": each(0.0),
        "top_p_list": [1e-5] * batch,
        "top_k_list": [1] * batch,
        "min_p_list": [0.0] * batch,
        "seed": each(1),
    }


def _logits(inputs: Inputs, rows_each: int = 1) -> paddle.Tensor:
    """The tokens that are penalised are also the likely ones."""
    values = inputs.random.standard_normal((inputs.tokens * rows_each, inputs.vocab))
    return to_tensor(values + 5 * (np.arange(inputs.vocab) < 32))


def _pick(buffers: dict[str, Any], names: str) -> list[Any]:
    return [buffers[name] for name in names.split()]


_PENALTIES = "repetition_penalties frequency_penalties presence_penalties temperature"
_LIMITS = "step_idx min_dec_lens eos_token_ids"


def _parameters(wrapper: str) -> Sequence[str]:
    """Those of an op's Python wrapper tell which form the op has."""
    return list(
        inspect.signature(getattr(import_module(f"{LAYERS}.sample.ops"), wrapper)).parameters
    )


def _bad_words(parameters: Sequence[str]) -> str:
    has_lengths = any("bad" in name and "len" in name for name in parameters)
    return "bad_words_token_ids" + " bad_words_token_len" * has_lengths


def _penalties(inputs: Inputs) -> Call:
    buffers = {**_buffers(inputs), "logits": _logits(inputs)}
    parameters = _parameters("apply_penalty_multi_scores")
    middle = f"logits {_PENALTIES} {_bad_words(parameters)}"
    if parameters[0] == "token_ids_all":
        return Call(*_pick(buffers, f"token_ids_all {middle} prompt_lens {_LIMITS}"))
    prompts = "prompt_ids prompt_lens" if "prompt_ids" in parameters else ""
    return Call(*_pick(buffers, f"pre_token_ids {prompts} {middle} {_LIMITS}"))


def _packed_rows(inputs: Inputs) -> dict[str, Any]:
    batch = inputs.tokens
    return {
        "seq_lens_this_time": to_tensor(np.full(batch, _ROWS_EACH), "int32"),
        "batch_id_per_token_output": to_tensor(np.arange(batch).repeat(_ROWS_EACH), "int32"),
        "cu_seqlens_q_output": to_tensor(np.arange(batch + 1) * _ROWS_EACH, "int32"),
    }


def _old_layout(inputs: Inputs) -> list[paddle.Tensor]:
    padding = np.arange(inputs.tokens) * (_MAX_LENGTH - _ROWS_EACH)
    return [to_tensor(padding.repeat(_ROWS_EACH), "int32"), to_tensor(padding, "int32")]


def _speculative_penalties(inputs: Inputs) -> Call:
    buffers = {**_buffers(inputs), "logits": _logits(inputs, _ROWS_EACH)}
    parameters = _parameters("apply_speculative_penalty_multi_scores")
    lengths, *layout = _packed_rows(inputs).values()
    history = "token_ids_all prompt_lens" if "prompt_lens" in parameters else "pre_token_ids"
    bad = _bad_words(parameters)
    is_old = "len" not in bad
    tensors = _pick(buffers, f"{history} logits {_PENALTIES} {bad} {_LIMITS}")
    return Call(*tensors, lengths, *(_old_layout(inputs) if is_old else layout), _MAX_LENGTH)


def _edited_logits(result: Any, call: Call) -> Sequence[Part]:
    floats = (each for each in call.arguments[:4] if dtype_name(each) == "float32")
    return [part(next(floats))._replace(absolute=1e-5)]


def _candidates(inputs: Inputs) -> Call:
    """Every row belongs to request 0, which both layouts say alike."""
    return Call(
        _probs(inputs),
        inputs.each(0.7),
        to_tensor(np.zeros(inputs.tokens), "int32"),
        5,
        _MAX_LENGTH,
    )


def _sampler(name: str, **attributes: Any) -> Any:
    """Without its constructor, which needs a whole server's config."""
    kind = getattr(import_module(_server.SAMPLER_MODULE), name)
    sampler = kind.__new__(kind)
    paddle.nn.Layer.__init__(sampler)
    vars(sampler).update(attributes, logprobs_mode="raw_logprobs")
    _server.note_config(sampler)
    return sampler


def _metadata(inputs: Inputs, **changes: Any) -> Any:
    kind = import_module(f"{LAYERS}.sample.meta_data").SamplingMetadata
    values = {**_buffers(inputs), **changes}
    return kind(**{x.name: values[x.name] for x in dataclasses.fields(kind) if x.name in values})


def _step(inputs: Inputs) -> Call:
    no_grammars = SimpleNamespace(apply_token_mask=lambda logits, _: logits)
    metadata = _metadata(inputs, max_num_logprobs=None if _server.is_on_dcu() else 5)
    return Call(_sampler("Sampler", guided_decoding=no_grammars), _logits(inputs), metadata, [])


def _tokens_and_logprobs(result: Any, call: Call) -> Sequence[Part]:
    return [part(each) for each in (result.sampled_token_ids, *(result.logprobs_tensors or ()))]


def _speculative_step(inputs: Inputs) -> Call:
    module, batch = import_module(_server.SAMPLER_MODULE), inputs.tokens
    sampler = _sampler(
        "SpeculativeSampler",
        spec_method=module.SpecMethod.MTP,
        verify_strategy=module.VerifyStrategy.TARGET_MATCH,
        speculative_verify_window=2,
        speculative_benchmark_mode=False,
        enf_gen_phase_tag=False,
        config_accept_all=False,
        config_reject_all=False,
    )
    logits = _logits(inputs, _ROWS_EACH)
    best = to_numpy(logits).argmax(axis=1).reshape(batch, _ROWS_EACH)
    shared = {
        **_packed_rows(inputs),
        "draft_tokens": to_tensor(np.roll(best, 1, axis=1), "int64"),
        "accept_tokens": to_tensor(0 * best, "int64"),
        "step_idx": inputs.each(_OUTPUT),
        "max_dec_len": to_tensor(_OUTPUT + 1 + np.arange(batch)[:, None], "int64"),
        "stop_flags": inputs.each(False),
        "is_block_step": inputs.each(False),
    }
    for name in "accept_num", "seq_lens_encoder", "reasoning_status":
        shared[name] = to_tensor(np.zeros(batch), "int32")
    metadata = _metadata(inputs, share_inputs=shared)
    return Call(sampler, logits, metadata, _MAX_LENGTH, shared, len(logits), 4 * _ROWS_EACH)


def _accepted(result: Any, call: Call) -> Sequence[Part]:
    tokens, lengths = to_numpy(result.sampled_token_ids), to_numpy(result.token_num_per_batch)
    emitted = tokens[np.arange(_ROWS_EACH) < lengths.reshape(-1, 1)]
    return [Part(emitted), Part(lengths), part(call.arguments[2].seed)]


CASES = {
    "layers Sampler.forward_cuda": Case(_step, _tokens_and_logprobs),
    "layers SpeculativeSampler.forward_cuda": Case(_speculative_step, _accepted),
    "get_token_penalty_multi_scores": Case(_penalties, _edited_logits),
    "speculate_get_token_penalty_multi_scores": Case(
        _speculative_penalties, _edited_logits, result_is_read=False
    ),
    "top_p_candidates": Case(_candidates),
    "min_p_sampling": Case(lambda inputs: Call(_probs(inputs), inputs.each(0.1))),
    "layers min_p_sampling": Case(lambda x: Call(_probs(x), x.each(0.1), [0.1] * x.tokens)),
    "top_k_renorm_probs": Case(lambda inputs: Call(_probs(inputs), inputs.each(20))),
    "rejection_top_p_sampling": Case(lambda x: _nucleus(x, None, -1), _shares, _MANY_ROWS),
    "layers top_k_top_p_sampling": Case(
        lambda x: _nucleus(x, x.each(0), [0] * x.tokens), _shares, _MANY_ROWS
    ),
    "paddle top_p_sampling": Case(_nucleus, _shares, _MANY_ROWS),
}
