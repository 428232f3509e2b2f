"""The swapped `SpeculativeSampler`: a server's steps with drafts, with and without the swap."""

import contextlib
import functools

import numpy as np
import paddle
import pytest
from backend import EMULATED
from numpy.testing import assert_allclose, assert_array_equal
from upstream.fastdeploys import RELEASE, calls, count_calls, imported
from upstream.runner import (
    Request,
    Runner,
    best_drafts,
    speculative_sampler,
    topk_with_lower_ids_first,
)

from paddle_fused import fastdeploy
from paddle_fused.testing import to_numpy, to_tensor

pytestmark = [
    pytest.mark.fastdeploy,
    pytest.mark.skipif(not RELEASE.verifies_by_strategy, reason="the step stays theirs"),
]

FALLBACKS = "SpeculativeSampler.forward_cuda"
STEPS = 40 if EMULATED else 200


@pytest.fixture
def modules():
    with imported() as modules, pytest.MonkeyPatch.context() as patch:
        count_calls(patch, modules.sampler.SpeculativeSampler, "forward_cuda")
        yield modules


def decode(modules, strategy, **changes):
    rng, runner = np.random.default_rng(1), Runner(modules)
    sampler, steps = speculative_sampler(modules, strategy), []
    for step in range(STEPS):
        for slot in np.flatnonzero(runner["stop_flags"])[:1]:
            request = Request(rng.integers(190, size=20).tolist(), 0.8, 1e-5, 1)
            request.max_dec_len, request.min_dec_lens = rng.integers(1, 30), rng.integers(9)
            request.seed = rng.choice([step, 2**63 - 40])
            if rng.random() < 0.5:
                request.repetition_penalties, request.presence_penalties = 1.5, 0.5
                request.bad_words = rng.integers(190, size=rng.integers(1, 30)).tolist()
            runner.admit(slot, request)
        batch, slots = runner.batch_size(), len(runner.last)
        drafts = [best_drafts(runner, slot, rng.integers(4)) for slot in range(batch)]
        state = {
            "is_block_step": rng.random(slots) < 0.1,
            "seq_lens_encoder": 9 * (rng.random(slots) < 0.1),
            "reasoning_status": rng.choice([0, 0, 0, 0, 1, 2], slots),
        }
        rejects = step % 9 == 0
        result = runner.speculative_step(sampler, drafts, state, changes, reject_all_drafts=rejects)
        steps.append([*result, runner["seed"].copy()])
        if table := runner.output.logprobs_tensors:
            starts = to_numpy(runner.output.cu_batch_token_offset)[: batch + 1]
            steps[-1] += [starts, *(to_numpy(part)[: starts[-1]] for part in table)]
    return steps


@pytest.mark.parametrize("strategy", ["GREEDY", "TARGET_MATCH", "TOPP"])
def test_the_same_tokens_counts_and_seeds(modules, strategy):
    expected = decode(modules, strategy)
    calls().clear()
    with fastdeploy.install():
        got = decode(modules, strategy)
    assert calls() == (
        {FALLBACKS: STEPS, "verify_draft_tokens": STEPS} if strategy == "TOPP" else {}
    )
    assert {length for _, lengths, _ in got for length in lengths} == {0, 1, 2, 3, 4}
    for ours, theirs in zip(got, expected):
        for one, other in zip(ours, theirs):
            assert_array_equal(one, other)


@pytest.mark.parametrize("strategy", ["GREEDY", "TARGET_MATCH"])
@pytest.mark.parametrize("count", [0, 3])
def test_the_same_logprobs_of_the_emitted_tokens(modules, monkeypatch, strategy, count):
    monkeypatch.setattr(paddle, "topk", topk_with_lower_ids_first)
    expected = decode(modules, strategy, max_num_logprobs=count)
    calls().clear()
    with fastdeploy.install():
        got = decode(modules, strategy, max_num_logprobs=count)
    assert not calls()
    for (*ours, values, ranks), (*theirs, their_values, their_ranks) in zip(got, expected):
        for one, other in zip(ours, theirs):
            assert_array_equal(one, other)
        is_held = values[:, 0] < -64  # a forced end; on the CPU, Paddle's log-softmax stops there
        assert_allclose(values.clip(-60), their_values.clip(-60), rtol=1e-5, atol=1e-5)
        assert_array_equal(ranks[~is_held], their_ranks[~is_held])


