"""`num_routers` and `expert_scale` in `route`."""

import numpy as np
import paddle
import pytest
from backend import TYPE_ERRORS
from numpy.testing import assert_allclose, assert_array_equal

from paddle_fused import route
from paddle_fused.testing import OpChecks, moe, to_numpy, to_tensor

RULES = {
    "plain": {},
    "raw": dict(renormalize=False, routed_scale=2.5),
    "biased groups": dict(bias=np.linspace(0.02, -0.02, 40), n_group=5, topk_group=2),
    "groups": dict(n_group=5, topk_group=2, group_score="max"),
    "replayed": dict(expert_ids=np.resize([3, -1, 3, 40, 7], (6, 4))),
    "padded": dict(token_mask=np.arange(6) % 2 == 0),
}
SCALE = np.linspace(-1, 2, 40).astype(np.float32)


def test_scores_add_router_by_router_and_the_scale_comes_last():
    scores = np.array([[0.1, 0.6, 0.2, 0.7, 0.1, 0.2]])
    logits, options = np.log(scores / (1 - scores)), dict(scoring="sigmoid", num_routers=2)
    weights, ids = route(to_tensor(logits), 2, expert_scale=to_tensor([3, 10, 99]), **options)
    expected = [[3 * 0.8 / 1.5, 10 * 0.7 / 1.5]]
    assert ids.tolist() == [[0, 1]]
    assert_allclose(to_numpy(weights), expected, rtol=1e-6)
    assert_allclose(moe.route(logits, 2, expert_scale=[3, 10, 99], **options)[0], expected)


@pytest.mark.parametrize("rules", RULES.values(), ids=RULES)
@pytest.mark.parametrize("scoring", ["softmax", "sigmoid", "sqrt_softplus"])
@pytest.mark.parametrize("routers, dtype", [(2, "float32"), (5, "bfloat16")])
def test_summed_routers(rules, scoring, routers, dtype):
    options = dict(rules, scoring=scoring, num_routers=routers)
    OpChecks().check_route([6, routers * 40], 4, dtype=dtype, **options)


@pytest.mark.paddle_kernels
@pytest.mark.parametrize("rules", RULES.values(), ids=RULES)
@pytest.mark.parametrize("routers", [1, 2])
def test_the_gradients_with_a_scale(rules, routers):
    OpChecks().check_route([6, routers * 40], 4, num_routers=routers, expert_scale=SCALE, **rules)


@pytest.mark.parametrize("rules", RULES.values(), ids=RULES)
@pytest.mark.parametrize("routers", [1, 2])
def test_a_scale_in_the_kernel(rules, routers):
    checks = OpChecks()
    checks.gradients = False
    checks.check_route([6, routers * 40], 4, num_routers=routers, expert_scale=SCALE, **rules)


@pytest.mark.paddle_kernels
@pytest.mark.parametrize("tokens", [0, 9])
def test_training_and_inference_scale_alike(tokens):
    logits = to_tensor(np.random.default_rng(0).standard_normal((tokens, 40)))
    both = [
        route(logits, 4, expert_scale=to_tensor(SCALE, stop_gradient=s))[0] for s in (True, False)
    ]
    assert_array_equal(*map(to_numpy, both))


@pytest.mark.paddle_kernels
def test_a_scale_in_a_graph_of_any_batch():
    def scaled(logits, scale):
        return route(logits, 4, num_routers=2, expert_scale=scale)[0]

    specs = [paddle.static.InputSpec(shape) for shape in ([-1, 80], [40])]
    graph = paddle.jit.to_static(scaled, specs, full_graph=True)
    for tokens in 3, 7:
        inputs = to_tensor(np.random.default_rng(0).standard_normal((tokens, 80))), to_tensor(SCALE)
        assert_array_equal(to_numpy(graph(*inputs)), to_numpy(scaled(*inputs)))


@pytest.mark.parametrize("scoring", ["softmax", "sigmoid", "sqrt_softplus"])
def test_extreme_logits_leave_weights_and_gradients_finite(scoring):
    rows = [[np.nan, 1, 2, np.nan], [-np.inf] * 4, [np.inf, 0, np.inf, 0], [-68, -80, -69, -200]]
    logits = to_tensor(rows, stop_gradient=False)
    weights, _ = route(logits, 2, scoring=scoring, num_routers=2)
    (gradient,) = paddle.grad(weights, [logits], to_tensor([[1, -2]] * 4))
    assert_allclose(to_numpy(weights).sum(axis=1), [1, 0, 1, 1], rtol=1e-6)
    assert np.isfinite(to_numpy(gradient)).all()


@pytest.mark.parametrize("trains", [False, True])
def test_bad_options_are_refused(trains):
    logits = to_tensor(np.ones((2, 6)), stop_gradient=not trains)
    for count in 0, 4:
        with pytest.raises(ValueError, match="num_routers must"):
            route(logits, 1, num_routers=count)
    with pytest.raises(ValueError, match=r"top_k must be in \[1, 3\]"):
        route(logits, 4, num_routers=2)
    with pytest.raises(ValueError, match=r"expert_scale must have shape \[3\]"):
        route(logits, 1, num_routers=2, expert_scale=to_tensor(np.ones(6)))
    with pytest.raises(TYPE_ERRORS, match="expert_scale must be float32"):
        route(logits, 1, expert_scale=to_tensor(np.ones(6), "float16"))
