"""Our forms of Paddle's `fused_bias_act` and `fp8_quant_blockwise`, and the per-token FP8 op."""

import math

import numpy as np
import paddle
import pytest
from inputs import blocks_of_all_sizes, each_dtype, offset_view, stored, uniform, zeros
from numpy.testing import assert_array_equal
from upstream.fastdeploys import stand_in

from paddle_fused import fastdeploy as fd
from paddle_fused.testing import round_to, to_numpy, to_tensor
from paddle_fused.testing._compare import assert_between
from paddle_fused.testing.formats import encode_fp8

ACTIVATIONS = {
    "swiglu": lambda x: x / (1 + np.exp(-x)),
    "geglu": lambda x: x * np.vectorize(math.erfc, otypes=[float])(-x / 2**0.5) / 2,
    "relu": lambda x: np.maximum(x, 0),
}
ACTIVATIONS["gelu"] = ACTIVATIONS["geglu"]


@each_dtype
@pytest.mark.parametrize("method", ACTIVATIONS)
@pytest.mark.parametrize("shape", [(3, 2), (5, 32), (2, 3, 26), (3, 2064), (0, 16), (8, 12)])
@pytest.mark.parametrize("bias_offset", [None, 0, 1])
def test_fused_bias_act_rounds_each_step(dtype, method, shape, bias_offset):
    x, bias = uniform(shape, dtype, bound=3), uniform(shape[-1], dtype, seed=1, bound=1)
    given = None if bias_offset is None else offset_view(bias, dtype, bias_offset)
    out = fd.fused_bias_act(to_tensor(x, dtype), given, act_method=method)

    summed = x if given is None else round_to(x + bias, dtype)
    g, u = np.split(summed, 2, -1) if method.endswith("glu") else (summed, 1)
    ends = [
        round_to(round_to(ACTIVATIONS[method](g) * (1 + error), dtype) * u, dtype)
        for error in (-2e-6, 2e-6)  # of the activation in float32
    ]
    assert_between(out, np.minimum(*ends), np.maximum(*ends), "fused_bias_act")


