"""The package leaves the rest of its process alone."""

import sys

import numpy as np
import pytest
from processes import python_path, run

import paddle_fused as pf
from paddle_fused.testing import to_tensor

pytestmark = pytest.mark.host


def test_importing_prints_nothing(tmp_path):
    script = "import paddle_fused"
    output = run(sys.executable, "-c", script, cwd=tmp_path, PYTHONPATH=python_path())
    assert "ccache found" not in output and "paddle_fused" not in output


def test_the_first_gradients_print_nothing(tmp_path):
    script = """
import paddle, paddle_fused as pf
x = paddle.to_tensor([1.0, 2.0], place="cpu", stop_gradient=False)
print([op(x).stop_gradient for op in (pf.swiglu, pf.geglu, pf.glu, pf.swiglu)])
"""
    output = run(sys.executable, "-c", script, cwd=tmp_path, PYTHONPATH=python_path())
    assert "[False, False, False, False]" in output and "_op_pf_" not in output


def interrupted(error, method):
    """A number during whose conversion a signal handler raises."""

    def fail(self):
        raise error

    members = {"__class__": property(fail)} if method == "__class__" else {method: fail}
    return type("Number", (), {"__float__": lambda self: 0.5, **members})()


@pytest.mark.parametrize("error", [KeyboardInterrupt, TimeoutError])
@pytest.mark.parametrize("method", ["__index__", "__float__", "__class__"])
def test_a_signal_handlers_exception_is_not_swallowed(error, method):
    with pytest.raises(error):
        pf.sample(to_tensor(np.zeros((1, 2))), temperature=interrupted(error, method))
