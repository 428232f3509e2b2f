"""A server's requests, as the sampling ops and the samplers' steps get them."""

from __future__ import annotations

from typing import Any

import numpy as np
import paddle

from ...testing import to_tensor
from .case import Array, Inputs

PROMPT, OUTPUT, MAX_LENGTH = 64, 64, 8192
ROWS_EACH = 4  # in a speculative step
LIKELY = 32  # so many of the first tokens are both likely and penalised

OWN_BAD_WORDS = "bad words that differ by request"
SHARED_BAD_WORDS = "bans the first request's words in every row"


def buffers(inputs: Inputs, idle_slots: int = 0, max_length: int = MAX_LENGTH) -> dict[str, Any]:
    """Greedy requests with penalties, under every name that some release gives them."""
    slots = inputs.tokens + idle_slots
    ids = inputs.random.integers(LIKELY, size=(slots, PROMPT + OUTPUT))

    def each(value: float) -> paddle.Tensor:
        return inputs.each(value, slots)

    def padded(values: Array) -> paddle.Tensor:
        spare = [(0, 0), (0, max_length - values.shape[1])]
        return to_tensor(np.pad(values, spare, constant_values=-1), "int64")

    return {
        "token_ids_all": padded(ids),
        "prompt_ids": padded(ids[:, :PROMPT]),
        "pre_token_ids": padded(ids[:, PROMPT:]),
        "prompt_lens": each(PROMPT),
        "step_idx": each(OUTPUT),
        "repetition_penalties": each(1.1),
        "frequency_penalties": each(0.1),
        "presence_penalties": each(0.1),
        "temperature": each(0.8),
        "bad_words_token_ids": to_tensor(np.tile([3, 4], (slots, 1)), "int64"),
        "bad_words_token_len": to_tensor(np.full(slots, 2), "int64"),
        "min_dec_lens": each(OUTPUT + 2),
        "eos_token_ids": to_tensor([[2]], "int64"),
        "top_p": each(1e-5),
        "top_k": each(1),
        "min_p": each(0.0),
        "top_p_list": [1e-5] * slots,
        "top_k_list": [1] * slots,
        "min_p_list": [0.0] * slots,
        "seed": to_tensor(1 + np.arange(slots)[:, None], "int64"),
    }


def unpenalised(inputs: Inputs, **options: Any) -> dict[str, Any]:
    return {
        **buffers(inputs, **options),
        "repetition_penalties": inputs.each(1.0),
        "frequency_penalties": inputs.each(0.0),
        "presence_penalties": inputs.each(0.0),
        "temperature": inputs.each(1.0),
        "min_dec_lens": inputs.each(0),
    }


def with_own_bad_words(inputs: Inputs) -> dict[str, Any]:
    """Each request bans half of the likely tokens."""
    words = inputs.random.random((inputs.tokens, LIKELY)).argsort()[:, : LIKELY // 2]
    return {
        **unpenalised(inputs),
        "bad_words_token_ids": to_tensor(words, "int64"),
        "bad_words_token_len": to_tensor(np.full(inputs.tokens, LIKELY // 2), "int64"),
    }


def without_bad_words(rows: Array, words: Array) -> Array:
    banned = rows.copy()
    np.put_along_axis(banned, words.repeat(len(rows) // len(words), axis=0), -1e10, axis=1)
    return banned


def logits(inputs: Inputs, num_rows: int) -> paddle.Tensor:
    values = inputs.random.standard_normal((num_rows, inputs.vocab))
    return to_tensor(values + 5 * (np.arange(inputs.vocab) < LIKELY))


def packed_rows(inputs: Inputs, idle_rows: int = 0) -> dict[str, paddle.Tensor]:
    """Which request each row of a speculative step belongs to, in the release's layout."""
    requests = np.arange(inputs.tokens)
    if inputs.release.maps_by_padding:
        starts = requests * (MAX_LENGTH - ROWS_EACH)
        owners = starts.repeat(ROWS_EACH)
    else:
        starts = np.arange(inputs.tokens + 1) * ROWS_EACH
        owners = np.r_[requests.repeat(ROWS_EACH), [-1] * idle_rows]
    return {
        "seq_lens_this_time": to_tensor(np.full(inputs.tokens, ROWS_EACH), "int32"),
        "batch_id_per_token_output": to_tensor(owners, "int32"),
        "cu_seqlens_q_output": to_tensor(starts, "int32"),
    }
