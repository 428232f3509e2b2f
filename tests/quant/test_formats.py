"""`quantize` and `swiglu_quantize`: each format's encoding, its scales and their layouts."""

import ml_dtypes
import numpy as np
import pytest
from inputs import each_dtype, every_value, offset_view
from numpy.testing import assert_array_equal

from paddle_fused import quantize, swiglu_quantize
from paddle_fused.testing import OpChecks, round_to, to_numpy, to_tensor
from paddle_fused.testing import formats as reference
from paddle_fused.testing._calls import on_device
from paddle_fused.testing._format_checks import assert_quantized_as

inf, nan = np.inf, np.nan
LAYOUTS = {
    "fp8_block": ["row_major", "column_major"],
    "fp8_block_ue8m0": ["row_major", "column_major"],
    "fp8_token": ["row_major"],
    "int8_token": ["row_major"],
    "mxfp8": ["row_major", "column_major", "swizzled"],
    "mxfp4": ["row_major", "column_major", "swizzled"],
    "nvfp4": ["row_major", "swizzled"],
}
each_format = pytest.mark.parametrize("format", LAYOUTS)
each_scheme = pytest.mark.parametrize(
    "format, layout", [(format, layout) for format in LAYOUTS for layout in LAYOUTS[format]]
)
checks = OpChecks()


def run(values, format, dtype="float32", **options):
    """The op's results, which must be the reference's too."""
    values = round_to(values, dtype)
    if format == "nvfp4":
        options.setdefault("global_scale", 1.0)
    outputs = quantize(to_tensor(values, dtype), format, **on_device(options))
    assert_quantized_as(outputs, values, format, **options)
    return [to_numpy(output) for output in outputs]


def row(*values):
    return np.pad([values], [(0, 0), (0, 32 - len(values))])


def above(value):
    return np.nextafter(np.float32(value), np.float32(inf))


@each_scheme
@each_dtype
def test_dense_rows(format, layout, dtype):
    for shape in [(0, 64), (1, 32), (3, 2880), (130, 160), (2, 3, 96), (544,)]:
        checks.check_quantize(shape, format, dtype=dtype, scale_layout=layout)


@each_scheme
@pytest.mark.parametrize("zero_padding", [False, True])
def test_masked_rows(format, layout, zero_padding):
    options = dict(scale_layout=layout, zero_padding=zero_padding)
    checks.check_quantize((5, 9, 160), format, [0, 9, 3, -1, 50], **options)
    checks.check_swiglu_quantize((3, 131, 192), format, [130, 0, 33], **options)
    checks.check_quantize((70, 3, 32), format, np.arange(70) % 5, dtype="float32", **options)


@each_format
@pytest.mark.parametrize("gate", [{}, dict(gate_cap=4, up_cap=25)], ids=["swiglu", "situ"])
@pytest.mark.parametrize("zero_padding", [False, True])
def test_a_layers_usual_call_which_has_kernels_of_its_own(format, gate, zero_padding):
    counts = np.int32([9, 0, 4])
    checks.check_swiglu_quantize((3, 9, 512), format, counts, zero_padding=zero_padding, **gate)


@pytest.mark.parametrize("format", ["fp8_token", "int8_token"])
@each_dtype
def test_masked_rows_that_end_inside_a_vector(format, dtype):
    checks.check_quantize((3, 4, 37), format, [4, 0, 2], dtype=dtype, zero_padding=False)


@each_format
@each_dtype
def test_fused_equals_unfused(format, dtype):
    for options in [{}, dict(beta=1.702, limit=2.5, up_bias=1.0, interleaved=True)]:
        checks.check_swiglu_quantize((5, 1088), format, dtype=dtype, **options)


@pytest.mark.parametrize("format", ["fp8_token", "int8_token"])
@pytest.mark.parametrize("width", [1, 7, 17, 513, 2048, 4097, 7168, 16384, 16400, 70001])
def test_a_row_of_any_width_has_one_scale(format, width):
    checks.check_quantize((3, width), format)
    checks.check_swiglu_quantize((2, 2, 2 * width), format, [2, 1], dtype="float32")


