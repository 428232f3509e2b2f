"""Inputs and comparisons that the MoE tests share."""

import numpy as np
import paddle
from numpy.testing import assert_allclose, assert_array_equal

from paddle_fused.testing import moe as reference
from paddle_fused.testing import round_to, to_numpy, to_tensor

DTYPES = ["float32", "float16", "bfloat16"]
HAS_FP8 = hasattr(paddle, "float8_e4m3fn")

# The relative and the absolute error of rounding once.
ROUNDING = {"float32": (2**-24, 2**-126), "float16": (2**-11, 2**-25), "bfloat16": (2**-8, 2**-126)}

# An exponent of 20 carries 20 float32 roundings into its result, and a sum of 4,096 scores 64.
WEIGHT_RTOL = 1e-5

# Paddle 2's own dispatch reports both as ValueError.
WRONG_TYPE = TypeError if HAS_FP8 else (TypeError, ValueError)

# A GPU build would multiply float32 matrices with 10-bit fractions.
if hasattr(paddle.base.core, "set_cublas_switch"):
    paddle.base.core.set_cublas_switch(False)


def normal(rng, *shape, dtype="float32", scale=1.0):
    return round_to(scale * rng.standard_normal(shape), dtype)


def zeros(*shape, dtype="float32"):
    return to_tensor(np.zeros(shape), dtype)


def stored(values, dtype):
    """A tensor of any dtype that the ops move. FP8 is given as its bytes."""
    if dtype != "fp8":
        return to_tensor(values, dtype)
    tensor = to_tensor(values, "uint8")
    return tensor.view(paddle.float8_e4m3fn) if HAS_FP8 else tensor


def decode_fp8(codes):
    exponent, fraction = codes >> 3 & 15, (codes & 7) / 8
    size = np.where(exponent == 0, fraction / 64, (1 + fraction) * 2.0 ** (exponent - 7.0))
    return np.where(codes & 127 == 127, np.nan, np.where(codes >= 128, -size, size))


def assert_rounded(tensor, expected, dtype, error=0.0):
    """The tensor is `expected`, computed to within `error` and then rounded once."""
    actual, (relative, absolute) = to_numpy(tensor), ROUNDING[dtype]
    assert actual.shape == expected.shape
    assert tensor.dtype == zeros(1, dtype=dtype).dtype
    excess = abs(actual - expected) - (relative * (abs(expected) + error) + absolute + error)
    assert (excess <= 0).all(), f"off by {excess.max()} more than rounding allows"


def finite_differences(function, x, step=1e-5):
    """The gradient of a scalar function, to about 1e-9."""
    gradient = np.zeros(x.shape)
    for index in np.ndindex(x.shape):
        nudge = np.zeros(x.shape)
        nudge[index] = step
        gradient[index] = (function(x + nudge) - function(x - nudge)) / (2 * step)
    return gradient


def close_calls(logits, top_k, scoring="softmax", bias=None, n_group=1, topk_group=1, **_):
    """The tokens whose choice hangs on a difference that float32 scores cannot resolve."""
    tokens, experts = logits.shape
    everyone = np.tile(np.arange(experts), (tokens, 1))
    scores, _ = reference.route(
        logits, experts, scoring=scoring, renormalize=False, expert_ids=everyone
    )
    shift = np.zeros(experts) if bias is None else np.ravel(bias)
    biased = np.where(np.isnan(logits), 0 if bias is None else -np.inf, scores + shift)
    resolution = 1e-6 * (scores.max(axis=1, keepdims=True) + abs(shift).max())

    close = np.zeros(tokens, bool)
    with np.errstate(invalid="ignore"):
        if topk_group < n_group:
            pairs = np.sort(biased.reshape(tokens, n_group, -1))[..., -2:]
            last = np.argsort(-pairs.sum(axis=2))[:, topk_group - 1]
            gaps = pairs - pairs[np.arange(tokens), last, None]
            near = (abs(gaps.sum(axis=2)) < resolution) & gaps.any(axis=2)
            close |= near.any(axis=1)
        if bias is not None:
            depth = min(top_k + 1, experts // n_group * topk_group)
            _, ids = reference.route(
                logits, depth, scoring=scoring, bias=bias, n_group=n_group, topk_group=topk_group
            )
            gaps = -np.diff(np.take_along_axis(biased, ids, axis=1))
            close |= ((gaps > 0) & (gaps < resolution)).any(axis=1)
    return close


def assert_routed(weights, ids, logits, top_k, **options):
    assert (weights.dtype, ids.dtype) == (paddle.float32, paddle.int64)
    assert weights.shape == ids.shape == [len(logits), top_k]
    ids, firm = to_numpy(ids), ~close_calls(logits, top_k, **options)
    assert firm.mean() >= 0.5, "these inputs test too little"
    assert_array_equal(ids[firm], reference.route(logits, top_k, **options)[1][firm])
    assert (np.diff(np.sort(ids)) > 0).all() and 0 <= ids.min() and ids.max() < logits.shape[1]
    expected, _ = reference.route(logits, top_k, expert_ids=ids, **options)
    assert_allclose(to_numpy(weights), expected, rtol=WEIGHT_RTOL, atol=1e-37, equal_nan=False)


def assert_live_rows_equal(tensor, expected, slots):
    actual = to_numpy(tensor)
    assert actual.shape == expected.shape
    live = np.unravel_index(slots[slots >= 0], expected.shape[:-1])
    assert_array_equal(actual[live], expected[live])


def layer_reference(state, x, top_k, capacity=None, beta=1.0, **options):
    """`MoELayer` as a sum over each token's choices, with no permutation."""

    def expert(token, up_gate, down):
        g, u = np.split(token @ up_gate, 2, axis=-1)
        return (u * g / (1 + np.exp(-beta * g))) @ down

    tokens, bias = x.reshape(-1, x.shape[-1]), state.get("router.correction_bias")
    weights, ids = reference.route(tokens @ state["router.weight"], top_k, bias=bias, **options)
    out, taken = np.zeros(tokens.shape), np.zeros(len(state["down_weight"]))
    for (t, k), e in np.ndenumerate(ids):
        if 0 <= e < len(taken) and (capacity is None or taken[e] < capacity):
            taken[e] += 1
            result = expert(tokens[t], state["up_gate_weight"][e], state["down_weight"][e])
            out[t] += weights[t, k] * result
    if "shared_down_weight" in state:
        out += expert(tokens, state["shared_up_gate_weight"], state["shared_down_weight"])
    return out.reshape(x.shape)
