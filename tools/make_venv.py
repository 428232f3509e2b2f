"""Makes a virtual environment that has a Paddle: the caller's own, or else the CPU wheel."""

from __future__ import annotations

import importlib.util
import subprocess
import sys
import venv
from pathlib import Path

CPU_PADDLE = "paddlepaddle==3.3.1"


def make_venv(folder: Path) -> None:
    def pip_install(*arguments: str) -> None:
        subprocess.run(
            [folder / "bin/python", "-m", "pip", "install", "-q", *arguments], check=True
        )

    venv.create(folder, with_pip=True, symlinks=True)
    if importlib.util.find_spec("paddle"):
        # pip would count the caller's copies as installed, and leave us without their commands.
        pip_install("--ignore-installed", "--no-deps", "ninja", "pytest")
        # Unlike --system-site-packages, this also works when the caller is in a venv.
        (own,) = folder.glob("lib/python*/site-packages")
        (own / "users_paddle.pth").write_text("\n".join(sys.path[1:]))
        pip_install("-r", "requirements-dev.txt")
    else:
        pip_install("-r", "requirements-dev.txt", CPU_PADDLE)


if __name__ == "__main__":
    make_venv(Path(sys.argv[1]))