@each_format
def test_an_unaligned_input(format):
    values = round_to(np.random.default_rng(0).standard_normal((5, 96)), "bfloat16")
    options = {"global_scale": 1.0} if format == "nvfp4" else {}
    outputs = quantize(offset_view(values, "bfloat16", 1), format, **options)
    assert_quantized_as(outputs, values, format, **options)


@each_format
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_every_16_bit_value(format, dtype):
    run(np.resize(every_value(dtype), (256, 256)), format, dtype)


@each_format
def test_every_float32_exponent(format):
    fractions = np.random.default_rng(0).uniform(-2, 2, (277, 32))
    run(np.ldexp(fractions, np.arange(-149, 128)[:, None]), format)


@each_scheme
def test_dequantized_values_are_within_half_a_step(format, layout):
    values = round_to(np.random.default_rng(0).uniform(-1, 1, (2, 5, 160)), "float32")
    options = dict(scale_layout=layout, global_scale=[900.0] if format == "nvfp4" else None)
    step = {"int8_token": 1 / 127, "mxfp4": 0.5, "nvfp4": 0.36}.get(format, 1 / 14)
    for counts in (None, [5, 5]):
        q, scale = run(values, format, counts=counts, **options)
        assert abs(reference.dequantize(q, scale, format, **options) - values).max() <= step / 2


def test_the_encodings_are_those_of_ml_dtypes():
    values = every_value("bfloat16")
    values = np.resize(values[abs(values) <= 6], (1100, 32))
    values[:, 0] = 6
    q, scale = run(values, "mxfp4")
    expected = values.astype(np.float32).astype(ml_dtypes.float4_e2m1fn)
    assert_array_equal(reference.decode_fp4(q), expected.astype(np.float64))
    assert_array_equal(q[:, 1] & 15, expected.view(np.uint8)[:, 2])
    assert_array_equal(scale.view(ml_dtypes.float8_e8m0fnu).astype(np.float64), 1)

    exponents = np.arange(256, dtype=np.uint8)[:, None]
    ones = np.full((256, 32), 0x38, np.uint8)
    decoded = reference.dequantize(ones, exponents, "mxfp8")[:, :1]
    assert_array_equal(decoded, exponents.view(ml_dtypes.float8_e8m0fnu).astype(np.float64))


def test_fp4_ties_go_to_the_even_code_and_the_low_half_comes_first():
    q, scale = run(row(0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, -6), "mxfp4")
    assert (scale.item(), q[0, :4].tolist()) == (127, [0x20, 0x42, 0x64, 0xF6])


@pytest.mark.parametrize(
    "value, dtype, exponent, code",
    [
        (2.0**-120, "float32", 0, 0x70),
        (448, "float32", 127, 0x7E),
        (above(448), "float32", 128, 0x76),
        (above(458752), "float32", 138, 0x76),
        (2.0**-10, "float16", 109, 0x78),
    ],
)
def test_an_mx_scale_rounds_up_exactly(value, dtype, exponent, code):
    q, scale = run(row(value), "mxfp8", dtype)
    assert (scale.item(), q[0, 0]) == (exponent, code)


def test_a_product_that_overflows_float16_is_infinite_as_it_is_unfused():
    x = np.full((1, 64), 256)
    assert to_numpy(swiglu_quantize(to_tensor(x, "float16"), "mxfp8")[1]).item() == 255
    q, scale = map(to_numpy, swiglu_quantize(to_tensor(x, "bfloat16"), "mxfp8"))
    assert (scale.item(), q[0, 0]) == (135, 0x78)


