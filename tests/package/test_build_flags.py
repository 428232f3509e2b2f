"""GPU target selection, the commands that a GPU build issues, and the check made on import."""

import importlib.util
import os
import re
import runpy
import sys

import paddle
import pytest
import setuptools
from processes import ROOT, copy_checkout, run

from paddle_fused import _library

pytestmark = pytest.mark.host

_spec = importlib.util.spec_from_file_location("recipe", ROOT / "tools/recipe.py")
recipe = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(recipe)

OURS, FASTDEPLOYS, PADDLES = "PADDLE_FUSED_CUDA_ARCHS", "FD_BUILDING_ARCS", "PADDLE_CUDA_ARCH_LIST"

FAKE_COMPILER = """#!/bin/sh
case "$1" in
  --list-gpu-code) printf 'sm_%s\\n' 60 75 80 86 89 90 100 103 120; exit;;
  --dryrun) echo '#$ TOP={home}/bin/..' >&2; exit;;
  -dump*) echo 12.2.0; exit;;
esac
echo "{name} HIP_PLATFORM=$HIP_PLATFORM $*" >> {home}/commands
while [ $# -gt 1 ]; do [ "$1" = -o ] && touch "$2"; shift; done
exit 0
"""

# cpp_extension decides on import what kind of Paddle it serves.
BUILD_AS_ON_A_GPU_PADDLE = """
import importlib, runpy, sys, paddle
from paddle.utils.cpp_extension import cpp_extension, extension_utils

rocm = sys.argv.pop() == "rocm"
paddle.base.core.is_compiled_with_cuda = lambda: True
paddle.base.core.is_compiled_with_rocm = lambda: rocm
for module in (extension_utils, cpp_extension, paddle.utils.cpp_extension):
    importlib.reload(module)
runpy.run_path("setup_ops.py", run_name="__main__")
"""


