"""SiTU, and the clamp after SiLU."""

import math

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import paddle_fused as pf
from paddle_fused.testing import OpChecks, activation, to_numpy, to_tensor
from paddle_fused.testing._calls import forward_and_backward

SITU, AFTER = dict(gate_cap=4, up_cap=25), dict(limit=3, limit_mode="after")
FORMS = [SITU, AFTER, dict(gate_cap=2), dict(up_cap=2, up_bias=1, beta=1.7)]
FORMS += [dict(AFTER, beta=0.5, up_bias=1, interleaved=True)]
each_form = pytest.mark.parametrize("options", FORMS, ids=lambda options: "-".join(options))
each_dtype = pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])


def test_the_formulas():
    g, u, sigmoid = 6.0, -30.0, 1 / (1 + math.exp(-6))
    situ = 4 * math.tanh(g / 4) * sigmoid * 25 * math.tanh(u / 25)
    for options, expected in (
        (SITU, situ),
        (AFTER, -9),
        (dict(AFTER, limit=5.99), -5.99 * g * sigmoid),
    ):
        assert pf.swiglu(to_tensor([g, u]), **options).item() == pytest.approx(expected, rel=1e-6)
        assert activation.swiglu([g, u], **options) == pytest.approx(expected, rel=1e-12)


@each_form
@each_dtype
@pytest.mark.parametrize("width", [7, 264])
def test_values_and_gradients(options, dtype, width):
    checks = OpChecks()
    checks.check_swiglu([5, 2 * width], dtype=dtype, **options)
    checks.check_group_swiglu_with_masked([3, 6, 2 * width], [6, 0, 2], dtype=dtype, **options)


@each_form
@pytest.mark.parametrize("format", ["fp8_block", "fp8_block_ue8m0", "int8_token", "mxfp4"])
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_quantised(options, format, dtype):
    OpChecks().check_swiglu_quantize([3, 6, 512], format, [6, 0, 2], dtype=dtype, **options)


def test_the_soft_cap_keeps_its_precision_at_every_size():
    u = np.float32(np.r_[np.geomspace(1e-30, 1e30, 500), np.linspace(0, 300, 3000)])
    u = np.r_[u, -u, np.inf, -np.inf]
    out = to_numpy(pf.swiglu(to_tensor(np.full(u.shape, 64)), to_tensor(u), up_cap=25)) / 64
    assert_allclose(out, 25 * np.tanh(u.astype(float) / 25), rtol=8e-7)


def test_situ_bounds_infinities_and_keeps_nan():
    g, u = [np.inf, -np.inf, 3e38, np.nan, 1], [np.inf, 1, -3e38, 1, np.nan]
    inputs = to_tensor(g), to_tensor(u)
    out, gradients = forward_and_backward(
        lambda *x: pf.swiglu(*x, **SITU), inputs, to_tensor([1] * 5)
    )
    assert_allclose(out, [100, 0, -100, np.nan, np.nan], rtol=1e-6)
    for gradient in gradients:
        assert_array_equal(gradient, [0, 0, 0, np.nan, np.nan])


def test_without_a_limit_or_a_cap_it_is_plain_swiglu():
    x = to_tensor(np.linspace(-9, 9, 64))
    for options in dict(limit_mode="after"), dict(gate_cap=math.inf):
        assert_array_equal(pf.swiglu(x, **options).numpy(), pf.swiglu(x).numpy())


@pytest.mark.parametrize(
    "options, message",
    [
        (dict(gate_cap=0), "gate_cap must be positive"),
        (dict(up_cap=-1), "up_cap must be positive"),
        (dict(up_cap=math.nan), "up_cap must be positive"),
        (dict(SITU, limit=7), "either a limit, or gate_cap and up_cap"),
        (dict(limit_mode="late"), "limit_mode must be 'before' or 'after'"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        pf.swiglu(to_tensor([1, 2]), **options)
