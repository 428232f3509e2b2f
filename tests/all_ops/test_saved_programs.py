"""Saved programs keep working: op signatures are fixed, and an old program still loads."""

import re

import numpy as np
import paddle
import pytest
from make_fixtures import FIXTURES, signatures
from op_table import read

from paddle_fused._library import library

pytestmark = pytest.mark.host

PROGRAM = FIXTURES / "all_ops.json"

# A faster kernel may round differently: by one step of a 16-bit type, or a few of float32.
RTOL = {"float32": 2e-5, "float16": 2.0**-10, "uint16": 2.0**-7}


def stored(name):
    with np.load(FIXTURES / f"all_ops_{name}.npz") as arrays:
        return [arrays[f"arr_{index}"] for index in range(len(arrays))]


def widened(array):
    return (array.astype(np.uint32) << 16).view(np.float32) if array.dtype == np.uint16 else array


def test_op_names_inputs_and_attributes_have_not_changed():
    assert signatures() == (FIXTURES / "op_signatures.txt").read_text().splitlines()


def test_the_saved_program_uses_every_op():
    used = set(re.findall(r"static_op_pf_(\w*[^\W_])", PROGRAM.read_text()))
    assert used == {name for name in library.ops if not name.endswith("_grad")}


def test_the_saved_program_holds_no_paths():
    assert not re.findall(r"\w/\w+|\.py\b", PROGRAM.read_text())


@pytest.mark.paddle_kernels
@pytest.mark.skipif(paddle.__version__.startswith("2."), reason="saved in the format of Paddle 3")
def test_the_saved_program_gives_the_stored_outputs():
    program = paddle.jit.load(str(PROGRAM.with_suffix("")))
    outputs, expected = read(program(*map(paddle.to_tensor, stored("inputs")))), stored("outputs")
    assert [(a.shape, a.dtype) for a in outputs] == [(a.shape, a.dtype) for a in expected]
    for index, (got, want) in enumerate(zip(outputs, expected)):
        if got.dtype.name in RTOL:
            rtol = RTOL[got.dtype.name]
            np.testing.assert_allclose(widened(got), widened(want), rtol, 1e-6, err_msg=f"{index}")
        else:
            np.testing.assert_array_equal(got, want, f"output {index}")
