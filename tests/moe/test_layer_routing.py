"""What `MoELayer` gives a trainer with `return_routing`, and its newer options."""

import numpy as np
import paddle
import pytest
from layers import state_of
from numpy.testing import assert_allclose, assert_array_equal
from paddle.distributed.fleet.utils import recompute

from paddle_fused import MoELayer
from paddle_fused._library import IS_PADDLE_2
from paddle_fused.testing import OpChecks, moe, to_numpy, to_tensor

pytestmark = pytest.mark.paddle_kernels
ERNIE = dict(scoring="sigmoid", num_routers=2, expert_scale=True, correction_bias=True)


def make_layer(**options):
    paddle.seed(0)
    return MoELayer(16, 12, 8, 3, **options)


def tokens(seed, *shape):
    return np.random.default_rng(seed).standard_normal((*shape, 16))


@pytest.mark.parametrize("capacity", [None, 3])
@pytest.mark.parametrize("gate", [dict(gate_cap=1, up_cap=2), dict(limit=1, limit_mode="after")])
def test_summed_routers_scaled_experts_and_the_newer_activations(capacity, gate):
    options = dict(ERNIE, swiglu_options=gate, capacity=capacity, num_shared_experts=1)
    OpChecks().check_moe_layer([2, 5, 16], 12, 8, 3, **options)


@pytest.mark.parametrize("trains", [False, True])
def test_the_routing_is_what_the_layer_did_and_padding_is_minus_one(trains):
    layer, x, mask = make_layer(capacity=2), tokens(0, 2, 5), np.arange(10).reshape(2, 5) % 4 > 0
    with paddle.set_grad_enabled(trains):
        out, routing = layer(to_tensor(x), token_mask=to_tensor(mask, "bool"), return_routing=True)
        replayed = layer(to_tensor(x), routing.expert_ids)
    logits = x.reshape(10, 16) @ state_of(layer)["router.weight"]
    weights, ids = moe.route(logits, 3, token_mask=mask)
    sent, live = moe.dispatch(logits, ids, 8, 2), mask.ravel()
    assert (ids[~live] == -1).all() and sent.dropped > 0
    assert_allclose(to_numpy(routing.logits)[live], logits[live], atol=1e-5)
    assert_allclose(to_numpy(routing.weights), weights, atol=1e-6)
    for name, expected in ("expert_ids", ids), ("counts", sent.counts), ("dropped", sent.dropped):
        assert_array_equal(to_numpy(getattr(routing, name)), expected, name)
    assert_allclose(to_numpy(replayed), to_numpy(out), atol=1e-6)
    assert routing.logits.stop_gradient == routing.weights.stop_gradient == (not trains)


@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize("replays", [False, True])
def test_micro_batches_keep_their_own_routing_under_recompute(reentrant, replays):
    if IS_PADDLE_2 and not reentrant:
        pytest.skip("that runs under saved_tensors_hooks, which Paddle 2 cannot do with our ops")

    def gradients(call):
        layer = make_layer(**ERNIE)

        def step(x, ids):
            out, routing = layer(x, ids, return_routing=True)
            shares = paddle.nn.functional.softmax(routing.logits[:, :8]).mean(0)
            balance = (shares * routing.counts.astype("float32")).sum()
            return out.square().sum() + balance + routing.weights.square().sum()

        xs = [to_tensor(tokens(seed, 6 + seed), stop_gradient=False) for seed in range(2)]
        ids = [to_tensor(np.resize([1, 4, 6 + i, 2, -1], (6 + i, 3)), "int64") for i in range(2)]
        losses = [call(step, x, own if replays else None) for x, own in zip(xs, ids)]
        for loss in reversed(losses):
            loss.backward()
        return [to_numpy(leaf.grad) for leaf in (*xs, *layer.parameters())]

    again = gradients(
        lambda *call: recompute(*call, use_reentrant=reentrant, preserve_rng_state=False)
    )
    for got, expected in zip(again, gradients(lambda step, *inputs: step(*inputs))):
        assert_array_equal(got, expected)
        assert got.any()


def test_a_residual_is_added_and_has_its_gradient():
    layer, x = make_layer(num_shared_experts=1), to_tensor(tokens(0, 2, 3))
    residual, d_out = to_tensor(tokens(1, 2, 3), stop_gradient=False), to_tensor(tokens(2, 2, 3))
    out = layer(x, residual=residual)
    assert_allclose(to_numpy(out), to_numpy(layer(x) + residual), atol=1e-6)
    assert_array_equal(to_numpy(paddle.grad(out, [residual], d_out)[0]), to_numpy(d_out))
    narrow = residual.astype("float16")  # which must not narrow the sum
    assert_allclose(
        to_numpy(layer(x, residual=narrow)), to_numpy(layer(x)) + to_numpy(narrow), atol=1e-6
    )
    with pytest.raises(ValueError, match=r"residual must have shape \[2, 3, 16\]"):
        layer(x, residual=residual[0])
    with pytest.raises(TypeError, match="residual must be a float tensor"):
        layer(x, residual=1.0)
