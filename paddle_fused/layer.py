"""A mixture-of-experts layer built from the fused ops."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import paddle
from paddle import Tensor
from paddle.base.initializer import _global_weight_initializer

from . import _layer_inputs, _layer_options
from ._agreement import all_ranks_agree, checksum, checksum_of_text
from ._float32 import Float32Layer
from ._fp8_experts import Fp8Experts, GroupedGemm
from ._paddle import dtype_name
from ._saved_views import savable
from ._sharding import ShardInitializer, sum_gradient_over, sum_over
from .activation import swiglu
from .moe import Dispatched, combine, route_and_dispatch

if TYPE_CHECKING:
    from .moe import GroupScore, Scoring

__all__ = ["MoELayer", "Routing"]

Gate = Callable[[Tensor, Tensor], Tensor]
Gemm = Callable[[Tensor, Tensor, Tensor], Tensor]

_SAME_TOKENS = (
    "Every rank must pass the same tokens, since the group splits the experts and not the batch."
)
_SAME_WEIGHTS = (
    "Seed or load all ranks alike. The global-norm clipping of paddle.nn lets them drift apart: "
    "use paddle.incubate.distributed.models.moe.ClipGradByGlobalNorm(norm, lambda weight: "
    "weight.is_distributed, group)."
)
# What the ranks of a group must agree on, causes before effects, and what to do if they do not.
_AGREEMENT = {
    "the shape or dtype of x": _SAME_TOKENS,
    "token_mask": _SAME_TOKENS,
    "expert_ids": _SAME_TOKENS,
    "router.weight": _SAME_WEIGHTS,
    "router.correction_bias": _SAME_WEIGHTS,
    "router.expert_scale": _SAME_WEIGHTS,
    "shared_up_gate_weight": _SAME_WEIGHTS,
    "shared_down_weight": _SAME_WEIGHTS,
    "the values of x": _SAME_TOKENS,
    "the chosen experts": "Every rank needs the same routing options, gate and noise.",
    "the gradients that they need": "Set no_grad and stop_gradient alike on every rank.",
}


class Routing(NamedTuple):
    """What a call of `MoELayer` decided, for T tokens and for the experts of all ranks.

    Attributes:
        logits: `[T, num_routers * E]`, with their gradient.
        expert_ids: `[T, top_k]` int64, and -1 for padding. Pass them back to replay the routing.
        weights: `[T, top_k]`, with their gradient.
        counts: `[E]` int32: the rows that each expert received.
        dropped: `[1]` int32: how many choices found their expert full.
    """

    logits: Tensor
    expert_ids: Tensor
    weights: Tensor
    counts: Tensor
    dropped: Tensor


class _Routed(NamedTuple):
    tokens: Tensor
    logits: Tensor
    weights: Tensor
    expert_ids: Tensor
    sent: Dispatched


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
    # With no rows at all, one empty product keeps this rank in the backward pass.
    busy = {expert: size for expert, size in enumerate(counts.tolist()) if size} or {0: 0}
    sizes, foreign = list(busy.values()), rows.shape[0] - sum(busy.values())
    parts = paddle.split(rows, [*sizes, foreign] if foreign else sizes)  # Paddle 2 wants none empty
    weights = paddle.unbind(weight) if paddle.is_grad_enabled() else weight  # one gradient, not E
    products = [
        paddle.matmul(savable(part), savable(weights[expert])) for expert, part in zip(busy, parts)
    ]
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


def _add(x: Tensor, y: Tensor) -> Tensor:
    if dtype_name(x) == dtype_name(y):
        return x + y
    return x.astype("float32") + y.astype("float32")


def _combine(rows: Tensor, slots: Tensor, weights: Tensor, addends: list[Tensor]) -> Tensor:
    """Under AMP an addend may have another dtype than the rows, and then Paddle adds it."""
    alike = [each for each in addends if dtype_name(each) == dtype_name(rows)]
    out = combine(rows, slots, weights, add=alike)
    for each in addends:
        if dtype_name(each) != dtype_name(rows):
            out = _add(out, each)
    return out


def _is_capturing() -> bool:
    """A CUDA graph cannot wait for the host."""
    return bool(paddle.is_compiled_with_cuda() and paddle.base.core.is_cuda_graph_capturing())


class _Router(Float32Layer):
    """In float32 beside experts of any dtype, since rounding changes which experts win."""

    def __init__(
        self, shape: list[int], experts: int, weight_attr: Any, has_bias: bool, has_scale: bool
    ) -> None:
        super().__init__()
        self.weight = _new_weight(self, shape, weight_attr, "float32")
        bias = paddle.to_tensor(np.zeros(experts, np.float32)) if has_bias else None
        self.register_buffer("correction_bias", bias)
        ones = paddle.nn.initializer.Constant(1.0)
        self.expert_scale = (
            self.create_parameter([experts], None, "float32", default_initializer=ones)
            if has_scale
            else None
        )


class MoELayer(paddle.nn.Layer):
    """Gate, route, dispatch, GEMM, SwiGLU, GEMM and combine, with optional shared experts.

    Args:
        capacity: rows for each expert. With it the layer never waits for the device, and drops what
            does not fit. Without it nothing is dropped, but the default GEMM reads the counts on
            the host and cannot enter a static graph.
        scoring, n_group, topk_group, group_score, renormalize, routed_scale, num_routers: as in
            `route`. `renormalize` is True unless given. With `top_k=1` it must be given, since True
            then makes every weight the same and leaves the router without a gradient.
        correction_bias: keep a buffer, `router.correction_bias`, as the bias of `route`.
        expert_scale: keep a parameter of ones, `router.expert_scale`, as that of `route`.
        num_shared_experts: experts that every token passes through, by Paddle's own matmul.
        swiglu_options: a dict of those of `swiglu`, from `beta` to `interleaved`.
        gate: `gate(x, router.weight)` gives the logits `[T, num_routers * num_experts]`.
        gemm: `gemm(rows, weight, counts)` multiplies each expert's rows by `weight[expert]`. The
            rows are in the layout of `dispatch`; unused ones may be left unwritten.
        group: a `paddle.distributed` group, of which each rank holds an equal run of the experts.
            See docs/layer.md#sharded-over-ranks.
        dtype: of the experts' weights. Outside AMP `x` must have it, and on the CPU it must be
            float32, unless your `gemm` serves all experts.
        weight_attr: an initializer, or a `paddle.ParamAttr` without a name, for every weight.

    A bad option raises when the layer is built. For the shapes of the weights, see
    docs/layer.md#the-state-dict.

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
        scoring: Scoring = "softmax",
        n_group: int = 1,
        topk_group: int = 1,
        group_score: GroupScore = "top2_sum",
        renormalize: bool | None = None,
        routed_scale: float = 1.0,
        num_routers: int = 1,
        correction_bias: bool = False,
        expert_scale: bool = False,
        num_shared_experts: int = 0,
        swiglu_options: Mapping[str, Any] | None = None,
        gate: Gate | None = None,
        gemm: Gemm | None = None,
        group: Any = None,
        dtype: str | None = None,
        weight_attr: Any = None,
    ) -> None:
        super().__init__()
        dtype = paddle.get_default_dtype() if dtype is None else dtype
        self._route_options: dict[str, Any] = {
            "scoring": scoring,
            "n_group": n_group,
            "topk_group": topk_group,
            "group_score": group_score,
            "renormalize": True if renormalize is None else renormalize,
            "routed_scale": routed_scale,
            "num_routers": num_routers,
        }
        _layer_options.check_sizes(hidden_size, intermediate_size, num_experts, num_shared_experts)
        _layer_options.check_group(group, num_experts)
        ranks, rank = (1, 0) if group is None else (group.nranks, group.rank)
        _layer_options.check_capacity(capacity, num_experts // ranks)
        _layer_options.check_flags(correction_bias=correction_bias, expert_scale=expert_scale)
        _layer_options.check_routing(num_experts, top_k=top_k, **self._route_options)
        _layer_options.check_router_can_learn(top_k, renormalize)
        _layer_options.check_swiglu_options(swiglu_options)
        _layer_options.check_products(gate=gate, gemm=gemm)
        _layer_options.check_weights(dtype, weight_attr)

        self.capacity = capacity
        self._hidden_size, self._top_k = hidden_size, top_k
        self._num_experts, self._num_local = num_experts, num_experts // ranks
        self._first_expert = rank * self._num_local
        self._group = group if ranks > 1 else None
        self._ranks_agreed = False
        self._gate, self._gemm = gate or _paddle_gate, gemm or _paddle_gemm
        self._swiglu_options = dict(swiglu_options or {})

        def weight(*shape: int) -> Tensor:
            return _new_weight(self, list(shape), weight_attr, dtype)

        def weight_of_experts(*shape: int) -> Tensor:
            return _new_weight(self, [self._num_local, *shape], weight_attr, dtype, self._group)

        self.router = _Router(
            [hidden_size, num_routers * num_experts],
            num_experts,
            weight_attr,
            correction_bias,
            expert_scale,
        )
        self.up_gate_weight = weight_of_experts(hidden_size, 2 * intermediate_size)
        self.down_weight = weight_of_experts(intermediate_size, hidden_size)
        self.up_gate_weight.is_distributed = self.down_weight.is_distributed = ranks > 1
        self.fp8: Fp8Experts | None = None

        shared = num_shared_experts * intermediate_size
        self.shared_up_gate_weight = weight(hidden_size, 2 * shared) if shared else None
        self.shared_down_weight = weight(shared, hidden_size) if shared else None

    def forward(
        self,
        x: Tensor,
        expert_ids: Tensor | None = None,
        token_mask: Tensor | None = None,
        *,
        residual: Tensor | None = None,
        return_routing: bool = False,
    ) -> Any:
        """Maps `[..., hidden_size]` to the same shape.

        Args:
            expert_ids: replays a routing. It is `[..., top_k]` with the leading axes of `x`, or
                with those flattened.
            token_mask: has those axes too. Where it is False, a token is padding: it takes no
                capacity, and gives zeros even if it holds NaN.
            residual: of the shape of `x`. It joins the experts' sum, in the same kernel.
            return_routing: return the result and a `Routing`.
        """
        _layer_options.check_flags(return_routing=return_routing)
        if self.fp8 is not None and paddle.is_grad_enabled():
            if self.training:
                raise NotImplementedError("MoELayer: FP8 experts have no gradient; call eval()")
            with paddle.no_grad():
                return self.forward(
                    x, expert_ids, token_mask, residual=residual, return_routing=return_routing
                )

        if self._must_compare_ranks():
            routed = self._route_and_compare_ranks(x, expert_ids, token_mask)
        else:
            routed = self._route(x, expert_ids, token_mask)
        addends = [] if residual is None else [_layer_inputs.residual_by_token(residual, x)]
        rows = self._experts(routed)
        if self.shared_up_gate_weight is not None:
            product = paddle.matmul(routed.tokens, self.shared_up_gate_weight)
            shared = swiglu(product, **self._swiglu_options)
            addends.insert(0, paddle.matmul(shared, self.shared_down_weight))

        if self._group is None:
            out = _combine(rows, routed.sent.slots, routed.weights, addends)
        else:
            weights = sum_gradient_over(self._group, routed.weights)
            out = sum_over(self._group, combine(rows, routed.sent.slots, weights))
            for each in addends:
                out = _add(out, each)
        if self.fp8 is not None and out.dtype != x.dtype:
            out = out.astype(x.dtype)
        if x.ndim != 2:
            out = out.reshape(x.shape if paddle.in_dynamic_mode() else paddle.shape(x))
        return (out, self._routing(routed)) if return_routing else out

    def to_fp8(
        self,
        masked: GroupedGemm | None = None,
        contiguous: GroupedGemm | None = None,
        *,
        prefix_sums: bool = True,
    ) -> MoELayer:
        """Turns the routed experts into FP8, in blocks of 128 x 128, and returns the layer.

        Their float weights are freed. The layer is then in eval mode, for eager inference: the
        result has no gradient, and a call in training mode with gradients on raises. It drops no
        token, whatever its `capacity`, and never waits for the device. The router and the shared
        experts stay as they are, and the routed experts' results pass through bfloat16.

        Args:
            masked, contiguous: DeepGEMM's `m_grouped_fp8_gemm_nt_masked` and
                `m_grouped_fp8_gemm_nt_contiguous`, or functions with the same signatures. They get
                Paddle's tensors, and either one will do. With both, a call of up to 128 tokens
                takes the first, unless it replays more than 128 choices. With only the first, the
                buffers hold E times the tokens, so give both for prefill. On the CPU they default
                to the references of `paddle_fused.testing.gemms`.
            prefix_sums: whether `contiguous` takes `use_psum_layout=True`, and so skips padding.

        The hidden and intermediate sizes must be multiples of 128. Blackwell is refused, since its
        DeepGEMM needs scales that are powers of two.
        """
        _layer_options.check_products(masked=masked, contiguous=contiguous)
        _layer_options.check_flags(prefix_sums=prefix_sums)
        has_gemm = masked is not None or contiguous is not None
        _layer_options.check_fp8(self.down_weight, has_gemm)
        if not has_gemm:
            from .testing import gemms

            masked, contiguous = gemms.masked, gemms.contiguous
        self.fp8 = Fp8Experts(
            self.up_gate_weight, self.down_weight, masked, contiguous, prefix_sums
        )
        self.up_gate_weight = self.down_weight = self.capacity = None
        self.eval()
        return self

    if hasattr(paddle.nn.Layer, "sharded_state_dict"):  # trainers take the name to mean support

        def sharded_state_dict(self, structured_name_prefix: str = "") -> dict[str, Any]:
            """For `paddle.distributed.save_state_dict` and `load_state_dict`. It places this
            rank's experts among all of them, so that any number of ranks can load them."""
            state = super().sharded_state_dict(structured_name_prefix)
            if self._group is not None:
                in_fp8 = [name for name, _ in self.named_buffers() if name.startswith("fp8.")]
                for name in in_fp8 or ["up_gate_weight", "down_weight"]:
                    key = structured_name_prefix + name
                    weight = state[key].local_tensor
                    state[key] = paddle.distributed.shard_weight(key, weight, 0, self._group)
            return state

    def _route(self, x: Tensor, expert_ids: Tensor | None, token_mask: Tensor | None) -> _Routed:
        _layer_inputs.check_tokens(x, self._hidden_size)
        if self._gemm is _paddle_gemm and self.fp8 is None:
            _layer_inputs.check_product(x, self.up_gate_weight)
        elif self.shared_up_gate_weight is not None:
            _layer_inputs.check_product(x, self.shared_up_gate_weight)
        x = savable(x)
        if expert_ids is not None:
            expert_ids = savable(_layer_inputs.ids_by_token(expert_ids, x, self._top_k))
        tokens = x if x.ndim == 2 else x.reshape([-1, self._hidden_size])
        if token_mask is not None:
            token_mask = savable(_layer_inputs.mask_by_token(token_mask, x))
            if paddle.is_grad_enabled() or self.shared_up_gate_weight is not None:
                # Padding may hold NaN, which these products would pass on.
                tokens = paddle.where(token_mask.unsqueeze(1), tokens, paddle.zeros_like(tokens))
        layout: dict[str, Any]
        if self.fp8 is None:
            layout = {"capacity": self.capacity, "zero_padding": self._reads_unused_rows()}
        else:  # a replayed token may name one expert several times
            layout = self.fp8.dispatch_options(
                tokens.shape[0] * (1 if expert_ids is None else self._top_k)
            )
        logits = self._gate(tokens, self.router.weight)
        routed = route_and_dispatch(
            tokens if self._group is None else sum_gradient_over(self._group, tokens),
            logits,
            self._top_k,
            bias=self.router.correction_bias,
            expert_scale=self.router.expert_scale,
            expert_ids=expert_ids,
            token_mask=token_mask,
            num_experts=self._num_local,
            first_expert=self._first_expert,
            **self._route_options,
            **layout,
        )
        return _Routed(tokens, logits, *routed)

    def _must_compare_ranks(self) -> bool:
        """Inference compares once, since that waits for the device. Training may drift apart."""
        if self._group is None or not paddle.in_dynamic_mode():
            return False
        return (paddle.is_grad_enabled() or not self._ranks_agreed) and not _is_capturing()

    def _route_and_compare_ranks(
        self, x: Tensor, expert_ids: Tensor | None, token_mask: Tensor | None
    ) -> _Routed:
        self._ranks_agreed = False
        with all_ranks_agree("MoELayer", self._group, _AGREEMENT) as checksums:
            routed = self._route(x, expert_ids, token_mask)
            tokens, _, weights, chosen, _ = routed
            # Each tensor that needs a gradient is one collective in the backward pass.
            needed = paddle.is_grad_enabled() and (tokens.stop_gradient, weights.stop_gradient)
            mask = None if token_mask is None else token_mask.reshape([-1, 1])
            checksums.update(
                {
                    "the shape or dtype of x": checksum_of_text(list(x.shape), str(x.dtype)),
                    "token_mask": checksum(mask),
                    "expert_ids": checksum(expert_ids, mask),
                    "router.weight": checksum(self.router.weight),
                    "router.correction_bias": checksum(self.router.correction_bias),
                    "router.expert_scale": checksum(self.router.expert_scale),
                    "shared_up_gate_weight": checksum(self.shared_up_gate_weight),
                    "shared_down_weight": checksum(self.shared_down_weight),
                    "the values of x": checksum(tokens, mask),
                    "the chosen experts": checksum(chosen, mask),
                    "the gradients that they need": checksum_of_text(needed),
                }
            )
        self._ranks_agreed = True
        return routed

    def _reads_unused_rows(self) -> bool:
        """Unwritten rows may hold NaN, which a weight gradient or Paddle's check would meet."""
        return (
            paddle.is_grad_enabled()
            or (self.capacity is not None and self._gemm is _paddle_gemm)
            or paddle.get_flags("FLAGS_check_nan_inf")["FLAGS_check_nan_inf"]
        )

    def _experts(self, routed: _Routed) -> Tensor:
        """This rank's results, in the layout of the dispatch."""
        sent = routed.sent
        if self.fp8 is not None:
            usual_rows = max(math.ceil(math.prod(sent.slots.shape) / self._num_experts), 1)
            return self.fp8(sent, usual_rows, self._swiglu_options)
        hidden = swiglu(
            self._gemm(sent.x, self.up_gate_weight, sent.counts),
            counts=None if self.capacity is None else sent.counts,
            zero_padding=self._reads_unused_rows(),
            **self._swiglu_options,
        )
        return self._gemm(hidden, self.down_weight, sent.counts)

    def _routing(self, routed: _Routed) -> Routing:
        counts, dropped = routed.sent.counts, routed.sent.dropped
        if self._group is not None:
            zeros = paddle.zeros_like(counts)
            own = [counts if r == self._group.rank else zeros for r in range(self._group.nranks)]
            totals = sum_over(self._group, paddle.concat([*own, dropped]))
            counts, dropped = totals[:-1].clone(), totals[-1:].clone()
        return Routing(routed.logits, routed.expert_ids, routed.weights, counts, dropped)
