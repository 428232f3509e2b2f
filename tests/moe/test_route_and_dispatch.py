"""`route_and_dispatch` against the references, and bit for bit against its three parts."""

import numpy as np
import paddle
import pytest
from numpy.testing import assert_array_equal
from op_table import assert_same, read

import paddle_fused as pf
from paddle_fused.moe import _route_then_dispatch
from paddle_fused.testing import OpChecks, to_numpy, to_tensor
from paddle_fused.testing._calls import on_device, on_used_memory


def bias(experts, size=0.1):
    return size * np.random.default_rng(experts).standard_normal(experts)


# The logits of a token, top_k, and the options. Each takes another way through the kernel.
ROUTERS = {
    "Qwen3": (128, 8, {}),
    "Qwen3-Next": (512, 10, {}),
    "Mixtral": (8, 2, {}),
    "whole softmax": (64, 6, dict(renormalize=False)),
    "ERNIE 4.5": (64, 6, dict(bias=bias(64, 0.01))),
    "ERNIE 5.5": (256, 8, dict(scoring="sigmoid", num_routers=2, expert_scale=1 + bias(128))),
    "GLM": (160, 8, dict(scoring="sigmoid", bias=bias(160), routed_scale=2.5)),
    "Kimi": (384, 8, dict(scoring="sigmoid", bias=bias(384))),
    "DeepSeek": (256, 8, dict(scoring="sigmoid", bias=bias(256), n_group=8, topk_group=4)),
    "sqrt_softplus": (256, 6, dict(scoring="sqrt_softplus", bias=bias(256))),
    "odd": (11, 3, {}),
    "wide top_k": (48, 40, {}),
}
SCHEMES = [
    ("fp8_block", "column_major"),
    ("fp8_block", "row_major"),
    ("fp8_block_ue8m0", "column_major"),
    ("fp8_token", None),
    ("int8_token", None),
    ("mxfp8", "column_major"),
    ("mxfp8", "swizzled"),
    ("mxfp4", "row_major"),
    ("nvfp4", "swizzled"),
]
LAYOUTS = {
    "dropless": {},
    "masked": dict(capacity=3),
    "aligned": dict(align=8, return_ends=True, return_row_experts=True),
    "one rank": dict(num_experts=4, first_expert=8, align=4, return_ends=True),
}
each_layout = pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)


def assert_is_its_parts(x, logits, top_k, format=None, **options):
    options = {"zero_padding": True, **on_device(options)}
    fused = on_used_memory(
        lambda: [
            *(out := pf.route_and_dispatch(x, logits, top_k, format=format, **options))[:2],
            *out[2],
        ]
    )
    assert_same(read(fused), read(_route_then_dispatch(x, logits, top_k, format, options)))


def inputs(tokens, width, num_logits, dtype="bfloat16"):
    random = np.random.default_rng(tokens)
    x, logits = (random.standard_normal((tokens, size)) for size in (width, num_logits))
    return to_tensor(x, dtype), to_tensor(logits)


@pytest.mark.parametrize("router", ROUTERS)
@pytest.mark.parametrize("tokens", [1, 19])
def test_every_router(router, tokens):
    num_logits, top_k, options = ROUTERS[router]
    OpChecks().check_route_and_dispatch(
        [tokens, 128], num_logits, top_k, format="fp8_block", **options
    )
    assert_is_its_parts(*inputs(tokens, 64, num_logits), top_k, **options)


@each_layout
@pytest.mark.parametrize("format, scale_layout", SCHEMES)
def test_every_format_in_every_layout(layout, format, scale_layout):
    options = dict(layout, format=format, scale_layout=scale_layout)
    options.update({"global_scale": 3.0} if format == "nvfp4" else {})
    OpChecks().check_route_and_dispatch([7, 672], 16, 3, **options)
    assert_is_its_parts(*inputs(5, 160, 16, "float16"), 3, **options)


@each_layout
@pytest.mark.parametrize("tokens", [0, 2, 16, 17, 33, 65, 128, 129])
def test_every_number_of_tokens(layout, tokens):
    assert_is_its_parts(*inputs(tokens, 32, 16), 2, "fp8_block", **layout)


