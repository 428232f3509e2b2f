"""Imports the stand-in for FastDeploy, in any of its revisions."""

import contextlib
import sys
from importlib import import_module

import pytest
from processes import ROOT

from paddle_fused import fastdeploy

STAND_IN = ROOT / "tests/stand_in"
_SHORT = {
    "ops": "model_executor.ops.gpu",
    "sampler": "model_executor.layers.sample.sampler",
    "runner": "worker.runner",
    "moe": "model_executor.layers.moe.moe",
    "profiling": "model_executor.graph_optimization.utils",
    **{
        name: f"model_executor.layers.moe.fused_moe_{name}_backend"
        for name in ("cutlass", "deepgemm", "triton")
    },
}


class Modules:
    """Imports each of its modules when it is asked for, by a short name."""

    def __getattr__(self, name):
        return import_module(f"fastdeploy.{_SHORT.get(name, name)}")


@contextlib.contextmanager
def imported(revision=5, platform="cuda"):
    """None of its modules is imported at the start, and nothing is swapped at the end."""
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(STAND_IN)
        patch.setenv("STAND_IN_REVISION", str(revision))
        patch.setenv("STAND_IN_PLATFORM", platform)
        try:
            yield Modules()
        finally:
            fastdeploy.install().undo()
            for name in [name for name in sys.modules if name.split(".")[0] == "fastdeploy"]:
                del sys.modules[name]


def calls():
    """How often each of the stand-in's own ops has run."""
    return import_module("fastdeploy.setting").CALLS
