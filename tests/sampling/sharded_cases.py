"""Calls that must give on every rank of a group what they give on one card.

Each case takes the group, or None for one card, and returns arrays.
"""

import functools

import numpy as np
import paddle
from sampling_inputs import MIXES, filters, make_rows, pack_bits, random_edits, softmax

from paddle_fused import Penalties, Sampler, sample, verify
from paddle_fused.testing import to_numpy, to_tensor

KINDS = ["peaked", "flat", "tied", "mostly_masked", "rising"]
ALL_REPORTS = dict(num_logprobs=3, max_kept=5, return_entropy=True)

# Over 2, 3 and 4 ranks, shards of these are whole tiles, end inside a tile, or are of odd width.
WHOLE, RAGGED, ODD = 1536, 1104, 300


def own(group, logits, dtype="float32"):
    shard = logits if group is None else np.split(logits, group.nranks, axis=-1)[group.rank]
    return to_tensor(shard, dtype)


def as_tensors(value):
    if isinstance(value, dict):
        return {name: as_tensors(each) for name, each in value.items()}
    if isinstance(value, tuple):
        items = list(map(as_tensors, value))
        return Penalties(*items) if isinstance(value, Penalties) else tuple(items)
    return to_tensor(value, value.dtype.name) if isinstance(value, np.ndarray) else value


def read(result):
    return [to_numpy(field) for field in result if field is not None]


@functools.lru_cache(maxsize=4)  # ranks that are threads make them once
def rows_of(count, vocab, seed=0):
    return make_rows([KINDS[row % len(KINDS)] for row in range(count)], vocab, "bfloat16", seed)


def by_request(count):
    mixes = filters([MIXES[row % len(MIXES)] for row in range(count)])
    return dict(mixes, seed=np.arange(count) + 5, offset=np.arange(count) % 3)


def sampled(rows, vocab, dtype="float32", edited=False, **options):
    given = {**by_request(rows), **(random_edits(rows, vocab) if edited else {}), **options}

    def case(group):
        logits = own(group, rows_of(rows, vocab), dtype)
        return read(sample(logits, group=group, **as_tensors(given)))

    return case


def drafted(requests, vocab, packed):
    """Logits, drafts that are mostly their best tokens, and the options of the layout."""
    rng = np.random.default_rng(requests)
    logits = rows_of(3 * requests, vocab).reshape(requests, 3, vocab)
    drafts = logits[:, :2].argmax(axis=-1)
    drafts = np.where(rng.random(drafts.shape) < 0.8, drafts, rng.integers(-1, 3, drafts.shape))
    if not packed:
        return logits, drafts, {}
    counts = np.arange(3, requests + 3) % 4
    rows = np.vstack([*(each[:count] for each, count in zip(logits, counts)), logits[0, :1]])
    return rows, drafts, {"row_starts": np.cumsum([0, *counts])}


