"""`verify` is lossless, and accepts as often as theory says."""

import numpy as np
import pytest
from backend import EMULATED
from sampling_inputs import log, make_rows, normalized, softmax

from paddle_fused import Penalties
from paddle_fused.testing import sampling as reference
from paddle_fused.testing._frequencies import assert_drawn_from, assert_rates
from paddle_fused.testing._sampling_calls import sample, verify

# Off the emulator, a share is told from one that differs by 0.005.
COUNT = 300 if EMULATED else 500_000
P, Q = [0.1, 0.6, 0.3], [0.6, 0.3, 0.1]


def for_all(values, count=COUNT):
    return np.broadcast_to(values, (count, *np.shape(values)))


def drafts_from(probs, count=COUNT):
    return np.random.default_rng(0).choice(len(probs), (count, 1), p=normalized(probs))


def assert_shares(values, shares):
    assert_drawn_from(np.asarray(values, int)[None], [shares], "verify")


def assert_first_token(result, shares, accepted):
    assert result.valid.all()
    assert_shares(result.token_ids[:, 0], shares)
    assert_shares(result.lengths - 1, [1 - accepted, accepted])


def one_draft(drafts, target=P, probs=Q, seed=1, **options):
    draft_probs = None if probs is None else for_all(np.array([probs], float))
    drafts = np.broadcast_to(drafts, (COUNT, 1))
    return verify(for_all(log([target] * 2)), drafts, draft_probs=draft_probs, seed=seed, **options)


@pytest.mark.parametrize("seed", [1, None, np.arange(COUNT)], ids=["one", "none", "each"])
def test_drafts_from_q_give_p_and_half_are_accepted(seed):
    assert_first_token(one_draft(drafts_from(Q), seed=seed), P, 0.5)


def test_a_fixed_draft_is_accepted_as_often_as_it_is_drawn():
    assert_first_token(one_draft(0, probs=None), P, 0.1)


@pytest.mark.parametrize("seed", [1, np.arange(COUNT)], ids=["one", "each"])
def test_the_drafter_may_use_the_same_seed_and_offset(seed):
    drafts = sample(for_all(log(Q)), seed=seed, offset=5).token_ids[:, None]
    assert_first_token(one_draft(drafts, seed=seed, offset=5), P, 0.5)


def test_a_filtered_draft_is_never_accepted():
    assert_first_token(one_draft(0, probs=None, top_k=2), [0, 2 / 3, 1 / 3], 0)
    assert_first_token(one_draft(2, probs=None, top_k=2), [0, 2 / 3, 1 / 3], 1 / 3)
    assert_first_token(one_draft(0, top_k=2), [0, 11 / 18, 7 / 18], 0)
    assert_first_token(one_draft(0, probs=[1e-30, 0.5, 0.5], top_k=2), [0, 1, 0], 0)


@pytest.mark.parametrize(
    "probs", [[np.nan] * 3, [0, 0.25, 0.75], [0.5, np.nan, -1], [1, 1, 1], [np.inf] * 3]
)
def test_an_empty_residual_gives_p(probs):
    assert_first_token(one_draft(0, [0, 0.25, 0.75], probs), [0, 0.25, 0.75], 0)


@pytest.mark.parametrize("draft, accepted", [(1, 0.6), (3, 0), (-1, 0)])
def test_a_draft_that_q_cannot_give_is_verified_as_if_there_were_no_q(draft, accepted):
    assert_first_token(one_draft(draft, probs=[0.9, 0, 0.1]), P, accepted)


def test_a_stale_draft_at_the_last_row_is_not_judged():
    result = verify(
        for_all(log(P)),
        for_all([1]),
        row_starts=np.arange(COUNT + 1),
        draft_probs=for_all([Q]),
        seed=1,
    )
    assert_first_token(result, P, 0)