def test_sampled_tokens_follow_the_same_distribution(modules):
    draws, counts = 300 if EMULATED else 2000, []
    for swap in contextlib.nullcontext, fastdeploy.install:
        runner = Runner(modules, draws)
        for slot in range(draws):
            runner.admit(slot, Request([5], 0.7, 0.6, seed=100 * slot))
        drafts = [best_drafts(runner, 0, 1)] * draws
        with swap():
            emitted, _ = runner.speculative_step(
                speculative_sampler(modules, "TARGET_MATCH"), drafts
            )
        counts.append(np.stack([np.bincount(1 + emitted[:, j], minlength=201) for j in (0, 1)]))
    assert calls()[FALLBACKS] == 1 and (np.count_nonzero(counts[1], axis=1) > 1).all()
    assert (abs(counts[0] - counts[1]) <= 5 * np.sqrt(counts[0] + counts[1])).all()


def one_request(modules):
    runner = Runner(modules)
    runner.admit(0, Request([5], top_p=0.5, seed=3))
    return runner


@pytest.mark.parametrize(
    "options, step",
    [
        ({"accept_policy": "accept_all"}, {}),
        ({}, {"accept_all_drafts": True}),
    ],
)
def test_other_steps_fall_back_to_the_swapped_ops(modules, options, step):
    runner = one_request(modules)
    with fastdeploy.install():
        runner.speculative_step(
            speculative_sampler(modules, "TARGET_MATCH", **options), [[9]], **step
        )
    assert calls() == {FALLBACKS: 1, "build_sampling_params": 1, "verify_draft_tokens": 1}
    assert runner["seed"][0] == 3 + 16


class ReachedTheOriginal(Exception):
    pass


@pytest.mark.parametrize(
    "options, changes, spoil",
    [
        ({"enf_gen_phase_tag": True}, {}, None),
        ({"method": "NAIVE"}, {}, None),
        ({}, {"max_num_logprobs": 0, "temp_scaled_logprobs_flag": True}, None),
        ({}, {"token_ids_all": None}, None),
        ({}, {}, lambda shared: shared.update(seq_lens_this_time=to_tensor(2, "int32"))),
        ({}, {}, lambda shared: shared.pop("reasoning_status")),
    ],
)
def test_a_step_that_we_cannot_serve_reaches_the_original_untouched(
    modules, options, changes, spoil
):
    kind = modules.sampler.SpeculativeSampler

    @functools.wraps(kind.forward_cuda)
    def original(self, logits, metadata, max_model_len, shared, *_, **__):
        assert (to_numpy(shared["accept_num"]) == 13).all() and metadata.seed.tolist()[0] == [3]
        raise ReachedTheOriginal

    def step(logits, metadata, max_model_len, shared, *rest, **_):
        spoil and spoil(shared)
        speculative_sampler(modules, "TARGET_MATCH", **options)(logits, metadata, 96, shared, *rest)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(kind, "forward_cuda", original)
        with fastdeploy.install(), pytest.raises(ReachedTheOriginal):
            one_request(modules).speculative_step(step, [[9]], changes=changes)


@pytest.mark.paddle_kernels
def test_seeds_that_we_could_only_advance_in_a_copy_are_left_to_upstream(modules):
    seeds = to_tensor(np.zeros((6, 2)), "int64")[:, :1]
    with fastdeploy.install():
        sampler = speculative_sampler(modules, "TARGET_MATCH")
        one_request(modules).speculative_step(sampler, [[9]], changes={"seed": seeds})
    assert calls()[FALLBACKS] == 1


def test_a_batch_of_idle_slots_clears_the_buffers(modules):
    with fastdeploy.install():
        sampler = speculative_sampler(modules, "GREEDY")
        emitted, lengths = Runner(modules).speculative_step(sampler, [[], []])
    assert (emitted == -1).all() and not lengths.any() and not calls()
