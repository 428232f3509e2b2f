"""What is compiled, and with which flags. The installer and the development builds share this."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
OPS = ROOT / "custom_ops"
PUBLIC_HEADERS = ROOT / "paddle_fused/include"
EXPORTS = ROOT / "tools/exports.map"

# Without contraction, AVX2 and portable code give the same bits. The other two let loops vectorise.
HOST_FLAGS = [
    *("-std=c++17", "-O3", "-g0", "-pthread", "-fopenmp-simd", "-fno-strict-aliasing"),
    *("-ffp-contract=off", "-fno-trapping-math", "-fno-math-errno"),
]
LINK_FLAGS = ["-pthread", f"-Wl,--version-script={EXPORTS}"]
NVCC_FLAGS = ["-std=c++17", "-O3"]
HIPCC_FLAGS = [
    "-std=c++17",
    "-O3",
    "-fno-strict-aliasing",
    "--gpu-max-threads-per-block=1024",
    "-Wno-pass-failed",
]

# Ours, FastDeploy's and Paddle's. The first that is not empty counts.
ARCHITECTURE_SETTINGS = ["PADDLE_FUSED_CUDA_ARCHS", "FD_BUILDING_ARCS", "PADDLE_CUDA_ARCH_LIST"]


def sources(pattern: str) -> list[Path]:
    return sorted(OPS.rglob(pattern))


def paddle_backend() -> str:
    import paddle

    if paddle.is_compiled_with_rocm():  # first, because a ROCm build also claims CUDA
        return "rocm"
    return "cuda" if paddle.is_compiled_with_cuda() else "cpu"


def paddle_build() -> str:
    """What the library is stamped with. Every source build of Paddle is version 0.0.0."""
    import paddle

    return f"{paddle.__version__}+{paddle_backend()}.{paddle.version.commit[:12]}"


def defines(with_kernels: bool) -> list[str]:
    import paddle

    major = 2 if paddle.__version__.startswith("2.") else 3  # development builds say 0.0.0
    return [
        "-DPADDLE_NO_PYTHON",
        f"-DPF_PADDLE_MAJOR={major}",
        f"-DPF_PADDLE_BUILD={paddle_build()}",
        *(["-DPF_WITH_KERNELS"] if with_kernels else []),
    ]


def cuda_home() -> Path:
    """The toolkit's folder. The nvcc on PATH may be a wrapper far from it, so ask nvcc."""
    if chosen := os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH"):
        if not Path(chosen, "bin/nvcc").exists():
            raise SystemExit(f"There is no bin/nvcc in {chosen}. Set CUDA_HOME to a CUDA toolkit.")
        return Path(chosen)
    search = os.pathsep.join([os.environ.get("PATH", ""), "/usr/local/cuda/bin"])
    nvcc = shutil.which("nvcc", path=search)
    if not nvcc:
        raise SystemExit("This Paddle is a GPU build, but nvcc was not found. Set CUDA_HOME.")
    plan = subprocess.run([nvcc, "--dryrun", "x.cu"], capture_output=True, text=True).stderr
    top = re.search(r"(?m)^#\$ TOP=(.*)", plan)
    return Path(top[1]).resolve() if top else Path(nvcc).parent.parent


def cuda_includes(home: Path) -> list[str]:
    return [str(home / "include"), str(home / "include/cccl")]


def cuda_architectures(home: Path) -> list[int]:
    """The targets that the user set, else the visible cards, else all that the toolkit has."""
    import paddle

    listing = subprocess.run(
        [home / "bin/nvcc", "--list-gpu-code"], capture_output=True, text=True, check=True
    )
    known = sorted({int(number) for number in re.findall(r"sm_(\d+)", listing.stdout)})
    known = [number for number in known if number >= 70]

    settings = (os.environ.get(name, "").strip("[] ") for name in ARCHITECTURE_SETTINGS)
    asked = next(filter(None, settings), "")
    if asked and asked != "all":
        wanted = {int(number) for number in re.findall(r"\d+", asked.replace(".", ""))}
        if not wanted or not wanted <= set(known):
            raise SystemExit(f"Cannot build for GPU targets {asked!r}; this nvcc offers {known}.")
        return sorted(wanted)

    cards = range(0 if asked else paddle.device.cuda.device_count())
    visible = {
        10 * major + minor for major, minor in map(paddle.device.cuda.get_device_capability, cards)
    }
    if visible and min(visible) < known[0]:
        raise SystemExit(f"The visible card is sm_{min(visible)}; this nvcc offers {known}.")
    # A card newer than the toolkit runs the PTX of the newest target. Code for x0 runs on x1 to x9.
    nearest = {max(number for number in known if number <= card) for card in visible}
    return sorted(nearest) or [number for number in known if number % 10 == 0 or number == known[0]]


def gencode_flags(architectures: list[int]) -> list[str]:
    """Machine code for each target, and PTX of the last for cards that do not exist yet."""
    flags = [f"-gencode=arch=compute_{number},code=sm_{number}" for number in architectures]
    return [*flags, f"-gencode=arch=compute_{architectures[-1]},code=compute_{architectures[-1]}"]


def hip_targets() -> list[str]:
    """Those that the user set. Without any, hipcc builds for the visible cards."""
    return re.findall(r"gfx\w+", os.environ.get("PADDLE_FUSED_HIP_ARCHS", ""))


def offload_flags(targets: list[str]) -> list[str]:
    return [f"--offload-arch={name}" for name in targets]
