"""The formats `fp8_block` and `fp8_block_ue8m0`: the encoding, the scales and their layout."""

import functools
import re

import ml_dtypes
import numpy as np
import paddle
import pytest
from backend import emulator_only
from inputs import (
    block_format,
    blocks_of_all_sizes,
    each_dtype,
    every_value,
    offset_view,
    poison_padding,
    uniform,
)

from paddle_fused import quantize, swiglu, swiglu_quantize
from paddle_fused.testing import formats as reference
from paddle_fused.testing import round_to, to_numpy, to_tensor
from paddle_fused.testing._activation_asserts import assert_quantized
from paddle_fused.testing._compare import assert_equal, dtype_name
from paddle_fused.testing.activation import live_rows

inf, nan = np.inf, np.nan
each_format = pytest.mark.parametrize("ue8m0", [False, True], ids=["float", "ue8m0"])
WIDTHS = [1, 15, 16, 17, 127, 128, 129, 448, 500, 512, 513, 768, 2880]
SWIGLU_OPTIONS = [
    {},
    dict(beta=0.5),
    dict(limit=2.5),
    dict(up_bias=1.0),
    dict(interleaved=True),
    dict(beta=1.702, limit=2.5, up_bias=1.0, interleaved=True),
]


def in_columns(function):
    """With DeepGEMM's scales, and other rows unwritten unless a test says otherwise."""

    @functools.wraps(function)
    def call(x, counts=None, ue8m0=False, **options):
        options = {"scale_layout": "column_major", "zero_padding": False, **options}
        return function(x, block_format(ue8m0), counts=counts, **options)

    return call


plain, gated = in_columns(quantize), in_columns(swiglu_quantize)
exact, exact_fused = in_columns(reference.quantize), in_columns(reference.swiglu_quantize)


def dequantized(q, scale):
    return reference.dequantize(to_numpy(q), to_numpy(scale), "fp8_block")


def third_party_encoding(values):
    """ml_dtypes turns overflow into NaN and keeps a NaN's sign; we do neither."""
    codes = np.clip(values, -448, 448).astype(np.float32).astype(ml_dtypes.float8_e4m3fn)
    return np.where(np.isnan(values), 0x7F, codes.view(np.uint8))


def values_to_encode(dtype):
    if dtype != "float32":
        return every_value(dtype)
    levels = np.arange(0x7F, dtype=np.uint8).view(ml_dtypes.float8_e4m3fn).astype(np.float32)
    ties = (levels[:-1] + levels[1:]) / 2
    near = np.concatenate([ties, np.nextafter(ties, 0), np.nextafter(ties, 500)])
    return np.concatenate([near, -near]).astype(np.float64)


def storage(scale):
    """Every word of masked UE8M0 scales, with the rows that pad each column: `[E, P, up4(M)]`."""
    experts, _, words = scale.shape
    whole = paddle.as_strided(scale, [experts * scale.strides[0]], [1])
    return to_numpy(whole).reshape(experts, words, -1)


@pytest.mark.host
@each_dtype
def test_the_reference_encodes_as_ml_dtypes_does(dtype):
    values = values_to_encode(dtype)
    assert_equal(reference.encode_fp8(values), third_party_encoding(values))
    known = reference.encode_fp8([256, 17, 19, 470, -inf, nan])
    assert_equal(known, [0x78, 0x58, 0x5A, 0x7E, 0xFE, 0x7F])


@pytest.mark.host
def test_the_reference_decodes_as_ml_dtypes_does():
    codes = np.arange(256, dtype=np.uint8)
    assert_equal(
        reference.decode_fp8(codes), codes.view(ml_dtypes.float8_e4m3fn).astype(np.float64)
    )


