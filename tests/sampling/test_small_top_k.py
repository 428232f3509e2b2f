"""A small k has a short way through the GPU kernels, which some rows do not suit."""

import numpy as np
import pytest
from sampling_inputs import f32

from paddle_fused import fastdeploy
from paddle_fused.testing import to_numpy, to_tensor
from paddle_fused.testing._sampling_asserts import check_draws, check_logprobs, check_probs
from paddle_fused.testing._sampling_calls import sample

TILE, TILES = 128, 100


def rows():
    noise = np.random.default_rng(0).standard_normal(TILES * TILE)
    token = np.arange(len(noise))
    return f32(
        [
            noise,
            noise * 0,
            np.where(token % TILE < 3, 9, noise),  # the first of the tied tiles is not enough
            np.where(token < 3 * TILE, noise + 9, noise),  # too many tokens reach the lower bound
            np.where(token % 500 == 7, noise, -np.inf),  # fewer tokens than k
        ]
    )


@pytest.mark.parametrize("k", [2, 3, 4, 31, 64, 65])
def test_the_kept_set_and_the_best_tokens(k):
    check_probs(rows(), top_k=k)
    check_logprobs(rows(), "raw", k)


def test_frequencies():
    check_draws(rows(), 200, top_k=40, top_p=0.81)


@pytest.mark.parametrize("k", [2, 50, 64])
def test_the_long_way_draws_the_same_tokens(k):
    logits = np.repeat(rows(), 8, axis=0)
    short, long = (
        sample(logits, top_k=k, top_p=0.9, min_p=min_p, seed=5).token_ids for min_p in (0, 1e-30)
    )
    assert short.tolist() == long.tolist()


def test_probabilities_keep_every_tie_with_the_kth():
    probs = np.full((1, TILES * TILE), 1e-6, np.float32)
    probs[0, 5::TILE] = 0.005
    probs[0, 900] = 0.4
    x, ps = to_tensor(np.repeat(probs, 100, axis=0)), to_tensor([1.0] * 100)
    ids = to_numpy(
        fastdeploy.top_k_top_p_sampling(x, ps, to_tensor([3] * 100, "int64"), [3], seed=1)[1]
    )
    assert (probs[0, ids] >= 0.004).all()
    assert ids.max() > TILES * TILE / 2
