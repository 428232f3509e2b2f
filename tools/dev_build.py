"""Incremental builds of each back end, for development and CI: `python -m tools.dev_build emu32`.

Each lands in build/<name>/paddle_fused beside links to the Python sources, so that
`PYTHONPATH=build/<name> pytest` tests it. The emulators run the GPU kernels on CPU tensors.
"""

from __future__ import annotations

import argparse
import re
import subprocess
import sys
import sysconfig
from dataclasses import dataclass, field
from pathlib import Path

import paddle

from tools import recipe

HIP_TARGETS = recipe.hip_targets() or ["gfx906", "gfx90a"]
WARNINGS = [
    "-Wall",
    "-Wextra",
    "-Werror",
    "-Wno-missing-field-initializers",
    "-Wno-maybe-uninitialized",
]
SANITIZERS = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all", "-g1"]


@dataclass
class Backend:
    kernel_compiler: list[str] = field(default_factory=list)
    stream_flags: list[str] = field(default_factory=list)  # for binding/stream.cc
    link_flags: list[str] = field(default_factory=list)
    extra_sources: list[Path] = field(default_factory=list)


def emulator(lanes: int, flags: list[str]) -> Backend:
    return Backend(
        [
            *("g++", "-xc++", "-fPIC", *recipe.HOST_FLAGS, *WARNINGS, "-O1", *flags),
            *(f"-DPF_EMULATED_LANES={lanes}", f"-I{recipe.ROOT / 'tests'}"),
        ],
        link_flags=["-lboost_context", *flags],
        extra_sources=[recipe.ROOT / "tests/emulator/emulator.cc"],
    )


def cuda() -> Backend:
    home = recipe.cuda_home()
    targets = recipe.gencode_flags(recipe.cuda_architectures(home))
    return Backend(
        [
            str(home / "bin/nvcc"),
            *recipe.NVCC_FLAGS,
            *targets,
            "-Xcompiler=-fPIC",
            "--expt-relaxed-constexpr",
            "-Werror=all-warnings",
        ],
        ["-DPADDLE_WITH_CUDA", *(f"-isystem{path}" for path in recipe.cuda_includes(home))],
        [f"-L{home}/lib64", f"-Wl,-rpath,{home}/lib64", "-lcudart"],
    )


def hip() -> Backend:
    targets = recipe.offload_flags(HIP_TARGETS)
    return Backend(
        ["HIP_PLATFORM=amd", "hipcc", "-fPIC", "-save-temps=obj", *recipe.HIPCC_FLAGS, *targets],
        ["-DPADDLE_WITH_HIP", "-D__HIP_PLATFORM_AMD__", f"-isystem{recipe.ROOT / 'tools/stubs'}"],
        ["-lamdhip64"],
    )


BACKENDS = {
    "cpu": Backend,
    "emu32": lambda: emulator(32, []),
    "emu64": lambda: emulator(64, SANITIZERS),
    "cuda": cuda,
    "hip": hip,
}

RULES = """\
rule compile
  command = $compiler -I{ops} -I{public} -MD -MF $out.d -c $in -o $out
  depfile = $out.d
  description = $out
rule link
  command = g++ -shared $in -o $out $flags
  description = $out
"""


def library_path(name: str) -> Path:
    return (
        recipe.ROOT
        / "build"
        / name
        / "paddle_fused"
        / f"_C{sysconfig.get_config_var('EXT_SUFFIX')}"
    )


def object_path(folder: str, source: Path) -> str:
    """Relative to build/. It mirrors the source's path, so that two sources may share a name."""
    return f"{folder}/{source.relative_to(recipe.ROOT)}.o"


def uses_binding(source: Path) -> bool:
    """Through any header. Such a file launches kernels only if it is told that there are some."""
    headers = [recipe.OPS / name for name in re.findall(r'#include "(.+)"', source.read_text())]
    return source.parent.name == "binding" or any(map(uses_binding, filter(Path.exists, headers)))


def ninja_file(name: str, backend: Backend) -> str:
    site = Path(paddle.__file__).parent
    includes = [site / "include", site / "include/third_party", sysconfig.get_path("include")]
    host = [
        "g++",
        "-fPIC",
        *recipe.HOST_FLAGS,
        *WARNINGS,
        *(f"-isystem{path}" for path in includes),
    ]
    host += ["-DPADDLE_WITH_CUSTOM_KERNEL", *recipe.defines(bool(backend.kernel_compiler))]

    # Back ends share the host objects that come out the same.
    shared = f"host-{paddle.__version__}-{sys.implementation.cache_tag}"
    jobs = {}
    for source in recipe.sources("*.cc"):
        if source.name == "stream.cc":
            jobs[source] = name, host + backend.stream_flags
        elif uses_binding(source):
            jobs[source] = (shared if backend.kernel_compiler else name), host
        else:
            jobs[source] = shared, [flag for flag in host if flag != "-DPF_WITH_KERNELS"]
    if backend.kernel_compiler:
        for source in recipe.sources("*.cu") + backend.extra_sources:
            jobs[source] = name, backend.kernel_compiler

    objects = {source: object_path(folder, source) for source, (folder, _) in jobs.items()}
    text = RULES.format(ops=recipe.OPS, public=recipe.PUBLIC_HEADERS)
    for source, (_, compiler) in jobs.items():
        text += f"build {objects[source]}: compile {source}\n  compiler = {' '.join(compiler)}\n"
    link_paddle = [f"-L{site}/base", "-Wl,--no-as-needed", "-l:libpaddle.so"]
    flags = " ".join([*recipe.LINK_FLAGS, *backend.link_flags, *link_paddle])
    inputs = f"{' '.join(objects.values())} | {recipe.EXPORTS}"
    return text + f"build {library_path(name)}: link {inputs}\n  flags = {flags}\n"


def build(name: str) -> None:
    package = library_path(name).parent
    package.mkdir(parents=True, exist_ok=True)
    for stale in filter(Path.is_symlink, list(package.iterdir())):
        stale.unlink()
    for source in (recipe.ROOT / "paddle_fused").iterdir():
        if source.suffix != ".so" and source.name != "__pycache__":
            (package / source.name).symlink_to(Path("../../../paddle_fused", source.name))
    plugin = package.with_name("paddle_fused_plugin.py")
    plugin.unlink(missing_ok=True)
    plugin.symlink_to(Path("../..", plugin.name))

    plan = package.parent / "build.ninja"
    plan.write_text(ninja_file(name, BACKENDS[name]()))
    if subprocess.run(["ninja", "-k0", "-C", recipe.ROOT / "build", "-f", plan]).returncode:
        raise SystemExit(f"the {name} build failed")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("backends", nargs="+", choices=BACKENDS)
    for backend_name in parser.parse_args().backends:
        build(backend_name)