@pytest.mark.parametrize("bad", [nan, inf, -inf])
def test_a_value_that_no_code_holds_makes_its_scale_nan(bad):
    for format, stored in dict(mxfp8=255, mxfp4=255, nvfp4=0x7F, int8_token=nan).items():
        q, scale = run(np.concatenate([row(bad, 1), row(6)]), format)
        assert_array_equal(scale[0, 0], stored)
        decoded = reference.dequantize(q, scale, format)
        assert np.isnan(decoded[0, :16]).all() and decoded[1, 0] == pytest.approx(6)


@pytest.mark.parametrize(
    "values, byte, codes",
    [([6000], 0x7E, [6]), ([6 / 512], 1, [6]), ([0.001], 0, [0]), ([6.375, 2.625], 0x38, [6, 3])],
)
def test_an_nvfp4_scale_saturates_and_is_rounded_before_it_divides(values, byte, codes):
    q, scale = run(row(*values), "nvfp4")
    assert (scale[0, 0], reference.decode_fp4(q)[0, : len(codes)].tolist()) == (byte, codes)


def test_each_expert_has_its_global_scale():
    x = np.stack([row(6, 3)] * 4)
    q, scale = run(x, "nvfp4", counts=[1] * 4, global_scale=[2.0, 0.5, 0.0, nan])
    assert scale[:, 0, 0].tolist() == [0x40, 0x30, 0x7F, 0x7F]
    assert reference.decode_fp4(q)[:, 0, :2].tolist() == [[6, 3], [6, 3], [0, 0], [0, 0]]
    assert run(row(6), "nvfp4", global_scale=2.0)[1][0, 0] == 0x40


def test_swizzled_scales_lie_in_padded_tiles():
    x = np.ones((129, 160))
    places = {(1, 0): 16, (32, 0): 4, (0, 4): 512, (128, 0): 1024}
    for mark, (token, block) in enumerate(places, 1):
        x[token, 32 * block] = 448 * 2**mark
    scale = run(x, "mxfp8", scale_layout="swizzled")[1].ravel()
    assert scale[list(places.values())].tolist() == [128, 129, 130, 131]
    assert (scale.size, np.sum(scale == 0)) == (2048, 1403)

    scale = run(np.full((2, 3, 64), 6), "nvfp4", counts=[3, 3], scale_layout="swizzled")[1]
    assert np.flatnonzero(scale)[12] == 512


def test_int8_rounds_to_even_and_a_tiny_row_keeps_a_finite_scale():
    q, scale = run([[-127, 0.5, 1.5, 2.5, 126.6, -0.7]], "int8_token")
    assert (scale.item(), q.tolist()) == (1, [[-127, 0, 2, 2, 127, -1]])
    q, scale = run([[1e-37, 0], [0, 0]], "int8_token")
    assert (scale.tolist(), q.tolist()) == ([[2.0**-126], [0]], [[9, 0], [0, 0]])


@pytest.mark.parametrize(
    "width, format, options, message",
    [
        (64, "fp4", {}, "format must be"),
        (64, "mxfp8", dict(scale_layout="tiled"), "scale_layout must be"),
        (48, "mxfp8", {}, "whole blocks of 32"),
        (24, "nvfp4", dict(global_scale=1.0), "whole blocks of 16"),
        (0, "fp8_token", {}, "a value in each row"),
        (64, "int8_token", dict(scale_layout="column_major"), "a row has one scale"),
        (128, "fp8_block", dict(scale_layout="swizzled"), "blocks of 16 or 32"),
        (64, "nvfp4", dict(scale_layout="column_major"), "no e4m3 scales"),
        (64, "mxfp4", dict(global_scale=1.0), "only nvfp4"),
        (64, "nvfp4", dict(global_scale=0.0), "positive and finite"),
        (64, "nvfp4", dict(global_scale=[1.0, 2.0]), "one for each expert"),
    ],
)
def test_a_senseless_call_says_why(width, format, options, message):
    for op, factor in [(quantize, 1), (swiglu_quantize, 2)]:
        with pytest.raises(ValueError, match=f"{op.__name__}: .*{message}"):
            op(to_tensor(np.zeros((2, factor * width))), format, **on_device(options))
