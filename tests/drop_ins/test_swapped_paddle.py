"""Paddle's own functions accept no less, and give the same, once `install` has swapped them."""

import contextlib
import sys

import numpy as np
import paddle
import paddle.distributed as dist
import pytest
from paddle.nn import functional as F

from paddle_fused import fastdeploy
from paddle_fused.testing import to_numpy, to_tensor

host, paddle_kernels = pytest.mark.host, pytest.mark.paddle_kernels
has_swiglu = pytest.mark.skipif(not hasattr(F, "swiglu"), reason="this Paddle has no F.swiglu")

MODES = {
    "eager": lambda function: function,
    "full graph": lambda function: paddle.jit.to_static(function, full_graph=True),
    "sot": lambda function: paddle.jit.to_static(function, full_graph=False),
}


def ones(*shape, dtype="float32", **options):
    return to_tensor(np.ones(shape), dtype, **options)


def outcome(call):
    try:
        result = call()
    except Exception as error:
        return type(error)
    return result.dtype, list(result.shape), to_numpy(result).tolist()


def assert_unchanged_by_install(call):
    expected = outcome(call)
    with fastdeploy.install():
        assert outcome(call) == expected
    return expected


def distributed(tensor):
    return dist.shard_tensor(tensor, dist.ProcessMesh([0], dim_names=["x"]), [dist.Replicate()])


@contextlib.contextmanager
def nan_check():
    paddle.set_flags({"FLAGS_check_nan_inf": True})
    try:
        yield
    finally:
        paddle.set_flags({"FLAGS_check_nan_inf": False})


@contextlib.contextmanager
def amp():
    """`auto_cast` turns itself off on a CPU."""
    tracer = paddle.base.framework._dygraph_tracer()
    before, tracer._amp_level = tracer._amp_level, paddle.base.core.AmpLevel.O2
    try:
        yield
    finally:
        tracer._amp_level = before


@pytest.fixture
def paddles_calls(monkeypatch):
    """Installs the swap over functions that only record their calls."""
    calls = []

    def recorder():
        return lambda *arguments, **named: calls.append(len(arguments))

    monkeypatch.setattr(F, "swiglu", recorder(), raising=False)
    monkeypatch.setattr(sys.modules["paddle.tensor"], "top_p_sampling", recorder())
    with fastdeploy.install():
        yield calls


@host
@paddle_kernels
@has_swiglu
@pytest.mark.parametrize("mode", MODES.values(), ids=MODES)
@pytest.mark.parametrize(
    "x, y",
    [([0, 128], [1, 128]), ([1, 128], [0, 128]), ([2, 0], None), ([2, 4], [1, 4]), ([2, 3], None)],
    ids=str,
)
def test_swiglu_of_empty_or_unequal_shapes(mode, x, y):
    def call():
        return mode(lambda x, y: F.swiglu(x, y))(ones(*x), y and ones(*y))

    expected = outcome(call)
    with fastdeploy.install():  # an empty y leaves Paddle's result unwritten
        got = outcome(call)
    assert got == expected if isinstance(expected, type) else got[:2] == expected[:2]


@host
@paddle_kernels
@has_swiglu
@pytest.mark.parametrize("mode", MODES.values(), ids=MODES)
@pytest.mark.parametrize("position", [0, 1])
def test_swiglu_of_a_distributed_tensor(mode, position):
    def call():
        inputs = [ones(2, 4), ones(2, 4)]
        inputs[position] = distributed(inputs[position])
        return mode(lambda x, y: F.swiglu(x, y))(*inputs)

    assert_unchanged_by_install(call)


@host
@paddle_kernels
@has_swiglu
@pytest.mark.parametrize("position", [0, 1])
def test_a_second_derivative_of_swiglu(position):
    def call():
        x = to_tensor([[1, 2]], stop_gradient=False)
        inputs = [ones(1, 2), ones(1, 2)]
        inputs[position] = x * x
        (slope,) = paddle.grad(F.swiglu(*inputs).sum(), x, create_graph=True)
        (slope * slope).sum().backward()
        return x.grad

    assert_unchanged_by_install(call)


