"""The plugin, through its entry point, in a worker that is a fresh interpreter."""

import json
import re
import sys

import paddle
import pytest
from processes import ROOT, python_path, run
from upstream.fastdeploys import STAND_IN, TREE

pytestmark = [pytest.mark.host, pytest.mark.fastdeploy]

MOE_OPS = {"moe_expert_dispatch": 1, "moe_expert_reduce": 1}
GRAMMAR = {"apply_token_mask": 6}
ON = {"FD_PLUGINS": "paddle_fused"}


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """Registers the entry point that pyproject.toml declares, as an installation does."""
    pattern = r'\[project\.entry-points\."(.+)"\]\n(\w+) = "(.+)"'
    group, name, target = re.search(pattern, (ROOT / "pyproject.toml").read_text()).groups()
    record = tmp_path_factory.mktemp("site") / "the_plugin-1.dist-info"
    record.mkdir()
    (record / "METADATA").write_text("Name: the_plugin\nVersion: 1\n")
    (record / "entry_points.txt").write_text(f"[{group}]\n{name} = {target}\n")
    return record.parent


def python(site, *arguments, first=(), **environment):
    environment = {"PADDLE_FUSED_INSTALL": None, "FD_PLUGINS": None, **environment}
    path = python_path(*first, site, TREE or STAND_IN)
    return run(sys.executable, *arguments, cwd=site, PYTHONPATH=path, **environment)


def our_lines(output):
    return re.findall(r"\[paddle_fused \d+\] (.*)", output)


def worker(site, **options):
    """Its report, and our lines of its log."""
    output = python(site, "-m", "upstream.worker", **options)
    return json.loads(re.search(r'^\{"tokens.*', output, re.M)[0]), our_lines(output)


@pytest.fixture(scope="module")
def unswapped(site):
    report, log = worker(site)
    assert not report["loaded"] and not log
    assert report["calls"]["get_token_penalty_multi_scores"] == 6
    return report


@pytest.mark.parametrize("plugins", ["paddle_fused", "another,paddle_fused"])
def test_one_variable_swaps_a_worker_which_logs_each_thing_once(site, unswapped, plugins):
    report, log = worker(site, FD_PLUGINS=plugins)
    assert report == {**unswapped, "loaded": True, "calls": GRAMMAR}
    assert len(log) == len(set(log))
    text = "\n".join(log)
    assert re.search(r"FastDeploy \S+ is release", text)
    assert re.search(r"swapped in \S+sampler: Sampler.forward_cuda", text)
    assert re.search(r"swapped in \S+gpu: .*moe_expert_dispatch", text)
    assert "Sampler.forward_cuda runs on our kernels" in text
    assert "goes to the original" not in text and "did not find" not in text


def test_a_list_of_parts_swaps_only_those(site):
    report, _ = worker(site, **ON, PADDLE_FUSED_INSTALL="sampler, speculative")
    assert report["calls"] == {**GRAMMAR, **MOE_OPS}


@pytest.mark.parametrize(
    "environment",
    [
        {**ON, "PADDLE_FUSED_INSTALL": 0},
        {"PADDLE_FUSED_INSTALL": 1},
        {"FD_PLUGINS": "another, paddle_fused"},
    ],
)
def test_the_doctor_knows_when_a_worker_stays_unswapped(site, unswapped, environment):
    report, log = worker(site, **environment)
    assert report["calls"] == unswapped["calls"] and not log
    advice = python(site, "-m", "paddle_fused.fastdeploy", "--only", "^$", **environment)
    assert "The swap is OFF" in advice
    (command,) = re.findall(r"Run `(.*)`", advice)
    verb, name, value = re.fullmatch(r"(export|unset) (\w+)=?(.*)", command).groups()
    mended = {**environment, name: value if verb == "export" else None}
    assert worker(site, **mended)[0]["calls"] == GRAMMAR


def test_the_doctor_compares_with_the_originals_where_the_swap_is_on(site):
    script = "import paddle_fused.fastdeploy.doctor as doctor; doctor.main()"
    script += "; import fastdeploy.model_executor.models"
    output = python(site, "-c", script, "--only", "^gelu", **ON, PADDLE_FUSED_INSTALL="moe,sampler")
    assert (
        "The swap is on for a server started from this shell, with the parts moe, sampler" in output
    )
    assert "1 agree" in output and not our_lines(output)


def test_a_loader_that_calls_every_plugin_gets_no_swap_unasked(site):
    script = (
        "import sys, paddle_fused_plugin as p; p.register(); print('paddle_fused' in sys.modules)"
    )
    assert python(site, "-c", script).split()[-1] == "False"


def test_install_from_python_logs_too(site):
    script = "import fastdeploy.model_executor.ops.gpu, paddle_fused.fastdeploy as fd; fd.install()"
    assert any("moe_expert_dispatch" in line for line in our_lines(python(site, "-c", script)))


def test_a_misspelt_part_leaves_the_server_unswapped_with_a_warning(site, unswapped):
    report, (warning,) = worker(site, **ON, PADDLE_FUSED_INSTALL="sampler,mo")
    assert report["calls"] == unswapped["calls"]
    assert warning.startswith("WARNING: nothing is swapped") and "parts must be" in warning


def test_so_does_a_library_that_cannot_load(site, tmp_path):
    (tmp_path / "paddle_fused.py").write_text("raise ImportError('built for another Paddle')")
    output = python(site, "-c", "import fastdeploy.model_executor.models", first=[tmp_path], **ON)
    assert our_lines(output) == [
        "WARNING: nothing is swapped: ImportError: built for another Paddle"
    ]


def test_a_module_that_is_half_imported_when_the_plugin_loads_is_swapped_at_its_end(site, tmp_path):
    folder = tmp_path / "fastdeploy/model_executor/layers/sample/ops"
    folder.mkdir(parents=True)
    (tmp_path / "fastdeploy/__init__.py").touch()
    (folder / "top_k_top_p_sampling.py").write_text(
        "import paddle_fused_plugin; paddle_fused_plugin.register()\n"
        "def min_p_sampling(probs, min_p_arr, min_p_arr_cpu): pass\n"
    )
    script = "import fastdeploy.model_executor.layers.sample.ops.top_k_top_p_sampling"
    output = python(site, "-c", script, first=[tmp_path], **ON)
    assert re.search(r"swapped in \S+top_k_top_p_sampling: min_p_sampling", output)


MISSING_TARGETS = """
import os, sys, types, paddle_fused_plugin
sys.modules["fastdeploy"] = package = types.ModuleType("fastdeploy")
package.__path__ = [os.getcwd()]
sys.modules["fastdeploy.model_executor.ops.gpu"] = types.ModuleType("gpu")
paddle_fused_plugin.register()
print("imported:", sorted(name for name in sys.modules if name.startswith("fastdeploy")))
"""


def test_what_is_missing_is_named_and_nothing_is_imported(tmp_path):
    environment = {"PYTHONPATH": python_path(), **ON, "PADDLE_FUSED_INSTALL": "speculative"}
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
    environment = {"PYTHONPATH": python_path(), **ON}
    output = run(sys.executable, "-c", PLUGIN_BEFORE_A_DEVICE, cwd=tmp_path, **environment)
    assert "swapped in paddle.tensor" in output
    assert "contexts: False False True; 1.462117" in output
