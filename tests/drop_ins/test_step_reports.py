"""The sampling mask and the entropies of both swapped steps, against float64 and upstream."""

import logging

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from upstream.fastdeploys import RELEASE, calls, count_calls, imported
from upstream.runner import (
    REAL_VOCAB,
    Request,
    Runner,
    model,
    plain_sampler,
    speculative_sampler,
)

from paddle_fused import fastdeploy
from paddle_fused.fastdeploy.swap import reports
from paddle_fused.testing import sampling, to_numpy, to_tensor
from paddle_fused.testing._compare import as_array

pytestmark = pytest.mark.fastdeploy
speculative = pytest.mark.skipif(not RELEASE.verifies_by_strategy, reason="the step stays theirs")
with_masks = pytest.mark.skipif(RELEASE.name == "develop", reason="it has no sampling mask")

OPTIONS = {"temperature": [0.7, 1.0, 1.3], "top_p": [0.8, 1.0, 0.95], "top_k": [0, 0, 20]}
SLOTS = [0, 2, 3]


@pytest.fixture
def modules():
    with imported() as modules, pytest.MonkeyPatch.context() as patch:
        for kind in modules.sampler.Sampler, modules.sampler.SpeculativeSampler:
            count_calls(patch, kind, "forward_cuda")
        patch.setattr(modules.entropy, "data_processor_logger", logging.getLogger("entropy"))
        yield modules


def three_requests(modules):
    """An idle slot lies between them."""
    runner = Runner(modules)
    for slot, options in zip(SLOTS, zip(*OPTIONS.values())):
        runner.admit(slot, Request([9 + slot], *options, min_dec_lens=0, seed=slot))
    return runner


def sets_of(output):
    sets = output.sampling_mask
    if isinstance(sets, tuple):
        ids, is_kept, count = sets
        assert count == len(ids) and not ids.place.is_gpu_place()
        sets = [row[flags] for row, flags in zip(ids.numpy(), is_kept.numpy())]
    return [row.tolist() for row in sets], as_array(output.logz_per_batch)


def exact_sets(logits, requests):
    options = {name: np.take(values, requests) for name, values in OPTIONS.items()}
    ids, counts, log_masses = sampling.kept_sets(logits, REAL_VOCAB, **options)
    return [row[:count].tolist() for row, count in zip(ids, counts)], log_masses


@with_masks
@pytest.mark.parametrize("width", [512, 4], ids=["at_once", "run_again"])
def test_the_mask_is_the_set_that_the_draw_used(modules, monkeypatch, width):
    monkeypatch.setattr(reports, "_USUAL_WIDTH", width)
    logits = to_numpy(model(three_requests(modules).last[SLOTS], [0] * 3))
    theirs = three_requests(modules).step(plain_sampler(modules), keep_sampling_mask=True)
    calls().clear()
    with fastdeploy.install():
        plain, ours = (
            three_requests(modules).step(plain_sampler(modules), keep_sampling_mask=keeps)
            for keeps in (False, True)
        )
    assert calls() == {"apply_token_mask": 2} and plain.sampling_mask is None
    assert ours.sampled_token_ids.tolist() == plain.sampled_token_ids.tolist()
    assert type(ours.sampling_mask) is type(theirs.sampling_mask)

    (sets, log_masses), (their_sets, _) = sets_of(ours), sets_of(theirs)
    expected, exact_masses = exact_sets(logits, range(3))
    assert [sets[slot] for slot in SLOTS] == expected
    assert_allclose(log_masses[SLOTS], exact_masses, atol=1e-6)
    assert all(set(sets[slot]) <= set(their_sets[slot]) for slot in SLOTS)
    for slot, row in zip(SLOTS[:2], logits):  # upstream adds ties with the last, and masked tokens
        others = list(set(their_sets[slot]) - set(sets[slot]))
        assert np.isin(row[others], [row[sets[slot][-1]], -np.inf]).all()


def speculate(modules, sampler, **changes):
    """Returns the runner, and the logits and request of each emitted token."""
    drafts = [[], [], [], []]
    for count in range(3):  # each further draft is what the step would emit there
        runner = three_requests(modules)
        emitted, _ = runner.speculative_step(sampler, drafts)
        drafts[0], drafts[3] = [*drafts[0], emitted[0, count] % 200], [9, 9]
    runner = three_requests(modules)
    inputs = [[runner.last[slot], *own] for slot, own in enumerate(drafts)]
    emitted, lengths = runner.speculative_step(sampler, drafts, changes=changes)
    slots, places = np.nonzero(emitted >= 0)
    logits = model([inputs[slot][place] for slot, place in zip(slots, places)], places)
    assert lengths.max() > 1
    return runner, to_numpy(logits), np.searchsorted(SLOTS, slots)


@with_masks
@speculative
@pytest.mark.parametrize("width", [512, 4], ids=["at_once", "run_again"])
def test_each_emitted_token_has_its_own_mask(modules, monkeypatch, width):
    monkeypatch.setattr(reports, "_USUAL_WIDTH", width)
    with fastdeploy.install():
        sampler = speculative_sampler(modules, "TARGET_MATCH")
        plain, *_ = speculate(modules, sampler)
        runner, logits, requests = speculate(modules, sampler, keep_sampling_mask=True)
    assert not calls()
    assert_array_equal(runner.host["token_ids_all"], plain.host["token_ids_all"])
    assert_array_equal(runner["seed"], plain["seed"])
    (sets, log_masses), (expected, exact_masses) = (
        sets_of(runner.output),
        exact_sets(logits, requests),
    )
    assert sets == expected
    assert_allclose(log_masses, exact_masses, atol=1e-6)


