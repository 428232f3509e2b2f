"""Activations and quantisers on the live rows of the contiguous layout."""

import numpy as np
import pytest
from backend import TYPE_ERRORS, emulator_only

import paddle_fused as pf
from paddle_fused.testing import OpChecks, to_numpy, to_tensor

# Rows, counts and offsets.
LAYOUTS = {
    "aligned": (45, [3, 0, 17, 8], [0, 8, 8, 32, 40]),
    "dropless": (9, [3, 0, 4], [0, 3, 3]),
    "out of range": (10, [2, -4, 2**31 - 1, 5], [-3, 4, 7, 2**31 - 1]),
    "no live row": (4, [0, 0], [0, 0, 0]),
    "many experts": (900, np.arange(300) % 3, 3 * np.arange(300)),
    "one long expert": (2600, [1, 2500, 2], [0, 16, 2560]),
}
each_layout = pytest.mark.parametrize("rows, counts, offsets", LAYOUTS.values(), ids=LAYOUTS)
each_padding = pytest.mark.parametrize("zero_padding", [False, True])
SCHEMES = [
    ("fp8_block", "column_major"),
    ("fp8_block_ue8m0", "column_major"),
    ("fp8_token", "row_major"),
    ("mxfp8", "swizzled"),
    ("nvfp4", "swizzled"),
]


@each_layout
@each_padding
@pytest.mark.parametrize("width", [5, 72])
def test_activations_and_their_gradients(rows, counts, offsets, zero_padding, width):
    options = dict(counts=counts, offsets=offsets, zero_padding=zero_padding)
    OpChecks().check_swiglu([rows, 2 * width], **options)
    for dtype in "float32", "float16":
        OpChecks().check_geglu([rows, width], pair=True, dtype=dtype, **options)


@each_layout
@each_padding
@pytest.mark.parametrize("format, layout", SCHEMES)
def test_quantisers(rows, counts, offsets, zero_padding, format, layout):
    options = dict(offsets=offsets, zero_padding=zero_padding, scale_layout=layout)
    if format == "nvfp4":
        options["global_scale"] = 1.0 + np.arange(len(counts)) % 7
    width = 32 if rows > 100 else 160
    OpChecks().check_quantize([rows, width], format, counts, **options)
    OpChecks().check_swiglu_quantize([rows, 2 * width], format, counts, **options)


@emulator_only
def test_dead_rows_are_not_touched():
    tables = dict(counts=to_tensor([1, 2], "int32"), offsets=to_tensor([0, 4], "int32"))
    out = to_numpy(pf.swiglu(to_tensor(np.ones((8, 16))), zero_padding=False, **tables))
    assert np.flatnonzero(~np.isnan(out).any(axis=1)).tolist() == [0, 4, 5]


@pytest.mark.parametrize(
    "shape, counts, offsets, message",
    [
        ([4, 2], None, [0, 2], "offsets need counts"),
        ([4, 2], [1, 1], None, "3 axes, or else 2 with offsets"),
        ([2, 4, 2], [1, 1], [0, 2], "must have 2 axes"),
        ([4, 2], [1, 1], [0], r"offsets must have shape \[3\]"),
    ],
)
def test_tables_that_do_not_fit_are_refused(shape, counts, offsets, message):
    counts, offsets = (table and to_tensor(table, "int32") for table in (counts, offsets))
    with pytest.raises(ValueError, match=message):
        pf.swiglu(to_tensor(np.ones(shape)), counts=counts, offsets=offsets)


def test_offsets_are_int32():
    table = to_tensor([0], "int64")
    with pytest.raises(TYPE_ERRORS, match="offsets must be int32"):
        pf.quantize(to_tensor([[1]]), "fp8_token", counts=table, offsets=table)
