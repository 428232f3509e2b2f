"""Each way to build and install the package, in fresh environments that share this one's Paddle."""

import re
import shutil
import sys
import tarfile
import venv
import zipfile
from pathlib import Path

import paddle
import pytest
from processes import copy_checkout, run

pytestmark = [pytest.mark.slow, pytest.mark.host]

# Stands in for all the ops, so that a build takes a moment.
TINY_SOURCE = """
#include <Python.h>
#include "value.h"
namespace paddle::pybind { bool PyCheckTensor(PyObject*); }  // keeps Paddle in the link
#define QUOTE_TOKENS(tokens) #tokens
#define QUOTE(macro) QUOTE_TOKENS(macro)
PyModuleDef definition = {
    PyModuleDef_HEAD_INIT, "_C", "paddle_fused was built for Paddle " QUOTE(PF_PADDLE_BUILD), -1};
PyMODINIT_FUNC PyInit__C() {
  PyObject* module = PyModule_Create(&definition);
  PyModule_AddIntConstant(module, "call", paddle::pybind::PyCheckTensor(Py_None));
  PyModule_AddIntConstant(module, "value", kValue);
  PyModule_AddObject(module, "ops", PyDict_New());
  PyModule_AddObject(module, "connect", Py_BuildValue("O", &PySlice_Type));  // takes any three
  return module;
}
"""
SETUP_OPS = "setup_ops.py", "install"
PIP = "-m", "pip", "install", "--no-deps"


def link_our_packages(folder):
    """All that is installed here except paddle_fused, which would hide a failed installation."""
    folder.mkdir()
    sites = [Path(path) for path in sys.path if path.endswith("-packages")]
    for site in [Path(paddle.__file__).parent.parent, *sites]:
        for entry in site.glob("*"):
            if "paddle_fused" not in entry.name and not (folder / entry.name).exists():
                (folder / entry.name).symlink_to(entry)
    return folder


class Environment:
    def __init__(self, folder, with_paddle=True):
        self.folder = folder
        venv.create(folder, symlinks=True, with_pip=not with_paddle)
        (self.packages,) = folder.glob("lib/python*/site-packages")
        if with_paddle:
            (self.packages / "shared.pth").write_text(str(link_our_packages(folder / "shared")))

    def python(self, *arguments, cwd="/", fails=False):
        return run(self.folder / "bin/python", *arguments, cwd=cwd, fails=fails, PYTHONPATH=None)

    def evaluate(self, expression, cwd="/", found_in=None):
        code = "import paddle, paddle_fused; from paddle_fused._library import library"
        output = self.python("-c", f"{code}; print(library.__file__, {expression})", cwd=cwd)
        path, value = output.splitlines()[-1].split(" ", 1)
        assert path.startswith(f"{found_in or self.packages}/paddle_fused/_C.")
        return value


@pytest.fixture
def environment(tmp_path):
    return Environment(tmp_path / "environment")


def set_value(checkout, value):
    (checkout / "custom_ops/value.h").write_text(f"constexpr int kValue = {value};\n")


@pytest.fixture
def tiny(tmp_path):
    checkout = copy_checkout(tmp_path / "checkout")
    shutil.rmtree(checkout / "custom_ops")
    (checkout / "custom_ops").mkdir()
    (checkout / "custom_ops/module.cc").write_text(TINY_SOURCE)
    set_value(checkout, 1)
    return checkout


@pytest.mark.parametrize("setuptools", ["==65.*", "==79.*", ">=80"])
def test_setup_ops_installs_with_each_setuptools(environment, tiny, setuptools):
    if setuptools == "==65.*" and sys.version_info >= (3, 12):
        pytest.skip("setuptools 65 does not run on this Python")
    environment.python(*PIP, "--ignore-installed", f"setuptools{setuptools}")
    environment.python(*SETUP_OPS, cwd=tiny)
    assert environment.evaluate("library.value") == "1"
    assert not list(environment.packages.rglob("*.o"))
    assert not list(environment.packages.glob("paddle_fused/**/*.txt"))

    (metadata,) = environment.packages.glob("paddle_fused*-info/requires.txt")
    assert re.search(r"(?s)numpy<.*\[generate\].*tokenizers<", metadata.read_text())

    environment.python("-m", "pip", "uninstall", "-y", "paddle_fused")
    assert not list(environment.packages.glob("paddle_fused*"))


