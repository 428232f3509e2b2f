"""The doctor's calls of the sampling ops.

A seed gives other tokens here than upstream, so the ops that draw are compared by their tokens'
shares of many rows.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import paddle

from ...testing import to_numpy, to_tensor
from . import requests
from .case import PADDED, Array, Call, Case, Fault, Inputs, Part, Sizes, part

_MANY_ROWS = Sizes(tokens=8192, width=0, experts=0, top_k=0, vocab=256)
_SHARE_TOLERANCE = 0.05  # over six standard deviations, and half the gap between the two nuclei
_IDLE = 3

_PENALTIES = "repetition_penalties frequency_penalties presence_penalties temperature"
_LIMITS = "step_idx min_dec_lens eos_token_ids"


def _probs(inputs: Inputs, num_rows: int = 0) -> paddle.Tensor:
    weights = inputs.random.random((num_rows or inputs.tokens, inputs.vocab)) ** -1.2
    return to_tensor(weights / weights.sum(axis=1, keepdims=True))


def _nucleus(inputs: Inputs, *rest: Any) -> Call:
    row = np.full(inputs.vocab, 0.05 / (inputs.vocab - 3))
    row[[9, 1, 5]] = 0.5, 0.3, 0.15
    return Call(to_tensor(np.tile(row, (inputs.tokens, 1))), inputs.each(0.7), *rest)


def _shares(result: Any, call: Call) -> Sequence[Part]:
    ids = to_numpy(result[1] if isinstance(result, (list, tuple)) else result).ravel()
    return [Part(np.bincount(ids, minlength=_MANY_ROWS.vocab) / len(ids), 0, _SHARE_TOLERANCE)]


def _in_order(values: dict[str, Any], names: str, inputs: Inputs, *rest: Any) -> Call:
    if not inputs.release.passes_bad_word_lengths:
        names = names.replace("bad_words_token_len", "")
    call = Call(*(values[name] for name in names.split()), *rest)
    call.kept = values
    return call


def _penalties(inputs: Inputs, buffers: dict[str, Any]) -> Call:
    middle = f"logits {_PENALTIES} bad_words_token_ids bad_words_token_len"
    if inputs.release.joins_history:
        names = f"token_ids_all {middle} prompt_lens {_LIMITS}"
    else:
        names = f"pre_token_ids prompt_ids prompt_lens {middle} {_LIMITS}"
    return _in_order({**buffers, "logits": requests.logits(inputs, inputs.tokens)}, names, inputs)


def _speculative_penalties(inputs: Inputs, buffers: dict[str, Any]) -> Call:
    is_padded = len(buffers["seed"]) > inputs.tokens
    idle_rows = _IDLE if is_padded and inputs.release.skips_minus_one else 0
    layout = requests.packed_rows(inputs, idle_rows)
    logits = requests.logits(inputs, inputs.tokens * requests.ROWS_EACH + idle_rows)
    history = "token_ids_all prompt_lens" if inputs.release.joins_history else "pre_token_ids"
    names = f"{history} logits {_PENALTIES} bad_words_token_ids bad_words_token_len {_LIMITS}"
    values = {**buffers, "logits": logits}
    return _in_order(values, names, inputs, *layout.values(), requests.MAX_LENGTH)


def _edited_logits(result: Any, call: Call) -> Sequence[Part]:
    return [part(call.kept["logits"])._replace(absolute=1e-5)]


def _exact_bans(call: Call) -> Sequence[Array]:
    rows, words = (to_numpy(call.kept[name]) for name in ("logits", "bad_words_token_ids"))
    return [requests.without_bad_words(rows, words)]


def _penalty_cases(build: Callable[[Inputs, dict[str, Any]], Call], **options: Any) -> list[Case]:
    return [
        Case(lambda x: build(x, requests.buffers(x)), _edited_logits, **options),
        Case(lambda x: build(x, requests.buffers(x, _IDLE)), _edited_logits, PADDED, **options),
        Case(
            lambda x: build(x, requests.with_own_bad_words(x)),
            _edited_logits,
            requests.OWN_BAD_WORDS,
            fault=Fault(requests.SHARED_BAD_WORDS, _exact_bans),
            **options,
        ),
    ]


def _candidates(inputs: Inputs, idle_rows: int = 0) -> Call:
    owners = requests.packed_rows(inputs, idle_rows)["batch_id_per_token_output"]
    top_p = to_tensor(inputs.random.uniform(0.1, 0.9, (inputs.tokens, 1)))
    return Call(_probs(inputs, len(owners)), top_p, owners, 5, requests.MAX_LENGTH)


CASES = {
    "get_token_penalty_multi_scores": _penalty_cases(_penalties),
    "speculate_get_token_penalty_multi_scores": _penalty_cases(
        _speculative_penalties, result_is_read=False
    ),
    "top_p_candidates": [
        Case(_candidates),
        Case(
            lambda inputs: _candidates(inputs, _IDLE),
            title=PADDED,
            applies=lambda inputs: inputs.release.skips_minus_one,
        ),
    ],
    "min_p_sampling": [Case(lambda inputs: Call(_probs(inputs), inputs.each(0.1)))],
    "layers min_p_sampling": [Case(lambda x: Call(_probs(x), x.each(0.1), [0.1] * x.tokens))],
    "top_k_renorm_probs": [Case(lambda inputs: Call(_probs(inputs), inputs.each(20)))],
    "rejection_top_p_sampling": [Case(lambda x: _nucleus(x, None, -1), _shares, sizes=_MANY_ROWS)],
    "layers top_k_top_p_sampling": [
        Case(lambda x: _nucleus(x, x.each(0), [0] * x.tokens), _shares, sizes=_MANY_ROWS),
        Case(lambda x: _nucleus(x, x.each(1)), _shares, "a top-k without its list", _MANY_ROWS),
    ],
    "paddle top_p_sampling": [Case(_nucleus, _shares, sizes=_MANY_ROWS)],
}
