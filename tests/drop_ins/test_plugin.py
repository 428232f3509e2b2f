"""The plugin, through its entry point, in a worker that is a fresh interpreter."""

import json
import re
import sys

import paddle
import pytest
from processes import ROOT, python_path, run
from stand_ins import STAND_IN

pytestmark = pytest.mark.host

MOE_OPS = {"moe_expert_dispatch": 1, "moe_expert_reduce": 1}
EARLY_STOPS = {"Sampler.forward_cuda": 2, "apply_token_mask": 6}


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """Registers the entry point that pyproject.toml declares, as an installation does."""
    if paddle.__version__.startswith("2."):
        pytest.skip("the worker copies fused_bias_act, which this Paddle lacks")
    pattern = r'\[project\.entry-points\."(.+)"\]\n(\w+) = "(.+)"'
    group, name, target = re.search(pattern, (ROOT / "pyproject.toml").read_text()).groups()
    record = tmp_path_factory.mktemp("site") / "the_plugin-1.dist-info"
    record.mkdir()
    (record / "METADATA").write_text("Name: the_plugin\nVersion: 1\n")
    (record / "entry_points.txt").write_text(f"[{group}]\n{name} = {target}\n")
    return record.parent


def worker(site, *flags, first=(), **environment):
    """Its report, and our lines of its log."""
    environment = {"PADDLE_FUSED_INSTALL": None, "FD_PLUGINS": None, **environment}
    command = sys.executable, "-m", "fastdeploy.worker.worker_process", *flags
    output = run(*command, cwd=site, PYTHONPATH=python_path(*first, site, STAND_IN), **environment)
    log = re.findall(r"\[paddle_fused \d+\] (.*)", output)
    return json.loads(re.search(r'^\{"tokens.*', output, re.M)[0]), log


@pytest.fixture(scope="module")
def unswapped(site):
    report, log = worker(site)
    assert not report["loaded"] and not log and report["calls"]["Sampler.forward_cuda"] == 6
    return report


@pytest.mark.parametrize(
    "flags, environment",
    [
        (["--twice"], {}),
        ([], {"FD_PLUGINS": "another,paddle_fused"}),
        (["--sampler-first"], {"STAND_IN_HOOK_IN_SAMPLER": 1}),
    ],
    ids=["called_twice", "named", "inside_the_samplers_import"],
)
def test_one_variable_swaps_a_worker_which_logs_each_thing_once(
    site, unswapped, flags, environment
):
    report, log = worker(site, *flags, PADDLE_FUSED_INSTALL=1, **environment)
    assert report == {**unswapped, "loaded": True, "calls": EARLY_STOPS}
    assert len(log) == len(set(log))
    text = "\n".join(log)
    assert re.search(r"swapped in \S+sampler: Sampler.forward_cuda, SpeculativeSampler", text)
    assert re.search(r"swapped in \S+gpu: .*moe_expert_dispatch", text)
    assert re.search(r"added in \S+gpu: swigluoai", text)
    assert (
        "Sampler.forward_cuda goes to the original: the sampling metadata sets enable_early" in text
    )


def test_a_list_of_parts_swaps_only_those(site):
    report, _ = worker(site, PADDLE_FUSED_INSTALL="sampler, speculative")
    assert report["calls"] == {**EARLY_STOPS, **MOE_OPS}


def test_a_list_of_plugins_that_omits_us_is_obeyed(site, unswapped):
    assert worker(site, PADDLE_FUSED_INSTALL=1, FD_PLUGINS="another") == (unswapped, [])


def test_a_misspelt_part_leaves_the_server_unswapped_with_a_warning(site, unswapped):
    report, (warning,) = worker(site, PADDLE_FUSED_INSTALL="sampler,mo")
    assert report["calls"] == unswapped["calls"]
    assert warning.startswith("WARNING: nothing is swapped") and "parts must be" in warning


def test_so_does_a_library_that_cannot_load(site, unswapped, tmp_path):
    (tmp_path / "paddle_fused.py").write_text("raise ImportError('built for another Paddle')")
    report, log = worker(site, first=[tmp_path], PADDLE_FUSED_INSTALL=1)
    assert report == unswapped
    assert log == ["WARNING: nothing is swapped: ImportError: built for another Paddle"]


MISSING_TARGETS = """
import os, sys, types, paddle_fused_plugin
sys.modules["fastdeploy"] = package = types.ModuleType("fastdeploy")
package.__path__ = [os.getcwd()]
sys.modules["fastdeploy.model_executor.ops.gpu"] = types.ModuleType("gpu")
paddle_fused_plugin.register()
print("imported:", sorted(name for name in sys.modules if name.startswith("fastdeploy")))
"""


def test_what_is_missing_is_named_and_nothing_is_imported(tmp_path):
    environment = {"PYTHONPATH": python_path(), "PADDLE_FUSED_INSTALL": "speculative"}
    output = run(sys.executable, "-c", MISSING_TARGETS, cwd=tmp_path, **environment)
    assert re.search(r"did not find in \S+gpu: speculate_get_token\w+, top_p_candidates", output)
    assert "did not find the module fastdeploy.model_executor.layers.sample.sampler" in output
    assert "imported: ['fastdeploy', 'fastdeploy.model_executor.ops.gpu']" in output


PLUGIN_BEFORE_A_DEVICE = """
import ctypes, paddle, paddle_fused_plugin

def has_context():
    flags, is_active = ctypes.c_uint(), ctypes.c_int()
    driver = ctypes.CDLL("libcuda.so.1")
    driver.cuDevicePrimaryCtxGetState(0, ctypes.byref(flags), ctypes.byref(is_active))
    return bool(is_active.value)

before = has_context()
paddle_fused_plugin.register()
paddle_fused_plugin.register()
after = has_context()
import paddle_fused
value = paddle_fused.swiglu(paddle.to_tensor([1.0, 2.0])).item()
print(f"contexts: {before} {after} {has_context()}; {value:.6f}")
"""


@pytest.mark.gpu
@pytest.mark.skipif(paddle.is_compiled_with_rocm(), reason="asks NVIDIA's driver")
def test_the_plugin_touches_no_device(tmp_path):
    environment = {"PYTHONPATH": python_path(), "PADDLE_FUSED_INSTALL": 1}
    output = run(sys.executable, "-c", PLUGIN_BEFORE_A_DEVICE, cwd=tmp_path, **environment)
    assert "swapped in paddle.tensor" in output
    assert "contexts: False False True; 1.462117" in output
