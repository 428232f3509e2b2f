"""Builds paddle_fused against the installed Paddle: `python setup_ops.py install`."""

from __future__ import annotations

import os
import shutil
import sys
from pathlib import Path
from typing import Any

import setuptools
from setuptools.command.build_ext import build_ext
from setuptools.command.install import install

sys.path.insert(0, str(Path(__file__).resolve().parent))
from tools import recipe  # noqa: E402

try:
    import paddle
except ModuleNotFoundError as error:
    raise SystemExit(f"Install Paddle first; paddle_fused is built against it. ({error})") from None

BACKEND = recipe.paddle_backend()
if BACKEND == "cuda":
    os.environ["CUDA_HOME"] = str(recipe.cuda_home())  # cpp_extension reads it on import

from paddle.utils import cpp_extension  # noqa: E402


def relative(paths: list[Path]) -> list[str]:
    return [str(path.relative_to(recipe.ROOT)) for path in paths]


def extension() -> setuptools.Extension:
    flags = {"cxx": recipe.HOST_FLAGS + recipe.defines(with_kernels=BACKEND != "cpu")}
    includes = [str(recipe.OPS), str(recipe.PUBLIC_HEADERS)]
    if BACKEND == "cuda":
        home = recipe.cuda_home()
        flags["nvcc"] = recipe.NVCC_FLAGS + recipe.gencode_flags(recipe.cuda_architectures(home))
        includes += recipe.cuda_includes(home)
    elif BACKEND == "rocm":
        flags["hipcc"] = recipe.HIPCC_FLAGS + recipe.hip_target_flags()

    kind = cpp_extension.CppExtension if BACKEND == "cpu" else cpp_extension.CUDAExtension
    built = kind(
        relative(recipe.sources("*.cc") + ([] if BACKEND == "cpu" else recipe.sources("*.cu"))),
        depends=relative(recipe.sources("*.h") + recipe.sources("*.cuh")),
        include_dirs=includes,
        extra_compile_args=flags,
        extra_link_args=["-fopenmp", "-s"],
    )
    built.name = "paddle_fused._C"
    return built


class Build(cpp_extension.BuildExtension):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, no_python_abi_suffix=False, **options)

    def finalize_options(self) -> None:
        super().finalize_options()
        self.build_temp: str = os.path.abspath(self.build_temp)  # or objects land in the wheel

    def run(self) -> None:
        # Paddle ignores compile errors, so an old object would hide one. Starting afresh also
        # covers a change of header, Paddle or GPU target.
        shutil.rmtree(self.build_temp, ignore_errors=True)
        self.force = True

        # Paddle's own `run` would replace our __init__.py with a stub.
        build_ext.run(self)
        for folder in (self.build_lib, recipe.ROOT):
            Path(folder, "paddle_fused/version.txt").unlink(missing_ok=True)

        # Python started in the checkout imports that copy of the package, not the installed one.
        self.copy_extensions_to_source()


class Install(install):
    def finalize_options(self) -> None:
        super().finalize_options()
        self.old_and_unmanageable = True  # plain files, where setuptools before 80 builds an egg


os.chdir(recipe.ROOT)
print(f"Building for Paddle {paddle.__version__} ({BACKEND})")
setuptools.setup(ext_modules=[extension()], cmdclass={"build_ext": Build, "install": Install})
