"""The LM head's logits reach our sampler in the model's type, and all else in float32."""

import numpy as np
import paddle
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from upstream.fastdeploys import RELEASE, calls, imported, stand_in, stand_in_only
from upstream.runner import REAL_VOCAB, Request, Runner, config, model, plain_sampler

from paddle_fused import fastdeploy
from paddle_fused.fastdeploy.swap import bodies, runner_step
from paddle_fused.fastdeploy.swap.head_logits import HeadLogits
from paddle_fused.testing import round_to, to_numpy, to_tensor


def head_output(dtype="bfloat16"):
    """Its padding would win."""
    rows = to_numpy(model([5, 6, 7], [0] * 3))
    return to_tensor(np.where(rows > -np.inf, rows, 50), dtype)


def as_the_model_gives(values):
    rows = to_numpy(values)
    rows[:, REAL_VOCAB:] = -np.inf
    return to_tensor(rows)


def three_requests(modules, **options):
    runner = Runner(modules)
    for slot in range(3):
        request = Request([5, slot], 0.8, 0.9, repetition_penalties=1.5, seed=slot, **options)
        runner.admit(slot, request)
    return runner


class Reader:
    """A logits processor."""

    def apply(self, logits):
        self.seen = logits.dtype, to_numpy(logits)
        return logits


def assert_alike(ours, theirs):
    assert ours.sampled_token_ids.tolist() == theirs.sampled_token_ids.tolist()
    for one, other in zip(ours.logprobs_tensors, theirs.logprobs_tensors):
        assert_allclose(to_numpy(one), to_numpy(other), rtol=1e-6)


@pytest.mark.fastdeploy
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
@pytest.mark.parametrize("mode", ["raw_logprobs", "processed_logprobs", "scaled"])
def test_a_step_gives_what_it_does_on_the_cast_logits(dtype, mode):
    with imported() as modules, fastdeploy.install():
        sampler = plain_sampler(modules, logprobs_mode=mode.replace("scaled", "raw_logprobs"))
        runner = three_requests(modules, temp_scaled_logprobs=mode == "scaled")
        metadata, values = runner.metadata(max_num_logprobs=4), head_output(dtype)
        ours = sampler(HeadLogits(values, REAL_VOCAB), metadata, [])
        assert_alike(ours, sampler(as_the_model_gives(values), metadata, []))
        assert calls() == {"apply_token_mask": 2}
        assert (to_numpy(values)[:, REAL_VOCAB:] == 50).all()


@pytest.mark.fastdeploy
@pytest.mark.paddle_kernels
@pytest.mark.parametrize("reader", ["processor", "grammar", "fallback", "raw_logits"])
def test_every_other_reader_gets_what_it_got_before(reader):
    processors = [Reader()] if reader == "processor" else []
    with imported() as modules, fastdeploy.install():
        mode = "raw_logits" if reader == "raw_logits" else "raw_logprobs"
        sampler = plain_sampler(modules, logprobs_mode=mode)
        if reader == "grammar":
            sampler.guided_decoding.allowed[1] = [3, 4, 8, 9, 10]
        metadata = three_requests(modules).metadata(
            max_num_logprobs=2, logits_processors=processors
        )
        metadata.a_later_field = reader == "fallback"
        expected = sampler(as_the_model_gives(head_output()), metadata, [])
        assert_alike(sampler(HeadLogits(head_output(), REAL_VOCAB), metadata, []), expected)
    for processor in processors:
        assert processor.seen[0] == paddle.float32
        assert_array_equal(processor.seen[1], to_numpy(as_the_model_gives(head_output())))


@pytest.mark.fastdeploy
@pytest.mark.skipif(not RELEASE.drafts_by_argmax, reason="the step stays theirs")
def test_a_draft_is_the_best_token():
    shared = dict.fromkeys(
        ["batch_token_num", "cu_batch_token_offset"], to_tensor([1] * 4, "int32")
    )
    shared.update(seq_lens_this_time=[1] * 3, substep=0)
    with imported() as modules, fastdeploy.install():
        sampler = modules.sampler.MTPSampler(config({"enable_draft_logprob": False}))
        logits = HeadLogits(head_output(), REAL_VOCAB)
        tokens, output = sampler(logits, Runner(modules).metadata(), 96, shared)
    assert tokens.tolist() == to_numpy(head_output())[:, :REAL_VOCAB].argmax(1).tolist()
    assert output.logprobs_tensors is None and output.token_num_per_batch.tolist() == [1] * 3


