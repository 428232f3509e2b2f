"""`route` has kernels for each kind of router, number of experts and batch, which must agree."""

import numpy as np
import pytest
from backend import EMULATED
from inputs import normal
from numpy.testing import assert_array_equal

from paddle_fused import route
from paddle_fused.testing import round_to, to_numpy, to_tensor
from paddle_fused.testing._moe_asserts import assert_routed

# Enough for narrow teams, and not a whole number of warps.
MANY_TOKENS = 99 if EMULATED else 6403

SIGMOID = dict(scoring="sigmoid", routed_scale=2.5)
ROUTERS = {
    "softmax": (False, {}),
    "whole_softmax": (False, dict(renormalize=False)),
    "biased_softmax": (True, {}),
    "biased_sigmoid": (True, SIGMOID),
    "grouped_sigmoid": (True, dict(n_group=8, topk_group=4, **SIGMOID)),
    "any_other": (True, dict(scoring="sqrt_softplus")),
}

# Each fills some kernel's lanes, or falls short of that.
SHAPES = [(8, 2), (16, 4), (32, 4), (60, 4), (64, 6), (96, 8), (128, 8), (160, 8), (192, 6)]
SHAPES += [(256, 8), (288, 8), (384, 8), (512, 10), (896, 16), (1024, 8)]


def near_ties(rng, experts, top_k):
    """One expert is far ahead, and many more than `top_k` are a few float32 steps apart."""
    row = -4 - rng.random(experts)
    close = rng.permutation(experts)[: 3 * top_k]
    row[close] = 2.0**-6 + 2.0**-29 * rng.permutation(len(close))
    row[close[0]] = 30
    return row


def make_logits(experts, top_k, dtype):
    rng = np.random.default_rng(experts)
    smooth = 2 * rng.standard_normal((6, experts))
    hard = [
        near_ties(rng, experts, top_k),
        rng.choice([-1.25, 0.5, 2.0], experts),
        np.where(rng.random(experts) < 3 / experts, smooth[0], np.nan),
        np.sort(smooth[1]),
        np.where(np.arange(experts) % 32 < 2, smooth[2] + 6, smooth[2]),  # the best share a lane
    ]
    return round_to([*smooth, *hard], dtype)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("router", ROUTERS)
@pytest.mark.parametrize("experts, top_k", SHAPES)
def test_few_tokens_many_tokens_and_unaligned_rows_agree(experts, top_k, router, dtype):
    has_bias, options = ROUTERS[router]
    if experts % options.get("n_group", 1):
        options = dict(options, n_group=5, topk_group=2)
    logits = make_logits(experts, top_k, dtype)
    bias = normal(np.random.default_rng(0), experts, scale=0.01) if has_bias else None

    def routed(tensor):
        return route(tensor, top_k, bias=to_tensor(bias) if has_bias else None, **options)

    few = routed(to_tensor(logits, dtype))
    assert_routed(*few, logits, top_k, bias=bias, **options)

    which = np.arange(MANY_TOKENS) % len(logits)
    many = routed(to_tensor(logits[which], dtype))
    unaligned = routed(to_tensor(np.append(0, logits), dtype)[1:].reshape(logits.shape))
    for expected, of_many, of_unaligned in zip(map(to_numpy, few), many, unaligned):
        assert_array_equal(to_numpy(of_many), expected[which])
        assert_array_equal(to_numpy(of_unaligned), expected)


@pytest.mark.parametrize("tokens", [9, MANY_TOKENS])
@pytest.mark.parametrize("experts, top_k", SHAPES)
def test_logits_that_short_keys_cannot_tell_apart_are_ranked_exactly(experts, top_k, tokens):
    rng = np.random.default_rng(top_k)
    logits = normal(rng, tokens, experts)
    logits[::3] = [near_ties(rng, experts, top_k) for _ in logits[::3]]
    _, ids = route(to_tensor(logits), top_k)
    assert_array_equal(to_numpy(ids), np.argsort(-logits, kind="stable")[:, :top_k])


@pytest.mark.parametrize("experts, top_k", [(8, 2), (64, 6), (256, 8)])
def test_padding_among_many_tokens_gets_no_experts(experts, top_k):
    logits = make_logits(experts, top_k, "float32")[np.arange(MANY_TOKENS) % 11]
    mask = np.arange(MANY_TOKENS) % 3 > 0
    result = route(to_tensor(logits), top_k, token_mask=to_tensor(mask, "bool"))
    assert_routed(*result, logits, top_k, token_mask=mask)
