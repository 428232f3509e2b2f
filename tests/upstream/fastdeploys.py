"""Imports a FastDeploy for a test: the stand-in, or the tree that the variable FASTDEPLOY names."""

import contextlib
import functools
import logging
import os
import sys
from importlib import import_module
from pathlib import Path

import pytest

from paddle_fused.fastdeploy.releases import RELEASES, numbered
from paddle_fused.fastdeploy.swap import installation

from . import library
from .declarations import read_version

STAND_IN = Path(__file__).with_name("stand_in")
TREE = os.environ.get("FASTDEPLOY")
RELEASE = numbered(read_version(TREE)) if TREE else RELEASES[0]

_SHORT = {
    "ops": "model_executor.ops.gpu",
    "moe": "model_executor.layers.moe.moe",
    "sampler": "model_executor.layers.sample.sampler",
    "wrappers": "model_executor.layers.sample.ops",
    "meta_data": "model_executor.layers.sample.meta_data",
    "entropy": "model_executor.entropy_utils",
    "runner": "worker.gpu_model_runner",
    "mtp": "spec_decode.mtp",
    "qwen3": "model_executor.models.qwen3moe",
    "profiling": "model_executor.graph_optimization.utils",
}

stand_in_only = pytest.mark.skipif(bool(TREE), reason="a real tree cannot be imported afresh")


class Modules:
    """Imports each of its modules when it is asked for, by a short name."""

    def __getattr__(self, name):
        if name not in _SHORT:
            raise AttributeError(name)
        return import_module(f"fastdeploy.{_SHORT[name]}")


def calls():
    """How often each original has run."""
    return library.CALLS


def count_calls(patch, owner, name):
    """Counts the calls of a Python function or method. It must not be swapped yet."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def counted(*arguments, **named):
        library.count(original.__qualname__)
        return original(*arguments, **named)

    patch.setattr(owner, name, counted)


@contextlib.contextmanager
def stand_in(ops="2.6", on_dcu=False, version=None):
    """With the ops of any release. None of its modules is imported at the start."""
    release = next(each for each in RELEASES if each.name == ops)
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(STAND_IN)
        patch.setenv("STAND_IN_OPS", ops)
        patch.setenv("STAND_IN_VERSION", version or release.version)
        if on_dcu:
            patch.setenv("STAND_IN_ON_DCU", "1")
        try:
            with _left_unswapped():
                yield Modules()
        finally:
            for name in [name for name in sys.modules if name.split(".")[0] == "fastdeploy"]:
                del sys.modules[name]


@contextlib.contextmanager
def _left_unswapped():
    calls().clear()
    try:
        yield
    finally:
        installation._current.undo()


@contextlib.contextmanager
def imported(on_dcu=False):
    """The tree if there is one, for a test that has the marker `fastdeploy`."""
    if TREE and on_dcu:
        pytest.skip("a real tree runs as if on CUDA")
    for handler in logging.getLogger("PaddleFormers").handlers:
        if type(handler) is logging.StreamHandler:  # which may hold an earlier test's closed stream
            handler.stream = sys.__stderr__
    with _left_unswapped() if TREE else stand_in(on_dcu=on_dcu):
        yield Modules()
