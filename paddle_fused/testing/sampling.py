"""What the sampling ops mean, by sorting in float64.

The options are those of the ops, with NumPy arrays in place of tensors. The ops compute their
limits in float32, so they may keep or drop a token that lies within about 1e-6 of one.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ..sampling import Penalties

__all__ = [
    "kept_sets",
    "sample_entropy",
    "sample_logprobs",
    "sampling_probs",
    "top_p_sampling_probs",
]

Floats = NDArray[np.float64]
Integers = NDArray[np.int64]


def _of_row(option: ArrayLike, row: int) -> Any:
    values = np.asarray(option)
    return (values.ravel()[row] if values.ndim else values).item()


def _list_of_row(lists: ArrayLike | None, row: int) -> list[Any]:
    values = np.asarray([] if lists is None else lists)
    return list((values[row] if values.ndim == 2 else values).tolist())


def _known(ids: Sequence[int], vocab: int) -> list[int]:
    return [token for token in ids if 0 <= token < vocab]


def _best_first(scores: Floats) -> Integers:
    return np.argsort(-scores, axis=-1, kind="stable")


def _up_to(ids: list[int], lengths: ArrayLike | None, row: int) -> list[int]:
    return ids if lengths is None else ids[: max(_of_row(lengths, row), 0)]


def _history(given: Penalties, row: int, vocab: int) -> tuple[list[int], list[int], int]:
    """The tokens of a row's prompt and of its output, and its step."""
    prompt_len = max(_of_row(given.prompt_lens, row), 0)
    history = _up_to(_list_of_row(given.token_ids, row), given.token_lens, row)
    if given.prompt_ids is None:
        prompt, output = history[:prompt_len], history[prompt_len:]
    else:
        prompt, output = _list_of_row(given.prompt_ids, row)[:prompt_len], history
    generated = _known(output, vocab)
    step = len(generated) if given.steps is None else _of_row(given.steps, row)
    return _known(prompt, vocab), generated, step


def _penalize(scores: Floats, row: int, penalties: Sequence[Any]) -> None:
    given, vocab = Penalties(*penalties), len(scores)
    repetition, frequency, presence, min_new_tokens = (_of_row(n, row) for n in given[2:6])
    prompt, generated, step = _history(given, row, vocab)
    seen = prompt + generated
    if step < 0:
        return

    if step < min_new_tokens:
        eos = _known(_list_of_row(given.eos_ids, row), vocab)
        scores[eos] = np.where(scores[eos] > -np.inf, given.held_eos_logit, -np.inf)
    repetition = repetition if repetition > 0 else 1
    scores[seen] *= np.where(scores[seen] < 0, repetition, 1 / repetition)
    tokens, counts = np.unique(np.array(generated, np.int64), return_counts=True)
    scores[tokens] -= counts * frequency + presence


def _scores(
    logits: ArrayLike,
    penalties: Sequence[Any] | None = None,
    logit_bias: tuple[ArrayLike, ArrayLike] | None = None,
    banned_ids: ArrayLike | None = None,
    token_bitmask: ArrayLike | None = None,
    vocab_size: int | None = None,
    banned_lens: ArrayLike | None = None,
) -> Floats:
    """The logits without their padding, after bias, penalties and masks. Masked is -inf."""
    table = np.array(logits, np.float64)[:, :vocab_size]
    vocab = table.shape[1]
    for row, scores in enumerate(table):
        if logit_bias is not None:
            last_values = dict(zip(*(_list_of_row(part, row) for part in logit_bias)))
            for token in _known(list(last_values), vocab):
                scores[token] += last_values[token]
        if penalties is not None:
            _penalize(scores, row, penalties)
        scores[_known(_up_to(_list_of_row(banned_ids, row), banned_lens, row), vocab)] = -np.inf
        if token_bitmask is not None:
            words = np.array(np.asarray(token_bitmask)[row], "<i4")
            scores[
                np.unpackbits(words.view(np.uint8), count=vocab, bitorder="little") == 0
            ] = -np.inf
    largest = float(np.finfo(np.float32).max)
    return np.where(np.isnan(table), -np.inf, np.minimum(table, largest))


def _nucleus(weights: Floats, limit: float, truncated: bool) -> Floats:
    """What top-p leaves of weights that are sorted best first."""
    ahead = np.concatenate([[0.0], np.cumsum(weights)[:-1]])
    kept = np.clip(limit - ahead, 0, weights) if truncated else weights * (ahead < limit)
    kept[0] = weights[0]
    return kept


def sampling_probs(
    logits: ArrayLike,
    *,
    temperature: ArrayLike = 1.0,
    top_k: ArrayLike = 0,
    top_p: ArrayLike = 1.0,
    min_p: ArrayLike = 0.0,
    top_p_mode: str = "non-truncated",
    absolute_top_p: bool = False,
    **edits: Any,
) -> Floats:
    """The `[B, V]` distribution that `sample` draws from. A fully masked row is all 0.

    `edits` are `penalties`, `logit_bias`, `banned_ids`, `banned_lens`, `token_bitmask` and
    `vocab_size`.
    """
    probs = np.zeros(np.shape(logits))
    for row, scores in enumerate(_scores(logits, **edits)):
        divisor, k, p, floor = (
            _of_row(option, row) for option in (temperature, top_k, top_p, min_p)
        )
        order = _best_first(scores)[: 1 if divisor <= 0 else k if k > 0 else None]
        if scores[order[0]] == -np.inf:
            continue
        weights = np.exp((scores[order] - scores[order[0]]) / (divisor if divisor > 0 else 1))
        whole = weights.sum()
        weights[weights < floor] = 0
        if p < 1:
            basis = whole if absolute_top_p and not 0 < k < len(scores) else weights.sum()
            weights = _nucleus(weights, p * basis, top_p_mode == "truncated")
        probs[row, order] = weights / weights.sum()
    return probs


