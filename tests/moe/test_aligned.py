"""Aligned experts: `dispatch(align=)`, the expert of each row, and `sort_by_expert`."""

import numpy as np
import paddle
import pytest
from inputs import normal, zeros
from numpy.testing import assert_array_equal

from paddle_fused import combine, dispatch, quantize, sort_by_expert
from paddle_fused.testing import OpChecks, formats, to_numpy, to_tensor
from paddle_fused.testing import moe as reference
from paddle_fused.testing._moe_asserts import assert_dispatched, assert_sorted

# tokens, top_k, experts, align
# fmt: off
LAYOUTS = [
    (0, 2, 4, 8), (1, 1, 1, 1), (1, 8, 256, 64), (3, 2, 8, 3), (4, 8, 3, 4), (8, 4, 4096, 2),
    (33, 8, 32, 16), (130, 1, 33, 128),
    (200, 7, 513, 5), (37, 16, 4096, 2), (3, 129, 5, 64), (512, 8, 256, 64), (683, 6, 64, 128),
    (2, 1, 2, 65536), pytest.param(16384, 8, 256, 64, marks=pytest.mark.large),
]
# fmt: on


def skewed_ids(tokens, top_k, experts):
    """With repeats within a token, and ids outside both ends."""
    shares = np.random.default_rng(tokens).random((tokens, top_k)) ** 2
    return ((experts + 4) * shares).astype(np.int64) - 1


@pytest.mark.parametrize("tokens, top_k, experts, align", LAYOUTS)
def test_each_expert_starts_at_a_multiple_of_align(tokens, top_k, experts, align):
    x, ids = normal(np.random.default_rng(0), tokens, 4), skewed_ids(tokens, top_k, experts)
    layout = {"align": align, "first_expert": 1}
    expected = reference.dispatch(x, ids, experts, **layout)
    assert not (expected.offsets % align).any()
    given = to_tensor(x), to_tensor(ids, "int64"), experts
    assert_dispatched(dispatch(*given, zero_padding=True, **layout), expected, True)
    sent = dispatch(*given, zero_padding=False, return_row_experts=True, **layout)
    assert_dispatched(sent, expected)
    assert_array_equal(sent.row_experts.numpy(), expected.row_experts.astype("i4"), strict=True)


@pytest.mark.parametrize("tokens, top_k, experts, align", LAYOUTS)
@pytest.mark.parametrize("dtype", ["int16", "int32", "int64"])
def test_choices_are_sorted_by_expert_and_then_by_slot(tokens, top_k, experts, align, dtype):
    ids = skewed_ids(tokens, top_k, experts)
    rows = sort_by_expert(to_tensor(ids, dtype), experts, align, first_expert=2)
    assert_sorted(rows, reference.sort_by_expert(ids, experts, align, first_expert=2))


def test_repeated_ids_keep_their_slots_and_spare_blocks_name_no_expert():
    rows = sort_by_expert(to_tensor([[2, 0], [2, 2], [-1, 3]], "int64"), 4, 2)
    assert rows.choices.tolist() == [1, 6, 0, 2, 3, 6, 5, 6, 6, 6]
    assert (rows.block_experts.tolist(), rows.num_rows.tolist()) == ([0, 2, 2, 3, -1], [8])


@pytest.mark.parametrize(
    "counts, align", [([1, 1, 1], 4), ([5, 1, 9], 4), ([1, 0, 0], 8), ([3, 3], 2), ([7], 1)]
)
def test_the_worst_routing_just_fills_the_rows(counts, align):
    ids = to_tensor(np.repeat(np.arange(len(counts)), counts)[:, None], "int32")
    rows = sort_by_expert(ids, len(counts), align)
    assert rows.num_rows.tolist() == list(rows.choices.shape)
    assert sorted(set(rows.choices.tolist()) - {sum(counts)}) == list(range(sum(counts)))


def test_rows_of_a_masked_layout_have_experts_too():
    ids = to_tensor([[1], [1], [1], [0]], "int32")
    experts = dispatch(zeros(4, 8), ids, 3, 2, align=2, return_row_experts=True).row_experts
    assert experts.tolist() == [[0, -1], [1, 1], [-1, -1]]


@pytest.mark.parametrize("return_row_experts", [False, True])
def test_nan_in_the_gaps_reaches_no_result_and_no_gradient(return_row_experts):
    x, ids = (
        to_tensor([[1.0], [2.0], [4.0]], stop_gradient=False),
        to_tensor([[0], [1], [0]], "int32"),
    )
    sent = dispatch(x, ids, 2, align=4, zero_padding=True, return_row_experts=return_row_experts)
    assert to_numpy(sent.x).ravel().tolist() == [1, 4, 0, 0, 2, 0, 0, 0]
    holed = to_tensor(np.where(to_numpy(sent.x) == 0, np.nan, to_numpy(sent.x)))
    assert combine(holed, sent.slots, to_tensor(np.ones((3, 1)))).tolist() == x.tolist()
    assert paddle.grad(sent.x, x, holed)[0].tolist() == x.tolist()


