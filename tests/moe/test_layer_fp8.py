"""`MoELayer.to_fp8`, on reference GEMMs that put NaN into every unused row."""

import numpy as np
import paddle
import pytest
from layers import bare_layer, errors_by_token, fp8_reference, state_of
from numpy.testing import assert_allclose, assert_array_equal

from paddle_fused._paddle import run
from paddle_fused.testing import formats, gemms, round_to, to_numpy, to_tensor
from paddle_fused.testing._layer import layer_reference

GEMMS = {
    "both": dict(masked=gemms.masked, contiguous=gemms.contiguous),
    "masked": dict(masked=gemms.masked),
    "prefix sums": dict(contiguous=gemms.contiguous),
    "row experts": dict(contiguous=gemms.contiguous, prefix_sums=False),
}
each_gemm = pytest.mark.parametrize("given", GEMMS.values(), ids=GEMMS)


def tokens(count):
    return round_to(np.random.default_rng(count).standard_normal((count, 256)), "bfloat16")


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_each_block_of_a_weight_has_its_own_scale(dtype):
    random = np.random.default_rng(0)
    sizes = np.exp2(random.integers(-20, 20, (2, 3, 1, 2, 1)))
    blocks = round_to(random.standard_normal((2, 3, 128, 2, 128)) * sizes, dtype)
    blocks[0, 1, :, 0], blocks[1, 2, 5, 1, 7] = 0, np.nan
    weight = to_tensor(blocks.reshape(2, 384, 256), dtype)
    codes, scales = map(to_numpy, run("quantize_weight", {"weight": weight}))
    q, scale = formats.quantize(blocks.transpose(0, 3, 1, 4, 2).reshape(12, -1), "fp8_token")
    assert_array_equal(scales, scale.reshape(2, 2, 3))
    assert_array_equal(codes, q.reshape(2, 2, 3, 128, 128).swapaxes(2, 3).reshape(2, 256, 384))


@each_gemm
@pytest.mark.parametrize("count", [0, 1, 37, 131])
def test_it_is_the_float_layer_within_fp8s_error(given, count):
    layer, x = bare_layer(capacity=1), tokens(count)
    exact = layer_reference(state_of(layer), x, 2)
    out, routing = layer.to_fp8(**given)(to_tensor(x, "bfloat16"), return_routing=True)
    assert out.dtype == paddle.bfloat16 and routing.dropped.tolist() == [0]
    assert (errors_by_token(to_numpy(out), exact) < 0.12).all()
    assert (errors_by_token(to_numpy(out), fp8_reference(layer, x, routing)) < 2**-8).all()


@each_gemm
def test_a_replay_that_sends_every_choice_to_one_expert_drops_none(given):
    layer, x = bare_layer().to_fp8(**given), tokens(70)
    ids = to_tensor(np.full((70, 2), 4), "int64")
    out, routing = layer(to_tensor(x, "bfloat16"), ids, return_routing=True)
    assert routing.counts.tolist() == [0, 0, 0, 0, 140, 0]
    assert (errors_by_token(to_numpy(out), fp8_reference(layer, x, routing)) < 2**-8).all()


def test_situ_padding_and_a_residual():
    situ, x, mask = dict(gate_cap=0.5, up_cap=1), tokens(9), np.arange(9) % 3 > 0
    layer = bare_layer(swiglu_options=situ, num_routers=2).to_fp8(**GEMMS["both"])
    residual = round_to(x[::-1] / 8, "bfloat16")
    inputs = (
        to_tensor(np.where(mask[:, None], x, np.nan), "bfloat16"),
        None,
        to_tensor(mask, "bool"),
    )
    out, routing = layer(*inputs, residual=to_tensor(residual, "bfloat16"), return_routing=True)
    expected = fp8_reference(layer, x, routing, **situ) + residual
    assert (errors_by_token(to_numpy(out), expected) < 2**-8).all()
    assert_array_equal(to_numpy(out)[~mask], residual[~mask])


@pytest.mark.host
@pytest.mark.paddle_kernels
class TestOnTheCpu:
    def test_it_needs_no_gemm_and_keeps_the_dtype_of_x(self):
        layer, x = bare_layer(gate=None, num_shared_experts=1), tokens(6).reshape(2, 3, 256)
        exact = to_numpy(layer(to_tensor(x)))
        out = layer.to_fp8()(to_tensor(x, stop_gradient=False), residual=to_tensor(x))
        assert out.dtype == paddle.float32 and out.stop_gradient
        assert errors_by_token(to_numpy(out) - x, exact).max() < 0.1

    def test_the_state_is_saved_loaded_and_never_cast(self, tmp_path):
        layer, other = bare_layer().to_fp8(), bare_layer(experts=6)
        other.down_weight.set_value(paddle.zeros_like(other.down_weight))
        paddle.save(layer.state_dict(), str(tmp_path / "state"))
        assert other.to_fp8().set_state_dict(paddle.load(str(tmp_path / "state"))) == ([], [])
        other.to(dtype="bfloat16")
        assert {name: list(values.shape) for name, values in state_of(other).items()} == {
            "router.weight": [256, 6],
            "fp8.up_gate_weight": [6, 256, 256],
            "fp8.up_gate_scale": [6, 2, 2],
            "fp8.down_weight": [6, 256, 128],
            "fp8.down_scale": [6, 2, 1],
        }
        x = to_tensor(tokens(3))
        assert_allclose(to_numpy(other(x)), to_numpy(layer(x)), rtol=0)

    def test_what_it_cannot_do_is_refused_and_changes_nothing(self):
        odd = bare_layer(inner=96)
        with pytest.raises(ValueError, match="multiples of 128, got 256 and 96"):
            odd.to_fp8()
        with pytest.raises(TypeError, match="masked must be a function"):
            odd.to_fp8(gemms)
        assert odd.fp8 is None and odd(to_tensor(tokens(1))).shape == [1, 256]

        layer = bare_layer().to_fp8()
        with pytest.raises(ValueError, match="in FP8 already"):
            layer.to_fp8()
        layer.train()
        with pytest.raises(NotImplementedError, match="no gradient"):
            layer(to_tensor(tokens(1)))


@pytest.mark.gpu
def test_a_gpu_needs_a_gemm():
    with pytest.raises(ValueError, match="needs a masked GEMM"):
        bare_layer().to_fp8()
