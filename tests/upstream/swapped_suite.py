"""A pytest plugin under which FastDeploy's own tests run on the CPU, against our swapped ops."""

import time

import numpy as np
import paddle
import pytest

from paddle_fused import fastdeploy
from paddle_fused.fastdeploy.releases import OP_MODULE
from paddle_fused.fastdeploy.swap.table import SWAPS

from . import library
from .fastdeploys import RELEASE

_TOO_LARGE = "its reference needs more than 20 GB"
_SHORT_MAP = "it maps 32 of its 64 rows to requests, so upstream's kernel reads past the map"
# A key is the end of a test's id.
SKIPPED = {
    "::test_very_large_tokens": _TOO_LARGE,
    "::test_very_large_tokens_with_fp32_scale": _TOO_LARGE,
    "::test_with_norm_weight": "upstream's kernel overruns its tables, of 4 experts in 10",
    "::test_top_k_1_returns_argmax": "upstream's deterministic mode seeds a GPU's generator",
    "::test_top_k_1_returns_argmax_without_deterministic_mode": (
        "it expects the token 99 from its mock of a function that we do not call"
    ),
}
if not RELEASE.maps_by_padding:
    SKIPPED["::test_speculative_sampler"] = _SHORT_MAP
    SKIPPED["::test_speculative_sampler_logprobs"] = _SHORT_MAP
if RELEASE.name == "2.5":  # whose drafting sampler has penalties too
    SKIPPED["::test_mtp_sampler"] = SKIPPED["::test_mtp_sampler_logprobs"] = _SHORT_MAP
if RELEASE.name in ("2.4", "2.5"):
    SKIPPED["TestTritonMOEPreprocess::test_basic_case"] = "our buffers have the sizes of 2.6"
    SKIPPED["::test_unsupported_num_experts"] = "it expects a refusal of counts that we serve"

# Tests whose calls we leave to the original. A key is any part of a test's id.
FALLS_BACK = {"TestMoERedundantTopKSelect"}  # with its flags upstream skips the table of replicas

DEFAULT_DTYPE = pytest.StashKey[str]()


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


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    """Upstream gives each file a process, and some set the default dtype as they are imported."""
    paddle.set_default_dtype("float32")
    report = yield
    if isinstance(collector, pytest.Module):
        collector.stash[DEFAULT_DTYPE] = paddle.get_default_dtype()
    return report


@pytest.fixture(autouse=True)
def served_by_us(request, monkeypatch):
    test = request.node.nodeid
    for ending, reason in SKIPPED.items():
        if test.endswith(ending):
            pytest.skip(reason)
    paddle.set_default_dtype(request.node.getparent(pytest.Module).stash[DEFAULT_DTYPE])
    paddle.seed(0)
    np.random.seed(0)
    # One test times forty calls of a reference that takes seconds here.
    monkeypatch.setattr(request.module, "benchmark_cuda", lambda function: 1.0, raising=False)
    if request.node.name == "test_fused":
        # Each expert has at most 51 live rows. Room for 2,048 makes 294 million inputs.
        rows = property(lambda _: 64, lambda *_: None)
        monkeypatch.setattr(request.cls, "group_size", rows, raising=False)
    if "TestVerifyDraftTokens" in test:
        # It holds our NumPy original to upstream's reference, but skips itself without CUDA.
        monkeypatch.setattr(paddle, "is_compiled_with_cuda", lambda: True)
    library.CALLS.clear()
    yield
    replaced = library.CALLS.keys() & {swap.name for swap in SWAPS[OP_MODULE]}
    may_fall_back = any(part in test for part in FALLS_BACK)
    assert not replaced or may_fall_back, "these calls reached an original"
