"""Saved programs keep working: op signatures are fixed, and an old program still loads."""

import re

import numpy as np
import paddle
import pytest
from make_fixtures import EAGER_ONLY, FIXTURES, SUFFIX, signatures
from op_table import read

import paddle_fused as pf
from paddle_fused._library import IS_PADDLE_2, REGISTERED_OPS, eager_name
from paddle_fused.testing import to_numpy, to_tensor

# Oldest first.
VERSIONS = sorted(path.parent for path in FIXTURES.glob("*/op_signatures.txt"))
each_version = pytest.mark.parametrize("folder", VERSIONS, ids=lambda folder: folder.name)

# A faster kernel may round differently: by one step of a 16-bit type, or a few of float32.
RTOL = {"float32": 2e-5, "float16": 2.0**-10, "uint16": 2.0**-7}


def stored(program, name):
    with np.load(f"{program}_{name}.npz") as arrays:
        return [arrays[f"arr_{index}"] for index in range(len(arrays))]


def pinned(folder):
    lines = "".join(path.read_text() for path in folder.glob("*signatures.txt")).splitlines()
    return sorted(line for line in lines if line.split("(")[0] not in EAGER_ONLY)


def widened(array):
    return (array.astype(np.uint32) << 16).view(np.float32) if array.dtype == np.uint16 else array


@each_version
def test_op_names_inputs_and_attributes_have_not_changed(folder):
    assert set(pinned(folder)) <= set(signatures())


def test_every_op_is_pinned_and_in_a_saved_program():
    assert pinned(VERSIONS[-1]) == sorted(signatures())
    programs = "".join(path.read_text() for path in FIXTURES.glob("*/*.json"))
    used = set(re.findall(r"static_op_pf_(\w*[^\W_])", programs))
    used.add("swiglu_fp8")  # its scales are column-major, which a saved program cannot hold
    assert used | EAGER_ONLY == {op.name for op in REGISTERED_OPS if not op.name.endswith("_grad")}


def test_the_first_release_has_adapters_and_nothing_else_does():
    first = [line.split("(")[0] for line in pinned(VERSIONS[0])]
    assert sorted(op.name for op in REGISTERED_OPS if op.is_adapter) == sorted(first)


@each_version
def test_the_saved_program_holds_no_paths(folder):
    assert not any(re.findall(r"\w/\w+|\.py\b", path.read_text()) for path in folder.glob("*.json"))
    assert not any(re.findall(rb"\.py\b", path.read_bytes()) for path in folder.glob("*.pdmodel"))


GATE = -1, 1.5, 3.0, 0.0, False, False
X, IDS = np.linspace(-4, 4, 8).reshape(2, 4), [[1, 0], [3, 1]]

# A released op's inputs and attributes, and today's call. Arrays of floats get a gradient.
RELEASED = [
    ("gated", [X, None, "swiglu", *GATE], lambda x: pf.swiglu(x, beta=1.5, limit=3)),
    ("gated", [X, None, "swiglu", -1, 1.0, 0.0, 0.0, False, False],
     lambda x: pf.swiglu(x, limit=1e-30)),
    ("gated_pair", [X, X[::-1], None, "geglu", *GATE], pf.geglu),
    ("apply_dropout_mask", [X, X > 1, 0.5, False, 0, [], []],
     lambda *t: pf.apply_dropout_mask(*t, 0.5)),
    ("route", [X, None, None, 2, 1, 1, True, 1.0, "softmax"], lambda x: pf.route(x, 2)[0]),
    ("dispatch", [X, np.array(IDS), 4, -1, 0, False], lambda *t: pf.dispatch(*t, 4).x),
    ("combine", [X, np.array([[1], [0]]), X[:, :1]], pf.combine),
]  # fmt: skip


@pytest.mark.parametrize("op, arguments, today", RELEASED, ids=[row[0] for row in RELEASED])
def test_a_released_op_has_the_gradient_of_todays(op, arguments, today):
    def as_tensor(value):
        if not isinstance(value, np.ndarray):
            return value
        is_float = value.dtype.kind == "f"
        return to_tensor(
            value, "float32" if is_float else value.dtype.name, stop_gradient=not is_float
        )

    arguments = [as_tensor(value) for value in arguments]
    tensors = [value for value in arguments if isinstance(value, paddle.Tensor)]
    trained = [tensor for tensor in tensors if not tensor.stop_gradient]
    released = paddle.base.core.eager._run_custom_op(eager_name(op), *arguments)[0]
    d_out = to_tensor(np.arange(np.prod(released.shape)).reshape(released.shape))
    results = [[out, *paddle.grad(out, trained, d_out)] for out in (released, today(*tensors))]
    for got, expected in zip(*results):
        np.testing.assert_allclose(to_numpy(got), to_numpy(expected), 0, 1e-28)


@pytest.mark.host
@pytest.mark.paddle_kernels
@pytest.mark.parametrize(
    "path",
    sorted(path.with_suffix("") for path in FIXTURES.glob(f"*/*{SUFFIX}")),
    ids=lambda path: f"{path.parent.name}-{path.name}",
)
def test_the_saved_program_gives_the_stored_outputs(path):
    program = paddle.jit.load(str(path))
    outputs = read(program(*map(paddle.to_tensor, stored(path, "inputs"))))
    expected = stored(path, "outputs")
    if IS_PADDLE_2:  # whose loaded layer returns its bool outputs last
        expected.sort(key=lambda array: array.dtype == bool)
    assert [(a.shape, a.dtype) for a in outputs] == [(a.shape, a.dtype) for a in expected]
    for index, (got, want) in enumerate(zip(outputs, expected)):
        if got.dtype.name in RTOL:
            rtol = RTOL[got.dtype.name]
            np.testing.assert_allclose(widened(got), widened(want), rtol, 1e-6, err_msg=f"{index}")
        else:
            np.testing.assert_array_equal(got, want, f"output {index}")
