"""Makes a virtual environment that has a Paddle: the caller's own, or else the CPU wheel."""

from __future__ import annotations

import importlib.util
import subprocess
import sys
import venv
from pathlib import Path

PACKAGE, TEST = "requirements/package.txt", "requirements/test.txt"
CPU_PADDLE = "requirements/paddle-cpu.txt"


def package_folders() -> list[str]:
    """Leaves out the standard library, because pip hides from a build all that a .pth names."""
    command = [sys.executable, "-I", "-S", "-c", "import sys; print(*sys.path, sep='\\n')"]
    standard = subprocess.check_output(command, text=True).splitlines()
    return [folder for folder in sys.path[1:] if folder not in standard]


def make_venv(folder: Path) -> None:
    def pip_install(*arguments: str) -> None:
        subprocess.run(
            [folder / "bin/python", "-m", "pip", "install", "-q", *arguments], check=True
        )

    venv.create(folder, with_pip=True, symlinks=True)
    if importlib.util.find_spec("paddle"):
        # pip would count the caller's copies as installed, and leave us without their commands.
        pip_install("--ignore-installed", "--no-deps", "-c", TEST, "ninja", "pytest")
        # Unlike --system-site-packages, this also works when the caller is in a venv.
        (own,) = folder.glob("lib/python*/site-packages")
        (own / "users_paddle.pth").write_text("\n".join(package_folders()))
        pip_install("-r", PACKAGE, "-r", TEST)
    else:
        pip_install("-r", PACKAGE, "-r", TEST, "-r", CPU_PADDLE)


if __name__ == "__main__":
    make_venv(Path(sys.argv[1]))