@pytest.mark.parametrize("format", [None, "fp8_block", "int8_token"])
@pytest.mark.parametrize("width", [1, 24, 4104, 7168, 8192, 8208])
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_every_width(format, width, dtype):
    assert_is_its_parts(*inputs(2, width, 8, dtype), 5, format)


@pytest.mark.large
@pytest.mark.parametrize("router", ROUTERS)
@pytest.mark.parametrize("tokens, width", [(3, 7168), (16, 2048), (61, 2560), (128, 7168)])
def test_decode_steps_of_real_sizes(router, tokens, width):
    num_logits, top_k, options = ROUTERS[router]
    options = dict(options, format="fp8_block", scale_layout="column_major", align=4)
    assert_is_its_parts(*inputs(tokens, width, num_logits), top_k, **options)


@pytest.mark.parametrize("tokens", [5, 40])
def test_padding_replayed_ids_and_rows_that_defeat_the_quick_chooser(tokens):
    random = np.random.default_rng(0)
    x, logits = inputs(tokens, 128, 128)
    hard = 1 + random.integers(0, 4, (tokens, 128)) * 2.0**-23
    hard[:, 7], hard[0], hard[1, ::2], hard[2] = 1e6, np.nan, np.inf, -np.inf
    assert_is_its_parts(x, to_tensor(hard), 8, "fp8_block")
    assert_is_its_parts(
        x, to_tensor(to_numpy(logits), "bfloat16"), 8, token_mask=np.arange(tokens) % 3 > 0
    )
    ids = random.choice([-1, 0, 5, 127, 128, 2**32 + 5, 2**16 + 5], (tokens, 8))
    assert_is_its_parts(x, logits, 8, "fp8_block", expert_ids=ids, capacity=4)


@pytest.mark.parametrize("format", ["fp8_block", "fp8_token", "mxfp4"])
def test_values_that_are_not_finite(format):
    x = np.ones((3, 256))
    x[0, 3], x[1, 200], x[2] = np.nan, np.inf, 0
    assert_is_its_parts(to_tensor(x, "bfloat16"), inputs(3, 1, 8)[1], 2, format)


def test_gradients_are_those_of_the_parts():
    def gradients(function):
        leaves = inputs(4, 8, 6, "float32")
        for leaf in leaves:
            leaf.stop_gradient = False
        outputs = function(*leaves)
        d_outs = [to_tensor(np.arange(np.prod(out.shape)).reshape(out.shape)) for out in outputs]
        return read(paddle.grad(outputs, leaves, d_outs))

    def fused(x, logits):
        weights, _, sent = pf.route_and_dispatch(x, logits, 2, capacity=2)
        return [weights, sent.x]

    def parts(x, logits):
        weights, ids = pf.route(logits, 2)
        return [weights, pf.dispatch(x, ids, 6, 2).x]

    for got, expected in zip(gradients(fused), gradients(parts)):
        assert_array_equal(got, expected)
        assert got.any()


@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize(
    "tokens, options, error, message",
    [
        (3, {}, ValueError, r"same tokens|must have shape \[3, K\]"),
        (2, dict(x_scale=None), TypeError, "has no option 'x_scale'"),
        (2, dict(format="fp7"), ValueError, "format must be"),
        (2, dict(scale_layout="swizzled"), ValueError, "scale_layout needs"),
        (2, dict(format="fp8_block", scale_layout="swizzled"), (ValueError, TypeError), "swizzled"),
        (2, dict(format="fp8_token", scale_layout="column_major"), ValueError, "one scale"),
        (2, dict(global_scale=2.0), ValueError, "global_scale needs a format"),
        (2, dict(num_experts=0), ValueError, "num_experts must be in"),
        (2, dict(num_routers=3), ValueError, "num_routers must divide"),
        (2, dict(capacity=-1), ValueError, "capacity must not be negative"),
    ],
)
def test_bad_arguments_are_refused(trains, tokens, options, error, message):
    logits = to_tensor(np.ones((2, 4)), stop_gradient=not trains)
    with pytest.raises(error, match=message):
        pf.route_and_dispatch(to_tensor(np.ones((tokens, 32))), logits, 2, **options)
