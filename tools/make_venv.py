"""Makes a virtual environment that has a Paddle: the caller's own, or else the CPU wheel."""

from __future__ import annotations

import importlib.util
import site
import subprocess
import sys
import venv
from pathlib import Path

CPU_PADDLE = "paddlepaddle==3.3.1"


def make_venv(folder: Path) -> None:
    venv.create(folder, with_pip=True, symlinks=True)
    packages = ["-r", "requirements-dev.txt"]
    if importlib.util.find_spec("paddle"):
        # Unlike --system-site-packages, this also works when the caller is in a venv.
        shared = [*site.getsitepackages(), site.getusersitepackages()]
        (own,) = folder.glob("lib/python*/site-packages")
        (own / "users_paddle.pth").write_text(
            "\n".join(path for path in sys.path if path in shared)
        )
    else:
        packages.append(CPU_PADDLE)
    subprocess.run([folder / "bin/python", "-m", "pip", "install", "-q", *packages], check=True)


if __name__ == "__main__":
    make_venv(Path(sys.argv[1]))
