"""Runs each test on every place that this build and machine offer."""

import logging

import paddle
import pytest
from backend import EMULATED, HAS_GPU

from paddle_fused._library import library

PLACES = ["cpu", "gpu"] if HAS_GPU else ["cpu"]

# A GPU build would multiply float32 matrices with 10-bit fractions.
if hasattr(paddle.base.core, "set_cublas_switch"):
    paddle.base.core.set_cublas_switch(False)


def pytest_report_header():
    kernels = library.kernels or "none"
    return f"paddle {paddle.__version__}, GPU kernels: {kernels}, library: {library.__file__}"


def pytest_generate_tests(metafunc):
    marked = metafunc.definition.get_closest_marker
    places = ["gpu"] if marked("gpu") else ["cpu"] if marked("host") else PLACES
    metafunc.parametrize("place", places, indirect=True, ids=[f"on_{name}" for name in places])


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and not HAS_GPU:
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))
        if EMULATED and (item.get_closest_marker("large") or item.get_closest_marker("host")):
            item.add_marker(pytest.mark.skip(reason="not for the emulator"))


@pytest.fixture
def log(caplog):
    """`caplog` on our own logger, since FastDeploy's import clears the handlers of the root."""
    logger = logging.getLogger("paddle_fused")
    logger.addHandler(caplog.handler)
    yield caplog
    logger.removeHandler(caplog.handler)


@pytest.fixture(autouse=True)
def place(request):
    """Makes "cpu" or "gpu" the current device. Under the emulator, "cpu" runs the GPU kernels."""
    name = getattr(request, "param", "cpu")
    paddle.set_device(name)
    return name
