"""What the MoE ops mean, by sorting in float64.

The options are those of the ops, with NumPy arrays in place of tensors. `route` adds scores in
float32, so it may order differently two experts or groups that lie within about 1e-6 of each other.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from .formats import swizzle

__all__ = ["Dispatched", "combine", "dispatch", "route", "sort_by_expert"]

Floats = NDArray[np.float64]
Integers = NDArray[np.int64]


class Dispatched(NamedTuple):
    """The fields of `paddle_fused.Dispatched`. Unused rows are zero."""

    x: NDArray[Any]
    x_scale: NDArray[Any] | None
    slots: Integers
    counts: Integers
    offsets: Integers
    dropped: Integers
    row_experts: Integers
    ends: Integers


def _nan_last(values: Floats) -> Floats:
    return np.where(np.isnan(values), -np.inf, values)


def _best_first(values: Floats) -> Integers:
    return np.argsort(-values, axis=-1, kind="stable")


def _softmax(logits: Floats) -> Floats:
    """A row of -inf gives zeros."""
    top = logits.max(axis=1, keepdims=True)
    terms = np.exp(logits - np.where(top > -np.inf, top, 0))
    return terms / np.maximum(terms.sum(axis=1, keepdims=True), 1)


def _log_scores(logits: Floats, scoring: str) -> Floats:
    """Logarithms, up to a constant for each token, keep the ratios of scores that underflow."""
    if scoring == "sqrt_softplus":  # far to the left, softplus is the exponential
        softplus = np.logaddexp(0, np.maximum(logits, -100))
        return np.where(logits < -100, logits, np.log(softplus)) / 2
    return logits if scoring == "softmax" else -np.logaddexp(0, -logits)


def _group_leaders(scores: Floats, n_group: int, group_score: str) -> Floats:
    """`[T, n_group, 1 or 2]`: the scores that add up to each group's."""
    groups = np.sort(scores.reshape(len(scores), n_group, scores.shape[1] // n_group))
    return groups[..., -{"max": 1, "top2_sum": 2}[group_score] :]


def _in_best_groups(
    scores: Floats, n_group: int, topk_group: int, group_score: str
) -> NDArray[np.bool_]:
    with np.errstate(invalid="ignore"):
        merits = _nan_last(_group_leaders(scores, n_group, group_score).sum(axis=2))
    ranks = np.argsort(_best_first(merits))
    return np.repeat(ranks < topk_group, scores.shape[1] // n_group, axis=1)


def route(
    logits: ArrayLike,
    top_k: int,
    *,
    scoring: str = "softmax",
    bias: ArrayLike | None = None,
    n_group: int = 1,
    topk_group: int = 1,
    renormalize: bool = True,
    routed_scale: float = 1.0,
    expert_ids: ArrayLike | None = None,
    group_score: str = "top2_sum",
    token_mask: ArrayLike | None = None,
    num_routers: int = 1,
    expert_scale: ArrayLike | None = None,
) -> tuple[Floats, Integers]:
    """`[T, top_k]` weights and ids. A NaN logit scores 0. With one router, it also comes last
    whatever its bias."""
    given = np.asarray(logits, np.float64)
    given = given.reshape(-1, given.shape[-1] // num_routers)
    table = np.minimum(_nan_last(given), float(np.finfo(np.float32).max))

    log_scores = _log_scores(table, scoring)
    scores = _softmax(table) if scoring == "softmax" else np.exp(log_scores)
    if num_routers > 1:
        given = scores = scores.reshape(-1, num_routers, scores.shape[1]).sum(axis=1)
        with np.errstate(divide="ignore"):
            log_scores = np.log(scores)

    if expert_ids is None:
        order = _nan_last(given)  # that of the scores, which may saturate
        biased = scores
        if bias is not None:
            order = biased = _nan_last(np.where(np.isnan(given), np.nan, scores + np.ravel(bias)))
        merits = order if group_score == "max" else biased
        allowed = _in_best_groups(merits, n_group, topk_group, group_score)
        ids = np.lexsort((-order, ~allowed))[:, :top_k]
    else:
        ids = np.asarray(expert_ids, np.int64)
    if token_mask is not None:
        ids = np.where(np.reshape(token_mask, (-1, 1)), ids, -1)

    valid = (ids >= 0) & (ids < scores.shape[1])
    chosen = np.arange(len(scores))[:, None], np.where(valid, ids, 0)
    scale = routed_scale * (1 if expert_scale is None else np.asarray(expert_scale)[chosen[1]])
    if renormalize:
        return scale * _softmax(np.where(valid, log_scores[chosen], -np.inf)), ids
    return scale * np.where(valid, scores[chosen], 0), ids


def dispatch(
    x: ArrayLike,
    expert_ids: ArrayLike,
    num_experts: int,
    capacity: int | None = None,
    *,
    x_scale: ArrayLike | None = None,
    first_expert: int = 0,
    align: int | None = None,
    scale_layout: str | None = None,
) -> Dispatched:
    """As with `zero_padding=True`. Rows and scales keep their dtypes."""
    ids = np.asarray(expert_ids, np.int64)
    if align is None and capacity is not None and scale_layout == "column_major":
        capacity += -capacity % 128
    align = align or 1
    slots = np.full(ids.shape, -1)
    counts, offsets = np.zeros(num_experts, np.int64), np.zeros(num_experts + 1, np.int64)
    dropped = np.zeros(1, np.int64)
    for expert in range(num_experts):
        choices = np.flatnonzero(ids == first_expert + expert)
        kept = choices[:capacity]
        slots.flat[kept] = offsets[expert] + np.arange(len(kept))
        counts[expert] = len(kept)
        room = -(-len(kept) // align) * align if capacity is None else capacity
        offsets[expert + 1] = offsets[expert] + room
        dropped += len(choices) - len(kept)

    def move(values: ArrayLike) -> NDArray[Any]:
        source = np.asarray(values)
        opened = min(ids.size, num_experts)
        most = (opened + (ids.size - opened) // align) * align
        rows = (most,) if capacity is None else (num_experts, capacity)
        moved = np.zeros((int(np.prod(rows)), source.shape[1]), source.dtype)
        moved[slots[slots >= 0]] = source[np.nonzero(slots >= 0)[0]]
        return moved.reshape(*rows, source.shape[1])

    scales = None if x_scale is None else move(x_scale)
    if scales is not None and scale_layout == "swizzled":
        scales = swizzle(scales)
    rows = move(x)
    row_experts = np.full(rows.shape[:-1], -1)
    for expert, (first, count) in enumerate(zip(offsets, counts)):
        row_experts.flat[first : first + count] = expert
    return Dispatched(
        rows, scales, slots, counts, offsets, dropped, row_experts, offsets[:-1] + counts
    )


def sort_by_expert(
    expert_ids: ArrayLike, num_experts: int, align: int = 1, *, first_expert: int = 0
) -> tuple[Integers, Integers, Integers]:
    """The fields of `paddle_fused.SortedByExpert`."""
    ids = np.asarray(expert_ids, np.int64)
    no_values = np.zeros((len(ids), 0))
    sent = dispatch(no_values, ids, num_experts, first_expert=first_expert, align=align)
    choices = np.full(len(sent.x), ids.size)
    choices[sent.slots[sent.slots >= 0]] = np.flatnonzero(sent.slots >= 0)
    return choices, sent.row_experts[::align], sent.offsets[-1:]


def combine(x: ArrayLike, slots: ArrayLike, weights: ArrayLike, *, add: Any = None) -> Floats:
    """`[T, H]`. A slot outside `x` adds nothing, whatever its weight."""
    rows, where = np.asarray(x, np.float64), np.asarray(slots, np.int64)
    rows = np.reshape(rows, (int(np.prod(rows.shape[:-1])), rows.shape[-1]))
    out = np.zeros((len(where), rows.shape[1]))
    for slot, weight in zip(where.T, np.asarray(weights, np.float64).T):
        live = (slot >= 0) & (slot < len(rows))
        with np.errstate(invalid="ignore"):
            out[live] += weight[live, None] * rows[slot[live]]
    if add is None:
        return out
    return sum(add if isinstance(add, (list, tuple)) else [add], out)
