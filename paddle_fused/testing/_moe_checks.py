"""Checks of route, dispatch and combine."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import paddle
from numpy.typing import NDArray

import paddle_fused

from . import moe
from ._compare import (
    EPSILON,
    FP8,
    Checks,
    assert_equal,
    assert_rounded,
    gradients,
    on_device,
    require,
)
from .moe import Floats, Integers
from .quant import decode_fp8
from .tensors import round_to, to_numpy, to_tensor

# An exponent of 20 carries 20 float32 roundings into its result, and a sum of 4,096 scores 64.
_WEIGHT_ERROR = 1e-5

# The relative and the absolute error of rounding once.
_ROUNDING = {"float32": (EPSILON, 0.0), "float16": (2**-11, 2**-25), "bfloat16": (2**-8, 0.0)}


class MoEChecks(Checks):
    def check_route(
        self, shape: Sequence[int], top_k: int, *, dtype: str = "float32", **options: Any
    ) -> None:
        """`shape` is `[T, E]`. Scores that float32 cannot tell apart may come in either order."""
        random = self._random()
        logits = round_to(random.standard_normal(shape), dtype)
        leaf = to_tensor(logits, dtype, stop_gradient=False)
        weights, chosen = paddle_fused.route(leaf, top_k, **on_device(options))
        ids, wanted = to_numpy(chosen), moe.route(logits, top_k, **options)[1]
        excused = _close_calls(logits, ids, wanted, **options)[:, None]
        assert_equal("the ids of route", np.where(excused, wanted, ids), wanted)

        def weigh(values: Floats) -> Floats:
            return moe.route(values, top_k, **{**options, "expert_ids": ids})[0]

        expected = weigh(logits)
        error = _WEIGHT_ERROR * abs(expected)
        assert_rounded("the weights of route", to_numpy(weights), expected, "float32", error)

        # Along one random direction for each token: every logit in turn takes E times as long.
        d_weights = round_to(random.uniform(-1, 1, ids.shape), "float32")
        direction, step = random.choice([-1.0, 1.0], shape), 1e-5
        change = weigh(logits + step * direction) - weigh(logits - step * direction)
        slope = (d_weights * change).sum(1) / (2 * step)
        (grad,) = gradients(weights, [leaf], d_weights, "float32")
        relative, absolute = _ROUNDING[dtype]
        error = 2 * error.sum(1) + (relative * abs(grad) + absolute).sum(1)
        assert_rounded("the gradient of route", (grad * direction).sum(1), slope, "float64", error)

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
    ) -> None:
        """`shape` is `[T, H]`. The dtype "float8_e4m3fn" moves scales too."""
        random = self._random()
        ids = _skewed_ids(random, shape[0], top_k, num_experts) + first_expert
        x = _rows(random, shape, dtype)
        scale = None
        if dtype == FP8:
            scale = round_to(random.random((shape[0], -(-shape[1] // 128))), "float32")
        layout: dict[str, Any] = {"capacity": capacity, "first_expert": first_expert}
        expected = moe.dispatch(to_numpy(x), ids, num_experts, x_scale=scale, **layout)
        sent = paddle_fused.dispatch(
            x,
            on_device(ids),
            num_experts,
            x_scale=on_device(scale),
            zero_padding=zero_padding,
            **layout,
        )

        for name in ("slots", "counts", "offsets", "dropped"):
            actual = to_numpy(getattr(sent, name))
            assert_equal(f"the {name} of dispatch", actual, getattr(expected, name))
        used = np.unravel_index(expected.slots[expected.slots >= 0], expected.x.shape[:-1])
        written = ... if zero_padding else used
        assert_equal("the rows of dispatch", to_numpy(sent.x)[written], expected.x[written])
        if expected.x_scale is not None:
            actual = to_numpy(sent.x_scale)[written]
            assert_equal("the scales of dispatch", actual, expected.x_scale[written])
            return

        d_rows = round_to(random.uniform(-1, 1, expected.x.shape), dtype)
        (grad,) = gradients(sent.x, [x], d_rows, dtype)
        ones = np.ones(ids.shape)
        _assert_combined("the gradient of dispatch", grad, d_rows, expected.slots, ones, dtype)

    def check_combine(self, shape: Sequence[int], top_k: int, *, dtype: str = "bfloat16") -> None:
        """`shape` is `[T, H]`, that of the result. The dtype may be "float8_e4m3fn"."""
        random, (tokens, width) = self._random(), shape
        slots = random.permutation(tokens * top_k).reshape(tokens, top_k)
        slots[random.random(slots.shape) < 0.1] = -1
        weights = round_to(random.random(slots.shape) / top_k, "float32")
        x = _rows(random, [slots.size, width], dtype)
        leaf = to_tensor(weights, stop_gradient=dtype == FP8)
        out = paddle_fused.combine(x, to_tensor(slots, "int32"), leaf)

        rows, actual = to_numpy(x), to_numpy(out)
        if dtype == FP8:
            _assert_combined("combine", decode_fp8(actual), decode_fp8(rows), slots, weights, dtype)
            return
        _assert_combined("combine", actual, rows, slots, weights, dtype)

        d_out = round_to(random.uniform(-1, 1, shape), dtype)
        d_x, d_weights = gradients(out, [x, leaf], d_out, dtype)
        live, expected = slots >= 0, np.zeros(rows.shape)
        expected[slots[live]] = (weights[..., None] * d_out[:, None])[live]
        assert_rounded("the gradient of combine for x", d_x, expected, dtype, 0.0)
        terms = rows[slots] * d_out[:, None] * live[..., None]
        error = (width + 1) * EPSILON * abs(terms).sum(-1)
        what = "the gradient of combine for weights"
        assert_rounded(what, d_weights, terms.sum(-1), "float32", error)


def _rows(random: np.random.Generator, shape: Sequence[int], dtype: str) -> paddle.Tensor:
    values = random.uniform(-1, 1, shape)
    if dtype == FP8:  # Paddle cannot make these from NumPy without a kernel
        return paddle_fused.quantize_fp8(to_tensor(values))[0]
    return to_tensor(values, dtype, stop_gradient=False)


def _skewed_ids(random: np.random.Generator, tokens: int, top_k: int, experts: int) -> Integers:
    """Low ids are the most popular, and a few lie just outside either end."""
    return ((experts + 2) * random.random((tokens, top_k)) ** 1.5).astype(np.int64) - 1


def _assert_combined(
    what: str, actual: Floats, rows: Floats, slots: Integers, weights: Floats, dtype: str
) -> None:
    error = (slots.shape[1] + 1) * EPSILON * moe.combine(abs(rows), slots, weights)
    assert_rounded(what, actual, moe.combine(rows, slots, weights), dtype, error)


def _close_calls(
    logits: Floats,
    ids: Integers,
    wanted: Integers,
    *,
    scoring: str = "softmax",
    bias: Any = 0.0,
    n_group: int = 1,
    topk_group: int = 1,
    **_: Any,
) -> NDArray[np.bool_]:
    """The tokens whose ids differ, if at all, by scores that float32 cannot tell apart."""
    tokens, experts = logits.shape
    everyone = np.broadcast_to(np.arange(experts), logits.shape)
    scores = moe.route(logits, experts, scoring=scoring, renormalize=False, expert_ids=everyone)[0]
    bias = np.ravel(0.0 if bias is None else bias)
    resolution = 1e-6 * (scores.max(1) + abs(bias).max())
    scores = scores + bias

    require("route gives ids in range", (ids == wanted) | ((0 <= ids) & (ids < experts)))
    got, expected = (np.take_along_axis(scores, i % experts, 1) for i in (ids, wanted))
    near = (got != expected) & (abs(got - expected) < resolution[:, None])
    close = (near | (ids == wanted)).all(1)
    if topk_group < n_group:
        best_two = np.sort(scores.reshape(tokens, n_group, experts // n_group))[..., -2:]
        groups = np.sort(best_two.sum(2))
        close |= groups[:, -topk_group] - groups[:, -topk_group - 1] < resolution
    return close
