"""`moe_expert_dispatch` takes the choices of the swapped `get_moe_scores`, if they still hold."""

import numpy as np
import paddle
import pytest
from numpy.testing import assert_array_equal
from upstream.fastdeploys import stand_in

from paddle_fused import fastdeploy as fd
from paddle_fused.fastdeploy.swap import routed_once
from paddle_fused.testing import to_numpy, to_tensor

TOP_K = 4


def inputs(tokens=9):
    rng = np.random.default_rng(0)
    x = to_tensor(rng.standard_normal((tokens, 16)), "bfloat16")
    return x, to_tensor(rng.standard_normal((tokens, 32))), to_tensor(rng.random(32))


def both(x, logits, bias, module=routed_once, scale=2.5, top_k=TOP_K, between=None):
    scores, weights, ids = module.get_moe_scores(logits, 4, 2, TOP_K, scale, bias, True)
    between and between(scores)
    outputs = module.moe_expert_dispatch(x, scores, None, None, top_k, False, "w16a16", True)
    return weights, ids, outputs


@pytest.mark.parametrize("tokens", [0, 1, 9, 1500])
def test_the_choices_stay_in_the_routers_order_and_all_else_is_alike(tokens):
    weights, ids, ours = both(*inputs(tokens))
    theirs = both(*inputs(tokens), fd)[2]
    assert ours[3] is weights and ours[4].dtype == paddle.int32
    assert_array_equal(to_numpy(ours[4]), to_numpy(ids))

    def by_expert(rows, ends, row_map, weights, ids, *rest):
        order = np.arange(tokens)[:, None], ids.argsort(1)
        return rows, ends, row_map.T[order], weights[order], ids[order], *rest

    for one, other in zip(*(by_expert(*map(to_numpy, outputs)) for outputs in (ours, theirs))):
        assert_array_equal(one, other)


@pytest.mark.parametrize(
    "change",
    [
        {"top_k": 2},
        {"scale": -1.0},
        pytest.param({"between": lambda x: x.scale_(-1)}, marks=pytest.mark.paddle_kernels),
    ],
    ids=["top_k", "scale", "in_place"],
)
def test_it_routes_again_if_that_would_choose_otherwise(change):
    for one, other in zip(both(*inputs(), **change)[2], both(*inputs(), fd, **change)[2]):
        assert_array_equal(to_numpy(one), to_numpy(other))


@pytest.mark.host
@pytest.mark.paddle_kernels
@pytest.mark.parametrize("full_graph", [True, False], ids=["full_graph", "sot"])
def test_a_graph_routes_once_too(full_graph):
    with stand_in() as modules, fd.install():
        moe, ops = modules.moe, modules.ops

        def layer(x, logits, bias):
            scores, _, ids = moe.get_moe_scores(logits, 4, 2, TOP_K, 2.5, bias, True)
            return ids, ops.moe_expert_dispatch(
                x, scores, None, None, TOP_K, False, "w16a16", True
            )[4]

        routed, dispatched = paddle.jit.to_static(layer, full_graph=full_graph)(*inputs())
    assert routed.tolist() == dispatched.tolist() != both(*inputs(), fd)[2][4].tolist()
