"""What the activations and FP8 quantisers, and their peers, must return."""

from __future__ import annotations

from typing import Any

import torch
from torch.nn import functional

from .harness import as_torch, spread

ONE_ROUNDING: dict[str, Any] = {"rtol": 2**-8 + 1e-5, "atol": 1e-6}
FAST_MATH: dict[str, Any] = {"rtol": 2**-6, "atol": 1e-2}  # and a rounding after each step

Rows = tuple[torch.Tensor, ...]  # an index for each leading axis


def some_rows(x: torch.Tensor, counts: torch.Tensor | None = None) -> Rows:
    """Live rows from all over `x`."""
    places = torch.arange(x.shape[-2], device=x.device)
    if counts is None:
        return (spread(places),)
    return tuple(spread((places < counts[:, None]).nonzero()).unbind(1))


def swiglu_reference(x: torch.Tensor) -> torch.Tensor:
    g, u = x.float().chunk(2, -1)
    return functional.silu(g) * u


def check_swiglu(out: Any, x: torch.Tensor, rows: Rows, tolerance: dict[str, Any]) -> None:
    torch.testing.assert_close(as_torch(out)[rows].float(), swiglu_reference(x[rows]), **tolerance)


def check_fp8(outputs: Any, expected: torch.Tensor, rows: Rows, is_peer: bool = False) -> None:
    """`outputs` are in blocks of 128, and `expected` holds only those rows."""
    q, scale = map(as_torch, outputs)
    q, scale = q.view(torch.uint8)[rows].view(torch.float8_e4m3fn).float(), scale[rows].contiguous()
    if scale.dtype == torch.int32:
        scale = torch.exp2(scale.view(torch.uint8).float() - 127)
    scale = scale.repeat_interleave(128, -1)[:, : q.shape[-1]]
    # Half a step of FP8, normal or subnormal, after a rounding to bfloat16.
    allowed = expected.abs() * (2**-4 + 2**-7) + scale * 2**-9
    if is_peer:
        allowed += expected.abs() * FAST_MATH["rtol"] + FAST_MATH["atol"]
    assert ((q * scale - expected).abs() <= allowed).all(), "a value is beyond FP8's error"


def check_per_token(outputs: Any, x: torch.Tensor) -> None:
    """A peer's int8 or FP8 rows, which may round a tie the other way."""
    (q, scale), rows = outputs, some_rows(x)
    is_int8, expected, scale = q.dtype == torch.int8, x[rows].float(), scale[rows]
    ranges = expected.abs().amax(1, keepdim=True)
    torch.testing.assert_close(scale, ranges / (127 if is_int8 else 448), rtol=1e-3, atol=0)
    half_step = scale / 2 if is_int8 else expected.abs() * 2**-4 + scale * 2**-10
    error = (q.view(torch.uint8)[rows].view(q.dtype).float() * scale - expected).abs()
    assert (error <= 1.01 * half_step).all(), "a value is beyond the format's error"
