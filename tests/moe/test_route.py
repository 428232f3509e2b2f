"""`route`: the choice, the weights, their gradient and bad input."""

import itertools

import numpy as np
import paddle
import pytest
from inputs import DTYPES, normal, zeros
from numpy.testing import assert_allclose, assert_array_equal

from paddle_fused import route
from paddle_fused.testing import moe as reference
from paddle_fused.testing import round_to, to_numpy, to_tensor
from paddle_fused.testing._moe_asserts import WEIGHT_RTOL, assert_route_gradient, assert_routed

inf, nan = np.inf, np.nan
SCORINGS = ["softmax", "sigmoid", "sqrt_softplus"]

# experts, n_group, topk_group, top_k
# fmt: off
SHAPES = [
    # Real models.
    (8, 1, 1, 2), (32, 1, 1, 8), (60, 1, 1, 4), (64, 1, 1, 6), (128, 1, 1, 8), (160, 8, 3, 6),
    (256, 8, 4, 8), (384, 1, 1, 8), (512, 1, 1, 10),
    # Around the lane counts, and every expert chosen.
    (1, 1, 1, 1), (2, 1, 1, 2), (31, 1, 1, 31), (33, 1, 1, 32), (63, 1, 1, 33), (65, 1, 1, 65),
    (129, 1, 1, 1), (255, 1, 1, 9), (257, 1, 1, 64), (513, 1, 1, 3),
    # Groups of one, of two and of odd sizes; more groups than lanes; every group kept.
    (6, 6, 3, 2), (64, 32, 5, 10), (15, 3, 2, 10), (35, 7, 1, 5), (64, 8, 4, 6), (128, 4, 2, 8),
    (128, 8, 8, 8), (99, 33, 32, 7), (256, 2, 1, 16), (256, 16, 4, 8), (256, 64, 9, 8),
    (260, 130, 70, 4), (384, 12, 5, 8), (512, 8, 4, 8), (512, 16, 1, 32),
    # Many experts.
    (1024, 1, 1, 8), (1024, 32, 4, 16), (1025, 1, 1, 5), (2048, 8, 3, 12), (4096, 1, 1, 70),
    (4096, 64, 8, 8), (4096, 512, 100, 3),
]
# fmt: on


