"""The swapped `Sampler`: a server's decode steps, with and without the swap."""

import contextlib
from types import SimpleNamespace

import numpy as np
import paddle
import pytest
from backend import EMULATED
from numpy.testing import assert_allclose, assert_array_equal
from upstream.fastdeploys import RELEASE, calls, count_calls, imported
from upstream.runner import Request, Runner, plain_sampler, topk_with_lower_ids_first

from paddle_fused import fastdeploy
from paddle_fused.fastdeploy.releases import RELEASES
from paddle_fused.fastdeploy.swap.sampler_step import plan_step
from paddle_fused.testing import to_numpy, to_tensor

pytestmark = pytest.mark.fastdeploy

FALLBACKS = "Sampler.forward_cuda"
STEPS = 40 if EMULATED else 200


@contextlib.contextmanager
def server(on_dcu=False):
    """Counts the steps that reach the original."""
    with imported(on_dcu) as modules, pytest.MonkeyPatch.context() as patch:
        count_calls(patch, modules.sampler.Sampler, "forward_cuda")
        patch.setattr(paddle, "topk", topk_with_lower_ids_first)
        yield modules


class AddsBias:
    """A logits processor that edits in place, and so must run exactly once."""

    def apply(self, logits):
        rows = to_numpy(logits)
        rows[:, 3] += 4
        logits.copy_(to_tensor(rows), True)
        return logits


@contextlib.contextmanager
def bfloat16_by_default():
    paddle.set_default_dtype("bfloat16")
    try:
        yield
    finally:
        paddle.set_default_dtype("float32")


def greedy_request(rng, has_options):
    request = Request(rng.integers(190, size=rng.integers(1, 30)).tolist())
    request.top_k, request.top_p, request.temperature = 1, 1e-5, rng.choice([0.7, 1, 1.3])
    request.min_dec_lens, request.min_p = rng.choice([1, 6]), rng.choice([0, 0.1])
    if rng.random() < 0.5:
        request.repetition_penalties, request.frequency_penalties = 1.3, 0.25
        request.presence_penalties = -0.5
    if rng.random() < 0.5 and RELEASE.passes_bad_word_lengths:  # or row 0's list is every row's
        request.bad_words = rng.integers(190, size=rng.integers(1, 90)).tolist()
    if has_options:
        request.temp_scaled_logprobs, request.top_p_normalized_logprobs = rng.random(2) < 0.2
    return request


def decode(modules, mode, release=RELEASE, sampler=None):
    """Requests arrive, leave and resume, some under a grammar. Outputs are read a step late."""
    rng, runner = np.random.default_rng(0), Runner(modules, release=release)
    sampler, outputs = sampler or plain_sampler(modules, logprobs_mode=mode), []
    is_raw = mode.startswith("raw")
    for step in range(STEPS):
        for slot in np.flatnonzero(runner["stop_flags"])[: int(rng.random() < 0.3 or step == 0)]:
            runner.admit(slot, greedy_request(rng, is_raw), rng.choice([0, 0, 4]))
            sampler.guided_decoding.allowed.pop(slot, None)
            if rng.random() < 0.3:
                sampler.guided_decoding.allowed[slot] = rng.integers(190, size=40)
        changes = {"logits_processors": [AddsBias()] if step % 3 == 0 else []}
        changes["max_num_logprobs"] = [None, 0, 5, 3][step % 4]
        if not is_raw:
            changes["temp_scaled_logprobs"] = changes["top_p_normalized_logprobs"] = None
        busy = ~runner["stop_flags"][: runner.batch_size()]
        outputs.append((busy, runner.step(sampler, **changes)))
    paddle.device.synchronize() if "gpu" in paddle.get_device() else None
    return outputs


def assert_same_step(busy, got, expected):
    assert got.sampled_token_ids.dtype == paddle.int64
    assert_array_equal(to_numpy(got.sampled_token_ids), to_numpy(expected.sampled_token_ids))
    assert type(got) is type(expected) and type(got.logprobs_tensors) is type(
        expected.logprobs_tensors
    )
    if expected.logprobs_tensors is None:
        return
    assert not any(part.place.is_gpu_place() for part in got.logprobs_tensors)
    (ids, values, ranks), (their_ids, their_values, their_ranks) = (
        [to_numpy(part)[busy] for part in output.logprobs_tensors] for output in (got, expected)
    )
    assert_allclose(values.clip(-1e9), their_values.clip(-1e9), rtol=1e-5, atol=1e-5)
    assert_array_equal(ids[values > -1e9], their_ids[values > -1e9])
    assert_array_equal(ranks, their_ranks)


