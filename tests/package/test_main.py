"""`python -m paddle_fused` reports on the build, and says so when an op is wrong."""

import re
import sys

import numpy as np
import paddle
import pytest
from processes import python_path, run

import paddle_fused
from paddle_fused import __main__ as demo
from paddle_fused._library import library
from paddle_fused._timing import microseconds
from paddle_fused.testing import to_tensor


@pytest.fixture
def small(monkeypatch):
    for name, size in dict(BATCH=8, EXPERTS=16, WIDTH=24, VOCAB=500).items():
        monkeypatch.setattr(demo, name, size)


@pytest.mark.host
def test_the_command_prints_versions_errors_and_times(tmp_path):
    output = run(sys.executable, "-m", "paddle_fused", cwd=tmp_path, PYTHONPATH=python_path())
    assert f"paddle_fused {paddle_fused.__version__}, Paddle {paddle.__version__}" in output
    ops = re.findall(r"^(\w+), .*\n  ok: .*\n  [\d,.]+ us a call$", output, re.MULTILINE)
    assert ops == ["group_swiglu_with_masked", "top_p_sampling"]


def test_it_names_the_kernels_that_ran(small, place, capsys):
    assert demo.main() == 0
    kernels = library.kernels if place == "gpu" or "emulator" in library.kernels else "cpu"
    assert f"Back end: {kernels}" in capsys.readouterr().out


@pytest.mark.host
@pytest.mark.parametrize(
    "name, fault",
    [
        ("group_swiglu_with_masked", lambda op, *args, **_: op(*args, beta=1.01)),
        ("top_p_sampling", lambda op, x, _, seed: op(x, to_tensor(np.ones(8)), seed=seed)),
        ("top_p_sampling", lambda op, x, _, seed: op(x, to_tensor(np.zeros(8)), seed=seed)),
    ],
    ids=["activation", "no_nucleus", "greedy"],
)
def test_a_wrong_op_fails_it(name, fault, small, monkeypatch, capsys):
    op = getattr(paddle_fused, name)
    monkeypatch.setattr(paddle_fused, name, lambda *args, **named: fault(op, *args, **named))
    assert demo.main() == 1
    assert re.findall(r"(\w+), .*\n  WRONG", capsys.readouterr().out) == [name]


def test_a_call_is_timed_even_if_the_time_is_up_before_it_starts():
    calls = []
    assert np.isfinite(microseconds(lambda: calls.append(None), seconds=0))
    assert calls
