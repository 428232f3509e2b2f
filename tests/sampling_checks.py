"""Inputs and checks that the sampling tests share."""

import functools
from pathlib import Path

import numpy as np
import paddle
from scipy import stats

import paddle_fused
from paddle_fused import Penalties
from paddle_fused._library import library
from paddle_fused.testing import round_to, to_numpy, to_tensor
from paddle_fused.testing import sampling as reference

EMULATED = library.kernels.startswith("emulator")
DTYPES = ["float32", "float16", "bfloat16"]
MODES = ["non-truncated", "truncated"]
DRAWS = 200 if EMULATED else 4000

# Rows get 512, 256 or 128 threads, at up to 2, up to 4 or more rows for each SM.
BATCHES = [1, 4, 5, 9] if EMULATED else [1, 8, 257, 300, 600]

# The relative error allowed in a float32 limit: a few roundings, and a sum of fast exponentials.
SLACK = 2e-6

# exp(x) inherits three roundings of x, each up to 87 * 2^-24 before the result underflows.
PROB_RTOL = 2e-5


def f32(values):
    return np.array(values, np.float32)


def log(probs):
    with np.errstate(divide="ignore"):
        return np.log(np.array(probs, np.float64))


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


def softmax(logits):
    weights = np.exp(logits - logits.max(axis=-1, keepdims=True))
    return weights / weights.sum(axis=-1, keepdims=True)


@functools.cache
def real_logits():
    """`[24, 49152]` bfloat16 logits of a small language model."""
    bits = np.load(Path(__file__).parents[1] / "benchmarks" / "real_logits.npz")["bfloat16_bits"]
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


def map_arrays(function, value):
    """Applies `function` to each array in options, and leaves scalars alone."""
    if isinstance(value, dict):
        return {name: map_arrays(function, item) for name, item in value.items()}
    if isinstance(value, tuple):
        items = [map_arrays(function, item) for item in value]
        return Penalties(*items) if isinstance(value, Penalties) else tuple(items)
    return function(np.asarray(value)) if isinstance(value, (list, np.ndarray)) else value


def on_device(value):
    return map_arrays(
        lambda a: to_tensor(a, "float32" if a.dtype.kind == "f" else a.dtype.name), value
    )


def repeat_rows(value, count):
    return map_arrays(lambda array: np.repeat(array, count, axis=0), value)


def repeated_tensor(rows, count, dtype="float32"):
    return paddle.to_tensor(np.repeat(to_tensor(rows, dtype).numpy(), count, axis=0))


def sample(logits, dtype="float32", **options):
    """`paddle_fused.sample` from NumPy to NumPy."""
    result = paddle_fused.sample(to_tensor(logits, dtype), **on_device(options))
    return paddle_fused.Sampled(*(None if part is None else to_numpy(part) for part in result))


def sampling_probs(logits, dtype="float32", **options):
    return to_numpy(paddle_fused.sampling_probs(to_tensor(logits, dtype), **on_device(options)))


def draw(logits, count=DRAWS, dtype="float32", seed=1, **options):
    """`[B, count]` independent tokens."""
    options = on_device(repeat_rows(options, count))
    result = paddle_fused.sample(repeated_tensor(logits, count, dtype), seed=seed, **options)
    return to_numpy(result.token_ids).reshape(len(logits), count)


def supports(ids):
    return [set(row.tolist()) for row in ids]


def nudged(options, sign):
    """The options with top-p and min-p a rounding error wider (+1) or narrower (-1)."""
    top_p, min_p = (np.asarray(options.get(*pair), float) for pair in [("top_p", 1), ("min_p", 0)])
    top_p = np.where(top_p < 1, top_p * (1 + sign * SLACK), 1)
    return {**options, "top_p": top_p, "min_p": np.minimum(min_p * (1 - sign * SLACK), 1)}


def assert_between(got, one, other):
    """Only a token on which the two references disagree has any freedom."""
    low, high = np.minimum(one, other), np.maximum(one, other)
    assert not got[high == 0].any(), f"kept {np.argwhere((got != 0) & (high == 0))[:5].tolist()}"
    underflow = 2e-38
    np.testing.assert_allclose(got, np.clip(got, low, high), PROB_RTOL, underflow, equal_nan=False)


def check_probs(logits, dtype="float32", **options):
    """Checks `sampling_probs` against the reference, and that `sample` draws from its support."""
    narrow, wide = (reference.sampling_probs(logits, **nudged(options, sign)) for sign in (-1, 1))
    assert_between(sampling_probs(logits, dtype, **options), narrow, wide)
    result = sample(logits, dtype, seed=2, **options)
    np.testing.assert_array_equal(result.valid, wide.any(axis=1))
    drawn = wide[np.arange(len(wide)), result.token_ids]
    assert np.where(result.valid, drawn > 0, result.token_ids == 0).all(), result.token_ids


def chi_square(observed, expected):
    """The p-value, after pooling neighbours until each bin expects 10 draws and 2% of them all."""
    least, edges, running = max(10, expected.sum() / 50), [0], np.cumsum(expected)
    while True:
        end = np.searchsorted(running, (running[edges[-1] - 1] if edges[-1] else 0) + least)
        if end >= len(running) or running[-1] - running[end] < 10:
            break
        edges.append(end + 1)
    observed, expected = np.add.reduceat(observed, edges), np.add.reduceat(expected, edges)
    return stats.chi2.sf(((observed - expected) ** 2 / expected).sum(), max(len(edges) - 1, 1))


def assert_drawn_from(ids, probs):
    """Each row of `ids` has the support and the frequencies of its row of `probs`.

    The suite makes a few thousand such tests, so a chance of 1e-7 each keeps it from false alarms.
    """
    for row, (tokens, row_probs) in enumerate(zip(ids, probs)):
        assert 0 <= tokens.min() and tokens.max() < len(row_probs), f"row {row}"
        counts, expected = np.bincount(tokens, minlength=len(row_probs)), row_probs * len(tokens)
        assert not counts[expected == 0].any(), f"row {row} drew {tokens[expected[tokens] == 0]}"
        assert counts[expected > 20].all(), f"row {row} never drew a likely token"

        # Pooling by id shows a bias between tiles, and pooling by rank one towards the head.
        by_id = np.flatnonzero(expected)
        for order in (by_id, by_id[np.argsort(-expected[by_id], kind="stable")]):
            assert chi_square(counts[order], expected[order]) > 1e-7, f"row {row}"


def check_draws(logits, count=DRAWS, dtype="float32", **options):
    assert_drawn_from(
        draw(logits, count, dtype, **options), reference.sampling_probs(logits, **options)
    )


def make_probs(kinds, vocab, dtype="float32"):
    return round_to(softmax(make_rows(kinds, vocab)), dtype)


def draw_ids(function, probs, *arguments, count=DRAWS, dtype="float32", **options):
    """`[B, count]` independent ids from a sampler of probabilities that returns `(values, ids)`."""
    arguments, options = on_device(repeat_rows((arguments, options), count))
    ids = function(repeated_tensor(probs, count, dtype), *arguments, **{"seed": 1, **options})[1]
    return to_numpy(ids).reshape(len(probs), count)


def normalized(weights):
    return np.divide(weights, np.sum(weights, axis=-1, keepdims=True))


def assert_logprobs_close(got, expected):
    """The shifted logit is rounded up to six times, and the log of a sum inherits its SLACK."""
    np.testing.assert_allclose(got, expected, 6 * 2.0**-24, SLACK, equal_nan=False)