@host
@paddle_kernels
@has_swiglu
def test_the_nan_check_sees_swiglu():
    x = to_tensor([[np.nan, 1]])
    with nan_check():
        assert assert_unchanged_by_install(lambda: F.swiglu(x)) is RuntimeError


def test_plain_calls_are_ours(paddles_calls):
    F.swiglu(ones(2, 4)), F.swiglu(ones(2, 4), y=ones(2, 4), name="out")
    with paddle.no_grad():
        F.swiglu(ones(2, 4, stop_gradient=False))
    paddle.tensor.top_p_sampling(ones(2, 4, stop_gradient=False), ones(2))
    assert not paddles_calls


@pytest.mark.parametrize("dtypes", [["float32"], ["bfloat16", "float32"], ["float32", "bfloat16"]])
def test_swiglu_under_amp_is_paddles(paddles_calls, dtypes):
    inputs = [ones(2, 4, dtype=dtype) for dtype in dtypes]
    with amp():
        F.swiglu(*inputs)
    assert len(paddles_calls) == 1


@pytest.mark.gpu
@pytest.mark.parametrize("context", [amp, nan_check])
def test_sampling_under_amp_or_the_nan_check_is_paddles(paddles_calls, context):
    arguments = ones(2, 4), ones(2)
    with context():
        paddle.tensor.top_p_sampling(*arguments)
    assert len(paddles_calls) == 1


@host
@pytest.mark.parametrize("context", [amp, nan_check])
def test_a_call_that_paddle_has_no_kernel_for_stays_ours(paddles_calls, context):
    halves, probs, ps = ones(2, 4, dtype="float16"), ones(2, 4), ones(2)
    with context():
        F.swiglu(halves), paddle.tensor.top_p_sampling(probs, ps)
    assert not paddles_calls


@pytest.mark.gpu
def test_a_place_that_we_have_no_kernels_for_is_paddles(paddles_calls):
    x = ones(2, 4).pin_memory()
    F.swiglu(x), paddle.tensor.top_p_sampling(x, ones(2))
    assert len(paddles_calls) == 2


@host
@pytest.mark.parametrize("device", ["gpu:0", "xpu:0"])
def test_a_graph_for_a_device_with_paddles_kernels_keeps_them(paddles_calls, monkeypatch, device):
    monkeypatch.setattr(paddle, "get_device", lambda: device)
    paddle.enable_static()
    try:
        with paddle.static.program_guard(paddle.static.Program()):
            x, ps = paddle.static.data("x", [2, 4], "float16"), paddle.static.data("ps", [2])
            F.swiglu(x), paddle.tensor.top_p_sampling(x, ps)
    finally:
        paddle.disable_static()
    assert len(paddles_calls) == 2


def sampling_arguments():
    probs = to_tensor(np.random.default_rng(0).dirichlet(np.ones(8), 16))
    seeds = to_tensor(np.arange(16), "int64")
    return dict(x=probs, ps=to_tensor([0.9] * 16), threshold=to_tensor([0.1] * 16), topp_seed=seeds)


@host
@pytest.mark.skipif(paddle.__version__ < "3", reason="Paddle 2 shards tensors differently")
@pytest.mark.parametrize("name", ["x", "ps", "threshold", "topp_seed"])
def test_sampling_with_a_distributed_tensor_is_paddles(paddles_calls, name):
    arguments = sampling_arguments()
    arguments[name] = distributed(arguments[name])
    paddle.tensor.top_p_sampling(**arguments)
    paddle.tensor.top_p_sampling(*arguments.values())
    assert len(paddles_calls) == 2


def test_a_seed_in_the_position_that_paddle_2_has_it_goes_to_paddle(paddles_calls):
    paddle.tensor.top_p_sampling(ones(2, 4), ones(2), None, 7)
    assert len(paddles_calls) == 1


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["ps", "threshold", "topp_seed"])
def test_sampling_copies_options_that_are_on_the_host(paddles_calls, name):
    arguments = sampling_arguments()
    expected = paddle.tensor.top_p_sampling(**arguments)[1].tolist()
    for on_host in arguments[name].cpu(), arguments[name].pin_memory():
        assert paddle.tensor.top_p_sampling(**{**arguments, name: on_host})[1].tolist() == expected
    assert not paddles_calls