def books(lengths):
    """What the entropy functions read, once the last request has ended."""
    return {
        "seq_lens_this_time": to_tensor(lengths, "int32"),
        "seq_lens_encoder": to_tensor(np.zeros(6), "int32"),
        "seq_lens_decoder": to_tensor(np.ones(6), "int32"),
        "stop_flags": to_tensor(np.arange(6) == 3, "bool"),
        "entropy_list": [[1.0], [], [], [3.0], [], []],
        "req_ids": list("abcdef"),
    }


def assert_booked(shared, caplog, logits, requests):
    temperature = np.take(OPTIONS["temperature"], requests)
    exact = sampling.sample_entropy(logits, logprobs_mode="processed", temperature=temperature)
    first, second, third = (exact[np.equal(requests, request)] for request in range(3))
    lists = shared["entropy_list"]
    assert_allclose(lists[0] + lists[2], [1, *first, *second], rtol=1e-5)
    assert lists[1] == lists[3] == []
    (line,) = (record.message for record in caplog.records if record.name == "entropy")
    assert line.startswith("req_id: d, entropy: ")
    assert float(line.split()[-1]) == pytest.approx(np.mean([3, *third]), rel=1e-5)


@pytest.mark.parametrize("falls_back", [False, True])
def test_entropy_is_that_of_the_distribution_before_the_filters(modules, caplog, falls_back):
    """Upstream's is wrong here: for the padding, the temperature and the idle slot."""
    caplog.set_level(logging.INFO, "entropy")
    runner = three_requests(modules)
    logits, metadata = model(runner.last[:4], [0] * 4), runner.metadata()
    exact, shared = to_numpy(logits)[SLOTS], books([1, 0, 1, 1])
    metadata.a_later_field = falls_back
    with fastdeploy.install():
        output = plain_sampler(modules, enable_entropy=True)(logits, metadata, [])
        modules.entropy.calculate_logits_entropy(output.logits, shared, metadata.temperature)
    assert calls()["Sampler.forward_cuda"] == falls_back
    assert_booked(shared, caplog, exact, range(3))


@speculative
@pytest.mark.parametrize("ends_by", ["flag", "token"])
@pytest.mark.parametrize("policy", ["normal", "accept_all"])
def test_each_emitted_token_adds_its_entropy(modules, caplog, policy, ends_by):
    caplog.set_level(logging.INFO, "entropy")
    with fastdeploy.install():
        sampler = speculative_sampler(modules, "GREEDY", entropy=True, accept_policy=policy)
        runner, logits, requests = speculate(modules, sampler)
        shared = {**runner.shared, **books([4, 0, 1, 3]), "eos_token_id": to_tensor([999], "int64")}
        if ends_by == "token":
            tokens = shared["accept_tokens"].numpy()
            tokens[3, 0] = tokens[2, 1] = 999  # the second was not emitted
            shared.update(
                accept_tokens=to_tensor(tokens, "int64"), stop_flags=to_tensor([0] * 6, "bool")
            )
        temperature = runner.metadata().temperature
        modules.entropy.speculate_calculate_logits_entropy(
            runner.output.logits, shared, temperature
        )
    assert calls()["SpeculativeSampler.forward_cuda"] == 4 * (policy != "normal")
    assert_booked(shared, caplog, logits, requests)


@speculative
@pytest.mark.parametrize("asked", ["logprobs mask", "logprobs entropy", "logprobs mask entropy"])
def test_no_report_of_a_speculative_step_changes_another(modules, asked):
    def reports_of(asked):
        sampler = speculative_sampler(modules, "TARGET_MATCH", entropy="entropy" in asked)
        changes = {"max_num_logprobs": 3} if "logprobs" in asked else {}
        if "mask" in asked:
            changes["keep_sampling_mask"] = True
        output = speculate(modules, sampler, **changes)[0].output
        readers = {
            "logprobs": lambda: output.logprobs_tensors.logprobs[:4].numpy(),
            "mask": lambda: np.concatenate(sets_of(output)[0]),
            "entropy": lambda: output.logits.numpy(),
        }
        return {name: readers[name]() for name in asked}

    names = [name for name in asked.split() if name != "mask" or RELEASE.name != "develop"]
    with fastdeploy.install():
        for name, together in reports_of(names).items():
            assert_array_equal(together, reports_of([name])[name])
    assert not calls()


def test_a_step_leaves_its_logits_to_an_entropy_function_that_is_not_ours(modules, monkeypatch):
    with fastdeploy.install():
        monkeypatch.setattr(modules.entropy, "calculate_logits_entropy", print)
        output = three_requests(modules).step(plain_sampler(modules, enable_entropy=True))
        monkeypatch.undo()
    assert calls()["Sampler.forward_cuda"] == 1 and output.logits.shape == [4, 200]