def verified(requests, vocab, packed=False, with_probs=False, **options):
    def case(group):
        logits, drafts, layout = drafted(requests, vocab, packed)
        given = {**by_request(requests), **random_edits(requests, vocab), **layout, **options}
        allowed = np.random.default_rng(1).random((logits.size // vocab, vocab)) < 0.95
        given.update(token_bitmask=pack_bits(allowed), stop_ids=drafts[0, 1:])
        if with_probs:
            noise = rows_of(2 * requests, vocab, 1).clip(-5).reshape(requests, 2, vocab)
            given["draft_probs"] = softmax(noise).astype("float32")
        drafts = to_tensor(drafts, "int64")
        return read(verify(own(group, logits), drafts, group=group, **as_tensors(given)))

    return case


def served(vocab, with_drafts, **reports):
    """A batch that grows from one row to past the ranks, while requests finish and are replaced."""

    def case(group):
        sampler, slots, results = Sampler(12, vocab - 7, 64, group), [], []
        for step in range(11):
            temperature, top_k, top_p, min_p = MIXES[step % len(MIXES)]
            request = dict(temperature=temperature, top_k=top_k, top_p=top_p, min_p=min_p)
            request.update(presence_penalty=step % 2, repetition_penalty=1 + step % 3, seed=step)
            request.update(logit_bias={vocab // 2: 3.0}, max_tokens=9 + step % 4)
            slots.insert(step // 2, sampler.add(range(0, vocab - 7, 5)[:30], **request))
            batch = [*slots, -1]
            if with_drafts:
                logits, drafts, layout = drafted(len(batch), vocab, packed=step % 2)
                more = as_tensors({"draft_ids": drafts, **layout})
            else:
                logits, more = rows_of(len(batch), vocab, step % 2), {}
            result = sampler.step(own(group, logits, "bfloat16"), batch, **more, **reports)
            results += read(result)
            for slot in np.compress(result.finished.tolist(), batch):
                sampler.remove(slot)
                slots.remove(slot)
        return results

    return case


def strided(group):
    shard = own(group, rows_of(9, RAGGED))
    every_other = paddle.as_strided(shard, [5, shard.shape[1]], [2 * shard.shape[1], 1])
    return read(sample(every_other, top_p=0.9, seed=3, offset=1, group=group))


SCALARS = dict(temperature=0.9, top_k=0, top_p=0.9, min_p=0.0, seed=7, offset=2)
CASES = {
    "whole tiles": sampled(13, WHOLE),
    "ragged tiles": sampled(13, RAGGED, "bfloat16"),
    "odd shards": sampled(13, ODD, "float16", edited=True, **ALL_REPORTS),
    "shards of a few tokens": sampled(9, 48, edited=True),
    "padding": sampled(9, RAGGED, vocab_size=RAGGED - 283, **ALL_REPORTS),
    "edits and raw reports": sampled(10, RAGGED, edited=True, **ALL_REPORTS),
    "processed reports": sampled(9, RAGGED, logprobs_mode="processed", **ALL_REPORTS),
    "filtered reports": sampled(9, RAGGED, logprobs_mode="filtered", **ALL_REPORTS),
    "narrow NumPy widths": sampled(9, RAGGED, num_logprobs=np.int8(100), max_kept=np.uint8(255)),
    "one seed": sampled(11, RAGGED, **SCALARS),
    "greedy": sampled(11, RAGGED, **dict(SCALARS, temperature=0.0)),
    "no filter": sampled(8, WHOLE, **dict(SCALARS, top_p=1.0)),
    "one row": sampled(1, RAGGED, edited=True, **ALL_REPORTS),
    "three rows": sampled(3, RAGGED, edited=True, **ALL_REPORTS),
    "three rows, one seed": sampled(3, RAGGED, **SCALARS, **ALL_REPORTS),
    "no rows": lambda group: read(sample(own(group, np.zeros([0, 48])), group=group, max_kept=2)),
    "drafts": verified(5, RAGGED, **ALL_REPORTS),
    "packed drafts": verified(9, RAGGED, packed=True, **ALL_REPORTS),
    "one request's drafts": verified(1, RAGGED, packed=True),
    "draft_probs": verified(5, RAGGED, with_probs=True),
    "packed draft_probs": verified(9, ODD, packed=True, with_probs=True, num_logprobs=0),
    "Sampler": served(RAGGED, with_drafts=False),
    "Sampler with drafts": served(RAGGED, with_drafts=True, **ALL_REPORTS),
}


def unseeded(group):
    """Each rank has another `paddle.seed`. The rows are alike, so only their draws differ."""
    paddle.seed(group.rank)
    sampler, drawn = Sampler(12, WHOLE, 8, group), []
    slots = [sampler.add([]) for _ in range(12)]
    for rows in 1, 3, 12:
        logits = own(group, np.zeros([rows, WHOLE]))
        minus_ones = to_tensor([-1] * rows, "int64")
        drawn += [
            sample(logits, group=group).token_ids,
            sample(logits, seed=minus_ones, offset=0, group=group).token_ids,
            sampler.step(logits, slots[:rows]).token_ids,
        ]
    return np.concatenate([to_numpy(tokens).ravel() for tokens in drawn])
