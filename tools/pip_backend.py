"""Lets `pip install .` build against the Paddle that is installed.

pip hides installed packages from a build. Listing Paddle as a build requirement would fetch its CPU
wheel instead, and give a GPU user a library without GPU kernels.
"""

from __future__ import annotations

import os
import runpy
import subprocess
import sys

from setuptools import build_meta


def _installed_paths() -> list[str]:
    hidden = ("PYTHONPATH", "PYTHONNOUSERSITE")
    environment = {name: value for name, value in os.environ.items() if name not in hidden}
    command = [sys.executable, "-c", "import sys; print(*sys.path[1:], sep='\\n')"]
    return subprocess.check_output(command, env=environment, text=True).splitlines()


class _Backend(build_meta._BuildMetaBackend):
    def run_setup(self, setup_script: str = "setup_ops.py") -> None:
        sys.path += _installed_paths()
        runpy.run_path("setup_ops.py", run_name="__main__")


_backend = _Backend()
build_editable = _backend.build_editable
build_sdist = _backend.build_sdist
build_wheel = _backend.build_wheel
prepare_metadata_for_build_editable = _backend.prepare_metadata_for_build_editable
prepare_metadata_for_build_wheel = _backend.prepare_metadata_for_build_wheel