# The format, the layout that `quantize` writes, and that which the GEMM reads.
SCHEMES = [
    ("fp8_block", "row_major", "column_major"),
    ("fp8_block", "column_major", "row_major"),
    ("fp8_block_ue8m0", "column_major", "column_major"),
    ("fp8_token", "row_major", "row_major"),
    ("int8_token", "row_major", "row_major"),
    ("mxfp8", "column_major", "column_major"),
    ("mxfp8", "row_major", "swizzled"),
    ("mxfp4", "row_major", "row_major"),
    ("nvfp4", "row_major", "swizzled"),
]


def stored(tensor):
    array = to_numpy(tensor)
    return array.astype(np.uint8) if "8" in str(tensor.dtype) else array


@pytest.mark.parametrize("format, given, wanted", SCHEMES)
@pytest.mark.parametrize("size", [(141, 160), (9, 512), (690, 640)], ids=str)
@pytest.mark.parametrize("layout", [{}, {"align": 128}, {"capacity": 131, "align": 1}])
def test_dispatching_codes_equals_quantising_dispatched_rows(format, given, wanted, size, layout):
    x = normal(np.random.default_rng(1), *size, dtype="bfloat16")
    ids = skewed_ids(size[0], 3, 3) // 2
    scaling = {"global_scale": 1.0} if format == "nvfp4" else {}
    q, scale = quantize(to_tensor(x, "bfloat16"), format, scale_layout=given, **scaling)
    options = {"x_scale": scale, "scale_layout": wanted, "zero_padding": True, **layout}
    sent = dispatch(q, to_tensor(ids, "int32"), 3, **options)

    plain = reference.dispatch(x, ids, 3, **layout)
    counts = to_tensor(plain.counts, "int32") if "capacity" in layout else None
    codes, scales = quantize(
        to_tensor(plain.x, "bfloat16"),
        format,
        counts=counts,
        scale_layout=wanted,
        zero_padding=True,
        **scaling,
    )
    assert sent.x.dtype == codes.dtype and sent.x_scale.dtype == scales.dtype
    assert sent.x_scale.get_strides() == scales.get_strides()
    assert_array_equal(stored(sent.x), stored(codes))
    expected = stored(scales)
    if format.startswith("fp8_block"):  # which gives a row of zeros a scale
        expected = np.where(plain.row_experts[..., None] < 0, 0, expected)
    assert_array_equal(stored(sent.x_scale), expected)


def test_what_swizzling_adds_is_zero_without_zero_padding():
    scale = np.arange(1, 16).reshape(3, 5)
    ids = to_tensor([[0], [0], [0]], "int32")
    sent = dispatch(zeros(3, 4), ids, 1, x_scale=to_tensor(scale, "uint8"), scale_layout="swizzled")
    assert_array_equal(to_numpy(sent.x_scale), formats.swizzle(scale))


@pytest.mark.parametrize(
    "error, message, options",
    [
        (ValueError, r"align must be in \[1, 65536\]", {"align": 0}),
        (ValueError, "align must be in", {"align": 2**16 + 1, "return_row_experts": True}),
        (TypeError, "align cannot be 1.5", {"align": 1.5}),
        (ValueError, "capacity must be a multiple of align", {"align": 4, "capacity": 6}),
        (ValueError, "scale_layout needs x_scale", {"scale_layout": "row_major"}),
        (ValueError, "scale_layout must be", {"x_scale": "uint8", "scale_layout": "tiled"}),
        (TypeError, "to be swizzled", {"x_scale": "float32", "scale_layout": "swizzled"}),
    ],
)
def test_bad_layouts_are_refused(error, message, options):
    if "x_scale" in options:
        options = {**options, "x_scale": zeros(2, 4, dtype=options["x_scale"])}
    with pytest.raises(error, match=f"^dispatch: .*{message}"):
        dispatch(zeros(2, 8), zeros(2, 3, dtype="int32"), 4, **options)


@pytest.mark.parametrize(
    "error, message, shape, dtype, sizes",
    [
        (ValueError, "expert_ids must have shape", (6,), "int32", (4, 2)),
        (TypeError, "expert_ids must be int32", (2, 3), "float32", (4, 2)),
        (ValueError, "num_experts must be in", (2, 3), "int32", (0, 2)),
        (ValueError, "align must be in", (2, 3), "int32", (4, -1)),
    ],
)
def test_bad_sorts_are_refused(error, message, shape, dtype, sizes):
    with pytest.raises(error, match=f"sort_by_expert: .*{message}"):
        sort_by_expert(zeros(*shape, dtype=dtype), *sizes)


@pytest.mark.parametrize("tokens", [0, 3, 40, 700])
def test_the_ends_and_the_slots_that_gemms_need(tokens):
    checks, tables = OpChecks(), dict(first_expert=2, return_ends=True)
    checks.check_dispatch([tokens, 8], 8, 5, align=16, **tables)
    checks.check_dispatch([tokens, 8], 8, 5, 7, return_row_experts=True, **tables)
    checks.check_sort_by_expert([tokens, 8], 5, 16, first_expert=2, return_slots=True)
