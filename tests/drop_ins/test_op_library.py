"""Beside a second library that is really compiled: its signatures, and our C++ entry."""

import sys
from importlib import import_module

import numpy as np
import paddle
import pytest
from processes import ROOT, python_path, run

import paddle_fused
from paddle_fused.testing import to_numpy, to_tensor

pytestmark = [pytest.mark.host, pytest.mark.paddle_kernels]


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """Holds the module `other_ops`, as Paddle's `setup` makes FastDeploy's."""
    folder = tmp_path_factory.mktemp("other_ops")
    command = ROOT / "tests/upstream/op_library/setup_ops.py", "install", "--install-lib", "site"
    run(sys.executable, *command, cwd=folder, PYTHONPATH=python_path())
    return folder / "site"


@pytest.fixture(scope="module")
def expert_ffn(site):
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(site)
        return import_module("other_ops").static_op_moe_expert_ffn


@pytest.mark.parametrize("dtype, counts_dtype", [("bfloat16", "int64"), ("float32", "int32")])
def test_the_cpp_entry_equals_the_python_op(expert_ffn, dtype, counts_dtype):
    x = to_tensor(np.random.default_rng(0).normal(size=(3, 4, 22)), dtype)
    counts = to_tensor([[4], [0], [2]], counts_dtype)
    got = expert_ffn(x, counts, "")
    assert got.dtype == x.dtype and got.shape == [3, 4, 11]
    live = np.arange(4) < to_numpy(counts)
    expected = paddle_fused.group_swiglu_with_masked(x, counts)
    np.testing.assert_array_equal(to_numpy(got)[live], to_numpy(expected)[live])


@pytest.mark.parametrize(
    "shape, dtype, fault, error, message",
    [
        ([2, 3, 5], "float32", "", ValueError, "even"),
        ([3, 3, 4], "float32", "", ValueError, "token_nums_per_expert"),
        ([2, 4], "float32", "", ValueError, r"\[2, 4\]"),
        ([2, 3, 4], "int32", "", TypeError, "int32"),
        ([2, 3, 4], "float32", "strided", ValueError, "contiguous"),
        ([2, 3, 4], "float32", "undefined", ValueError, "holds no data"),
        ([2, 3, 4], "float32", "no memory", ValueError, "holds no data"),
    ],
)
def test_the_cpp_entry_refuses_bad_input(expert_ffn, shape, dtype, fault, error, message):
    with pytest.raises(error, match=message):
        expert_ffn(to_tensor(np.ones(shape), dtype), to_tensor([1, 1], "int32"), fault)


# Every test above loads our library first. Here it comes in as a dependency of the other.
THEIR_LIBRARY_FIRST = """
import sys, paddle
import other_ops as ops
sys.modules["fastdeploy.model_executor.ops.gpu"] = ops
x, counts = paddle.to_tensor([[[1.0, 2.0]]]), paddle.to_tensor([1])
results = [ops.static_op_moe_expert_ffn(x, counts, "")]
assert "paddle_fused" not in sys.modules

import paddle_fused.fastdeploy
paddle_fused.fastdeploy.install()
results.append(ops.group_swiglu_with_masked(x, counts))

x.stop_gradient = False
results.append(paddle.grad(ops.group_swiglu_with_masked(x, counts), x)[0][0, 0, 0])
paddle.enable_static()
static = paddle_fused.swiglu(paddle.static.data("x", [2]))
results += paddle.static.Executor("cpu").run(feed=dict(x=x.numpy()[0, 0]), fetch_list=[static])
print("results:", *(format(result.item(), ".5f") for result in results))
"""


def test_their_library_may_be_loaded_first(site, tmp_path):
    command = sys.executable, "-c", THEIR_LIBRARY_FIRST
    output = run(*command, cwd=tmp_path, PYTHONPATH=python_path(site))
    assert "results: 1.46212 1.46212 1.85534 1.46212" in output


SWAPS_BY_SIGNATURE = """
import sys, other_ops, paddle_fused.fastdeploy
for name in "moe_topk_select", "noaux_tc":
    setattr(other_ops, name, getattr(other_ops, f"static_op_{name}"))
sys.modules["fastdeploy.model_executor.ops.gpu"] = other_ops
paddle_fused.fastdeploy.install(["moe"])
"""


def test_signatures_are_read_from_paddles_registry_and_from_pybind(site, tmp_path):
    output = run(
        sys.executable, "-c", SWAPS_BY_SIGNATURE, cwd=tmp_path, PYTHONPATH=python_path(site)
    )
    assert "gpu: moe_topk_select, tritonmoe_preprocess_func, ep_moe_expert_combine\n" in output
    unknown = "stays theirs: its signature is of no release that we know"
    assert f"noaux_tc {unknown}: (gating_output, bias) -> 1 outputs" in output
    assert f"count_tokens_per_expert_func {unknown}: (arg0)" in output


EAGER_TABLE = """
import paddle, paddle_fused, other_ops

def has_row(name):
    try:
        paddle.base.core.eager._get_custom_operator_inplace_map(name)
    except Exception:
        return False
    return True

def rows():
    ops = paddle_fused._library.REGISTERED_OPS
    names = (f"{kind}_op_pf_{op.name}" for op in ops for kind in ("static", "eager"))
    return list(filter(has_row, names))

x = paddle.to_tensor([1.0, 2.0])
paddle_fused.swiglu(x)
print("rows:", has_row("static_op_gelu_tanh"), rows(), end=" ")
x.stop_gradient = False
paddle_fused.swiglu(x).backward()
print(rows())
"""


@pytest.mark.skipif(paddle.__version__.startswith("3.0"), reason="it merges all of its ops at once")
def test_another_librarys_calls_copy_only_those_ops_of_ours_that_had_a_gradient(site, tmp_path):
    output = run(sys.executable, "-c", EAGER_TABLE, cwd=tmp_path, PYTHONPATH=python_path(site))
    assert "rows: True [] ['eager_op_pf_swiglu']" in output
