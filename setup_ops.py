"""Builds paddle_fused against the installed Paddle: `python setup_ops.py install`."""

from __future__ import annotations

import os
import sys
import tempfile
from pathlib import Path
from typing import Any

import setuptools
from setuptools.command.build_ext import build_ext
from setuptools.command.install import install

sys.path.insert(0, str(Path(__file__).resolve().parent))
from tools import recipe  # noqa: E402

# An older one would ignore pyproject.toml, and install the library without the package.
if int(setuptools.__version__.split(".")[0]) < 64:
    raise SystemExit("This needs setuptools 64 or later: run `pip install -U setuptools`.")

try:
    import paddle
    from paddle.utils import cpp_extension
except ModuleNotFoundError as error:
    raise SystemExit(
        f"paddle_fused is built against your Paddle, which did not import: {error}. Install it "
        "first. If it is installed, turn off build isolation (--no-build-isolation)."
    ) from None

BACKEND = recipe.paddle_backend()


def relative(paths: list[Path]) -> list[str]:
    return [str(path.relative_to(recipe.ROOT)) for path in paths]


def extension() -> setuptools.Extension:
    flags = {"cxx": recipe.HOST_FLAGS + recipe.defines(with_kernels=BACKEND != "cpu")}
    includes = [str(recipe.OPS), str(recipe.PUBLIC_HEADERS)]
    if BACKEND == "cuda":
        home = recipe.cuda_home()
        os.environ["CUDA_HOME"] = str(home)  # Paddle would look for libraries beside a wrapper
        flags["nvcc"] = recipe.NVCC_FLAGS + recipe.gencode_flags(recipe.cuda_architectures(home))
        includes += recipe.cuda_includes(home)
        os.environ.pop("PADDLE_CUDA_ARCH_LIST", None)  # or Paddle adds them too, and fails on 9.0a
    elif BACKEND == "rocm":
        os.environ.setdefault("HIP_PLATFORM", "amd")  # or hipcc hands over to any nvcc on PATH
        flags["hipcc"] = recipe.HIPCC_FLAGS + recipe.offload_flags(recipe.hip_targets())
        flags["cxx"].append("-D__HIP_PLATFORM_AMD__")  # Paddle defines only the name before ROCm 6
        # Paddle would add fixed targets as `-amdgpu-target=`, which clang 17 and later reject.
        cpp_extension.extension_utils.get_rocm_arch_flags = lambda flags: []

    kind = cpp_extension.CppExtension if BACKEND == "cpu" else cpp_extension.CUDAExtension
    built = kind(
        relative(recipe.sources("*.cc") + ([] if BACKEND == "cpu" else recipe.sources("*.cu"))),
        depends=relative(recipe.sources("*.h") + recipe.sources("*.cuh")),
        include_dirs=includes,
        extra_compile_args=flags,
        extra_link_args=[*recipe.LINK_FLAGS, "-s"],
    )
    built.name = "paddle_fused._C"
    return built


class Build(cpp_extension.BuildExtension):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, no_python_abi_suffix=False, **options)

    def build_extension(self, extension: setuptools.Extension) -> None:
        # Paddle 2 puts all objects in one folder, where sources with the same name collide.
        def object_filenames(sources: list[str], *_: Any, **__: Any) -> list[str]:
            return [str(Path(self.build_temp, f"{source}.o")) for source in sources]

        self.compiler.object_filenames = object_filenames
        super().build_extension(extension)

    def run(self) -> None:
        # Paddle ignores compile errors, so an old object would hide one, and it leaves objects and
        # notes among the files to install. So build afresh elsewhere, and keep only the library.
        # That also covers a change of header, Paddle or GPU target.
        library = self.get_ext_filename(self.extensions[0].name)
        staging: str = self.build_lib  # type: ignore[has-type]
        with tempfile.TemporaryDirectory() as scratch:
            self.build_lib = self.build_temp = scratch
            build_ext.run(self)  # Paddle's own `run` would replace our __init__.py with a stub
            self.build_lib = staging

            # Python started in the checkout imports that copy of the package, so it needs one too.
            for folder in (staging, recipe.ROOT):
                self.mkpath(str(Path(folder, library).parent))
                self.copy_file(str(Path(scratch, library)), str(Path(folder, library)))


class Install(install):
    def finalize_options(self) -> None:
        super().finalize_options()
        self.old_and_unmanageable = True  # plain files, where setuptools before 80 builds an egg


os.chdir(recipe.ROOT)
print(f"Building for Paddle {paddle.__version__} ({BACKEND})")
setuptools.setup(ext_modules=[extension()], cmdclass={"build_ext": Build, "install": Install})
