"""Group scores, sqrt-softplus and padding tokens, in `route` and `MoELayer`."""

import numpy as np
import paddle
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from paddle_fused import MoELayer, dispatch, route
from paddle_fused.testing import OpChecks, to_numpy, to_tensor

checks = OpChecks()


@pytest.mark.parametrize("scoring", ["softmax", "sigmoid", "sqrt_softplus"])
@pytest.mark.parametrize("group_score", ["top2_sum", "max"])
@pytest.mark.parametrize(
    "experts, n_group, topk_group, top_k",
    [
        (160, 8, 3, 6),
        (256, 8, 4, 8),
        (6, 6, 3, 2),
        (99, 33, 5, 7),
        (384, 1, 1, 6),
        (2048, 8, 3, 12),
    ],
)
def test_every_rule_with_its_gradient(scoring, group_score, experts, n_group, topk_group, top_k):
    options = dict(scoring=scoring, n_group=n_group, topk_group=topk_group, group_score=group_score)
    bias = np.random.default_rng(0).uniform(0, 0.1, experts).astype(np.float32)
    checks.check_route([9, experts], top_k, renormalize=False, routed_scale=2.5, **options)
    checks.check_route([9, experts], top_k, bias=bias, token_mask=np.arange(9) % 4 > 0, **options)


@pytest.mark.parametrize("bias", [None, [0, 0, 0, 0]])
def test_the_group_rule_does_not_depend_on_the_bias(bias):
    scores = np.array([[0.9, 0.1, 0.6, 0.5]])
    logits = to_tensor(np.log(scores / (1 - scores)))
    options = dict(scoring="sigmoid", n_group=2, topk_group=1, bias=bias and to_tensor(bias))
    assert route(logits, 1, group_score="max", **options)[1].item() == 0
    assert route(logits, 1, group_score="top2_sum", **options)[1].item() == 2


def test_sqrt_softplus_keeps_both_tails():
    weights, _ = route(to_tensor([[-20, 0, 100]]), 3, scoring="sqrt_softplus", renormalize=False)
    assert_allclose(to_numpy(weights), [[10, 0.832555, 4.53999e-5]], 1e-5)

    logits = to_tensor([[-20, -22], [-200, -202]], stop_gradient=False)
    weights, _ = route(logits, 2, scoring="sqrt_softplus")
    assert_allclose(to_numpy(weights), [[0.731059, 0.268941]] * 2, 1e-5)
    (gradient,) = paddle.grad(weights, [logits], to_tensor([[1, 0]] * 2))
    assert_allclose(to_numpy(gradient), [[0.098306, -0.098306]] * 2, 1e-5)


@pytest.mark.parametrize("replayed", [False, True])
def test_padding_takes_no_room_and_has_no_gradient(replayed):
    logits = to_tensor([[np.nan] * 4] + [[1, 0, 0, 0]] * 3, stop_gradient=False)
    given = to_tensor([[0]] * 4, "int64") if replayed else None
    mask = to_tensor([0, 0, 1, 1], "bool")
    weights, ids = route(logits, 1, token_mask=mask, expert_ids=given, renormalize=False)
    assert to_numpy(ids).ravel().tolist() == [-1, -1, 0, 0]

    sent = dispatch(to_tensor(np.ones((4, 8))), ids, 4, 2)
    assert (to_numpy(sent.counts).tolist(), sent.dropped.item()) == ([2, 0, 0, 0], 0)
    (gradient,) = paddle.grad(weights, [logits], to_tensor(np.ones((4, 1))))
    for values in map(to_numpy, (weights, gradient)):
        assert not values[:2].any() and values[2:].all()


def test_a_bad_mask_or_rule_is_refused():
    logits = to_tensor(np.zeros((3, 4)))
    with pytest.raises(ValueError, match="token_mask must have shape"):
        route(logits, 1, token_mask=to_tensor([1] * 4, "bool"))
    with pytest.raises(TypeError, match="token_mask must be"):
        route(logits, 1, token_mask=to_tensor([1] * 3))
    with pytest.raises(ValueError, match="MoELayer: group_score must be"):
        MoELayer(4, 4, 4, 1, group_score="mean")


@pytest.mark.paddle_kernels
@pytest.mark.parametrize("num_shared_experts", [0, 1])
def test_a_layer_acts_as_if_its_padding_were_absent(num_shared_experts):
    paddle.seed(0)
    options = dict(scoring="sqrt_softplus", n_group=2, group_score="max", capacity=3)
    layer = MoELayer(8, 16, 4, 2, num_shared_experts=num_shared_experts, **options)
    real = np.array([[False, False, True], [False, True, True]])
    x = np.where(real[..., None], np.random.default_rng(0).standard_normal((2, 3, 8)), np.nan)

    def results(values, **options):
        out = layer(to_tensor(values), **options)
        return map(to_numpy, [out, *paddle.grad(out.sum(), layer.parameters())])

    out, *gradients = results(x, token_mask=to_tensor(real, "bool"))
    for got, expected in zip([out[real], *gradients], results(x[real])):
        assert_allclose(got, expected, 1e-5, 1e-6, equal_nan=False)
    assert not out[~real].any()
    with paddle.no_grad():
        assert_array_equal(to_numpy(layer(to_tensor(x), token_mask=to_tensor(real, "bool"))), out)

    with pytest.raises(ValueError, match=r"token_mask must have shape \[2, 3\]"):
        layer(to_tensor(x), token_mask=to_tensor(real.T, "bool"))
    with pytest.raises(TypeError, match="token_mask must be a bool tensor"):
        layer(to_tensor(x), token_mask=real)


@pytest.mark.host
@pytest.mark.paddle_kernels
def test_a_layer_takes_its_mask_in_a_static_graph():
    layer = MoELayer(8, 16, 4, 2, capacity=3, num_shared_experts=1)
    x, mask = paddle.randn([2, 3, 8]), to_tensor([[0, 1, 1], [1, 0, 1]], "bool")
    expected = to_numpy(layer(x, token_mask=mask))
    graph = paddle.jit.to_static(layer, full_graph=True)
    assert_allclose(to_numpy(graph(x, token_mask=mask)), expected, 1e-5, 1e-6)


@pytest.mark.parametrize("experts", [8, 128, 256, 512])
def test_softmax_weights_have_the_same_bits_at_any_alignment(experts):
    """Unaligned logits take another kernel, which must add a row's terms in the same order."""
    values = np.random.default_rng(experts).standard_normal(1 + 32 * experts, np.float32)
    shape = [32, experts]
    fresh = to_tensor(values[1:].reshape(shape), "float32")
    view = to_tensor(values, "float32")[1:].reshape(shape)
    weights = [to_numpy(route(x, 2, renormalize=False)[0]) for x in (fresh, view)]
    assert_array_equal(*weights)
