"""What `verify` means, in float64, from the references of `sample`.

The arguments are those of the op, with NumPy arrays in place of tensors.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ..sampling import Penalties
from .sampling import Floats, Integers, _history, _list_of_row, _of_row

__all__ = ["Positions", "emission_probs", "output_lengths", "positions"]

_LISTS = ("banned_ids", "logit_bias")


class Positions(NamedTuple):
    """Each position of a call of `verify`, as a row of a call of `sample`.

    Attributes:
        logits: `[B * (n + 1), V]`; zeros where a position has no row.
        options: those of that call.
        present: `[B, n + 1]`: whether the position has a row.
        drafts: `[B, n + 1]`: the draft that the position judges, or -1.
    """

    logits: Floats
    options: dict[str, Any]
    present: NDArray[np.bool_]
    drafts: Integers


def _padded(lists: list[list[int]]) -> Integers:
    table = np.full((len(lists), max([2, *map(len, lists)])), -1)  # a column is ambiguous
    for row, ids in zip(table, lists):
        row[: len(ids)] = ids
    return table


def _penalties(
    given: Penalties,
    drafts: Integers,
    stop_ids: ArrayLike | None,
    vocab: int,
    sees_prompt: bool,
    sees_drafts: bool,
) -> tuple[Any, ...]:
    """What a decoder would pass at each position, had it emitted the drafts before it."""
    requests, prompts, outputs, steps = [], [], [], []
    for request, position in np.ndindex(drafts.shape):
        prompt, output, step = _history(given, request, vocab)
        requests.append(request)
        prompts.append(prompt if sees_prompt else [])
        outputs.append(output + drafts[request, : position if sees_drafts else 0].tolist())
        steps.append(step if step < 0 else min(step + position, 2**63 - 1))

    numbers: Any = (np.array([_of_row(value, row) for row in requests]) for value in given[2:6])
    held = [_list_of_row(given.eos_ids, row) + _list_of_row(stop_ids, row) for row in requests]
    lists: dict[str, Any] = {
        "eos_ids": _padded(held),
        "prompt_ids": _padded(prompts),
        "steps": np.array(steps, np.int64),
    }
    history: Any = _padded(outputs), lists["prompt_ids"].shape[1]
    return Penalties(*history, *numbers)._replace(held_eos_logit=given.held_eos_logit, **lists)


def positions(
    logits: ArrayLike,
    draft_ids: ArrayLike,
    *,
    row_starts: ArrayLike | None = None,
    penalize_prompt: bool = True,
    penalize_drafts: bool = True,
    stop_ids: ArrayLike | None = None,
    **options: Any,
) -> Positions:
    """`options` are those of `sampling_probs`, which then gives the distribution p of each row."""
    table, ids = np.asarray(logits, np.float64), np.asarray(draft_ids, np.int64)
    (batch, count), width = ids.shape, table.shape[-1]
    table = table.reshape(-1, width)
    starts = np.arange(batch + 1) * (count + 1) if row_starts is None else np.ravel(row_starts)
    rows = starts[:-1, None] + np.arange(count + 1)
    present = rows < np.minimum(starts[1:, None], len(table))
    drafts = np.full(present.shape, -1)
    drafts[:, :-1] = np.where(present[:, 1:] & (0 <= ids) & (ids < width), ids, -1)

    def by_row(values: NDArray[Any]) -> NDArray[Any]:
        values = values.reshape(-1, values.shape[-1])
        placed = np.zeros((present.size, values.shape[1]), values.dtype)
        placed[present.ravel()] = values[rows[present]]
        return placed

    def by_request(name: str, value: Any) -> Any:
        if value is None or np.ndim(value) == (1 if name in _LISTS else 0):
            return value
        return np.repeat(np.asarray(value)[:batch], count + 1, axis=0)

    for name, value in list(options.items()):
        if value is None:
            continue
        if name == "penalties":
            vocab = options.get("vocab_size") or width
            seen = penalize_prompt, penalize_drafts
            options[name] = _penalties(Penalties(*value), drafts, stop_ids, vocab, *seen)
        elif name == "logit_bias":
            options[name] = tuple(by_request(name, part) for part in value)
        elif name == "token_bitmask":
            options[name] = by_row(np.asarray(value))
        else:
            options[name] = by_request(name, value)
    return Positions(by_row(table), options, present, drafts)


def emission_probs(probs: ArrayLike, drafts: Integers, draft_probs: ArrayLike | None) -> Floats:
    """`[B, n + 1, V]`: the chance of each token at a position that the output reaches.

    `probs` holds each position's p, and `drafts` is that of `Positions`. The chance of the draft
    is the chance that it is accepted.
    """
    table = np.array(probs, np.float64)
    table = table.reshape(*drafts.shape, table.shape[-1])
    if draft_probs is None:
        return table
    proposals = np.fmin(np.fmax(np.asarray(draft_probs, np.float64), 0), 1)
    for request, position in np.argwhere(drafts >= 0):
        p, q = table[request, position], proposals[request, position]
        draft = drafts[request, position]
        if q[draft] == 0 or not p.any():
            continue
        accepted, excess = min(p[draft] / q[draft], 1), np.maximum(p - q, 0)
        p[:] = (1 - accepted) * (excess / excess.sum() if excess.any() else p)
        p[draft] += accepted
    return table


def output_lengths(
    token_ids: ArrayLike,
    valid: ArrayLike,
    layout: Positions,
    *,
    stop_ids: ArrayLike | None = None,
    max_tokens: ArrayLike | None = None,
) -> Integers:
    """How many of the `[B, n + 1]` tokens of the positions each request emits.

    `valid` says whether a position had any token to draw.
    """
    lengths = np.zeros(len(layout.present), np.int64)
    for request, (tokens, flags) in enumerate(zip(np.asarray(token_ids), np.asarray(valid))):
        budget = np.inf if max_tokens is None else _of_row(max_tokens, request)
        stops = _list_of_row(stop_ids, request)
        for position in np.flatnonzero(layout.present[request]):
            if position >= budget or not flags[position]:
                break
            lengths[request] += 1
            token = tokens[position]
            if token != layout.drafts[request, position] or token in stops:
                break
    return lengths
