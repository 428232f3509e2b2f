"""Runs commands in processes of their own, for the tests of building and installing."""

import os
import shutil
import subprocess
from pathlib import Path

import paddle_fused

ROOT = Path(__file__).resolve().parent.parent
COMMON = ROOT / "custom_ops/common"


def python_path(*folders):
    """A PYTHONPATH on which another process, in any folder, finds the build under test."""
    inherited = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    folders = [*folders, Path(paddle_fused.__file__).parent.parent, ROOT / "tests", *inherited]
    return os.pathsep.join(map(os.path.abspath, folders))


def run(*command, cwd, fails=False, **environment):
    """All that the command printed. A variable given as None is unset."""
    environment = {**os.environ, **environment}
    done = subprocess.run(
        list(map(str, command)),
        cwd=cwd,
        env={name: str(value) for name, value in environment.items() if value is not None},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    assert done.returncode > 0 if fails else done.returncode == 0, done.stdout[-6000:]
    return done.stdout


def compile_program(source, text, *compiler):
    """Writes and compiles a program that may include our headers, and returns the output's path."""
    source.write_text(text)
    output = source.with_suffix("")
    run(*compiler, "-std=c++17", f"-I{COMMON.parent}", source, "-o", output, cwd=source.parent)
    return output


def copy_checkout(folder):
    """The files that a build needs, and some that it must leave out."""
    litter = shutil.ignore_patterns("*.so", "__pycache__")
    for name in ("custom_ops", "paddle_fused", "requirements", "tests", "tools"):
        shutil.copytree(ROOT / name, folder / name, ignore=litter)
    names = "setup_ops.py", "pyproject.toml", "MANIFEST.in", "README.md", "LICENSE", ".gitignore"
    for name in *names, "paddle_fused_plugin.py":
        shutil.copy(ROOT / name, folder)
    return folder
