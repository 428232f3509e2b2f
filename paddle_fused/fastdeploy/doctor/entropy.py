"""The doctor's calls of the functions that keep each request's entropies."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from ...testing import sampling as reference
from ...testing import to_numpy, to_tensor
from . import requests
from .case import Array, Call, Case, Fault, Inputs, Part

_TEMPERATURE = 0.8


def _call(inputs: Inputs, rows_each: int, padding: int = 0) -> Call:
    """Each request accepts its first token."""
    logits = to_numpy(requests.logits(inputs, inputs.tokens * rows_each))
    logits[:, inputs.vocab - padding :] = -np.inf

    def each(value: int, *axes: int) -> Any:
        return to_tensor(np.full((inputs.tokens, *axes), value), "int32")

    shared = {
        "seq_lens_this_time": each(rows_each, 1),
        "seq_lens_encoder": each(0, 1),
        "seq_lens_decoder": each(1, 1),
        "accept_num": each(1),
        "accept_tokens": each(0, rows_each),
        "eos_token_id": to_tensor([[1]], "int64"),
        "stop_flags": inputs.each(False),
        "entropy_list": [[] for _ in range(inputs.tokens)],
        "req_ids": [""] * inputs.tokens,
    }
    return Call(to_tensor(logits), shared, inputs.each(_TEMPERATURE))


def _first_entropies(result: Any, call: Call) -> Sequence[Part]:
    return [Part(np.array([own[0] for own in call.arguments[1]["entropy_list"]]), 1e-4)]


def _exact_entropies(call: Call) -> Sequence[Array]:
    logits, _, temperature = call.arguments
    firsts = to_numpy(logits)[:: len(logits) // len(temperature)]
    return [reference.sample_entropy(firsts, temperature=_TEMPERATURE, logprobs_mode="processed")]


def _cases(rows_each: int) -> list[Case]:
    case = partial(Case, view=_first_entropies, result_is_read=False)
    fault = Fault("raises every logit to 1e-9 if one is -inf", _exact_entropies)
    return [
        case(lambda inputs: _call(inputs, rows_each)),
        case(lambda inputs: _call(inputs, rows_each, 3), title="a padded vocabulary", fault=fault),
    ]


CASES = {
    "layers calculate_logits_entropy": _cases(1),
    "layers speculate_calculate_logits_entropy": _cases(requests.ROWS_EACH),
}