@pytest.mark.parametrize("on_dcu", [False, True], ids=["cuda", "dcu"])
@pytest.mark.parametrize("mode", ["raw_logprobs", "processed_logprobs"])
def test_greedy_tokens_and_logprobs_agree_and_no_step_falls_back(on_dcu, mode):
    with server(on_dcu) as modules, bfloat16_by_default():
        expected = decode(modules, mode)
        calls().clear()
        with fastdeploy.install():
            got = decode(modules, mode)
        assert calls() == {"apply_token_mask": STEPS}
    assert max(busy.sum() for busy, _ in got) > 2
    for (busy, ours), (_, theirs) in zip(got, expected):
        assert_same_step(busy, ours, theirs)


@pytest.mark.parametrize("release", RELEASES, ids=lambda release: release.name)
def test_the_buffers_of_every_release_give_the_same_steps(release):
    """The stand-in's sampler reads those of 2.6, and ours is told the release."""
    if not RELEASE.joins_history:
        pytest.skip("this tree's metadata has no field for the later buffers")

    class Planned:
        def __init__(self, sampler):
            self.sampler, self.guided_decoding = sampler, sampler.guided_decoding

        def __call__(self, *arguments):
            return plan_step(release, self.sampler, *arguments)()

    with server() as modules:
        expected = decode(modules, "raw_logprobs")
        with fastdeploy.install():
            got = decode(modules, "raw_logprobs", release, Planned(plain_sampler(modules)))
    for (busy, ours), (_, theirs) in zip(got, expected):
        assert_same_step(busy, ours, theirs)


@pytest.mark.paddle_kernels  # which copy the logits ahead of a processor
def test_raw_logits_are_served_too():
    with server() as modules:
        expected = decode(modules, "raw_logits")
        with fastdeploy.install():
            got = decode(modules, "raw_logits")
        assert calls()[FALLBACKS] == STEPS
    for (busy, ours), (_, theirs) in zip(got, expected):
        assert_same_step(busy, ours, theirs)


@pytest.mark.parametrize(
    "platform, sampling_class, options, shares",
    [
        ("cuda", "base", {"top_p": 0.7, "min_p": 0.4}, [0.5 / 0.7, 0.2 / 0.7, 0, 0]),
        ("cuda", "base", {"top_p": 0.7, "top_k": 2}, [0.625 / 0.7, 0.075 / 0.7, 0, 0]),
        ("cuda", "BASE_NON_TRUNCATED", {"top_p": 0.7}, [0.625, 0.375, 0, 0]),
        ("cuda", "rejection", {"top_p": 0.7}, [0.625, 0.375, 0, 0]),
        ("dcu", "base", {"top_p": 0.7}, [0.625, 0.375, 0, 0]),
        ("cuda", "base", {"temperature": 0.5, "presence_penalties": 9.0}, None),
    ],
)
def test_sampled_tokens_follow_the_same_distribution(
    monkeypatch, platform, sampling_class, options, shares
):
    monkeypatch.setenv("FD_SAMPLING_CLASS", sampling_class)
    draws, probs = 400 if EMULATED else 3000, np.array([0.5, 0.3, 0.15, 0.05])
    shares = np.array(shares or probs**2 / (probs**2).sum())
    with server(platform == "dcu") as modules:
        runner = Runner(modules, draws)
        for slot in range(draws):
            runner.admit(slot, Request([9], min_dec_lens=0, seed=slot, **options))
        logits = np.full((draws, 16), -np.inf)
        logits[:, 10:14] = np.log(probs)
        for swap in contextlib.nullcontext, fastdeploy.install:
            with swap():
                ids = plain_sampler(modules)(to_tensor(logits), runner.metadata()).sampled_token_ids
            seen = np.bincount(to_numpy(ids).ravel() - 10, minlength=4) / draws
            assert (abs(seen - shares) <= 5 * np.sqrt(shares * (1 - shares) / draws)).all(), swap
        assert calls()[FALLBACKS] == 1


def one_request(modules, **options):
    runner = Runner(modules)
    runner.admit(0, Request([5], top_k=1, top_p=1e-5, **options))
    return runner


