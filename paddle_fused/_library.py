"""Finds the compiled library, checks that it suits the running Paddle, and loads it."""

from __future__ import annotations

import importlib
import importlib.util
import re
from pathlib import Path
from typing import Any

import paddle
from paddle.utils.cpp_extension import load_op_meta_info_and_register_op

_REBUILD = (
    "run `pip install --force-reinstall --no-deps --no-cache-dir .` in the paddle_fused checkout"
)


def _running_paddle() -> str:
    kind = "cuda" if paddle.is_compiled_with_cuda() else "cpu"
    backend = "rocm" if paddle.is_compiled_with_rocm() else kind
    return f"{paddle.__version__}+{backend}.{paddle.version.commit[:12]}"


def _load() -> Any:
    spec = importlib.util.find_spec(f"{__package__}._C")
    if spec is None or spec.origin is None:
        raise ImportError(
            f"paddle_fused in {Path(__file__).parent} is not built for this Python: {_REBUILD}"
        )

    # Read as bytes first: loading a library built for another Paddle can crash the process.
    stamp = re.search(
        rb"paddle_fused was built for Paddle ([!-~]+)", Path(spec.origin).read_bytes()
    )
    built_for = stamp[1].decode() if stamp else "unknown"
    if built_for != _running_paddle():
        raise ImportError(
            f"paddle_fused was built for Paddle {built_for}, "
            f"but this is Paddle {_running_paddle()}. To rebuild it, {_REBUILD}"
        )

    module = importlib.import_module(spec.name)
    load_op_meta_info_and_register_op(spec.origin)
    return module


library = _load()
