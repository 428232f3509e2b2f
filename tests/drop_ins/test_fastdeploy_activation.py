"""The activation and quantisation ops under FastDeploy's names and signatures."""

import numpy as np
import pytest
from inputs import (
    INPUT_BOUND,
    block_format,
    blocks_of_all_sizes,
    each_dtype,
    offset_view,
    poison_padding,
    uniform,
)

from paddle_fused import fastdeploy as ops
from paddle_fused import quantize
from paddle_fused.testing import activation, formats, to_numpy, to_tensor
from paddle_fused.testing._activation_asserts import (
    assert_activation,
    assert_gradient,
    assert_quantized,
)
from paddle_fused.testing._calls import forward_and_backward
from paddle_fused.testing._compare import assert_equal, dtype_name
from paddle_fused.testing._differences import elementwise_gradients

RANGE_VARIABLE = "PER_TOKEN_QUANT_FP8_USE_FINEGRAINED_RANGE"
DENSE_OFFSET = float(np.float32(5e-7))
each_format = pytest.mark.parametrize("ue8m0", [False, True], ids=["float", "ue8m0"])


@pytest.fixture(autouse=True)
def default_range(monkeypatch):
    monkeypatch.delenv(RANGE_VARIABLE, raising=False)


def quantize_block(name, value, block_size=128, **options):
    """Any of the four ops on one block of `value`."""
    x = np.full((1, 1, 128), value)
    if name.startswith("fused"):  # silu(32) is 32 in float32
        x = np.concatenate([np.full_like(x, 32), x / 32], -1)
    inputs = [to_tensor(x), to_tensor([1], "int32")] if "mask" in name else [to_tensor(x[0])]
    return getattr(ops, name)(*inputs, block_size, **options)


QUANTIZERS = [
    "per_token_quant",
    "per_token_quant_padding",
    "masked_per_token_quant",
    "fused_mask_swiglu_fp8_quant",
]


@pytest.mark.parametrize("count_dtype", ["int32", "int64"])
def test_masked_swiglu_takes_upstreams_keywords(count_dtype):
    x, counts = uniform((3, 4, 64), "bfloat16"), [[2], [0], [4]]
    out = ops.group_swiglu_with_masked(
        input=to_tensor(poison_padding(x, counts), "bfloat16"),
        token_nums_per_expert=to_tensor(counts, count_dtype),
    )
    live = activation.live_rows(counts, 4)
    assert_activation(to_numpy(out)[live], activation.swiglu(x)[live], "bfloat16")


@each_dtype
@pytest.mark.parametrize("width", [16, 13])
@pytest.mark.parametrize("layout", ["interleave", "halves"])
def test_swigluoai_is_a_different_function_for_each_type(layout, width, dtype):
    alpha, limit = 1.702, 2.5 + 2**-12

    def exact(g, u):
        if layout != "interleave":
            return u * g / (1 + np.exp(-np.clip(alpha * g, -limit, limit)))
        g, u = np.minimum(g, limit), np.clip(u, -limit, limit)
        return (u + 1) * g / (1 + np.exp(-alpha * g))

    def arrange(halves):
        return np.stack(halves, -1 if layout == "interleave" else -2).reshape(7, -1)

    halves, d_out = uniform((2, 7, width), dtype), uniform((7, width), dtype, seed=1, bound=1)
    out, [gradient] = forward_and_backward(
        lambda x: ops.swigluoai(fc1_out_tensor=x, alpha=alpha, limit=limit, type=layout),
        [to_tensor(arrange(halves), dtype)],
        to_tensor(d_out, dtype),
    )
    assert_activation(out, exact(*halves), dtype)
    slopes = elementwise_gradients(exact, halves, d_out)
    assert_gradient(gradient, arrange(slopes), dtype, INPUT_BOUND)


@each_dtype
@pytest.mark.parametrize("shape", [(), (0, 8), (7,), (4, 16), (2, 3, 5), (2, 8200)], ids=str)
def test_gelu_tanh_takes_any_shape_at_any_address(shape, dtype):
    def exact(x):
        return x * 0.5 * (1 + np.tanh(0.7978845608028654 * (x + 0.044715 * x**3)))

    x, d_out = uniform(shape, dtype), uniform(shape, dtype, seed=1, bound=1)
    for offset in (0, 1) if x.size > 1 else (0,):
        out, [gradient] = forward_and_backward(
            lambda x: ops.gelu_tanh(input=x),
            [offset_view(x, dtype, offset)],
            to_tensor(d_out, dtype),
        )
        assert_activation(out, exact(x), dtype)
        assert_gradient(gradient, elementwise_gradients(exact, [x], d_out)[0], dtype, INPUT_BOUND)


