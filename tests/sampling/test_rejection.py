"""Rejection sampling decides by bounds on a mass. These rows make that hard."""

import numpy as np
import pytest
from backend import EMULATED
from sampling_inputs import f32

import paddle_fused as pf
from paddle_fused.testing import round_to, to_numpy, to_tensor
from paddle_fused.testing import sampling as reference
from paddle_fused.testing._frequencies import assert_drawn_from
from paddle_fused.testing._sampling_calls import repeated_tensor

TILE = 128


def draws(place, logits, dtype="float32", **options):
    """`[1, n]` ids. A GPU draws the first few again one at a time, and so with a cluster."""
    batch, calls = (2000, 20) if place == "gpu" else (400, 2 if EMULATED else 20)
    rows, seeds = repeated_tensor(logits, batch, dtype), to_tensor(np.arange(batch), "int64")
    ids = np.concatenate(
        [to_numpy(pf.sample(rows, seed=seeds, offset=i, **options).token_ids) for i in range(calls)]
    )
    for seed in range(200 if place == "gpu" else 10):
        alone = pf.sample(rows[:1], seed=to_tensor([seed], "int64"), offset=0, **options)
        assert alone.token_ids.tolist() == [ids[seed]]
    return ids[None]


def scattered(values, filler, vocab, seed=0):
    """One row with these logits at random places."""
    rng = np.random.default_rng(seed)
    row = filler + 0.1 * rng.standard_normal(vocab)
    row[rng.choice(vocab, len(values), replace=False)] = values
    return row[None]


@pytest.mark.parametrize("past_the_edge", [0, 2.0**-20])
def test_a_limit_within_rounding_of_a_candidate_is_decided_exactly(place, past_the_edge):
    logits = scattered(np.zeros(32), -np.inf, 24 * TILE)
    ids = draws(place, logits, top_p=20 / 32 + past_the_edge)
    assert set(ids[0]) == set(np.flatnonzero(logits == 0)[: 20 + (past_the_edge > 0)])


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("vocab", [12 * TILE, 12 * TILE - 2, 12 * TILE - 37])
def test_the_nucleus_ends_among_tokens_that_share_their_tiles(place, vocab, dtype):
    """The summaries cannot tell which of a tile's likely tokens a cut keeps."""
    logits = round_to(scattered(np.linspace(0, -0.5, 40), -7, vocab), dtype)
    ids = draws(place, logits, dtype, top_p=0.7)
    assert_drawn_from(ids, reference.sampling_probs(logits, top_p=0.7))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("likely", [600, 3000])
def test_a_pass_over_hundreds_of_tiles_stops_on_the_right_side(place, likely, dtype):
    logits = round_to(scattered(np.linspace(0, -2, likely), -8, 700 * TILE + 2), dtype)
    ids = draws(place, logits, dtype, top_p=0.8)
    assert_drawn_from(ids, reference.sampling_probs(logits, top_p=0.8))


@pytest.mark.parametrize("mode", ["non-truncated", "truncated"])
@pytest.mark.parametrize("top_p", [0.75, 1.0])
@pytest.mark.parametrize("filler", [-9, -5.5])
def test_a_large_top_k_sets_the_limit_of_top_p(place, filler, top_p, mode):
    """Top-k drops little of the row, or so much that many candidates lie between the bounds."""
    values = np.r_[np.linspace(0, -1, 24), np.linspace(-3.5, -4, 186)]
    logits = f32(scattered(values, filler, 24 * TILE)).astype(np.float64)
    options = dict(top_k=210, top_p=top_p, top_p_mode=mode)
    assert_drawn_from(draws(place, logits, **options), reference.sampling_probs(logits, **options))


def test_rows_without_a_filter_draw_what_a_neutral_filter_draws():
    rng = np.random.default_rng(0)
    logits = 3 * rng.standard_normal((11, 40 * TILE + 3))
    logits[2], logits[3, ::2], logits[4, 77] = -np.inf, np.nan, np.inf
    options = dict(
        temperature=to_tensor(np.resize([1, 0.5, 1, 2, 1, 0, 1e-3], 11)),
        seed=to_tensor(np.arange(11), "int64"),
    )
    for offset in range(4):
        plain, neutral = (
            pf.sample(to_tensor(logits), top_p=top_p, offset=offset, **options)
            for top_p in (1.0, to_tensor(np.ones(11)))
        )
        assert plain.token_ids.tolist() == neutral.token_ids.tolist()
        assert plain.valid.tolist() == neutral.valid.tolist() == (np.arange(11) != 2).tolist()
