"""The swapped `SpeculativeSampler`: a server's steps with drafts, with and without the swap."""

import contextlib
import functools

import numpy as np
import pytest
from backend import EMULATED
from numpy.testing import assert_array_equal
from upstream.fastdeploys import RELEASE, calls, count_calls, imported
from upstream.runner import Request, Runner, config, model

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


def build_sampler(modules, strategy, entropy=False, method="MTP", **changes):
    speculative = {
        "method": modules.sampler.SpecMethod[method],
        "verify_strategy": modules.sampler.VerifyStrategy[strategy],
        "max_candidate_len": 5,
        "verify_window": 2,
        "num_speculative_tokens": 3,
        "benchmark_mode": False,
        "enf_gen_phase_tag": False,
        "accept_policy": "normal",
    }
    return modules.sampler.SpeculativeSampler(
        config({**speculative, **changes}, enable_entropy=entropy)
    )


def best_drafts(runner, slot, count):
    """What the model likes best before any penalty."""
    tokens = [runner.last[slot]]
    for position in runner["step_idx"][slot] + np.arange(count):
        tokens.append(to_numpy(model(tokens[-1:], [position])).argmax())
    return tokens[1:]


def decode(modules, strategy):
    rng, runner = np.random.default_rng(1), Runner(modules)
    sampler, steps = build_sampler(modules, strategy), []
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
        result = runner.speculative_step(sampler, drafts, state, reject_all_drafts=step % 9 == 0)
        steps.append([*result, runner["seed"].copy()])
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


def test_sampled_tokens_follow_the_same_distribution(modules):
    draws, counts = 300 if EMULATED else 2000, []
    for swap in contextlib.nullcontext, fastdeploy.install:
        runner = Runner(modules, draws)
        for slot in range(draws):
            runner.admit(slot, Request([5], 0.7, 0.6, seed=100 * slot))
        drafts = [best_drafts(runner, 0, 1)] * draws
        with swap():
            emitted, _ = runner.speculative_step(build_sampler(modules, "TARGET_MATCH"), drafts)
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
        ({"entropy": True}, {}),
    ],
)
def test_other_steps_fall_back_to_the_swapped_ops(modules, options, step):
    runner = one_request(modules)
    with fastdeploy.install():
        runner.speculative_step(build_sampler(modules, "TARGET_MATCH", **options), [[9]], **step)
    assert calls() == {FALLBACKS: 1, "build_sampling_params": 1, "verify_draft_tokens": 1}
    assert runner["seed"][0] == 3 + 16


class ReachedTheOriginal(Exception):
    pass


@pytest.mark.parametrize(
    "options, changes, spoil",
    [
        ({"enf_gen_phase_tag": True}, {}, None),
        ({"method": "NAIVE"}, {}, None),
        ({}, {"max_num_logprobs": 0}, None),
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
    def original(self, logits, metadata, max_model_len, shared, *_):
        assert (to_numpy(shared["accept_num"]) == 13).all() and metadata.seed.tolist()[0] == [3]
        raise ReachedTheOriginal

    def step(logits, metadata, max_model_len, shared, *rest):
        spoil and spoil(shared)
        build_sampler(modules, "TARGET_MATCH", **options)(logits, metadata, 96, shared, *rest)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(kind, "forward_cuda", original)
        with fastdeploy.install(), pytest.raises(ReachedTheOriginal):
            one_request(modules).speculative_step(step, [[9]], changes=changes)


@pytest.mark.paddle_kernels
def test_seeds_that_we_could_only_advance_in_a_copy_are_left_to_upstream(modules):
    seeds = to_tensor(np.zeros((6, 2)), "int64")[:, :1]
    with fastdeploy.install():
        sampler = build_sampler(modules, "TARGET_MATCH")
        one_request(modules).speculative_step(sampler, [[9]], changes={"seed": seeds})
    assert calls()[FALLBACKS] == 1


def test_a_batch_of_idle_slots_clears_the_buffers(modules):
    with fastdeploy.install():
        sampler = build_sampler(modules, "GREEDY")
        emitted, lengths = Runner(modules).speculative_step(sampler, [[], []])
    assert (emitted == -1).all() and not lengths.any() and not calls()
