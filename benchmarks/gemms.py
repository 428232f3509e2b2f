"""GEMMs that take PyTorch's tensors, as functions of Paddle's, on Paddle's stream."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import paddle
import torch

from .harness import on_paddles_stream, torch_view


def _shared(value: Any) -> Any:
    if isinstance(value, tuple):  # codes and their scales
        return torch_view(value[0]).view(torch.float8_e4m3fn), torch_view(value[1])
    return torch_view(value) if isinstance(value, paddle.Tensor) else value


def for_paddle(gemm: Callable[..., Any]) -> Callable[..., None]:
    """`gemm` must write its result into one of its arguments."""

    def call(*arguments: Any, **options: Any) -> None:
        with on_paddles_stream():
            gemm(*map(_shared, arguments), **options)

    return call


def of_deep_gemm(deep_gemm: Any) -> dict[str, Callable[..., None]]:
    """As `MoELayer.to_fp8` takes them."""
    return {
        "masked": for_paddle(deep_gemm.fp8_m_grouped_gemm_nt_masked),
        "contiguous": for_paddle(deep_gemm.m_grouped_fp8_gemm_nt_contiguous),
    }
