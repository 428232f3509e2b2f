"""The ops of a plain sampler step, and Paddle's `top_p_sampling`, which has no CPU kernel."""

import numpy as np

from ..library import count, traced
from .arrays import best_first, column, dtype_of, make, overwrite, read

__all__ = [
    "get_token_penalty_multi_scores",
    "min_p_sampling",
    "rejection_top_p_sampling",
    "top_k_renorm_probs",
]


def given(*names):
    """The one that this release passes."""
    return next((tensor for tensor in names if tensor is not None), None)


def bad_words(bad_tokens, lengths):
    """A request's list. 2.4 has no lengths, and bans the first request's list for all."""
    lists = np.atleast_2d(read(bad_tokens))
    if lengths is None:
        return lambda slot: lists[0]
    return lambda slot: lists[slot, : column(lengths)[slot]]


def penalize(row, seen, generated, bad, eos, is_held, repetition, frequency, presence, temperature):
    """Edits one row in place, in float32."""
    if is_held:
        row[eos] = -1e10
    counts = np.bincount(generated[generated >= 0], minlength=len(row))
    repeated = np.isin(np.arange(len(row)), seen) | (counts > 0)
    row[repeated] = np.where(row < 0, row * repetition, row / repetition)[repeated]
    row[counts > 0] = (row - np.float32(counts) * frequency - presence)[counts > 0]
    row /= temperature
    row[bad[(0 <= bad) & (bad < len(row))]] = -1e10


def get_token_penalty_multi_scores(logits, bad_tokens, eos_token_id, **named):
    """From 2.6 on, one buffer holds each prompt and the output after it."""

    def either(*names):
        return given(*map(named.get, names))

    is_joined = "token_ids_all" in named
    history = read(either("token_ids_all", "pre_ids"))
    prompts = history if is_joined else read(named["prompt_ids"])
    prompt_lens = column(either("prompt_lens", "prompt_len"))
    steps = column(either("cur_dec_lens", "cur_len"))
    least = column(either("min_dec_lens", "min_len"))
    banned = bad_words(bad_tokens, either("bad_tokens_lens", "bad_tokens_len"))
    rows, eos, reals = np.float32(read(logits)), column(eos_token_id), penalty_table(named)
    for i, row in enumerate(rows):
        prompt = prompts[i, : prompt_lens[i]]
        generated = history[i, prompt_lens[i] if is_joined else 0 :]
        if steps[i] < 0:
            prompt = generated = prompt[:0]
        penalize(row, prompt, generated, banned(i), eos, 0 <= steps[i] < least[i], *reals[i])
    return overwrite(logits, rows)


def penalty_table(named):
    """Each request's three penalties and its temperature."""
    names = "penalty_scores", "frequency_scores", "presence_scores", "temperatures"
    return list(zip(*(np.float32(column(named[name])) for name in names)))


def min_p_sampling(probs, min_p):
    rows = read(probs)
    floors = column(min_p, len(rows)) * rows.max(1)
    return make(np.where(rows >= floors[:, None], rows, 0), dtype_of(probs))


def top_k_renorm_probs(probs, top_k):
    rows = read(probs)
    for row, k in zip(rows, column(top_k)):
        if 0 < k < len(row):
            row[row < np.sort(row)[-k]] = 0  # ties stay
            row /= row.sum()
    return make(rows, "float32")


def _draw(probs, top_p, seeds, keep):
    """`keep(sorted probabilities, the mass ahead of each, p)` gives their weights."""
    rows, ids = read(probs), []
    for row, p, seed in zip(rows, column(top_p), seeds):
        order = best_first(row)
        weights = keep(row[order], row[order].cumsum() - row[order], p)
        ids.append([np.random.default_rng(seed).choice(order, p=weights / weights.sum())])
    return np.array(ids, "int64").reshape(-1, 1)


def _truncated(probs, ahead, p):
    """The draw is uniform up to p, and the best token takes what the row's mass falls short by."""
    weights = np.clip(p - ahead, 0, probs)
    weights[0] += max(p - probs.sum(), 0) + (p <= 0)
    return weights


def _whole(probs, ahead, p):
    return np.where((ahead < p) | (ahead == 0), probs, 0)


@traced
def top_p_sampling(
    x,
    ps,
    threshold=None,
    topp_seed=None,
    seed=-1,
    k=0,
    mode="truncated",
    return_top=False,
    name=None,
):
    assert threshold is None and not return_top, "FastDeploy uses neither"
    count("top_p_sampling")
    seeds = [None] * len(x) if topp_seed is None else column(topp_seed) % 2**62
    ids = _draw(x, ps, seeds, _truncated if mode == "truncated" else _whole)
    return make(np.take_along_axis(read(x), ids, 1), dtype_of(x)), make(ids, "int64")


def rejection_top_p_sampling(probs, top_p, top_k, seed):
    def with_ties(probs, ahead, p):
        return np.where(probs >= probs[_whole(probs, ahead, p) > 0][-1], probs, 0)

    assert top_k is None, "only the order top_k_first is here"
    seeds = [None if seed == -1 else [seed, row] for row in range(len(probs))]
    return make(_draw(probs, top_p, seeds, with_ties), "int64")
