"""Names the back end and times eager calls, for the two commands of the package."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from typing import Any

import paddle

from ._library import library


def is_on_gpu() -> bool:
    return paddle.get_device().startswith("gpu")


def back_end() -> str:
    if is_on_gpu():
        return f"{library.kernels}, {paddle.device.cuda.get_device_name()}"
    if library.kernels.startswith("emulator"):
        return library.kernels
    unused = f" (built for {library.kernels} too, but no GPU is in use)" if library.kernels else ""
    return f"cpu, {library.cpu_kernels}{unused}"


def microseconds(call: Callable[[], Any], seconds: float = 0.3) -> float:
    """The best time of an eager call. A GPU gets a queue of them, to spread the cost of waiting."""
    calls, wait = (20, paddle.device.synchronize) if is_on_gpu() else (1, lambda: None)
    best, deadline = math.inf, time.perf_counter() + seconds
    while best == math.inf or time.perf_counter() < deadline:
        wait()
        start = time.perf_counter()
        for _ in range(calls):
            call()
        wait()
        best = min(best, (time.perf_counter() - start) / calls)
    return best * 1e6
