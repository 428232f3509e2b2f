"""The swapped `SpeculativeSampler`: a server's steps with drafts, with and without the swap."""

import contextlib
from types import SimpleNamespace

import numpy as np
import pytest
from backend import EMULATED
from numpy.testing import assert_array_equal
from stand_ins import calls, imported

from paddle_fused import fastdeploy
from paddle_fused.testing import to_numpy, to_tensor

FALLBACKS = "SpeculativeSampler.forward_cuda"
STEPS = 40 if EMULATED else 200


@pytest.fixture
def modules():
    with imported() as modules:
        yield modules


def build_sampler(modules, strategy, entropy=False, method="MTP", **changes):
    config = {
        "method": modules.sampler.SpecMethod[method],
        "verify_strategy": modules.sampler.VerifyStrategy[strategy],
        "max_candidate_len": 5,
        "benchmark_mode": False,
        "enf_gen_phase_tag": False,
        "accept_policy": "normal",
    }
    return modules.sampler.SpeculativeSampler(
        SimpleNamespace(
            speculative_config=SimpleNamespace(**{**config, **changes}),
            model_config=SimpleNamespace(enable_entropy=entropy),
        )
    )


def best_drafts(modules, runner, slot, count):
    """What the model likes best before any penalty."""
    tokens = [runner.last[slot]]
    for position in runner["step_idx"][slot] + np.arange(count):
        tokens.append(to_numpy(modules.runner.model(tokens[-1:], [position])).argmax())
    return tokens[1:]


def decode(modules, strategy):
    rng, runner = np.random.default_rng(1), modules.runner.Runner()
    sampler, steps = build_sampler(modules, strategy), []
    for step in range(STEPS):
        for slot in np.flatnonzero(runner["stop_flags"])[:1]:
            request = modules.runner.Request(rng.integers(190, size=20).tolist(), 0.8, 1e-5, 1)
            request.max_dec_len, request.min_dec_lens = rng.integers(1, 30), rng.integers(9)
            request.seed = rng.choice([step, 2**63 - 40])
            if rng.random() < 0.5:
                request.repetition_penalties, request.presence_penalties = 1.5, 0.5
                request.bad_words = rng.integers(190, size=rng.integers(1, 30)).tolist()
            runner.admit(slot, request)
        batch, slots = runner.batch_size(), len(runner.last)
        drafts = [best_drafts(modules, runner, slot, rng.integers(4)) for slot in range(batch)]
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
        runner = modules.runner.Runner(draws)
        for slot in range(draws):
            runner.admit(slot, modules.runner.Request([5], 0.7, 0.6, seed=100 * slot))
        drafts = [best_drafts(modules, runner, 0, 1)] * draws
        with swap():
            emitted, _ = runner.speculative_step(build_sampler(modules, "TARGET_MATCH"), drafts)
        counts.append(np.stack([np.bincount(1 + emitted[:, j], minlength=201) for j in (0, 1)]))
    assert calls()[FALLBACKS] == 1 and (np.count_nonzero(counts[1], axis=1) > 1).all()
    assert (abs(counts[0] - counts[1]) <= 5 * np.sqrt(counts[0] + counts[1])).all()


@pytest.mark.parametrize(
    "config, step",
    [
        ({"accept_policy": "accept_all"}, {}),
        ({}, {"accept_all_drafts": True}),
        ({"enf_gen_phase_tag": True}, {}),
        ({"method": "NAIVE"}, {}),
        ({"entropy": True}, {}),
        ({}, {"changes": {"max_num_logprobs": 0}}),
    ],
)
def test_other_steps_fall_back_to_the_swapped_ops(modules, config, step):
    runner = modules.runner.Runner()
    runner.admit(0, modules.runner.Request([5], seed=3))
    with fastdeploy.install():
        runner.speculative_step(build_sampler(modules, "TARGET_MATCH", **config), [[9]], **step)
    assert calls() == {FALLBACKS: 1, "build_sampling_params": 1, "verify_draft_tokens": 1}
    assert runner["seed"][0] == 3 + 16


@pytest.mark.paddle_kernels
def test_seeds_that_we_could_only_advance_in_a_copy_are_left_to_upstream(modules):
    runner = modules.runner.Runner()
    runner.admit(0, modules.runner.Request([5]))
    seeds = to_tensor(np.zeros((6, 2)), "int64")[:, :1]
    with fastdeploy.install():
        runner.speculative_step(
            build_sampler(modules, "TARGET_MATCH"), [[9]], changes={"seed": seeds}
        )
    assert calls()[FALLBACKS] == 1


def test_a_batch_of_idle_slots_clears_the_buffers(modules):
    with fastdeploy.install():
        sampler = build_sampler(modules, "GREEDY")
        emitted, lengths = modules.runner.Runner().speculative_step(sampler, [[], []])
    assert (emitted == -1).all() and not lengths.any() and not calls()
