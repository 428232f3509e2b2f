"""Checks of the MoE ops."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import paddle

import paddle_fused

from . import moe
from ._calls import on_device
from ._compare import FP8, assert_equal, require
from ._moe_asserts import (
    assert_combine_gradients,
    assert_combined,
    assert_dispatch_gradient,
    assert_dispatched,
    assert_replicated,
    assert_route_gradient,
    assert_routed,
    assert_sorted,
)
from ._seeded import Seeded
from .moe import Integers
from .quant import decode_fp8
from .tensors import round_to, to_numpy, to_tensor


class MoEChecks(Seeded):
    def check_route(
        self, shape: Sequence[int], top_k: int, *, dtype: str = "float32", **options: Any
    ) -> None:
        """`shape` is `[T, E]`. Scores that float32 cannot tell apart may come in either order."""
        random = self._random()
        logits = round_to(random.standard_normal(shape), dtype)
        leaf = to_tensor(logits, dtype, stop_gradient=False)
        weights, chosen = paddle_fused.route(leaf, top_k, **on_device(options))
        assert_routed(weights, chosen, logits, top_k, least_firm_share=0, **options)

        d_weights = round_to(random.uniform(-1, 1, chosen.shape), "float32")
        (grad,) = paddle.grad(weights, [leaf], to_tensor(d_weights))
        options["expert_ids"] = to_numpy(chosen)
        assert_route_gradient(grad, logits, d_weights, dtype, **options)

    def check_dispatch(
        self,
        shape: Sequence[int],
        top_k: int,
        num_experts: int,
        capacity: int | None = None,
        *,
        dtype: str = "bfloat16",
        first_expert: int = 0,
        zero_padding: bool = False,
        align: int = 1,
        return_row_experts: bool = False,
    ) -> None:
        """`shape` is `[T, H]`. The dtype "float8_e4m3fn" moves scales too."""
        random = self._random()
        ids = _skewed_ids(random, shape[0], top_k, num_experts) + first_expert
        x = _rows(random, shape, dtype)
        scale = None
        if dtype == FP8:
            scale = round_to(random.random((shape[0], -(-shape[1] // 128))), "float32")
        layout: dict[str, Any] = {
            "capacity": capacity,
            "first_expert": first_expert,
            "align": align,
        }
        expected = moe.dispatch(to_numpy(x), ids, num_experts, x_scale=scale, **layout)
        if return_row_experts:
            layout["return_row_experts"] = True
        sent: Any = paddle_fused.dispatch(
            x,
            on_device(ids),
            num_experts,
            x_scale=on_device(scale),
            zero_padding=zero_padding,
            **layout,
        )
        if return_row_experts:
            sent, experts = sent
            assert_equal(experts, moe.row_experts(expected), "the row experts of dispatch")
        assert_dispatched(sent, expected, zero_padding)
        if dtype != FP8:
            d_rows = round_to(random.uniform(-1, 1, expected.x.shape), dtype)
            (grad,) = paddle.grad(sent.x, [x], to_tensor(d_rows, dtype))
            assert_dispatch_gradient(grad, d_rows, expected.slots, dtype)

    def check_sort_by_expert(
        self, shape: Sequence[int], num_experts: int, align: int = 1, *, first_expert: int = 0
    ) -> None:
        """`shape` is `[T, K]`."""
        ids = _skewed_ids(self._random(), shape[0], shape[1], num_experts) + first_expert
        rows = paddle_fused.sort_by_expert(
            on_device(ids), num_experts, align, first_expert=first_expert
        )
        assert_sorted(rows, moe.sort_by_expert(ids, num_experts, align, first_expert=first_expert))

    def check_choose_replicas(
        self, shape: Sequence[int], num_experts: int, num_physical: int
    ) -> None:
        """`shape` is `[T, K]`. The most popular experts get the spare copies."""
        random = self._random()
        ids = _skewed_ids(random, shape[0], shape[1], num_experts)
        spare = (num_experts * random.random(num_physical - num_experts) ** 3).astype(np.int64)
        owners = random.permutation(np.append(np.arange(num_experts), spare))
        lengths = np.bincount(owners)
        replicas = np.full((num_experts, lengths.max()), -1)
        replicas[np.arange(lengths.max()) < lengths[:, None]] = np.argsort(owners)
        chosen = paddle_fused.choose_replicas(on_device(ids), on_device(replicas), num_physical)
        assert_replicated(chosen, ids, replicas, num_physical)

        share = (to_numpy(chosen.loads) / lengths)[owners]
        uneven = abs(to_numpy(chosen.counts) - share)
        require(uneven <= 6 * np.sqrt(share) + 6, "the replicas of an expert share its load")

    def check_combine(self, shape: Sequence[int], top_k: int, *, dtype: str = "bfloat16") -> None:
        """`shape` is `[T, H]`, that of the result. The dtype may be "float8_e4m3fn"."""
        random, (tokens, width) = self._random(), shape
        slots = random.permutation(tokens * top_k).reshape(tokens, top_k)
        slots[random.random(slots.shape) < 0.1] = -1
        weights = round_to(random.random(slots.shape) / top_k, "float32")
        x = _rows(random, [slots.size, width], dtype)
        leaf = to_tensor(weights, stop_gradient=dtype == FP8)
        out = paddle_fused.combine(x, to_tensor(slots, "int32"), leaf)

        rows = to_numpy(x)
        if dtype == FP8:
            assert_combined(decode_fp8(to_numpy(out)), decode_fp8(rows), slots, weights, dtype)
            return
        assert_combined(out, rows, slots, weights, dtype)

        d_out = round_to(random.uniform(-1, 1, shape), dtype)
        gradients = paddle.grad(out, [x, leaf], to_tensor(d_out, dtype))
        assert_combine_gradients(gradients, rows, slots, weights, d_out, dtype)


def _rows(random: np.random.Generator, shape: Sequence[int], dtype: str) -> paddle.Tensor:
    values = random.uniform(-1, 1, shape)
    if dtype == FP8:  # Paddle cannot make these from NumPy without a kernel
        return paddle_fused.quantize_fp8(to_tensor(values))[0]
    return to_tensor(values, dtype, stop_gradient=False)


def _skewed_ids(random: np.random.Generator, tokens: int, top_k: int, experts: int) -> Integers:
    """Low ids are the most popular, and a few lie just outside either end."""
    return ((experts + 2) * random.random((tokens, top_k)) ** 1.5).astype(np.int64) - 1
