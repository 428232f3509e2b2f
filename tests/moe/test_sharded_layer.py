"""`MoELayer` over two processes on gloo. Run as a script, this file is one of the ranks."""

import numpy as np
import paddle
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from paddle.incubate.distributed.models.moe import ClipGradByGlobalNorm as ClipWithExperts
from ranks import be_a_rank, run_ranks

from paddle_fused import MoELayer, sample
from paddle_fused.testing import to_numpy, to_tensor

pytestmark = [pytest.mark.host, pytest.mark.paddle_kernels]
SIZES = dict(hidden_size=16, intermediate_size=12, num_experts=8, top_k=3)
SHARDED = ["up_gate_weight", "down_weight"]
DEEPSEEK = dict(scoring="sigmoid", n_group=4, topk_group=2, num_shared_experts=1)

CASES = {
    "dropless": dict(),
    "masked, with drops": dict(capacity=2),
    "shared experts": dict(DEEPSEEK),
    "summed routers": dict(num_routers=2, expert_scale=True),
    "rank 1 idle": dict(expert_ids=[[0, 3, 1]] * 7),
    "rank 0 idle, masked": dict(expert_ids=[[4, 7, -1]] * 7, capacity=8),
    "frozen input": dict(frozen=True),
    "no tokens": dict(tokens=0),
}


def make_layer(group, **options):
    """One layer, or this rank's share of the same."""
    paddle.seed(0)
    layer = MoELayer(**SIZES, **options)
    if group is not None:
        state = {name: to_numpy(tensor) for name, tensor in layer.state_dict().items()}
        state.update({name: np.split(state[name], 2)[group.rank] for name in SHARDED})
        layer = MoELayer(**SIZES, group=group, **options)
        layer.set_state_dict({name: to_tensor(values) for name, values in state.items()})
    return layer


def step(group, tokens=7, expert_ids=None, frozen=False, **options):
    """The output, the gradients and 20 tokens drawn from each row of the output."""
    layer = make_layer(group, **options)
    x, d_out = np.random.default_rng(0).standard_normal((2, tokens, 16))
    x = to_tensor(x, stop_gradient=frozen)
    ids = None if expert_ids is None else to_tensor(expert_ids, "int64")
    out = layer(x, ids)
    out.backward(to_tensor(d_out / 2), retain_graph=True)
    out.backward(to_tensor(d_out / 2))
    with paddle.no_grad():
        inferred, routing = layer(x, ids, residual=x, return_routing=True)

    results = {name: weight.grad for name, weight in layer.named_parameters()}
    results.update(counts=routing.counts, dropped=routing.dropped)
    results.update(out=out, inferred=inferred, **({} if frozen else {"x": x.grad}))
    drawn = [to_numpy(sample(inferred, top_p=0.9, seed=7, offset=n).token_ids) for n in range(20)]
    return {name: to_numpy(tensor) for name, tensor in results.items()}, np.array(drawn)


def clipped_step(group):
    """The weights after one update, under the clip that the manual names."""
    layer = make_layer(group, **DEEPSEEK)
    clip = paddle.nn.ClipGradByGlobalNorm(1.0)
    if group is not None:
        clip = ClipWithExperts(1.0, lambda weight: weight.is_distributed, group)
    optimizer = paddle.optimizer.SGD(1.0, layer.parameters(), grad_clip=clip)
    layer(to_tensor(np.random.default_rng(1).standard_normal((7, 16)))).square().sum().backward()
    assert np.linalg.norm(to_numpy(layer.router.weight.grad)) > 1
    optimizer.step()
    return {name: to_numpy(weight) for name, weight in layer.named_parameters()}


def fp8_step(group):
    """The output, and how many experts a checkpoint counts for each FP8 tensor."""
    paddle.seed(0)
    state = MoELayer(128, 128, 4, 2).state_dict()
    if group is not None:
        state.update({name: np.split(state[name].numpy(), 2)[group.rank] for name in SHARDED})
    layer = MoELayer(128, 128, 4, 2, group=group)
    layer.set_state_dict(state)
    out = layer.to_fp8()(to_tensor(np.random.default_rng(0).standard_normal((7, 128))))
    saved = layer.sharded_state_dict() if hasattr(layer, "sharded_state_dict") else {}
    return to_numpy(out), {saved[name].global_shape[0] for name in saved if "fp8" in name}


def every_step(group):
    results = {name: step(group, **case) for name, case in CASES.items()}
    return dict(results, clipped=clipped_step(group), fp8=fp8_step(group))


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    return run_ranks(__file__, 2, tmp_path_factory.mktemp("ranks"))


def assert_ranks_equal(first, second, expected):
    assert first.keys() == second.keys() == expected.keys()
    for name, values in expected.items():
        if name in SHARDED:
            actual = np.concatenate([first[name], second[name]])
        else:
            actual = first[name]
            assert_array_equal(second[name], actual, name)  # or the replicas would drift apart

        # Only the order of a few float32 additions differs.
        error = 8 * 2**-24 * abs(values).max(initial=0)
        assert_allclose(actual, values, rtol=0, atol=error, equal_nan=False, err_msg=name)


@pytest.mark.parametrize("case", CASES)
def test_two_ranks_equal_one_process(ranks, case):
    (first, first_tokens), (second, second_tokens) = (results[case] for results in ranks)
    assert_ranks_equal(first, second, step(None, **CASES[case])[0])
    assert_array_equal(first_tokens, second_tokens)
    assert all(len(set(draws)) > 1 for draws in first_tokens.T)


def test_a_clipped_update_of_two_ranks_equals_that_of_one_process(ranks):
    assert_ranks_equal(*(results["clipped"] for results in ranks), clipped_step(None))


def test_fp8_experts_on_two_ranks_equal_those_of_one_process(ranks):
    expected, experts = fp8_step(None)
    for out, counted in (results["fp8"] for results in ranks):
        # Each rank's sum is rounded to bfloat16, and so is theirs.
        assert_allclose(out, expected, rtol=0, atol=2**-7 * abs(expected).max())
        assert counted == experts <= {4}


if __name__ == "__main__":
    be_a_rank(every_step)