@each_format
@each_dtype
@pytest.mark.parametrize("shape", [(0, 256), (1, 64), (4, 448), (5, 500), (7, 768), (2, 2880)])
def test_dense_scales_are_row_major_or_padded_columns(shape, dtype, ue8m0):
    x, rows = blocks_of_all_sizes(shape, dtype), shape[0]
    q, scale = formats._quantize_blocks(x, None, ue8m0, ue8m0_offset=DENSE_OFFSET)
    arguments = dict(input=to_tensor(x, dtype), block_size=128, use_ue8m0=ue8m0)
    plain, padded = ops.per_token_quant(**arguments), ops.per_token_quant_padding(**arguments)
    assert_quantized(plain, (q, scale))
    scale = np.pad(scale, [(0, -rows % 4), (0, 0)])
    assert_quantized(padded, (q, scale))
    if rows:
        assert (plain[1].strides, padded[1].strides) == ([scale.shape[1], 1], [1, len(scale)])


@each_format
@pytest.mark.parametrize("width, blocks, words", [(64, 1, 1), (448, 4, 1), (2880, 23, 6)])
def test_the_fused_op_equals_the_two_masked_ops(width, blocks, words, ue8m0):
    counts, count_tensor = [5, 0, 2], to_tensor([5, 0, 2], "int32")
    x = to_tensor(poison_padding(uniform((3, 5, 2 * width)), counts), "bfloat16")
    activated = ops.group_swiglu_with_masked(x, count_tensor)
    expected = formats.quantize(to_numpy(activated), block_format(ue8m0), counts=counts)
    options = dict(block_size=128, use_ue8m0=ue8m0)
    results = [
        ops.fused_mask_swiglu_fp8_quant(input=x, token_nums_per_expert=count_tensor, **options)
    ]
    if not ue8m0:
        results.append(ops.masked_per_token_quant(activated, count_tensor, block_size=128))
    for outputs in results:
        assert_quantized(outputs, expected, activation.live_rows(counts, 5))
        assert outputs[1].strides == ([8 * words, 1, 8] if ue8m0 else [5 * blocks, 1, 5])


@pytest.mark.parametrize("name", QUANTIZERS)
class TestEveryQuantizer:
    def test_calls_without_the_flag_get_a_list_with_float_scales(self, name):
        outputs = quantize_block(name, 896)
        assert isinstance(outputs, list) and dtype_name(outputs[1]) == "float32"
        assert [to_numpy(tensor).flat[0] for tensor in outputs] == [0x7E, 2]

    @pytest.mark.parametrize("value, dense, masked", [(0, -20, -33), (448, 1, 0), (440, 0, 0)])
    def test_only_dense_ops_add_the_ue8m0_offset(self, name, value, dense, masked):
        if name == "masked_per_token_quant":
            pytest.skip("only 2.4 has it, with float scales")
        _, scale = quantize_block(name, value, use_ue8m0=True)
        assert to_numpy(scale).flat[0] == 127 + (masked if "mask" in name else dense)

    def test_the_range_variable_is_read_on_every_call(self, name, monkeypatch):
        settings = {"1": 7, "0": 1, "-2": 7, "": 1, " 01": 7, "00": 1, "true": 1}
        for setting, factor in settings.items():
            monkeypatch.setenv(RANGE_VARIABLE, setting)
            q, scale = (to_numpy(tensor).flat[0] for tensor in quantize_block(name, 448))
            assert (formats.decode_fp8(q), scale) == (448 / factor, factor)

    def test_other_block_sizes_are_refused(self, name):
        with pytest.raises(ValueError, match=f"{name}: block_size must be 128, got 64"):
            quantize_block(name, 1, block_size=64)


@each_format
def test_the_range_variable_changes_only_these_ops(ue8m0, monkeypatch):
    monkeypatch.setenv(RANGE_VARIABLE, "1")
    x = blocks_of_all_sizes((8, 640), "bfloat16")
    tensor = to_tensor(x, "bfloat16")
    expected = formats._quantize_blocks(x, None, ue8m0, range_factor=7, ue8m0_offset=DENSE_OFFSET)
    assert_quantized(ops.per_token_quant(tensor, 128, ue8m0), expected)
    format = block_format(ue8m0)
    assert_equal(quantize(tensor, format)[1], formats.quantize(x, format)[1])


@pytest.mark.parametrize("name", QUANTIZERS[2:])
def test_masked_ops_need_their_counts(name):
    with pytest.raises(
        TypeError,
        match=f"{name}: (recv_expert_count|token_nums_per_expert) must be a paddle.Tensor",
    ):
        getattr(ops, name)(to_tensor(np.ones((1, 1, 256))), None, 128)
