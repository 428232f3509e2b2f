"""A layer's experts in block FP8, between grouped GEMMs that are called as DeepGEMM's are."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import paddle
from paddle import Tensor

from ._float32 import Float32Layer
from ._paddle import run
from .moe import Dispatched
from .quant import swiglu_quantize

GroupedGemm = Callable[..., Any]

BLOCK = 128  # the side of a block of weights, and the rows of a GEMM's tile
_SCALES = {"format": "fp8_block", "scale_layout": "column_major", "zero_padding": False}


class Fp8Experts(Float32Layer):
    """No cast of the model touches the codes or their scales."""

    def __init__(
        self,
        up_gate: Tensor,
        down: Tensor,
        masked: GroupedGemm | None,
        contiguous: GroupedGemm | None,
        prefix_sums: bool,
    ) -> None:
        super().__init__()
        self._masked, self._contiguous, self._prefix_sums = masked, contiguous, prefix_sums
        for name, weight in ("up_gate", up_gate), ("down", down):
            codes, scales = run("quantize_weight", {"weight": weight.detach()})
            self.register_buffer(f"{name}_weight", codes)
            self.register_buffer(f"{name}_scale", scales)

    def dispatch_options(self, most_rows: int) -> dict[str, Any]:
        """`most_rows` is the most that one expert can get, so nothing is ever dropped."""
        if self._contiguous is None or (self._masked is not None and most_rows <= BLOCK):
            return {**_SCALES, "capacity": max(most_rows, 1)}  # which is rounded up to whole tiles
        table = "return_ends" if self._prefix_sums else "return_row_experts"
        return {**_SCALES, "align": BLOCK, table: True}

    def forward(
        self, sent: Dispatched, usual_rows: int, swiglu_options: Mapping[str, Any]
    ) -> Tensor:
        """`usual_rows`, for each expert, lets a masked GEMM choose its tiles."""
        weight = self.up_gate_weight, self.up_gate_scale
        hidden = swiglu_quantize(
            self._product((sent.x, sent.x_scale), weight, sent, usual_rows),
            counts=sent.counts,
            offsets=sent.offsets if sent.x.ndim == 2 else None,
            **{**_SCALES, **swiglu_options},
        )
        return self._product(hidden, (self.down_weight, self.down_scale), sent, usual_rows)

    def _product(self, rows: Any, weight: Any, sent: Dispatched, usual_rows: int) -> Tensor:
        if weight[0].dtype != rows[0].dtype:  # Paddle 2 has FP8 only as these bytes
            weight = weight[0].view(rows[0].dtype), weight[1]
        out = paddle.empty([*rows[0].shape[:-1], weight[0].shape[1]], "bfloat16")
        masked: Any = self._masked
        contiguous: Any = self._contiguous
        if out.ndim == 3:
            masked(rows, weight, out, sent.counts, usual_rows)
        elif self._prefix_sums:
            contiguous(rows, weight, out, sent.ends, use_psum_layout=True)
        else:
            contiguous(rows, weight, out, sent.row_experts)
        return out
