"""One captured `Sampler.step` serves requests that come and go between its replays."""

import numpy as np
import paddle
import pytest
from op_table import assert_all_differ, assert_same, captured, read
from request_model import STOP, Batch, Checked, Traffic, one_hot

import paddle_fused as pf
from paddle_fused.testing import to_tensor

pytestmark = pytest.mark.gpu


def refill(tensors, batch, dtype="float32"):
    for name, array in batch.arrays(dtype).items():
        address = tensors[name].data_ptr()
        tensors[name].copy_(paddle.to_tensor(array), True)
        assert tensors[name].data_ptr() == address


@pytest.mark.parametrize(
    "num_drafts, packed", [(None, False), (3, False), (3, True)], ids=["plain", "dense", "packed"]
)
@pytest.mark.parametrize(
    "size, vocab, dtype, steps", [(8, 300, "float32", 150), (40, 8200, "bfloat16", 25)]
)
def test_replays_follow_the_requests_and_the_slots(size, vocab, dtype, steps, num_drafts, packed):
    checked = Checked(size - 1, vocab, max_length=40, dtype=dtype)
    traffic, waiting, resumed, codes = Traffic(checked, seed=size), [], 0, set()

    # It is captured before any request exists, so no option of one can have chosen its kernels.
    tensors = traffic.batch(size, num_drafts, packed, masked=True).tensors(dtype)
    with captured(lambda: checked.sampler.step(**tensors)) as replay:
        for _ in range(steps):
            resumed += traffic.turn_over(waiting, preempted_share=0.1)
            while checked.sampler.num_free > 2:
                checked.admit(traffic.request())
            batch = traffic.batch(size, num_drafts, packed, masked=True)
            refill(tensors, batch, dtype)
            codes |= {code for _, code in checked.compare(batch, *replay())}
    assert resumed > 0 and codes == {0, 1, 2, 3}


def test_the_capture_draws_nothing_and_eager_steps_may_come_between_replays():
    checked = Checked(vocab=5)
    batch = Batch([[5, 4, 3, 2, 1]], [checked.add(presence_penalty=9.0, stop_token_ids=[3])])
    tensors = batch.tensors()
    with captured(lambda: checked.sampler.step(**tensors)) as replay:
        assert checked.compare(batch, *replay()) == [([0], 0)]
        assert checked.run(batch) == [([1], 0)]
        outputs = [checked.compare(batch, *replay()) for _ in range(3)]
    assert outputs == [[([2], 0)], [([3], STOP)], [([], STOP)]]


def test_replayed_reports_are_those_of_eager_steps():
    eager, graphed = pf.Sampler(2, 10, 64), pf.Sampler(2, 10, 64)
    for sampler in eager, graphed:
        sampler.add([1], seed=1, top_k=4, frequency_penalty=0.5)
        sampler.add([2], seed=2, top_p=0.9, max_tokens=3)
    arguments = Batch(one_hot([[1, 2]] * 3) / 4, [1, -1, 0], [[1]] * 3).tensors()
    arguments["draft_probs"] = to_tensor(np.full((3, 1, 10), 0.1))
    arguments.update(num_logprobs=2, logprobs_mode="filtered", max_kept=3, return_entropy=True)
    expected = [read(eager.step(**arguments)) for _ in range(6)]
    with captured(lambda: graphed.step(**arguments)) as replay:
        for outputs in expected:
            assert_same(replay(), outputs)


@pytest.mark.parametrize("num_drafts", [None, 1])
def test_unseeded_requests_vary_across_replays(num_drafts):
    sampler, size = pf.Sampler(16, 1000, 64), 16
    slots = [sampler.add([]) for _ in range(size)]
    shape, drafts = ([size], None) if num_drafts is None else ([size, 2], [[0]] * size)
    tensors = Batch(np.zeros([*shape, 1000]), slots, drafts).tensors()
    with captured(lambda: sampler.step(**tensors).token_ids) as replay:
        draws = [replay()[0][:, 0] for _ in range(8)]
        for slot in slots:
            sampler.remove(slot)
            sampler.add([])
        draws += [replay()[0][:, 0] for _ in range(8)]
    assert_all_differ(draws)
    assert_all_differ(list(np.transpose(draws)))
    assert all(len(set(text)) > 12 for text in np.transpose(draws).tolist())


@pytest.mark.parametrize(
    "method, message",
    [("add", "between replays"), ("remove", "between replays"), ("step", "slots in a tensor")],
)
def test_what_a_graph_cannot_replay_is_refused_and_changes_nothing(method, message):
    checked = Checked(vocab=5)
    batch = Batch([[5, 4, 3, 2, 1]] * 2, [checked.add(presence_penalty=9.0), 1])
    tensors = batch.tensors()
    arguments = {"add": [[1]], "remove": [0], "step": [tensors["logits"], [0, 1]]}[method]

    def step():
        with pytest.raises(ValueError, match=f"^Sampler.{method}: .*{message}"):
            getattr(checked.sampler, method)(*arguments)
        return checked.sampler.step(**tensors)

    with captured(step) as replay:
        assert checked.compare(batch, *replay()) == [([0], 0), ([], 0)]
        assert checked.add(allowed_token_ids=[4]) == 1
        assert checked.compare(batch, *replay()) == [([1], 0), ([4], 0)]


def test_slots_on_the_host_are_refused():
    checked = Checked()
    batch = Batch([one_hot(1)], [checked.add(max_tokens=1)])
    with pytest.raises(ValueError, match="slots is on Place"):
        checked.run(batch, slots=paddle.to_tensor(batch.slots, place=paddle.CPUPlace()))
    assert checked.run(batch) == [([1], 2)]