@pytest.mark.parametrize("with_probs", [False, True])
def test_two_emitted_tokens_have_the_joint_distribution_of_plain_decoding(with_probs):
    """A Markov chain with a penalty. A refusal leaves the second token to a new step."""
    rng = np.random.default_rng(0)
    model, drafter = (rng.dirichlet([2] * 3, 4) for _ in range(2))  # state 3 is the start
    frequency = 0.7

    def step(last, offset):
        first = sample(log(drafter[last]), seed=1, offset=offset).token_ids
        second = sample(log(drafter[first]), seed=1, offset=offset + 1).token_ids
        states = np.stack([last, first, second], axis=1)
        return verify(
            log(model[states]),
            states[:, 1:],
            draft_probs=drafter[states[:, :2]] if with_probs else None,
            penalties=Penalties(states[:, :1], 0, frequency=frequency),
            seed=1,
            offset=offset,
        ).token_ids

    ids = step(np.full(COUNT, 3), 0)
    seconds = np.where(ids[:, 1] >= 0, ids[:, 1], step(ids[:, 0], 1)[:, 0])
    joint = model[3][:, None] * normalized(model[:3] * np.exp(-frequency * np.eye(3)))
    assert 0.3 < np.mean(ids[:, 1] >= 0) < 0.95
    assert_shares(3 * ids[:, 0] + seconds, joint.ravel())


@pytest.mark.parametrize("with_probs", [False, True])
def test_lengths_are_geometric(with_probs):
    """A draft passes with chance sum(min(p, q)), or sum(p * q) if q is not given."""
    drafts = np.random.default_rng(0).choice(3, (COUNT, 3), p=Q)
    probs, rate = (for_all([Q] * 3), 0.5) if with_probs else (None, np.dot(P, Q))
    result = verify(for_all(log([P] * 4)), drafts, draft_probs=probs, seed=1)
    assert_shares(result.lengths - 1, [*(1 - rate) * rate ** np.arange(3), rate**3])
    assert_rates(result.token_ids[None, result.lengths == 4, 3], np.array([P]))


FILTERS = {
    "none": {},
    "top_p": dict(top_p=0.8),
    "truncated": dict(top_p=0.6, top_p_mode="truncated"),
    "small_nucleus": dict(top_p=0.2, temperature=2.0),
    "top_k": dict(top_k=5, top_p=0.8, top_p_mode="truncated"),
    "large_top_k": dict(top_k=300, temperature=3.0),
    "min_p": dict(min_p=0.05, top_p=0.7, absolute_top_p=True),
}


@pytest.mark.parametrize("name", FILTERS)
@pytest.mark.parametrize("kind", ["peaked", "flat", "tied"])
def test_the_acceptance_rate_is_the_overlap_of_q_and_the_filtered_p(kind, name):
    count, logits = 100 if EMULATED else 30_000, make_rows([kind], 397)
    probs = softmax(logits + np.cos(np.arange(397))).astype(np.float32)
    [target] = reference.sampling_probs(logits, **FILTERS[name])
    result = verify(
        for_all(logits[[0, 0]], count),
        drafts_from(probs[0].astype(float), count),
        draft_probs=for_all(probs, count),
        seed=2,
        **FILTERS[name],
    )
    assert_first_token(result, target, np.minimum(target, probs[0]).sum())
    if (result.lengths == 2).any():
        assert_rates(result.token_ids[None, result.lengths == 2, 1], target[None])


@pytest.mark.parametrize("uncovered", [2, 16, 512])
def test_a_redraw_from_a_long_tail_follows_the_residual(uncovered):
    """The GPU bounds light tiles by p. The more of them q covers, the more picks it refuses."""
    count, tokens = 200 if EMULATED else 30_000, np.arange(4096)
    weights = np.where(tokens == 0, 4096.0, 1 + np.cos(tokens) / 4)
    weights[1] = 0
    [target] = reference.sampling_probs(log([weights]), top_p=0.97)
    probs = np.where(tokens % uncovered == 1, 0.25, 1.01) * target
    probs[:2] = target[0] - 0.3 / uncovered**1.2, 0.01
    residual = normalized(np.maximum(target - probs, 0))
    ids = verify(
        for_all(log([weights] * 2), count),
        for_all([1], count),
        draft_probs=for_all([probs], count),
        top_p=0.97,
        seed=3,
    ).token_ids[:, 0]
    assert 0.2 < residual[0] < 0.8
    assert_shares(ids, residual)
    assert_shares(ids == 0, [1 - residual[0], residual[0]])