@pytest.mark.parametrize("shape", [(1, 4), (5, 640), (8, 448), (130, 256), (0, 128)])
@pytest.mark.parametrize("dtype, transposes", [("bfloat16", True), ("float16", False)])
@pytest.mark.parametrize("scales", ["exact", "pow2", "ue8m0"])
def test_blockwise_fp8_has_paddles_bits(shape, dtype, transposes, scales):
    (tokens, width), x = shape, blocks_of_all_sizes(shape, dtype)
    x[1:2] = 0
    flags = {"using_pow2_scale": scales == "pow2", "using_ue8m0_scale": scales == "ue8m0"}
    q, scale = fd.fp8_quant_blockwise(
        to_tensor(x, dtype), output_scale_transpose=transposes, **flags
    )

    blocks = np.pad(x, [(0, 0), (0, -width % 128)]).reshape(tokens, -(-width // 128), 128)
    ranges = abs(blocks).max(axis=2)
    gains = round_to(448 / np.where(ranges == 0, 448, ranges), "float32")
    gains = gains if scales == "exact" else 2 ** np.floor(np.log2(gains))
    scaled = round_to(x * gains.repeat(128, axis=1)[:, :width], "float32")
    assert_array_equal(to_numpy(q), encode_fp8(scaled))

    expected = np.pad(round_to(1 / gains, "float32"), [(0, -tokens % 4), (0, 0)])
    if scales == "ue8m0":
        exponents = np.pad(127 - np.log2(gains), [(0, -tokens % 4), (0, -gains.shape[1] % 4)])
        expected = exponents.astype(np.uint8).view("<i4")
    assert scale.is_contiguous()
    assert_array_equal(to_numpy(scale), expected.T if transposes else expected)


def test_blockwise_fp8_has_a_floor_and_survives_the_smallest_values():
    x = to_tensor([[0.5] * 4, [2.0**-126] * 4], "bfloat16")
    floored = fd.fp8_quant_blockwise(x, 448.0, using_pow2_scale=False)
    assert floored[1].tolist() == [[1, 1, 0, 0]] and to_numpy(floored[0])[0, 0] == encode_fp8(0.5)
    q, scale = fd.fp8_quant_blockwise(x)
    assert to_numpy(scale)[0, 1] == 2.0**-127 and to_numpy(q)[1, 0] == encode_fp8(2.0)


@each_dtype
@pytest.mark.parametrize("shape", [(1, 8), (5, 7168), (70, 40), (2, 3, 16)])
@pytest.mark.parametrize("scale_ub", [0.0, -1.0, 2.0])
def test_the_per_token_op_fills_its_buffers_and_no_more(dtype, shape, scale_ub):
    x, results = to_tensor(uniform(shape, dtype), dtype), []
    with stand_in() as modules:
        for ops in fd, modules.ops:
            out = stored(np.full((shape[0] + 1, *shape[1:]), 7), "fp8")
            scales = zeros(*shape[:-1], 1)
            assert ops.dynamic_per_token_scaled_fp8_quant(out, x, scales, scale_ub) is None
            results.append([to_numpy(out), to_numpy(scales)])
    for got, expected in zip(*results):
        assert_array_equal(got, expected)


@each_dtype
@pytest.mark.parametrize("shape", [(4,), (1, 1), (3, 4), (5, 1027), (16,)])
def test_the_per_token_op_takes_one_axis_and_any_width(dtype, shape):
    x = uniform(shape, dtype)
    rows = np.float32(x.reshape(-1, shape[-1]))
    out, scales = stored(np.zeros(shape), "fp8"), zeros(len(rows))
    fd.dynamic_per_token_scaled_fp8_quant(out, to_tensor(x, dtype), scales, 0.0)
    expected = abs(rows).max(axis=1, keepdims=True) / np.float32(448)
    assert_array_equal(to_numpy(scales), expected[:, 0])
    assert_array_equal(to_numpy(out), encode_fp8(rows * (1 / expected)).reshape(shape))


@pytest.mark.host
@pytest.mark.paddle_kernels
def test_a_full_graph_refuses_the_op_that_it_could_drop():
    def quantize(x):
        fd.dynamic_per_token_scaled_fp8_quant(x, x, x, 0.0)

    graph = paddle.jit.to_static(quantize, full_graph=True)
    with pytest.raises(NotImplementedError, match="would drop it"):
        graph(zeros(1, 8))


def test_what_we_do_not_serve_is_refused():
    x, out = zeros(2, 8, dtype="bfloat16"), stored(np.zeros((2, 8)), "fp8")
    per_token = fd.dynamic_per_token_scaled_fp8_quant
    for message, call in {
        "quantisation": lambda: fd.fused_bias_act(x, quant_scale=0.5),
        "is not supported": lambda: fd.fused_bias_act(x, smooth=x),
        "compute_dtype": lambda: fd.fused_bias_act(x, compute_dtype="fp16"),
        "floating-point": lambda: fd.fused_bias_act(zeros(2, 8, dtype="int32")),
        "act_method must be": lambda: fd.fused_bias_act(x, act_method="silu"),
        "bias must have shape": lambda: fd.fused_bias_act(x, zeros(4, dtype="bfloat16")),
        "bias must be bfloat16": lambda: fd.fused_bias_act(x, zeros(8)),
        "untransposed": lambda: fd.fp8_quant_blockwise(x, input_transpose=True),
        "1x128": lambda: fd.fp8_quant_blockwise(x, quant_method="128x128"),
        "float16 or bfloat16": lambda: fd.fp8_quant_blockwise(zeros(2, 8)),
        "must have 2 axes": lambda: fd.fp8_quant_blockwise(zeros(8, dtype="float16")),
        "must have a row": lambda: per_token(out, zeros(2, 4), zeros(2, 1), 0.0),
        "a row for each": lambda: per_token(out, x, zeros(1, 1), 0.0),
        "out must be": lambda: per_token(x, x, zeros(2, 1), 0.0),
    }.items():
        with pytest.raises((TypeError, ValueError), match=message):
            call()
