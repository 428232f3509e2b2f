"""A mixture-of-experts layer built from the fused ops."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from ._sharding import sum_gradient_over, sum_over
from .activation import swiglu
from .moe import combine, dispatch, route

__all__ = ["MoELayer"]

Gate = Callable[[Tensor, Tensor], Tensor]
Gemm = Callable[[Tensor, Tensor, Tensor], Tensor]


def _paddle_gate(x: Tensor, weight: Tensor) -> Tensor:
    # In float32, since rounded logits change which experts win.
    with paddle.amp.auto_cast(enable=False):
        return paddle.matmul(x.astype("float32"), weight.astype("float32"))


def _paddle_gemm(rows: Tensor, weight: Tensor, counts: Tensor) -> Tensor:
    if rows.ndim == 3:
        return paddle.bmm(rows, weight)
    if not paddle.in_dynamic_mode():
        raise NotImplementedError(
            "MoELayer: a static graph needs a capacity, or a gemm of your own"
        )

    # Paddle has no grouped GEMM, so the host reads the counts.
    sizes = counts.tolist()
    *parts, _foreign = paddle.split(rows, [*sizes, rows.shape[0] - sum(sizes)])
    weights = paddle.unbind(weight) if paddle.is_grad_enabled() else weight  # one gradient, not E

    # With no rows at all, one empty product keeps this rank in the backward pass.
    busy = [expert for expert, size in enumerate(sizes) if size] or [0]
    products = [paddle.matmul(parts[expert], weights[expert]) for expert in busy]
    return paddle.concat(products) if len(products) > 1 else products[0]


def _new_weight(layer: paddle.nn.Layer, shape: list[int], attr: Any, dtype: str) -> Tensor:
    initializer = paddle.nn.initializer.Normal(std=shape[-2] ** -0.5)
    return layer.create_parameter(shape, attr, dtype, default_initializer=initializer)


class _Router(paddle.nn.Layer):
    """A layer of its own, so that `amp.decorate` casts the experts and leaves it in float32."""

    def __init__(self, shape: list[int], weight_attr: Any, correction_bias: bool) -> None:
        super().__init__()
        self._cast_to_low_precision = self._cast_to_low_precison = False  # Paddle 3, and 2
        self.weight = _new_weight(self, shape, weight_attr, "float32")
        bias = paddle.to_tensor(np.zeros(shape[1], np.float32)) if correction_bias else None
        self.register_buffer("correction_bias", bias)


class MoELayer(paddle.nn.Layer):
    """Gate, route, dispatch, GEMM, SwiGLU, GEMM and combine, with optional shared experts.

    Args:
        capacity: rows for each expert. With it the layer never waits for the device, and drops
            what does not fit. Without it nothing is dropped, and work follows the tokens.
        scoring, n_group, topk_group, renormalize, routed_scale: as in `route`.
        correction_bias: keep a buffer, `router.correction_bias`, as the bias of `route`.
        num_shared_experts: experts that every token passes through, by Paddle's own matmul.
        swiglu_options: `beta`, `limit`, `up_bias` and `interleaved`.
        gate: `gate(x, router.weight)` gives the logits `[T, num_experts]`.
        gemm: `gemm(rows, weight, counts)` multiplies each expert's rows by `weight[expert]`.
            The rows are in the layout of `dispatch`; unused ones may be left unwritten.
        group: a `paddle.distributed` group. Each rank holds an equal run of the experts, must be
            given the same tokens, router and shared experts, and returns the whole result.
        dtype: of the experts' weights. The router's are float32.
        weight_attr: an initializer, or a `paddle.ParamAttr` without a name, for every weight.

    Weights multiply from the right: `router.weight` is `[hidden, num_experts]`, `up_gate_weight`
    is `[experts, hidden, 2 * intermediate]` with SwiGLU's g first, and `down_weight` is
    `[experts, intermediate, hidden]`. The two `shared_` weights hold their experts side by side.

    >>> MoELayer(16, 32, num_experts=4, top_k=2)(paddle.ones([3, 5, 16])).shape
    [3, 5, 16]
    """

    def __init__(
        self,
        hidden_size: int,
        intermediate_size: int,
        num_experts: int,
        top_k: int,
        *,
        capacity: int | None = None,
        scoring: str = "softmax",
        n_group: int = 1,
        topk_group: int = 1,
        renormalize: bool = True,
        routed_scale: float = 1.0,
        correction_bias: bool = False,
        num_shared_experts: int = 0,
        swiglu_options: Mapping[str, Any] | None = None,
        gate: Gate | None = None,
        gemm: Gemm | None = None,
        group: Any = None,
        dtype: str | None = None,
        weight_attr: Any = None,
    ) -> None:
        super().__init__()
        ranks, rank = (1, 0) if group is None else (group.nranks, group.rank)
        if rank < 0:
            raise ValueError("MoELayer: this process is not in the group")
        if min(hidden_size, intermediate_size) <= 0 or num_shared_experts < 0:
            raise ValueError(
                "MoELayer: sizes must be positive and num_shared_experts not negative, "
                f"got {hidden_size}, {intermediate_size} and {num_shared_experts}"
            )
        if num_experts % ranks:
            raise ValueError(f"MoELayer: {num_experts} experts do not divide among {ranks} ranks")
        if not 0 < top_k <= num_experts:
            raise ValueError(f"MoELayer: top_k must be in [1, {num_experts}], got {top_k}")

        self.capacity = capacity
        self._hidden_size, self._top_k = hidden_size, top_k
        self._num_local = num_experts // ranks
        self._first_expert = rank * self._num_local
        self._group = group if ranks > 1 else None
        self._gate, self._gemm = gate or _paddle_gate, gemm or _paddle_gemm
        self._swiglu_options = dict(swiglu_options or {})
        self._route_options: dict[str, Any] = {
            "scoring": scoring,
            "n_group": n_group,
            "topk_group": topk_group,
            "renormalize": renormalize,
            "routed_scale": routed_scale,
        }

        def weight(*shape: int) -> Tensor:
            return _new_weight(self, list(shape), weight_attr, dtype or paddle.get_default_dtype())

        self.router = _Router([hidden_size, num_experts], weight_attr, correction_bias)
        self.up_gate_weight = weight(self._num_local, hidden_size, 2 * intermediate_size)
        self.down_weight = weight(self._num_local, intermediate_size, hidden_size)
        self.up_gate_weight.is_distributed = self.down_weight.is_distributed = ranks > 1

        shared = num_shared_experts * intermediate_size
        self.shared_up_gate_weight = weight(hidden_size, 2 * shared) if shared else None
        self.shared_down_weight = weight(shared, hidden_size) if shared else None

    def forward(self, x: Tensor, expert_ids: Tensor | None = None) -> Tensor:
        """Maps `[..., hidden_size]` to the same shape. `expert_ids` replays a routing."""
        if x.ndim == 0 or x.shape[-1] != self._hidden_size:
            raise ValueError(
                f"MoELayer: the last axis of x must be {self._hidden_size}, got shape {x.shape}"
            )
        tokens = x if x.ndim == 2 else x.reshape([-1, self._hidden_size])
        logits = self._gate(tokens, self.router.weight)
        weights, chosen = route(
            logits,
            self._top_k,
            bias=self.router.correction_bias,
            expert_ids=expert_ids,
            **self._route_options,
        )

        if self._group is None:
            out = self._routed_experts(tokens, weights, chosen)
        else:
            partial = self._routed_experts(
                sum_gradient_over(self._group, tokens),
                sum_gradient_over(self._group, weights),
                chosen,
            )
            out = sum_over(self._group, partial)

        if self.shared_up_gate_weight is not None:
            shared = swiglu(
                paddle.matmul(tokens, self.shared_up_gate_weight), **self._swiglu_options
            )
            out = out + paddle.matmul(shared, self.shared_down_weight)
        if x.ndim == 2:
            return out
        return out.reshape(x.shape if paddle.in_dynamic_mode() else paddle.shape(x))

    def _routed_experts(self, tokens: Tensor, weights: Tensor, expert_ids: Tensor) -> Tensor:
        # A weight gradient sums over every row, and 0 times the NaN in an unwritten one is NaN.
        zero_padding = paddle.is_grad_enabled()
        sent = dispatch(
            tokens,
            expert_ids,
            self._num_local,
            self.capacity,
            first_expert=self._first_expert,
            zero_padding=zero_padding,
        )
        hidden = swiglu(
            self._gemm(sent.x, self.up_gate_weight, sent.counts),
            counts=None if self.capacity is None else sent.counts,
            zero_padding=zero_padding,
            **self._swiglu_options,
        )
        return combine(self._gemm(hidden, self.down_weight, sent.counts), sent.slots, weights)