def test_each_row_has_its_own_bad_words_and_no_stale_ones():
    with server() as modules, fastdeploy.install():
        runner = Runner(modules)
        for slot, words in (0, [0, 1, 3]), (1, [0, 1, 3]), (1, [0]):
            runner.admit(slot, Request([5], top_k=1, bad_words=words))
        logits = to_tensor(np.tile(-np.arange(8.0), (2, 1)))
        assert plain_sampler(modules)(logits, runner.metadata()).sampled_token_ids.tolist() == [
            [4],
            [1],
        ]


@pytest.mark.parametrize("options", [{"min_dec_lens": 5}, {"min_dec_lens": 0, "bad_words": [7]}])
def test_a_grammar_that_allows_only_a_held_eos_or_a_bad_word_still_gets_it(options):
    with server() as modules, fastdeploy.install():
        sampler = plain_sampler(modules)
        sampler.guided_decoding.allowed[0] = [7]
        assert one_request(modules, **options).step(sampler).sampled_token_ids.tolist() == [[7]]


@pytest.mark.parametrize(
    "reason, setup",
    [
        ("enable_early_stop", {"fields": {"enable_early_stop": True}}),
        ("sets a_later_field", {"fields": {"a_later_field": 1}}),
        ("needs the penalised logits", {"model": {"logprobs_mode": "processed_logits"}}),
        (
            "needs the penalised logits",
            {
                "model": {"logprobs_mode": "processed_logprobs"},
                "fields": {"temp_scaled_logprobs_flag": True},
            },
        ),
        ("triton or air", {"variable": ("FD_SAMPLING_CLASS", "air")}),
        ("triton or air", {"at_import": "Triton"}),
        ("FD_DETERMINISTIC_LOG_MODE", {"variable": ("FD_DETERMINISTIC_LOG_MODE", "1")}),
        ("profile run", {"profiling": True}),
        ("logits must be float32", {"dtype": "float16"}),
        ("has no", {"fields": {"token_ids_all": None, "prompt_ids": None}}),
        ("KeyError('seq_lens_this_time')", {"fields": {"top_p_normalized_logprobs_flag": True}}),
    ],
)
def test_a_step_falls_back_before_anything_changes_and_says_why_once(log, reason, setup):
    def original(self, logits, sampling_metadata, p_done_idxs=()):
        return logits.tolist()

    with imported() as modules, pytest.MonkeyPatch.context() as patch:
        patch.setattr(modules.sampler.Sampler, "forward_cuda", original)
        patch.setenv(*setup.get("variable", ("FD_SAMPLING_CLASS", "base")))
        patch.setattr(modules.sampler, "FD_SAMPLING_CLASS", setup.get("at_import", "base"), False)
        patch.setattr(modules.profiling, "in_profile_run_mode", lambda: "profiling" in setup)
        metadata = one_request(modules).metadata(max_num_logprobs=1, logits_processors=[Counts()])
        vars(metadata).update(setup.get("fields", {}))
        del metadata.share_inputs["seq_lens_this_time"]
        with fastdeploy.install():
            sampler = plain_sampler(modules, **setup.get("model", {}))
            for _ in range(2):
                logits = to_tensor([[0, 1, 9, 3, 0, 0, 0, 0]], setup.get("dtype", "float32"))
                assert sampler(logits, metadata) == [[0, 1, 9, 3, 0, 0, 0, 0]]
        assert not calls()
    (message,) = (line for line in log.messages if "goes to the original" in line)
    assert message.startswith(FALLBACKS) and reason in message


class Counts:
    def apply(self, logits):
        calls()["processor"] += 1
        return logits


def test_a_processors_own_error_is_not_taken_for_a_refusal():
    failing = SimpleNamespace(apply=lambda logits: int("a processor's fault"))
    with server() as modules, fastdeploy.install():
        with pytest.raises(ValueError, match="a processor's fault"):
            one_request(modules).step(plain_sampler(modules), logits_processors=[failing])
        assert calls() == {"apply_token_mask": 1}


def test_a_sampler_keeps_what_it_bound_until_undo():
    with server() as modules:
        early, runner = plain_sampler(modules), one_request(modules, min_dec_lens=9)
        original = modules.sampler.Sampler.forward_cuda
        with fastdeploy.install():
            late = plain_sampler(modules)
            runner.step(late)
            assert calls()[FALLBACKS] == 0
            runner.step(early)
            assert calls()[FALLBACKS] == 1
        runner.step(late)
        assert calls()[FALLBACKS] == 2 and modules.sampler.Sampler.forward_cuda is original