@each_format
@each_dtype
def test_the_op_encodes_every_value_in_range_as_ml_dtypes_does(dtype, ue8m0):
    values = values_to_encode(dtype)
    values = values[~(abs(values) > 448)]
    if dtype == "float32" and not ue8m0:  # only 16-bit values survive * 448 / 448 unrounded
        values = round_to(values, "float16")
    rows = np.resize(values, (len(values) // 127 + 1, 127))
    x = np.pad(rows, [(0, 0), (0, 1)], constant_values=448)  # so that each scale is 1
    q, scale = plain(to_tensor(x, dtype), ue8m0=ue8m0)
    assert_equal(q, third_party_encoding(x))
    assert (to_numpy(scale)[: len(x)] == (127 if ue8m0 else 1)).all()


@each_format
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_every_value_is_quantised_beside_its_neighbours(dtype, ue8m0):
    x = every_value(dtype).reshape(-1, 128)
    outputs = plain(to_tensor(x, dtype), ue8m0=ue8m0)
    assert_quantized(outputs, exact(x, ue8m0=ue8m0))


@each_format
@each_dtype
def test_any_width_dense_and_masked(dtype, ue8m0):
    counts = [5, 0, 2]
    for width in WIDTHS:
        x = blocks_of_all_sizes((3, 5, width), dtype, seed=width)
        dense = plain(to_tensor(x, dtype), ue8m0=ue8m0)
        assert_quantized(dense, exact(x, ue8m0=ue8m0))

        inputs = to_tensor(poison_padding(x, counts), dtype), to_tensor(counts, "int32")
        expected = exact(x, counts, ue8m0=ue8m0)
        assert_quantized(plain(*inputs, ue8m0=ue8m0), expected, live_rows(counts, 5))
        assert_quantized(plain(*inputs, ue8m0=ue8m0, zero_padding=True), expected)


@each_format
@pytest.mark.parametrize("counts", [None, [3, 3]], ids=["dense", "masked"])
def test_dequantising_is_within_half_a_step(counts, ue8m0):
    x = blocks_of_all_sizes((2, 3, 640), "float32")
    q, scale = plain(to_tensor(x), counts and to_tensor(counts, "int32"), ue8m0=ue8m0)
    error = abs(dequantized(q, scale) - x).reshape(-1, 128)
    blocks = abs(x).reshape(-1, 128)
    largest_scale = (1 + ue8m0) * blocks.max(-1, keepdims=True) / 448
    assert (error <= np.maximum(blocks / 16, largest_scale / 1024)).all()  # normal, subnormal


# shape of q, masked, then the shape and strides of float scales and of UE8M0 scales
@pytest.mark.parametrize(
    "shape, masked, layouts",
    [
        ([130], False, [([1, 2], [1, 4]), ([1, 1], [1, 4])]),
        ([8, 448], False, [([8, 4], [1, 8]), ([8, 1], [1, 8])]),
        ([5, 768], False, [([5, 6], [1, 8]), ([5, 2], [1, 8])]),
        ([3, 3, 2880], False, [([9, 23], [1, 12]), ([9, 6], [1, 12])]),
        ([2, 8, 448], True, [([2, 8, 4], [32, 1, 8]), ([2, 8, 1], [8, 1, 8])]),
        ([3, 5, 768], True, [([3, 5, 6], [48, 1, 8]), ([3, 5, 2], [16, 1, 8])]),
        ([2, 1, 2880], True, [([2, 1, 23], [92, 1, 4]), ([2, 1, 6], [24, 1, 4])]),
    ],
)
def test_scales_have_the_shapes_and_strides_that_deepgemm_reads(shape, masked, layouts):
    counts = to_tensor(np.ones(shape[0]), "int32") if masked else None
    fp8 = "uint8" if paddle.__version__.startswith("2.") else "float8_e4m3fn"
    for op, width in [(plain, shape[-1]), (gated, 2 * shape[-1])]:
        for ue8m0, layout in zip([False, True], layouts):
            q, scale = op(to_tensor(np.ones([*shape[:-1], width])), counts, ue8m0=ue8m0)
            assert (q.shape, q.is_contiguous(), dtype_name(q)) == (shape, True, fp8)
            assert (scale.shape, scale.strides) == layout
            assert dtype_name(scale) == ("int32" if ue8m0 else "float32")
            assert scale.data_ptr() % 16 == 0


@pytest.mark.paddle_kernels
@pytest.mark.parametrize("capacity", [1, 2, 3, 5])
def test_the_rows_that_pad_a_column_of_masked_scales_are_zero(capacity):
    x, counts = to_tensor(np.full((3, capacity, 640), 448)), to_tensor([capacity] * 3, "int32")
    words = storage(plain(x, counts, ue8m0=True)[1])
    assert (words[..., :capacity] == [[0x7F7F7F7F], [0x7F]]).all()
    assert words.shape[-1] % 4 == 0 and not words[..., capacity:].any()


@emulator_only
def test_padded_rows_are_left_unwritten():
    q, scale = plain(to_tensor(np.ones((2, 2, 128))), to_tensor([1, 1], "int32"))
    assert (to_numpy(q)[:, 1] == 0xFF).all() and np.isnan(to_numpy(scale)[:, 1]).all()


@each_dtype
@pytest.mark.parametrize(
    "block, ue8m0, codes, scale",
    [
        ([896, 2], False, [0x7E, 0x38], 2),
        ([896, 2], True, [0x7E, 0x38], 128),
        ([900, -2], True, [0x76, 0xB0], 129),  # rounded up, so that 900 is not clipped
        ([448, 256, 17, 19], False, [0x7E, 0x78, 0x58, 0x5A], 1),
        ([0, -0.0], False, [0x00, 0x80], np.float32(1e-10) / np.float32(448)),
        ([0, -0.0], True, [0x00, 0x80], 127 - 33),
    ],
)
def test_known_blocks(block, ue8m0, codes, scale, dtype):
    spare = [0] * (128 - len(block))
    outputs = plain(to_tensor([block + spare], dtype), ue8m0=ue8m0)
    assert_equal(outputs[0], [codes + spare])
    assert_equal(outputs[1], [[scale]])


@each_format
def test_maxima_at_the_edges_of_scales_and_of_float32(ue8m0):
    edges = np.ldexp(np.float32(448), np.arange(-157, 120))
    sizes = np.concatenate([edges, np.nextafter(edges, 0), np.nextafter(edges, inf), [3.4028e38]])
    x = round_to(sizes[:, None] * [1, -0.3, 1e-4], "float32")
    outputs = plain(to_tensor(x), ue8m0=ue8m0)
    assert_quantized(outputs, exact(x, ue8m0=ue8m0))
    assert (to_numpy(outputs[0])[:, 0] < 0x7F).all()


@each_format
@each_dtype
@pytest.mark.parametrize("bad", [nan, inf, -inf])
def test_a_non_finite_value_stays_so_and_spares_other_blocks(bad, dtype, ue8m0):
    x = uniform((2, 384), dtype)

    def round_trip(x):
        outputs = plain(to_tensor(x, dtype), ue8m0=ue8m0)
        assert_quantized(outputs, exact(x, ue8m0=ue8m0))
        return dequantized(*outputs).reshape(6, 128)

    clean = round_trip(x)
    x[0, 200] = bad
    spoilt = round_trip(x)
    assert not np.isfinite(spoilt[1, 200 - 128])
    assert_equal(np.delete(spoilt, 1, 0), np.delete(clean, 1, 0))


@each_format
@each_dtype
@pytest.mark.parametrize("options", SWIGLU_OPTIONS, ids=lambda options: "-".join(options))
def test_fused_equals_separate_bit_for_bit(options, dtype, ue8m0):
    counts = [3, 0, 2]
    for width in (1, 13, 132, 448, 768):
        x = poison_padding(uniform((3, 3, 2 * width), dtype, seed=width), counts)
        x[0, 0, 0], x[0, 1, -1] = nan, inf
        x, count_tensor = to_tensor(x, dtype), to_tensor(counts, "int64")
        activated = swiglu(x, **options)
        for masking, rows in [
            ({}, ...),
            (dict(counts=count_tensor), live_rows(counts, 3)),
            (dict(counts=count_tensor, zero_padding=True), ...),
        ]:
            separate = plain(activated, ue8m0=ue8m0, **masking)
            fused = gated(x, ue8m0=ue8m0, **masking, **options)
            assert_quantized(fused, [to_numpy(tensor) for tensor in separate], rows)


@each_format
@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize(
    "options, value",  # in bfloat16
    [({}, 100), (dict(limit=7), 49), (dict(limit=7, beta=1.702, up_bias=1), 56)],
)
def test_the_fused_op_rounds_to_the_input_type_first(options, value, interleaved, ue8m0):
    x, options = np.full((2, 3, 5760), 10), dict(options, interleaved=interleaved, ue8m0=ue8m0)
    expected = exact(np.full((2, 3, 2880), value), [1, 3], ue8m0=ue8m0)
    inputs = to_tensor(x, "bfloat16"), to_tensor([1, 3], "int32")
    assert_quantized(gated(*inputs, zero_padding=True, **options), expected)
    for array, same in zip(exact_fused(x, [1, 3], dtype="bfloat16", **options), expected):
        assert_equal(array, same)


@each_dtype
@pytest.mark.parametrize("op", [plain, gated])
def test_the_input_may_start_at_any_address(op, dtype):
    x = uniform((3, 512), dtype)
    expected = [to_numpy(tensor) for tensor in op(to_tensor(x, dtype))]
    for offset in (1, 2, 4, 8):
        assert_quantized(op(offset_view(x, dtype, offset)), expected)


@each_format
@pytest.mark.parametrize(
    "count_dtype, counts",
    [("int32", [-1, 4, 2**31 - 1, 2]), ("int64", [[2**32], [-(2**32) + 1], [2**32 + 1], [1]])],
)
def test_counts_of_either_width_are_clamped(count_dtype, counts, ue8m0):
    x = blocks_of_all_sizes((4, 3, 200), "float16")
    inputs = to_tensor(x, "float16"), to_tensor(counts, count_dtype)
    expected = exact(x, counts, ue8m0=ue8m0)
    assert_quantized(plain(*inputs, ue8m0=ue8m0), expected, live_rows(counts, 3))
    assert_quantized(plain(*inputs, ue8m0=ue8m0, zero_padding=True), expected)


# Past one scan of the counts, past shared memory, past one wave, and past a grid axis.
@each_format
@pytest.mark.parametrize(
    "shape", [(257, 2, 130), (12_289, 1, 3), (2, 301, 130), (1, 66_000, 1)], ids=str
)
def test_many_experts_and_many_rows(shape, ue8m0):
    x = blocks_of_all_sizes(shape, "bfloat16")
    counts = np.random.default_rng(0).integers(0, shape[1] + 1, shape[0])
    counts[-1] = shape[1]
    outputs = plain(to_tensor(x, "bfloat16"), to_tensor(counts, "int32"), ue8m0=ue8m0)
    expected = exact(x, counts, ue8m0=ue8m0)
    assert_quantized(outputs, expected, live_rows(counts, shape[1]))


@each_format
@pytest.mark.parametrize("shape", [(0,), (0, 256), (3, 0), (0, 3, 256), (2, 0, 256), (2, 3, 0)])
def test_empty_tensors(shape, ue8m0):
    x = np.ones(shape)
    for counts in [None, np.ones(shape[0])] if x.ndim == 3 else [None]:
        inputs = to_tensor(x), None if counts is None else to_tensor(counts, "int32")
        for op, expected in (plain, exact), (gated, exact_fused):
            assert_quantized(op(*inputs, ue8m0=ue8m0), expected(x, counts, ue8m0=ue8m0))


@pytest.mark.paddle_kernels
def test_a_strided_input_still_gives_column_major_scales():
    x = uniform((5, 300))
    outputs = plain(to_tensor(x)[:, 20:280])
    assert outputs[1].strides == [1, 8]
    assert_quantized(outputs, exact(x[:, 20:280]))


def test_the_outputs_have_no_gradient():
    outputs = gated(to_tensor(np.ones((1, 4)), stop_gradient=False))
    assert [tensor.stop_gradient for tensor in outputs] == [True, True]


@pytest.mark.parametrize(
    "op, shape, dtype, options, error, message",
    [
        (plain, (4,), "int32", {}, TypeError, "x must be float32, float16 or bfloat16"),
        (plain, (), "float32", {}, ValueError, "x has no axis -1, got shape []"),
        (plain, (2, 4), "float32", dict(counts=[1, 1]), ValueError, "x must have 3 axes"),
        (gated, (2, 3), "float32", {}, ValueError, "axis 1 of x must have even length"),
        (gated, (2, 1, 4), "float32", dict(counts=[1]), ValueError, "counts must have shape"),
        (gated, (4,), "float32", dict(limit=-2), ValueError, "limit must be 0 or more"),
    ],
)
def test_bad_arguments_raise(op, shape, dtype, options, error, message):
    if "counts" in options:
        options = dict(counts=to_tensor(options["counts"], "int32"))
    with pytest.raises(error, match=re.escape(f"{op.__name__}: {message}")):
        op(to_tensor(np.ones(shape), dtype), **options)
