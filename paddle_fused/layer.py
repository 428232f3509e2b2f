"""A mixture-of-experts layer built from the fused ops."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import paddle
from paddle import Tensor
from paddle.base.data_feeder import convert_dtype
from paddle.base.initializer import _global_weight_initializer

from . import _layer_options
from ._float32 import Float32Layer
from ._paddle import is_tensor
from ._sharding import ShardInitializer, sum_gradient_over, sum_over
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


def _new_weight(
    layer: paddle.nn.Layer, shape: list[int], attr: Any, dtype: str, sharded_over: Any = None
) -> Tensor:
    default = paddle.nn.initializer.Normal(std=shape[-2] ** -0.5)
    if sharded_over is not None:
        attr = copy.copy(paddle.ParamAttr._to_attr(attr))
        chosen = attr.initializer or _global_weight_initializer() or default
        attr.initializer = ShardInitializer(chosen, sharded_over)
    return layer.create_parameter(shape, attr, dtype, default_initializer=default)


def _ids_by_token(expert_ids: Tensor, x: Tensor, top_k: int) -> Tensor:
    if paddle.in_dynamic_mode():  # a graph may not know its shapes
        leading = list(x.shape[:-1])
        shapes = [*leading, top_k], [math.prod(leading), top_k]
        if list(expert_ids.shape) not in shapes:
            allowed = shapes[0] if x.ndim == 2 else f"{shapes[0]} or {shapes[1]}"
            raise ValueError(
                f"MoELayer: expert_ids must have shape {allowed}, got {list(expert_ids.shape)}"
            )
    return expert_ids if expert_ids.ndim == 2 else expert_ids.reshape([-1, top_k])


def _mask_by_token(token_mask: Any, x: Tensor) -> Tensor:
    if not is_tensor(token_mask) or convert_dtype(token_mask.dtype) != "bool":
        got = getattr(token_mask, "dtype", type(token_mask).__name__)
        raise TypeError(f"MoELayer: token_mask must be a bool tensor, got {got}")
    if paddle.in_dynamic_mode():
        leading, shape = list(x.shape[:-1]), list(token_mask.shape)
        if shape not in (leading, [math.prod(leading)], [math.prod(leading), 1]):
            raise ValueError(f"MoELayer: token_mask must have shape {leading}, got {shape}")
    return token_mask if token_mask.ndim == 1 else token_mask.reshape([-1])


class _Router(Float32Layer):
    """In float32 beside experts of any dtype, since rounding changes which experts win."""

    def __init__(self, shape: list[int], weight_attr: Any, correction_bias: bool) -> None:
        super().__init__()
        self.weight = _new_weight(self, shape, weight_attr, "float32")
        bias = paddle.to_tensor(np.zeros(shape[1], np.float32)) if correction_bias else None
        self.register_buffer("correction_bias", bias)


class MoELayer(paddle.nn.Layer):
    """Gate, route, dispatch, GEMM, SwiGLU, GEMM and combine, with optional shared experts.

    Args:
        capacity: rows for each expert. With it the layer never waits for the device, and drops
            what does not fit. Without it nothing is dropped, and work follows the tokens.
        scoring, n_group, topk_group, group_score, renormalize, routed_scale: as in `route`. With
            `top_k=1`, `renormalize` makes every weight the same, so the router gets no gradient:
            turn it off to train.
        correction_bias: keep a buffer, `router.correction_bias`, as the bias of `route`.
        num_shared_experts: experts that every token passes through, by Paddle's own matmul.
        swiglu_options: `beta`, `limit`, `up_bias` and `interleaved`.
        gate: `gate(x, router.weight)` gives the logits `[T, num_experts]`.
        gemm: `gemm(rows, weight, counts)` multiplies each expert's rows by `weight[expert]`.
            The rows are in the layout of `dispatch`; unused ones may be left unwritten.
        group: a `paddle.distributed` group. Each rank holds an equal run of the experts, must be
            given the same tokens, router and shared experts, and returns the whole result.
            Seed all ranks alike; their experts still differ. To clip by the global norm, use
            `paddle.incubate.distributed.models.moe.ClipGradByGlobalNorm(norm, lambda weight:
            weight.is_distributed, group)`. That of `paddle.nn` lets the routers drift apart.
        dtype: of the experts' weights. The router's are float32, and stay so under every cast.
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
        group_score: str = "top2_sum",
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
        dtype = dtype or paddle.get_default_dtype()
        self._route_options: dict[str, Any] = {
            "scoring": scoring,
            "n_group": n_group,
            "topk_group": topk_group,
            "group_score": group_score,
            "renormalize": renormalize,
            "routed_scale": routed_scale,
        }
        _layer_options.check_sizes(hidden_size, intermediate_size, num_experts, num_shared_experts)
        _layer_options.check_group(group, num_experts)
        ranks, rank = (1, 0) if group is None else (group.nranks, group.rank)
        _layer_options.check_capacity(capacity, num_experts // ranks)
        _layer_options.check_routing(
            num_experts, correction_bias, top_k=top_k, **self._route_options
        )
        _layer_options.check_swiglu_options(swiglu_options)
        _layer_options.check_products(gate=gate, gemm=gemm)
        _layer_options.check_weights(dtype, weight_attr)

        self.capacity = capacity
        self._hidden_size, self._top_k = hidden_size, top_k
        self._num_local = num_experts // ranks
        self._first_expert = rank * self._num_local
        self._group = group if ranks > 1 else None
        self._gate, self._gemm = gate or _paddle_gate, gemm or _paddle_gemm
        self._swiglu_options = dict(swiglu_options or {})

        def weight(*shape: int) -> Tensor:
            return _new_weight(self, list(shape), weight_attr, dtype)

        def weight_of_experts(*shape: int) -> Tensor:
            return _new_weight(self, [self._num_local, *shape], weight_attr, dtype, self._group)

        self.router = _Router([hidden_size, num_experts], weight_attr, correction_bias)
        self.up_gate_weight = weight_of_experts(hidden_size, 2 * intermediate_size)
        self.down_weight = weight_of_experts(intermediate_size, hidden_size)
        self.up_gate_weight.is_distributed = self.down_weight.is_distributed = ranks > 1

        shared = num_shared_experts * intermediate_size
        self.shared_up_gate_weight = weight(hidden_size, 2 * shared) if shared else None
        self.shared_down_weight = weight(shared, hidden_size) if shared else None

    def forward(
        self, x: Tensor, expert_ids: Tensor | None = None, token_mask: Tensor | None = None
    ) -> Tensor:
        """Maps `[..., hidden_size]` to the same shape. `expert_ids` replays a routing: it is
        `[..., top_k]` with the leading axes of `x`, or with those flattened. Where
        `token_mask` is False, a token is padding: it takes no capacity, and gives zeros."""
        if x.ndim == 0 or x.shape[-1] != self._hidden_size:
            raise ValueError(
                f"MoELayer: the last axis of x must be {self._hidden_size}, got shape {x.shape}"
            )
        if hasattr(expert_ids, "shape"):  # `route` refuses what is not a tensor
            expert_ids = _ids_by_token(expert_ids, x, self._top_k)
        tokens = x if x.ndim == 2 else x.reshape([-1, self._hidden_size])
        if token_mask is not None:
            token_mask = _mask_by_token(token_mask, x)
            if paddle.is_grad_enabled() or self.shared_up_gate_weight is not None:
                # Padding may hold NaN, which these products would pass on.
                tokens = paddle.where(token_mask.unsqueeze(1), tokens, paddle.zeros_like(tokens))
        logits = self._gate(tokens, self.router.weight)
        weights, chosen = route(
            logits,
            self._top_k,
            bias=self.router.correction_bias,
            expert_ids=expert_ids,
            token_mask=token_mask,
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

    if hasattr(paddle.nn.Layer, "sharded_state_dict"):  # trainers take the name to mean support

        def sharded_state_dict(self, structured_name_prefix: str = "") -> dict[str, Any]:
            """For `paddle.distributed.save_state_dict` and `load_state_dict`. It places this
            rank's experts among all of them, so that any number of ranks can load them."""
            state = super().sharded_state_dict(structured_name_prefix)
            if self._group is not None:
                for name in "up_gate_weight", "down_weight":
                    key = structured_name_prefix + name
                    weight = state[key].local_tensor
                    state[key] = paddle.distributed.shard_weight(key, weight, 0, self._group)
            return state

    def _reads_unused_rows(self) -> bool:
        """Unwritten rows may hold NaN, which a weight gradient or Paddle's check would meet."""
        return (
            paddle.is_grad_enabled()
            or (self.capacity is not None and self._gemm is _paddle_gemm)
            or paddle.get_flags("FLAGS_check_nan_inf")["FLAGS_check_nan_inf"]
        )

    def _routed_experts(self, tokens: Tensor, weights: Tensor, expert_ids: Tensor) -> Tensor:
        zero_padding = self._reads_unused_rows()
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
