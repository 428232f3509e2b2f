"""A pytest plugin under which FastDeploy's own tests run on the CPU, against our swapped ops."""

import time

import paddle
import pytest

from paddle_fused import fastdeploy
from paddle_fused.fastdeploy.releases import OP_MODULE
from paddle_fused.fastdeploy.swap.table import SWAPS

from . import library

_OVERRUNS = "its buffers are too short, so upstream's kernel reads past them"
_MOCKS = "it expects the wrapper to call a mock of Paddle's function, or a GPU's generator"
SKIPPED = {
    "test_very_large_tokens": "its reference needs more than 20 GB",
    "test_very_large_tokens_with_fp32_scale": "its reference needs more than 20 GB",
    "test_with_norm_weight": _OVERRUNS,
    "test_speculative_sampler": _OVERRUNS,
    "test_speculative_sampler_logprobs": _OVERRUNS,
    "test_top_k_1_returns_argmax": _MOCKS,
    "test_top_k_1_returns_argmax_without_deterministic_mode": _MOCKS,
}
# With these flags upstream skips the table of redundant experts, and we leave that to it.
FALL_BACK = "TestMoERedundantTopKSelect"


class TimedEvent:
    def __init__(self, **_):
        self.seconds = 0.0

    def record(self):
        self.seconds = time.perf_counter()

    def synchronize(self):
        pass

    def elapsed_time(self, end):
        return 1e3 * (end.seconds - self.seconds)


def pad(x, *arguments, original=paddle.nn.functional.pad, **named):
    """Paddle's CPU kernel has no 16-bit types."""
    return original(x.astype("float32"), *arguments, **named).astype(x.dtype)


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: upstream's mark")
    paddle.set_device = paddle.device.set_device
    paddle.device.is_compiled_with_cuda = lambda: True
    paddle.device.Event = paddle.device.cuda.Event = TimedEvent
    paddle.device.cuda.synchronize = paddle.device.synchronize
    paddle.nn.functional.pad = pad
    paddle.CUDAPlace = type("CUDAPlace", (), {"__new__": lambda *_: paddle.CPUPlace()})
    fastdeploy.install()


@pytest.fixture(autouse=True)
def served_by_us(request, monkeypatch):
    if request.node.name in SKIPPED:
        pytest.skip(SKIPPED[request.node.name])
    # One test times forty calls of a reference that takes seconds here.
    monkeypatch.setattr(request.module, "benchmark_cuda", lambda function: 1.0, raising=False)
    library.CALLS.clear()
    yield
    replaced = library.CALLS.keys() & {swap.name for swap in SWAPS[OP_MODULE]}
    assert not replaced or FALL_BACK in request.node.nodeid, "these calls reached an original"
