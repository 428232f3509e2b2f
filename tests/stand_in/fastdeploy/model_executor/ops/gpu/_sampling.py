"""The ops of a plain sampler step."""

import numpy as np
from fastdeploy.setting import (
    REVISION,
    best_first,
    column,
    counted,
    dtype_of,
    make,
    overwrite,
    read,
)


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


@counted
def get_token_penalty_multi_scores(*tensors):
    if REVISION == 5:
        history, logits, *reals, bad, bad_lens, prompt_lens, steps, least, eos = tensors
    elif REVISION == 4:
        history, prompts, prompt_lens, logits, *reals, bad, bad_lens, steps, least, eos = tensors
    else:
        history, prompts, prompt_lens, logits, *reals, bad, steps, least, eos = tensors
    rows, history, bad = np.float32(read(logits)), read(history), np.atleast_2d(read(bad))
    prompts = history if REVISION == 5 else read(prompts)
    prompt_lens, steps, least = map(column, (prompt_lens, steps, least))
    reals, eos = np.float32([column(each) for each in reals]), column(eos)
    bad_lens = column(bad_lens) if REVISION > 3 else None
    for i, row in enumerate(rows):
        generated = history[i, prompt_lens[i] if REVISION == 5 else 0 :]
        banned = bad[0] if REVISION == 3 else bad[i, : bad_lens[i]]  # S3 bans row 0's list in all
        prompt, is_held = prompts[i, : prompt_lens[i]], 0 <= steps[i] < least[i]
        penalize(row, prompt, generated, banned, eos, is_held, *reals[:, i])
    return overwrite(logits, rows)


@counted
def min_p_sampling(probs, min_p):
    rows = read(probs)
    floors = column(min_p, len(rows)) * rows.max(1)
    return make(np.where(rows >= floors[:, None], rows, 0), dtype_of(probs))


@counted
def top_k_renorm_probs(probs, top_k):
    rows = read(probs)
    for row, k in zip(rows, column(top_k)):
        if 0 < k < len(row):
            row[row < np.sort(row)[-k]] = 0  # ties stay
            row /= row.sum()
    return make(rows, "float32")


def draw(probs, top_p, seeds, keep):
    """`keep(sorted probabilities, the mass ahead of each, p)` gives their weights."""
    rows, ids = read(probs), []
    for row, p, seed in zip(rows, column(top_p), seeds):
        order = best_first(row)
        weights = keep(row[order], row[order].cumsum() - row[order], p)
        ids.append([np.random.default_rng(seed).choice(order, p=weights / weights.sum())])
    return make(ids, "int64")


@counted
def rejection_top_p_sampling(probs, top_p, top_k, seed):
    def with_ties(probs, ahead, p):
        return np.where(probs >= probs[ahead < p][-1], probs, 0)

    assert top_k is None, "the stand-in has only the order top_k_first"
    seeds = [None if seed == -1 else [seed, row] for row in range(len(probs))]
    return draw(probs, top_p, seeds, with_ties)
