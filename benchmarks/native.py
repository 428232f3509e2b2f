"""Compiles native.cu and calls it on PyTorch tensors."""

from __future__ import annotations

import ctypes
import hashlib
import os
import subprocess
from pathlib import Path

import torch

CACHE = Path.home() / ".cache" / "paddle_fused_benchmarks"


class Native:
    def __init__(self) -> None:
        source, (major, minor) = (
            Path(__file__).with_suffix(".cu"),
            torch.cuda.get_device_capability(),
        )
        arch, digest = f"sm_{major}{minor}", hashlib.sha256(source.read_bytes()).hexdigest()
        library = CACHE / f"native-{arch}-{digest[:16]}.so"
        if not library.exists():
            CACHE.mkdir(parents=True, exist_ok=True)
            draft = library.with_suffix(f".{os.getpid()}.so")
            flags = ["-O3", f"-arch={arch}", "-shared", "-Xcompiler=-fPIC"]
            subprocess.run(["nvcc", *flags, "-o", str(draft), str(source)], check=True)
            draft.replace(library)
        self._library = ctypes.CDLL(str(library))

    def call(self, function: str, *arguments: torch.Tensor | int, queue: int | None = None) -> None:
        """Launches on the CUDA stream `queue`, or else on PyTorch's current one."""
        queue = torch.cuda.current_stream().cuda_stream if queue is None else queue
        words = [value if isinstance(value, int) else value.data_ptr() for value in arguments]
        getattr(self._library, function)(*map(ctypes.c_int64, [*words, queue]))