@pytest.mark.parametrize("install", [SETUP_OPS, (*PIP, ".")], ids=["setup_ops", "pip"])
def test_a_header_edit_rebuilds_and_a_failed_compile_fails(environment, tiny, install):
    environment.python(*PIP, "setuptools>=64")
    for value in (1, 2):
        set_value(tiny, value)
        environment.python(*install, cwd=tiny)
        assert environment.evaluate("library.value") == str(value)

    set_value(tiny, "no_such_name")
    assert "no_such_name" in environment.python(*install, cwd=tiny, fails=True)
    assert environment.evaluate("library.value", cwd=tiny, found_in=tiny) == "2"


def test_pip_installs_from_git(environment, tiny):
    identity = "-c", "user.name=Test", "-c", "user.email=test@example.com"
    for step in (["init"], ["add", "."], [*identity, "commit", "-m", "All"]):
        run("git", *step, cwd=tiny)
    environment.python(*PIP, f"git+file://{tiny}")
    assert environment.evaluate("library.value") == "1"


def test_pip_installs_in_editable_mode(environment, tiny):
    environment.python(*PIP, "-e", tiny)
    assert environment.evaluate("library.value", found_in=tiny) == "1"


def test_a_build_without_paddle_says_to_install_it(tmp_path, tiny):
    bare = Environment(tmp_path / "bare", with_paddle=False)
    assert "Install it first" in bare.python(*PIP, tiny, fails=True)


def test_make_venv_shares_the_callers_paddle_and_has_its_own_commands(environment, tiny):
    environment.python("tools/make_venv.py", ".venv", cwd=tiny)
    code = "import paddle; print(paddle.__file__)"
    output = run(tiny / ".venv/bin/python", "-c", code, cwd="/", PYTHONPATH=None)
    assert f"{environment.folder}/shared/paddle/" in output
    for command in ("pytest", "ninja"):
        run(tiny / ".venv/bin" / command, "--version", cwd="/")
    run(tiny / ".venv/bin/python", *PIP, ".", cwd=tiny, PYTHONPATH=None)


def test_the_real_sdist_gives_a_wheel_that_works_in_another_environment(environment, tmp_path):
    checkout = copy_checkout(tmp_path / "checkout")
    files = {str(path.relative_to(checkout)) for path in checkout.rglob("*") if path.is_file()}
    (checkout / "paddle_fused/_C.stale.so").touch()
    environment.python("-m", "pip", "install", "build", "setuptools>=64")
    environment.python("-m", "build", "--sdist", "--no-isolation", "-x", cwd=checkout)
    (sdist,) = checkout.glob("dist/*.tar.gz")
    with tarfile.open(sdist) as archive:
        assert not [name for name in archive.getnames() if name.endswith((".so", ".pyc"))]

    environment.python("-m", "pip", "wheel", "--no-deps", "--no-cache-dir", sdist, cwd=tmp_path)
    (wheel,) = tmp_path.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        names = {name for name in archive.namelist() if ".dist-info/" not in name}
    package = {name for name in files if name.startswith(("paddle_fused/", "paddle_fused_"))}
    assert package <= names
    (library,) = names - package
    assert library.startswith("paddle_fused/_C.") and library.endswith(".so")

    for folder in (checkout, environment.folder):
        shutil.rmtree(folder)
    second = Environment(tmp_path / "second")
    second.python(*PIP, wheel)
    (entry_points,) = second.folder.glob("lib/*/site-packages/paddle_fused-*/entry_points.txt")
    assert "[fastdeploy.model_register_plugins]" in entry_points.read_text()
    swiglu = "paddle_fused.swiglu(paddle.to_tensor([1.0, 2.0])).item()"
    assert float(second.evaluate(swiglu)) == pytest.approx(1.462117)
    assert second.evaluate("bool(library.kernels)") == str(paddle.is_compiled_with_cuda())
