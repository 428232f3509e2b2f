"""The swapped steps give from each rank's shard of the logits what they give from all of them."""

import numpy as np
import paddle
import pytest
from op_table import assert_same
from ranks import run_threads
from upstream.fastdeploys import RELEASE, imported
from upstream.originals.arrays import read
from upstream.runner import (
    REAL_VOCAB,
    Request,
    Runner,
    best_drafts,
    plain_sampler,
    speculative_sampler,
)

from paddle_fused import fastdeploy
from paddle_fused.fastdeploy.swap.head_logits import HeadLogits
from paddle_fused.fastdeploy.swap.table import parts_named
from paddle_fused.testing import to_tensor

pytestmark = pytest.mark.fastdeploy


def on_shards(sampler, group):
    def step(logits, *arguments, **named):
        rows = np.nan_to_num(read(logits), neginf=50)  # the padding would win
        shard = rows if group is None else np.split(rows, group.nranks, axis=1)[group.rank]
        logits = HeadLogits(to_tensor(shard), REAL_VOCAB, group)
        return sampler(logits, *arguments, **named)

    return step


def busy_runner(modules, count, **options):
    runner = Runner(modules, slots=count + 1)
    for slot in range(count):
        request = Request([5, slot], 0.8, 0.9, presence_penalties=0.5, seed=slot, **options)
        runner.admit(slot, request)
    return runner


def arrays_of(output):
    masks = getattr(output, "sampling_mask", None) or ()
    parts = [output.sampled_token_ids, *(output.logprobs_tensors or ()), *masks]
    return [read(part) if isinstance(part, paddle.Tensor) else np.array(part) for part in parts]


def assert_like_one_card(work):
    expected = work(None)
    for results in run_threads(2, work):
        assert_same(results, expected)


@pytest.mark.parametrize("count", [3, 11])
@pytest.mark.parametrize(
    "extra",
    [
        "nothing",
        "logprobs",
        *(
            pytest.param(name, marks=pytest.mark.paddle_kernels)
            for name in ("scaled logprobs", "grammar", "fallback")
        ),
    ],
)
def test_a_step(count, extra):
    def work(group):
        sampler = plain_sampler(modules)
        runner = busy_runner(modules, count, temp_scaled_logprobs=extra == "scaled logprobs")
        if extra == "grammar":
            sampler.guided_decoding.allowed[1] = [3, 4, 8, 9, 10, 150]
        changes = {"max_num_logprobs": 3} if "logprobs" in extra else {}
        if extra == "fallback":
            del vars(sampler)["_paddle_fused_wants_entropy"]  # as if it was built before the swap
        steps = (runner.step(on_shards(sampler, group), **changes) for _ in range(3))
        return [array for output in steps for array in arrays_of(output)]

    with imported() as modules, fastdeploy.install():
        assert_like_one_card(work)


@pytest.mark.skipif(not RELEASE.verifies_by_strategy, reason="the step stays theirs")
@pytest.mark.parametrize("count", [1, 5])
@pytest.mark.parametrize("changes", [{}, {"max_num_logprobs": 2}], ids=["plain", "logprobs"])
def test_a_speculative_step(count, changes):
    def work(group):
        sampler = on_shards(speculative_sampler(modules, "TARGET_MATCH"), group)
        runner, results = busy_runner(modules, count, min_dec_lens=20), []
        for _ in range(3):
            drafts = [best_drafts(runner, slot, 3 - slot % 3) for slot in range(count)]
            emitted, lengths = runner.speculative_step(sampler, drafts, changes=changes)
            table = [read(part)[: lengths.sum()] for part in runner.output.logprobs_tensors or ()]
            results += [emitted, lengths, runner["seed"].copy(), *table]
        return results

    with imported() as modules, fastdeploy.install():
        assert_like_one_card(work)


@pytest.mark.host
def test_the_part_is_on_only_when_it_is_named():
    assert parts_named(None) == parts_named(["default"]) == parts_named(["default", "moe"])
    assert parts_named(None) == ["sampler", "speculative", "moe", "activation"]
    assert parts_named(["sharded"]) == ["sampler", "sharded"]