def make_logits(rng, tokens, experts, dtype):
    """Tokens take turns: smooth, tied, sprinkled with NaN and -inf, nearly all NaN, and so on."""
    smooth = 2 * rng.standard_normal((tokens, experts))
    chance = rng.random(smooth.shape)
    kinds = [
        smooth,
        rng.choice([-1.25, 0.5, 2.0], smooth.shape),
        np.where(chance < 0.2, nan, np.where(chance < 0.4, -inf, smooth)),
        np.where(chance < 3 / experts, smooth, nan),
        np.where(chance < 0.5, -0.0, 0.0),
        np.where(chance < 2 / experts, 3.0, -1.0),
        np.sort(smooth),
        np.where(np.arange(experts) % 32 == 5, smooth + 6, smooth),  # the best share a lane
        np.where(np.arange(experts) // 8 == 1, smooth + 6, smooth),  # or a vector
    ]
    return round_to(np.array(kinds)[np.arange(tokens) % len(kinds), np.arange(tokens)], dtype)


def run(logits, top_k, dtype="float32", bias=None, expert_ids=None, **options):
    return route(
        logits if isinstance(logits, paddle.Tensor) else to_tensor(logits, dtype),
        top_k,
        bias=None if bias is None else to_tensor(bias),
        expert_ids=None if expert_ids is None else to_tensor(expert_ids, "int64"),
        **options,
    )


def check(logits, top_k, dtype="float32", **options):
    assert_routed(*run(logits, top_k, dtype, **options), logits, top_k, **options)


@pytest.mark.parametrize("experts, n_group, topk_group, top_k", SHAPES)
def test_every_option_matches_the_reference(experts, n_group, topk_group, top_k):
    rng, dtypes = np.random.default_rng(experts + n_group), itertools.cycle(DTYPES)
    biases = [None, normal(rng, experts, scale=0.3), rng.choice([-1.5, -1.0], experts)]
    for scoring, bias, renormalize in itertools.product(SCORINGS, biases, [True, False]):
        dtype = next(dtypes)
        options = dict(scoring=scoring, bias=bias, n_group=n_group, topk_group=topk_group)
        logits = make_logits(rng, 9, experts, dtype)
        check(logits, top_k, dtype, renormalize=renormalize, routed_scale=2.5, **options)


@pytest.mark.parametrize("seed", range(4))
def test_random_shapes_match_the_reference(seed):
    rng = np.random.default_rng(seed)
    for _ in range(25):
        n_group, size = (int(n) for n in rng.choice([1, 2, 3, 4, 5, 8, 16, 20, 32, 33], 2))
        topk_group = int(rng.integers(n_group)) + 1
        top_k = int(rng.integers(min(size * topk_group, 40))) + 1
        dtype, scoring = str(rng.choice(DTYPES)), str(rng.choice(SCORINGS))
        bias = normal(rng, n_group * size, scale=0.3) if rng.random() < 0.6 else None
        logits = make_logits(rng, rng.integers(5, 20), n_group * size, dtype)
        options = dict(scoring=scoring, bias=bias, n_group=n_group, topk_group=topk_group)
        check(logits, top_k, dtype, renormalize=rng.random() < 0.5, **options)


@pytest.mark.parametrize(
    "tokens", [1, 2, 17, 133, *(pytest.param(n, marks=pytest.mark.large) for n in (1057, 4099))]
)
@pytest.mark.parametrize("shape", [(64, 1, 1, 6), (256, 8, 4, 8), (1024, 16, 4, 9)], ids=str)
def test_a_token_is_routed_the_same_in_any_batch(shape, tokens):
    (experts, n_group, topk_group, top_k), rng = shape, np.random.default_rng(1)
    logits = make_logits(rng, 19, experts, "bfloat16")
    which = np.arange(tokens) % 19
    for scoring, bias in [("softmax", None), ("sigmoid", normal(rng, experts, scale=0.3))]:
        options = dict(scoring=scoring, bias=bias, n_group=n_group, topk_group=topk_group)
        few = run(logits, top_k, "bfloat16", **options)
        assert_routed(*few, logits, top_k, **options)
        for expected, actual in zip(few, run(logits[which], top_k, "bfloat16", **options)):
            assert_array_equal(to_numpy(actual), to_numpy(expected)[which])


SIGMOID, RAW = dict(scoring="sigmoid"), dict(renormalize=False)
ODDS_OF_E = [np.e / (np.e + 1), 1 / (np.e + 1)]

# logits, options, ids, weights
KNOWN = {
    "all NaN": ([nan] * 8, {}, [0, 1, 2], [0, 0, 0]),
    "all NaN, with a bias": ([nan] * 4, dict(bias=[0, 1, 2, 3], **SIGMOID), [0, 1], [0, 0]),
    "all NaN, in groups": ([nan] * 8, dict(n_group=4, topk_group=2), [0, 1, 2], [0, 0, 0]),
    "all -inf": ([-inf] * 4, RAW, [0, 1], [0, 0]),
    "NaN is masked": ([nan, 0, 0, -inf], {}, [1, 2], [0.5, 0.5]),
    "NaN of either sign": ([-nan, nan, -3], SIGMOID, [2, 0], [1, 0]),
    "+inf takes all": ([0, inf, 1, inf], RAW, [1, 3, 2], [0.5, 0.5, 0]),
    "+inf, with a bias": ([0, inf, 1], dict(bias=[0.5, 0, 0]), [1, 0], [1, 0]),
    "+inf has a sigmoid of 1": ([0, inf], dict(**SIGMOID, **RAW), [1, 0], [1, 0.5]),
    "ties go to the lower id": ([0] * 384, {}, [0, 1, 2, 3], [0.25] * 4),
    "the two zeros tie": ([-0.0, 0.0], {}, [0], [1]),
    "one float32 step decides": ([1, 1 + 2**-23] * 128, {}, [1, 3], [0.5, 0.5]),
    "saturated sigmoids keep their order": ([30, 50, 40], SIGMOID, [1, 2], [0.5, 0.5]),
    "sigmoids that underflow": ([-201, -200, -300], SIGMOID, [1, 0], ODDS_OF_E),
    "sigmoids under 1e-20": ([-61, -60, -70], SIGMOID, [1, 0], ODDS_OF_E),
    "softmax that underflows": ([0, -200, -201], dict(bias=[0, 3, 2]), [1, 2], ODDS_OF_E),
    "huge logits": ([3e38, -3e38, 3e38], RAW, [0, 2, 1], [0.5, 0.5, 0]),
    "the bias only chooses": ([0, 0], dict(bias=[0, 9], **SIGMOID, **RAW), [1], [0.5]),
    "a NaN bias comes last": ([0, 0, 0], dict(bias=[nan, -5, inf]), [2, 1, 0], [1 / 3] * 3),
    "a group scores its best two": ([3, -9, 1, 1], dict(n_group=2, **SIGMOID), [2], [1]),
    "rejected groups lose to negative scores": (
        [0] * 4,
        dict(bias=[-9, -9, -3, -2], n_group=2, **SIGMOID),
        [3, 2],
        [0.5, 0.5],
    ),
    "rejected groups lose to NaN": ([0, 0, 9, nan], dict(n_group=2), [2, 3], [1, 0]),
    "a scale of 0": ([1, 2], dict(routed_scale=0), [1], [0]),
}


@pytest.mark.parametrize("logits, options, ids, weights", KNOWN.values(), ids=KNOWN)
def test_known_answers(logits, options, ids, weights):
    ours = [to_numpy(tensor) for tensor in run([logits], len(ids), **options)]
    for result in ours, reference.route([logits], len(ids), **options):
        assert result[1].tolist() == [ids]
        assert_allclose(result[0], [weights], rtol=WEIGHT_RTOL)


def test_a_float32_bias_is_not_rounded_to_the_logits_dtype():
    _, ids = run([[0, 0]], 1, "bfloat16", bias=[7.0, 7.001], scoring="sigmoid")
    assert to_numpy(ids).tolist() == [[1]]


@pytest.mark.parametrize("dtype", [*DTYPES, "float64"])
@pytest.mark.parametrize("shape", [(64,), (1, 64)], ids=str)
def test_the_bias_may_be_a_row_of_any_float(dtype, shape):
    rng = np.random.default_rng(2)
    logits, bias = normal(rng, 5, 64), normal(rng, *shape, dtype=dtype)
    assert_routed(*route(to_tensor(logits), 4, bias=to_tensor(bias, dtype)), logits, 4, bias=bias)


@pytest.mark.parametrize("shape", [(16,), (2, 3, 16), (0, 16), (2, 0, 16)], ids=str)
def test_leading_axes_are_flattened(shape):
    logits = normal(np.random.default_rng(3), *shape)
    assert_array_equal(to_numpy(run(logits, 3)[1]), reference.route(logits, 3)[1], strict=True)


@pytest.mark.parametrize("dtype", DTYPES)
def test_inputs_may_start_at_any_address(dtype):
    rng = np.random.default_rng(4)
    logits, bias = normal(rng, 3, 256, dtype=dtype), normal(rng, 256)
    shifted = to_tensor(np.append(0, logits), dtype)[1:].reshape([3, 256])
    options = dict(scoring="sigmoid", n_group=8, topk_group=4)
    result = route(shifted, 8, bias=to_tensor(np.append(0, bias))[1:], **options)
    assert_routed(*result, logits, 8, bias=bias, **options)


@pytest.mark.parametrize("scoring", SCORINGS)
@pytest.mark.parametrize("renormalize", [True, False])
@pytest.mark.parametrize("experts, top_k", [(8, 3), (256, 8), (100, 70)])
def test_replay_weighs_the_given_experts(scoring, renormalize, experts, top_k):
    rng, options = np.random.default_rng(5), dict(scoring=scoring, renormalize=renormalize)
    logits = make_logits(rng, 9, experts, "float32")
    weights, chosen = run(logits, top_k, **options)
    replayed, _ = route(to_tensor(logits), top_k, expert_ids=chosen, **options)
    assert_allclose(to_numpy(replayed), to_numpy(weights), rtol=WEIGHT_RTOL)

    for dtype, hostile in ("int32", [2**31 - 1, -(2**31)]), ("int64", [2**32, 1 - 2**32, -(2**63)]):
        ids = rng.integers(experts, size=(9, top_k))  # with repeats
        ids = np.where(rng.random(ids.shape) < 0.3, rng.choice([experts, *hostile], ids.shape), ids)
        ids[1] = -1
        weights, same = route(to_tensor(logits), top_k, expert_ids=to_tensor(ids, dtype), **options)
        assert_array_equal(to_numpy(same), ids)
        expected, _ = reference.route(logits, top_k, expert_ids=ids, **options)
        assert_allclose(to_numpy(weights), expected, rtol=WEIGHT_RTOL)


def gradient_of(logits, d_weights, dtype="float32", **options):
    leaf = to_tensor(logits, dtype, stop_gradient=False)
    weights, ids = run(leaf, d_weights.shape[1], **options)
    assert ids.stop_gradient
    weights.backward(to_tensor(d_weights))
    assert_array_equal(to_numpy(leaf), logits)
    return leaf.grad, to_numpy(ids)


@pytest.mark.parametrize("scoring", SCORINGS)
@pytest.mark.parametrize("renormalize", [True, False])
@pytest.mark.parametrize(
    "dtype, shape, top_k, options",
    [
        ("float32", (3, 7), 1, {}),
        ("float32", (2, 2, 12), 4, dict(n_group=3, topk_group=2, routed_scale=2.5)),
        ("float32", (1, 130), 70, dict(bias=np.linspace(0, 1, 130), routed_scale=-0.5)),
        ("float32", (3, 5), 3, dict(expert_ids=[[4, 4, 0], [-1, 2, 5], [9, -1, 2**32]])),
        ("float32", (2, 5), 2, dict(routed_scale=0)),
        ("float16", (3, 33), 6, {}),
        ("bfloat16", (1, 256), 8, dict(n_group=8, topk_group=4)),
    ],
)
def test_gradient_matches_finite_differences(scoring, renormalize, dtype, shape, top_k, options):
    rng = np.random.default_rng(6)
    logits = normal(rng, *shape, dtype=dtype)
    d_weights = normal(rng, logits.size // shape[-1], top_k)
    options = dict(options, scoring=scoring, renormalize=renormalize)
    actual, options["expert_ids"] = gradient_of(logits, d_weights, dtype, **options)
    assert_route_gradient(actual, logits, d_weights, dtype, **options)


@pytest.mark.parametrize("scoring", SCORINGS)
@pytest.mark.parametrize("renormalize", [True, False])
def test_masked_logits_get_no_gradient(scoring, renormalize):
    logits = np.array([[nan, nan, nan, nan], [nan, 1, -inf, 0.5], [-inf, inf, 0, -300]])
    d_weights = np.arange(9.0).reshape(3, 3)
    gradient = to_numpy(gradient_of(logits, d_weights, scoring=scoring, renormalize=renormalize)[0])
    assert np.isfinite(gradient).all() and gradient[1, 1] != 0
    assert not gradient[~np.isfinite(logits)].any()


def test_no_tokens_have_an_empty_gradient():
    assert gradient_of(np.zeros((0, 8)), np.zeros((0, 2)))[0].shape == [0, 8]


# What differs from route(zeros(2, 8), 2), with tensors given as (shape, dtype).
BAD_CALLS = [
    (ValueError, r"top_k must be in \[1, 8\], got 0", dict(top_k=0)),
    (ValueError, r"top_k must be in \[1, 8\], got 9", dict(top_k=9)),
    (ValueError, r"top_k must be in \[1, 8\]", dict(top_k=2**32 + 1)),
    (ValueError, r"top_k must be in \[1, 4\], got 5", dict(top_k=5, n_group=4, topk_group=2)),
    (ValueError, "n_group must divide", dict(n_group=3)),
    (ValueError, "n_group must divide", dict(n_group=0)),
    (ValueError, "topk_group must be in", dict(n_group=2, topk_group=3)),
    (ValueError, "topk_group must be in", dict(topk_group=0)),
    (ValueError, "scoring must be", dict(scoring="tanh")),
    (ValueError, "routed_scale must be finite", dict(routed_scale=nan)),
    (ValueError, "1 to 4096 experts", dict(logits=((2, 4097), "float32"))),
    (ValueError, "1 to 4096 experts", dict(logits=((2, 0), "float32"))),
    (ValueError, "1 to 4096 experts", dict(logits=((), "float32"), top_k=1)),
    (ValueError, "bias must have shape", dict(bias=((7,), "float32"))),
    (ValueError, "bias must have shape", dict(bias=((2, 8), "float32"))),
    (ValueError, "expert_ids must have shape", dict(expert_ids=((2, 3), "int64"))),
    (TypeError, "logits must be float32", dict(logits=((2, 8), "float64"))),
    (TypeError, "logits must be a paddle.Tensor", dict(logits=None)),
    (TypeError, "bias must be floating", dict(bias=((8,), "int32"))),
    (TypeError, "expert_ids must be int32 or int64", dict(expert_ids=((2, 2), "float32"))),
    (TypeError, "top_k cannot be 1.5", dict(top_k=1.5)),
]


@pytest.mark.parametrize("error, message, changes", BAD_CALLS)
def test_bad_arguments_are_refused(error, message, changes):
    arguments = {"logits": ((2, 8), "float32"), "top_k": 2, **changes}
    for name, value in arguments.items():
        if isinstance(value, tuple):
            arguments[name] = zeros(*value[0], dtype=value[1])
    with pytest.raises(error, match=f"route: .*{message}"):
        route(**arguments)


@pytest.mark.parametrize("dtype", ["uint8", "int8", "int16"])
@pytest.mark.parametrize("leading", [(6,), (2, 3)])
def test_replayed_ids_may_be_narrow_and_have_the_leading_axes_of_the_logits(dtype, leading):
    rng = np.random.default_rng(0)
    logits, ids = normal(rng, 2, 3, 200), rng.integers(-1, 200, (6, 4)).astype(dtype)
    ids[0, 0] = np.array(-1).astype(dtype)
    weights, echoed = route(
        to_tensor(logits), 4, expert_ids=to_tensor(ids.reshape(*leading, 4), dtype)
    )
    expected, _ = reference.route(logits.reshape(6, 200), 4, expert_ids=ids.astype(np.int64))
    assert_array_equal(to_numpy(echoed), ids)
    assert_allclose(to_numpy(weights), expected, WEIGHT_RTOL)
