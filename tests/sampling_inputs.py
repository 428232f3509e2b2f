"""Rows and options for the sampling tests."""

import functools
from pathlib import Path

import numpy as np
from backend import EMULATED

from paddle_fused import Penalties
from paddle_fused.testing import round_to

MODES = ["non-truncated", "truncated"]

# A row gets a cluster or one block, of 512, 256 or 128 threads.
BATCHES = [1, 2, 4, 5, 9] if EMULATED else [1, 8, 100, 257, 300, 600]


def f32(values):
    return np.array(values, np.float32)


def log(probs):
    with np.errstate(divide="ignore"):
        return np.log(np.array(probs, np.float64))


def normalized(weights):
    return np.divide(weights, np.sum(weights, axis=-1, keepdims=True))


def softmax(logits):
    weights = np.exp(logits - logits.max(axis=-1, keepdims=True))
    return weights / weights.sum(axis=-1, keepdims=True)


FALLING = log([0.4, 0.3, 0.2, 0.1])

# temperature, top_k, top_p, min_p
MIXES = [
    (1, 0, 1, 0),
    (0, 0, 0.9, 0),
    (0.7, 0, 0.83, 0),
    (1, 7, 1, 0),
    (1.5, 0, 1, 0.11),
    (0.8, 50, 0.67, 0),
    (2, 0, 0.991, 0),
    (1, 0, 0.0313, 0),
    (1.2, 300, 0.913, 0.02),
]


def filters(mixes):
    temperature, top_k, top_p, min_p = zip(*mixes)
    return dict(
        temperature=f32(temperature), top_k=np.array(top_k), top_p=f32(top_p), min_p=f32(min_p)
    )


@functools.cache
def real_logits(file="real_logits.npz"):
    """bfloat16 logits of a small language model. The default is `[24, 49152]`."""
    bits = np.load(Path(__file__).parents[1] / "benchmarks" / file)["bfloat16_bits"]
    return (bits.astype(np.uint32) << 16).view(np.float32).astype(np.float64)


ROWS = {
    "peaked": lambda rng, n: 4 * rng.standard_normal(n),
    "flat": lambda rng, n: 0.3 * rng.standard_normal(n),
    "tied": lambda rng, n: rng.integers(-2, 2, n),
    "equal": lambda rng, n: np.full(n, 1.5),
    # The best tokens share a few tiles, so tile maxima say little about the k-th.
    "rising": lambda rng, n: np.linspace(-6, 2, n),
    "mostly_masked": lambda rng, n: np.where(rng.random(n) < 0.95, -np.inf, rng.standard_normal(n)),
    # Neighbouring floats, far from an outlier, take several histogram passes to tell apart.
    "crowded": lambda rng, n: np.r_[-60, 1 + rng.permutation(n - 1) * 2.0**-23],
}


def make_rows(kinds, vocab, dtype="float32", seed=0):
    rng = np.random.default_rng(seed)
    return round_to([ROWS[kind](rng, vocab) for kind in kinds], dtype)


def make_probs(kinds, vocab, dtype="float32"):
    return round_to(softmax(make_rows(kinds, vocab)), dtype)


def pack_bits(allowed):
    """xgrammar's int32 words for a boolean `[N, V]`."""
    padded = np.pad(allowed, [(0, 0), (0, -np.shape(allowed)[1] % 32)])
    return np.packbits(padded, axis=1, bitorder="little").view(np.int32)


def random_edits(rows, vocab, length=40, seed=0, id_dtype=np.int64):
    """Every option that changes scores. Its values are dyadic, so float32 keeps ties and order."""
    rng = np.random.default_rng(seed)
    pool = np.r_[-1, -1, 0, vocab - 1, vocab, rng.integers(0, vocab, length // 2)].astype(id_dtype)

    def ids(width):
        return rng.choice(pool, (rows, width))

    def numbers(*choices):
        return rng.choice(f32(choices), rows)

    penalties = Penalties(
        ids(length),
        rng.integers(0, length + 1, rows).astype(id_dtype),
        numbers(0.5, 1, 2),
        numbers(-0.25, 0, 0.5),
        numbers(-1, 0, 0.75),
        rng.integers(0, length, rows).astype(id_dtype),
        ids(2),
    )
    return {
        "penalties": penalties,
        "logit_bias": (ids(12), f32(rng.integers(-8, 16, (rows, 12)) / 4)),
        "banned_ids": ids(3),
        "token_bitmask": pack_bits(rng.random((rows, vocab)) < 0.8),
    }
