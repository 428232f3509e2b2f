"""Compiles native.cu and calls it on PyTorch tensors."""

from __future__ import annotations

import ctypes
import re
import subprocess
import tempfile
from pathlib import Path

import torch


class Native:
    def __init__(self, fastdeploy_source: Path | None) -> None:
        self.has_fastdeploy = fastdeploy_source is not None
        with tempfile.TemporaryDirectory() as folder:
            library, kernel = Path(folder, "native.so"), Path(folder, "kernel.cuh")
            command: list[str | Path] = [
                "nvcc",
                "-w",
                "-O3",
                "-arch=native",
                "-shared",
                "-Xcompiler=-fPIC",
                "-o",
                library,
            ]
            if fastdeploy_source:
                found = re.search(
                    r"(?ms)^template[^\n]*\n__global__.*?^}", fastdeploy_source.read_text()
                )
                if not found:
                    raise SystemExit(f"{fastdeploy_source} holds no kernel template")
                kernel.write_text(found[0])
                command.append(f'-DFASTDEPLOY_KERNEL="{kernel}"')
            subprocess.run([*command, Path(__file__).with_suffix(".cu")], check=True)
            self._library = ctypes.CDLL(str(library))

    def call(self, function: str, *arguments: torch.Tensor | int, queue: int | None = None) -> None:
        """Launches on the CUDA stream `queue`, or else on PyTorch's current one."""
        queue = torch.cuda.current_stream().cuda_stream if queue is None else queue
        words = [value if isinstance(value, int) else value.data_ptr() for value in arguments]
        getattr(self._library, function)(*map(ctypes.c_int64, [*words, queue]))
