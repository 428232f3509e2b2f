"""Builds a second op library against ours, as a patched FastDeploy would."""

from pathlib import Path

from paddle.utils.cpp_extension import CppExtension, setup

from paddle_fused.fastdeploy import extension_options

extension = CppExtension(
    [str(Path(__file__).with_name("ops.cc"))],
    extra_compile_args=["-std=c++17", "-O0", "-g0"],
    **extension_options(),
)
setup(name="other_ops", ext_modules=extension)