def top_p_sampling_probs(
    x: ArrayLike, ps: ArrayLike, threshold: ArrayLike | None = None, mode: str = "truncated"
) -> Floats:
    """The `[B, V]` distribution of the ids of `top_p_sampling`. A row with no mass gives id 0.

    p is an absolute mass, except that 1 or more means the whole row.
    """
    table = np.fmax(np.asarray(x, np.float64), 0)
    probs = np.zeros(table.shape)
    for row, order in enumerate(_best_first(table)):
        p, floor = _of_row(ps, row), 0 if threshold is None else _of_row(threshold, row)
        values = table[row, order]
        num_allowed = np.count_nonzero((values >= floor) & (values > 0))
        if num_allowed == 0:
            probs[row, order[0]] = 1
            continue
        weights = _nucleus(values, p if p < 1 else np.inf, mode == "truncated")
        if mode == "truncated":
            weights[num_allowed - 1] += weights[num_allowed:].sum()
        probs[row, order[:num_allowed]] = weights[:num_allowed] / weights[:num_allowed].sum()
    return probs


def _log_softmax(scores: Floats) -> Floats:
    with np.errstate(invalid="ignore"):
        shifted = scores - scores.max(axis=1, keepdims=True)
        logprobs = shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True))
    return np.where(scores == -np.inf, -np.inf, logprobs)


def _entropy(logprobs: Floats) -> Floats:
    return -(np.exp(logprobs) * np.where(logprobs > -np.inf, logprobs, 0)).sum(axis=-1)


def _scores_and_logprobs(
    logits: ArrayLike, logprobs_mode: str, options: dict[str, Any]
) -> tuple[Floats, Floats]:
    edits = ["vocab_size"]
    if logprobs_mode != "raw":
        edits += ["penalties", "logit_bias", "banned_ids", "banned_lens", "token_bitmask"]
    scores = _scores(logits, **{name: options.get(name) for name in edits})
    if logprobs_mode == "raw":
        table = _log_softmax(scores)
    elif logprobs_mode == "processed":
        divisor = np.reshape(options.get("temperature", 1.0), (-1, 1))[: len(scores)]
        table = _log_softmax(scores / np.where(divisor > 0, divisor, 1))  # greedy rows report at 1
    else:
        with np.errstate(divide="ignore"):
            table = np.log(sampling_probs(logits, **options))
    return scores, table


def sample_logprobs(
    logits: ArrayLike,
    token_ids: ArrayLike,
    *,
    num_logprobs: int = 0,
    logprobs_mode: str = "raw",
    **options: Any,
) -> tuple[Floats, Integers, Integers, Floats]:
    """The `logprobs`, `ranks`, `top_ids` and `top_logprobs` of `sample`, had it drawn `token_ids`.

    `options` are those of `sampling_probs`. A rank counts the scores at or above the token's.
    """
    scores, table = _scores_and_logprobs(logits, logprobs_mode, options)
    rows, tokens = np.arange(len(scores)), np.asarray(token_ids, np.int64)
    ranks = (scores >= scores[rows, tokens, None]).sum(axis=1)
    top_ids = _best_first(scores)[:, :num_logprobs]
    return table[rows, tokens], ranks, top_ids, np.take_along_axis(table, top_ids, axis=1)


def sample_entropy(logits: ArrayLike, *, logprobs_mode: str = "raw", **options: Any) -> Floats:
    """The `entropy` of `sample`. `options` are those of `sampling_probs`."""
    return _entropy(_scores_and_logprobs(logits, logprobs_mode, options)[1])


def kept_sets(
    logits: ArrayLike, max_kept: int, **options: Any
) -> tuple[Integers, Integers, Floats]:
    """The `kept_ids`, `kept_counts` and `kept_log_mass` of `sample`.

    `options` are those of `sampling_probs`.
    """
    scores, logprobs = _scores_and_logprobs(logits, "processed", options)
    probs = sampling_probs(logits, **{**options, "top_p_mode": "non-truncated"})
    is_kept = probs[:, : scores.shape[1]] > 0
    is_kept &= logprobs >= logprobs.max(axis=1, keepdims=True) - 700  # or it is as good as masked
    counts = is_kept.sum(axis=1)
    order = np.pad(_best_first(scores), [(0, 0), (0, max_kept)])[:, :max_kept]
    with np.errstate(divide="ignore"):
        log_mass = np.log((np.exp(logprobs) * is_kept).sum(axis=1))
    return np.where(np.arange(max_kept) < counts[:, None], order, -1), counts, log_mass
