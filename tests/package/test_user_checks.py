"""`paddle_fused.testing`: its checks pass on this build, and fail on an op that is wrong."""

import re
import sys
import unittest

import numpy as np
import paddle
import pytest
from processes import python_path, run

import paddle_fused
from paddle_fused import fastdeploy, testing
from paddle_fused.testing import _suite, to_numpy, to_tensor

COUNTS = [2, 0, 4]
SAMPLE = dict(shape=[8, 300], temperature=0.8, top_k=20, top_p=0.9, draws=200, num_logprobs=3)

# The arguments of a check that runs each op.
CHECKS = {
    "swiglu": dict(shape=[3, 40], limit=2.0),
    "geglu": dict(shape=[3, 40], pair=True),
    "glu": dict(shape=[4, 6], axis=0),
    "group_swiglu_with_masked": dict(shape=[3, 4, 16], counts=COUNTS, zero_padding=True),
    "quantize_fp8": dict(shape=[3, 300]),
    "swiglu_fp8": dict(shape=[3, 4, 600], counts=COUNTS, ue8m0=True),
    "apply_dropout_mask": dict(shape=[3, 40], packed=True),
    "make_dropout_mask": dict(shape=[3, 40]),
    "route": dict(shape=[9, 16], top_k=2, bias=np.linspace(0, 0.125, 16)),
    "dispatch": dict(shape=[9, 8], top_k=2, num_experts=4, capacity=3, zero_padding=True),
    "combine": dict(shape=[9, 8], top_k=2),
    "top_p_sampling": dict(shape=[8, 300], top_p=0.8, draws=200, k=3),
    "sample": SAMPLE,
    "sampling_probs": SAMPLE,
    "apply_token_mask": dict(shape=[3, 70]),
}


def check(op):
    name = "sample" if op == "sampling_probs" else op
    getattr(testing.OpChecks(), f"check_{name}")(**CHECKS[op])


def break_op(monkeypatch, op, fault):
    module = fastdeploy if op == "apply_token_mask" else paddle_fused
    original = getattr(module, op)
    monkeypatch.setattr(module, op, lambda *args, **options: fault(original, *args, **options))


def with_options(**changes):
    return lambda op, *args, **options: op(*args, **{**options, **changes})


def one_wrong_value(index=None, bits=2, at=0):
    """Flips bits of one stored value of the output, or of the output at `index`."""

    def spoil(tensor):
        stored = np.array(tensor.numpy(), order="C")
        stored.reshape(-1).view(f"u{stored.itemsize}")[at] ^= bits
        return paddle.to_tensor(stored.view(np.uint8) if stored.dtype == np.int8 else stored)

    def fault(op, *args, **options):
        out = op(*args, **options)
        if index is None:
            return spoil(out)
        parts = [spoil(t) if i == index and t is not None else t for i, t in enumerate(out)]
        return out._make(parts) if hasattr(out, "_make") else parts

    return fault


def always_the_best(op, x, ps, *args, **options):
    return op(x, to_tensor(np.zeros(ps.shape)), *args, **options)


def wrong_mask(op, logits, bitmask):
    return op(logits, to_tensor(to_numpy(bitmask) ^ 1, "int32"))


FAULTS = [
    ("swiglu", one_wrong_value(), "swiglu: 1 of 60 values are wrong"),
    ("swiglu", with_options(limit=None), "swiglu"),
    ("geglu", with_options(approximate=True), "geglu"),
    ("glu", with_options(axis=1), "has shape"),
    ("group_swiglu_with_masked", with_options(beta=1.01), "values are wrong"),
    ("group_swiglu_with_masked", one_wrong_value(at=16), "zero past the counts"),
    ("quantize_fp8", one_wrong_value(0, bits=1), "the bytes"),
    ("quantize_fp8", one_wrong_value(1, bits=1), "the scales"),
    ("quantize_fp8", one_wrong_value(1, bits=0), "column-major"),
    ("swiglu_fp8", one_wrong_value(1, bits=1), "the scales"),
    ("apply_dropout_mask", one_wrong_value(bits=1), "1 of 120"),
    ("make_dropout_mask", with_options(offset=1), "make_dropout_mask"),
    ("route", with_options(bias=None), "the ids"),
    ("route", with_options(routed_scale=1.0001), "the weights"),
    ("dispatch", one_wrong_value(0, bits=1), "the rows"),
    ("dispatch", one_wrong_value(2), "the slots"),
    ("dispatch", one_wrong_value(5), "the dropped"),
    ("combine", one_wrong_value(), "1 of 72"),
    ("top_p_sampling", always_the_best, "wrong rates"),
    ("top_p_sampling", one_wrong_value(0, bits=1), "the values"),
    ("top_p_sampling", one_wrong_value(3), "the top ids"),
    ("sample", with_options(top_p=1.0), "only kept tokens"),
    ("sample", with_options(temperature=0.0), "wrong rates"),
    ("sample", with_options(seed=None), "the same seed"),
    ("sample", with_options(logprobs_mode="processed"), "the logprobs"),
    ("sample", one_wrong_value(3), "the ranks"),
    ("sampling_probs", with_options(top_p_mode="truncated"), "sampling_probs"),
    ("apply_token_mask", wrong_mask, "9 of 210"),
]


@pytest.mark.parametrize("name", unittest.TestLoader().getTestCaseNames(_suite.OnCpu))
def test_the_checks_of_an_installed_build_pass(name, place):
    result = (_suite.OnGpu if place == "gpu" else _suite.OnCpu)(name).run(unittest.TestResult())
    problems = [f"{test}\n{trace}" for test, trace in result.failures + result.errors]
    assert not problems, "\n".join(problems)


@pytest.mark.parametrize("op", CHECKS)
def test_a_right_op_passes(op):
    check(op)


@pytest.mark.host
@pytest.mark.parametrize("op, fault, message", FAULTS, ids=[row[0] for row in FAULTS])
def test_a_wrong_op_fails(op, fault, message, monkeypatch):
    break_op(monkeypatch, op, fault)
    with pytest.raises(AssertionError, match=message):
        check(op)


@pytest.mark.host
@pytest.mark.parametrize(
    "op, index",
    [("swiglu", 0), ("geglu", 1), ("group_swiglu_with_masked", 0), ("apply_dropout_mask", 0)]
    + [("route", 0), ("dispatch", 0), ("combine", 0), ("combine", 1)],
)
def test_a_wrong_gradient_fails(op, index, monkeypatch):
    def too_large(*args, grad=paddle.grad):
        grads = grad(*args)
        dtype = "float32" if grads[index].dtype == paddle.float32 else "bfloat16"
        grads[index] = to_tensor(1.02 * to_numpy(grads[index]), dtype)
        return grads

    monkeypatch.setattr(paddle, "grad", too_large)
    with pytest.raises(AssertionError, match=f"the gradient of {op}"):
        check(op)


@pytest.mark.host
def test_every_op_has_a_check_and_a_fault():
    ops = {name for name in paddle_fused.__all__ if name.islower()} | {"apply_token_mask"}
    assert ops == set(CHECKS) == {row[0] for row in FAULTS}


@pytest.mark.host
def test_unittest_finds_a_case_for_each_place(tmp_path):
    command = sys.executable, "-m", "unittest", "-v", "-k", "token_mask", "paddle_fused.testing"
    output = run(*command, cwd=tmp_path, PYTHONPATH=python_path())
    assert re.search(r"OnCpu.* ok", output)
    assert re.search(r"OnGpu|skipped '.*GPU", output)  # Python 3.9 does not name a skipped class