def build_runner(modules, kind=None, model_kind=None):
    runner = object.__new__(kind or modules.runner.GPUModelRunner)
    runner.model, runner.sampler = (
        (model_kind or modules.qwen3.Qwen3MoeForCausalLM)(),
        plain_sampler(modules),
    )
    runner.model.lm_head, runner.model.ori_vocab_size = lambda hidden: hidden, REAL_VOCAB
    runner.seen = []
    runner.sampler.register_forward_pre_hook(lambda _, inputs: runner.seen.append(inputs[0]))
    return runner


@stand_in_only
@pytest.mark.paddle_kernels
def test_only_a_runners_step_skips_the_cast(log):
    with stand_in() as modules, fastdeploy.install():
        runner, metadata = build_runner(modules), three_requests(modules).metadata()
        runner.execute_model(head_output(), metadata)
        with pytest.raises(AttributeError):
            runner.execute_model(head_output(), None)
        outside = runner.model.compute_logits(head_output())
    assert (runner.seen[0].values.dtype, runner.seen[0].vocab_size) == (paddle.bfloat16, REAL_VOCAB)
    assert_array_equal(to_numpy(outside), to_numpy(as_the_model_gives(head_output())))
    assert "GPUModelRunner.execute_model leaves the logits in the model's type" in log.messages


def with_soft_cap(self, hidden_states):
    logits = self.lm_head(hidden_states)
    logits = logits.astype(paddle.float32)
    return 30 * paddle.tanh(logits / 30)


class KeepsLogits:
    def step(self, hidden_states):
        logits = self.model.compute_logits(hidden_states)
        self.kept = logits[0]


@stand_in_only
@pytest.mark.paddle_kernels
@pytest.mark.parametrize(
    "reason",
    [
        "compute_logits is not one that we know",
        "the logits also go to logits[0]",
        "the logits are logged",
        "the drafts have logprobs",
        "the sampler's step is not ours",
    ],
)
def test_any_other_use_of_the_logits_keeps_the_cast(log, reason):
    with stand_in() as modules:
        early = plain_sampler(modules)
        with fastdeploy.install():
            kinds = {}
            if "compute_logits" in reason:
                kinds["model_kind"] = type("Capped", (), {"compute_logits": with_soft_cap})
            runner = build_runner(modules, **kinds)
            if "also go" in reason:
                runner.__class__ = type("KeepsLogits", (KeepsLogits, type(runner)), {})
            runner.deterministic_logger = print if "logged" in reason else None
            runner.enable_logprob = runner.enable_draft_logprob = "drafts" in reason
            if "not ours" in reason:
                runner.sampler.forward = early.forward
            runner.execute_model(head_output(), three_requests(modules).metadata())
    assert runner.seen[0].dtype == paddle.float32
    assert any(reason in line for line in log.messages)


@pytest.mark.fastdeploy
@pytest.mark.paddle_kernels
@pytest.mark.parametrize("count", [0, 5, 195])
@pytest.mark.parametrize("mode", ["raw_logprobs", "raw_logits"])
def test_prompt_logprobs_are_upstreams(count, mode):
    values = round_to(np.random.default_rng(0).permutation(600).reshape(3, 200) / 32, "float16")
    values, ids = to_tensor(values, "float16"), to_tensor([0, 189, 17], "int64")
    with imported() as modules:
        sampler = plain_sampler(modules)

        def table(logits, compute_logprobs, gather_logprobs):
            rows = compute_logprobs(sampler, logits) if mode == "raw_logprobs" else logits
            return gather_logprobs(sampler, rows, count, ids)

        kind = type(sampler)
        theirs = table(as_the_model_gives(values), kind.compute_logprobs, kind.gather_logprobs)
        logits = HeadLogits(values, REAL_VOCAB)
        ours = table(logits, runner_step._compute_logprobs, runner_step._gather_logprobs)
    assert type(ours) is type(theirs)
    for one, other in zip(ours, theirs):
        assert one.dtype == other.dtype and not one.place.is_gpu_place()
        # On the CPU, Paddle's log-softmax lifts -inf to -64.
        assert_allclose(to_numpy(one).clip(-60), to_numpy(other).clip(-60), rtol=1e-6, atol=1e-6)


@pytest.mark.real_fastdeploy
@pytest.mark.host
def test_we_know_every_head_and_every_use_in_the_tree():
    with imported() as modules:
        from fastdeploy.model_executor.models.model_base import ModelForCasualLM

        def family(kind):
            return {kind}.union(*map(family, kind.__subclasses__()))

        models = [kind for kind in family(ModelForCasualLM) if "compute_logits" in vars(kind)]
        unknown = [kind for kind in models if not bodies.plain_head(kind.compute_logits)]
        assert len(models) > 8 and set(unknown) <= {ModelForCasualLM}
        for kind in modules.runner.GPUModelRunner, modules.mtp.MTPProposer:
            assert bodies.uses_of_logits(kind) <= runner_step._KNOWN_USES
