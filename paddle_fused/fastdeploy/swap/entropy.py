"""The entropies that the server logs for each request.

A step's output has the field `logits` for nothing else. So a swapped step leaves its entropies
there, in a tensor with one axis, and the functions that would compute them only keep the books.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import paddle
from numpy.typing import NDArray
from paddle import Tensor

from ...scoring import token_logprobs
from .signatures import find_original

MODULE = "fastdeploy.model_executor.entropy_utils"


def is_swapped(ours: Callable[..., Any]) -> bool:
    installed = find_original(sys.modules.get(MODULE), ours.__name__)
    return getattr(installed, "__wrapped__", None) is ours


def of_rows(logits: Tensor, temperature: Any = 1.0) -> Tensor:
    with paddle.no_grad():
        no_ids = paddle.empty([len(logits), 0], "int64")
        return token_logprobs(logits, no_ids, temperature=temperature).entropy


def _column(tensor: Tensor, count: int) -> NDArray[Any]:
    return tensor.numpy().ravel()[:count]


def _plan(logits: Tensor, shared: Any, temperature: Tensor, has_drafts: bool) -> Callable[[], None]:
    batch = len(shared["seq_lens_this_time"])
    read = functools.partial(_column, count=batch)
    rows = np.where(read(shared["seq_lens_encoder"]) != 0, 1, read(shared["seq_lens_this_time"]))
    counts = read(shared["accept_num"]) if has_drafts else rows

    # Every request may have as many rows, whether or not it uses them.
    most = shared["accept_tokens"].shape[1] if has_drafts and logits.ndim == 1 else 1
    if len(logits) == batch * most and rows.max(initial=0) <= most:
        rows = np.full(batch, most)
    if logits.ndim > 1:
        by_row = np.resize(read(temperature).repeat(rows), len(logits))
        logits = of_rows(logits, paddle.to_tensor(by_row, place=logits.place))

    entropies, starts = logits.tolist(), rows.cumsum() - rows
    has_ended = read(shared["stop_flags"])
    if has_drafts:  # from 2.6 on, an end token sets the flag only after this call
        tokens = shared["accept_tokens"].numpy()[:batch]
        is_emitted = np.arange(tokens.shape[1]) < counts[:, None]
        has_ended |= (np.isin(tokens, shared["eos_token_id"].numpy()) & is_emitted).any(axis=1)
    has_ended &= read(shared["seq_lens_decoder"]) != 0
    lists, names, logger = shared["entropy_list"], shared["req_ids"], sys.modules[MODULE]

    def record() -> None:
        for request, (start, count) in enumerate(zip(starts.tolist(), counts.tolist())):
            own = lists[request]
            own += entropies[start : start + count]
            if has_ended[request] and own:
                mean = sum(own) / len(own)
                logger.data_processor_logger.info(f"req_id: {names[request]}, entropy: {mean}")
                lists[request] = []

    return record


def calculate_logits_entropy(
    logits: Tensor, share_inputs: Any, temperature: Tensor
) -> Callable[[], None]:
    """Raises if we cannot serve the call. What it returns does the work."""
    return _plan(logits, share_inputs, temperature, has_drafts=False)


def speculate_calculate_logits_entropy(
    logits: Tensor, share_inputs: Any, temperature: Tensor
) -> Callable[[], None]:
    """The same for the accepted tokens of a speculative step."""
    return _plan(logits, share_inputs, temperature, has_drafts=True)