def write_script(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(0o755)


@pytest.fixture
def toolkit(tmp_path, monkeypatch):
    """Compilers that only record their arguments. The nvcc on PATH is a wrapper, far from them."""
    home = tmp_path.resolve() / "toolkit"
    for name in ("nvcc", "hipcc", "g++"):
        write_script(home / "bin" / name, FAKE_COMPILER.format(name=name, home=home))
    (home / "include").mkdir()
    write_script(tmp_path / "wrappers/bin/nvcc", f'#!/bin/sh\nexec {home}/bin/nvcc "$@"\n')
    monkeypatch.setenv("PATH", str(tmp_path / "wrappers/bin"), prepend=os.pathsep)
    for name in (OURS, FASTDEPLOYS, PADDLES, "CUDA_HOME", "CUDA_PATH", "HIP_PLATFORM"):
        monkeypatch.delenv(name, raising=False)
    return home


@pytest.fixture
def targets(toolkit, monkeypatch):
    def targets(cards, settings):
        monkeypatch.setattr(paddle.device.cuda, "device_count", lambda: len(cards))
        monkeypatch.setattr(
            paddle.device.cuda, "get_device_capability", lambda card: divmod(cards[card], 10)
        )
        for name, value in settings.items():
            monkeypatch.setenv(name, value)
        return recipe.cuda_architectures(toolkit)

    return targets


@pytest.mark.parametrize(
    "cards, settings, expected",
    [
        ([90], {}, [90]),
        ([90, 86, 90], {}, [86, 90]),
        ([87], {}, [86]),
        ([130], {}, [120]),
        ([], {}, [75, 80, 90, 100, 120]),
        ([86], {OURS: "all"}, [75, 80, 90, 100, 120]),
        ([86], {OURS: "90 75"}, [75, 90]),
        ([86], {OURS: "8.0;10.0"}, [80, 100]),
        ([86], {OURS: "sm_90a,sm_89"}, [89, 90]),
        ([86], {FASTDEPLOYS: "[80, 90]"}, [80, 90]),
        ([86], {FASTDEPLOYS: "[]"}, [86]),
        ([86], {PADDLES: "9.0"}, [90]),
        ([86], {PADDLES: "8.0 9.0a+PTX"}, [80, 90]),
        ([86], {OURS: "75", FASTDEPLOYS: "[80]"}, [75]),
    ],
)
def test_targets_follow_the_settings_or_else_the_cards(targets, cards, settings, expected):
    assert targets(cards, settings) == expected


@pytest.mark.parametrize(
    "cards, settings, culprit",
    [
        ([], {OURS: "90 91"}, "90 91"),
        ([], {OURS: "60"}, "60"),
        ([], {OURS: "hopper"}, "hopper"),
        ([61, 90], {}, "sm_61"),
    ],
)
def test_an_impossible_target_is_refused_with_the_choices(targets, cards, settings, culprit):
    with pytest.raises(SystemExit, match=rf"{culprit}.*offers \[75, 80"):
        targets(cards, settings)


def test_a_gpu_paddle_without_nvcc_stops_the_build(toolkit, monkeypatch):
    monkeypatch.setattr(recipe.shutil, "which", lambda *arguments, **named: None)
    with pytest.raises(SystemExit, match="nvcc was not found. Set CUDA_HOME"):
        recipe.cuda_home()
    monkeypatch.setenv("CUDA_HOME", str(toolkit / "include"))
    with pytest.raises(SystemExit, match="no bin/nvcc in .*include"):
        recipe.cuda_home()
    monkeypatch.setenv("CUDA_HOME", str(toolkit))
    assert recipe.cuda_home() == toolkit


def test_a_setuptools_that_would_install_half_the_package_is_refused(monkeypatch):
    monkeypatch.setattr(setuptools, "__version__", "58.1.0")
    monkeypatch.setattr(sys, "path", sys.path.copy())
    with pytest.raises(SystemExit, match="pip install -U setuptools"):
        runpy.run_path(str(ROOT / "setup_ops.py"))


def commands_of_a_build(backend, toolkit, **settings):
    """The words of each command that compiles a kernel, of each for host code, and of the link."""
    checkout = copy_checkout(toolkit.with_name("checkout"))
    for folder in ("one", "deeper/other"):  # sources may share a name
        (checkout / "custom_ops" / folder).mkdir(parents=True)
        for name in ("twin.cc", "twin.cu"):
            (checkout / "custom_ops" / folder / name).touch()
    cxx = toolkit / "bin/g++"
    command = sys.executable, "-c", BUILD_AS_ON_A_GPU_PADDLE, "build_ext", backend
    run(*command, cwd=checkout, CC=cxx, CXX=cxx, CCACHE_DISABLE=1, **settings)
    commands = [line.split() for line in (toolkit / "commands").read_text().splitlines()]

    groups = []
    for pattern in ("*.cu", "*.cc"):
        sources = sorted(map(str, checkout.glob(f"custom_ops/**/{pattern}")))
        compiles = [words for words in commands if set(words) & set(sources)]
        assert sources and sorted(words[words.index("-c") + 1] for words in compiles) == sources
        groups.append(list(map(set, compiles)))
    (link,) = (words for words in commands if "-shared" in words)
    assert len({word for word in link if word.endswith(".o")}) == sum(map(len, groups))
    assert {f"-Wl,--version-script={checkout}/tools/exports.map", "-l:libpaddle.so"} <= set(link)
    assert not [words for words in commands if "-fopenmp" in words]

    stamp = f"-DPF_PADDLE_BUILD={paddle.__version__}+{backend}.{paddle.version.commit[:12]}"
    for words in groups[1]:
        assert {"g++", "-DPF_WITH_KERNELS", "-ffp-contract=off", "-fopenmp-simd", stamp} <= words
        assert f"-I{toolkit}/include" in words
    return *groups, set(link)


@pytest.mark.parametrize(
    "settings", [{OURS: "80 90", PADDLES: "7.5"}, {PADDLES: "8.0;9.0a"}], ids=["ours", "paddles"]
)
def test_a_cuda_paddle_compiles_each_kernel_for_the_targets_with_ptx(toolkit, settings):
    kernels, hosts, link = commands_of_a_build("cuda", toolkit, **settings)
    for words in kernels:
        assert {"nvcc", "-O3", "-fPIC"} <= words
        assert {word for word in words if re.search("-std=|arch=|fast.math", word)} == {
            "-std=c++17",
            "-gencode=arch=compute_80,code=sm_80",
            "-gencode=arch=compute_90,code=sm_90",
            "-gencode=arch=compute_90,code=compute_90",
        }
    assert all("-DPADDLE_WITH_CUDA" in words for words in hosts)
    assert {"-lcudart", f"-L{toolkit}/lib64"} <= link


def test_a_rocm_paddle_compiles_the_same_kernels_with_hipcc(toolkit):
    settings = dict(ROCM_HOME=toolkit, PADDLE_FUSED_HIP_ARCHS="gfx90a;gfx936")
    kernels, hosts, link = commands_of_a_build("rocm", toolkit, **settings)
    for words in kernels:
        assert {"hipcc", "HIP_PLATFORM=amd", "-std=c++17", "-O3", "-fPIC"} <= words
        assert {"--gpu-max-threads-per-block=1024", "-fno-strict-aliasing"} <= words
        targets = {word for word in words if "gfx" in word}
        assert targets == {"--offload-arch=gfx90a", "--offload-arch=gfx936"}
    assert all({"-DPADDLE_WITH_HIP", "-D__HIP_PLATFORM_AMD__"} <= words for words in hosts)
    assert "-lamdhip64" in link
    words = set().union(*kernels, *hosts, link)
    assert not [word for word in words if re.match("nvcc|-gencode|-lcuda|-DPADDLE_WITH_CUDA", word)]


@pytest.mark.parametrize(
    "name, value, running",
    [
        ("paddle.__version__", "3.99.0", r"3\.99\.0\+"),
        ("paddle.is_compiled_with_rocm", lambda: True, r"\+rocm"),
        ("paddle.version.commit", "0123456789ab" * 3, r"\.0123456789ab"),
    ],
)
def test_importing_under_another_paddle_names_both_and_the_fix(monkeypatch, name, value, running):
    built_for = re.escape(recipe.paddle_build())
    monkeypatch.setattr(name, value)
    message = rf"built for Paddle {built_for}, but this is Paddle \S*{running}.*pip install"
    with pytest.raises(ImportError, match=message):
        _library._load()
