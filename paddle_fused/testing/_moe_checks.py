"""Checks of the MoE ops."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import paddle

from ..moe import ROUTE_OPTIONS
from . import moe
from ._base import Checks
from ._calls import OURS, on_device, on_used_memory
from ._compare import FP8, as_array, assert_equal, on_probe, require
from ._moe_asserts import (
    assert_combine_gradients,
    assert_combined,
    assert_dispatch_gradient,
    assert_dispatched,
    assert_replicated,
    assert_route_gradient,
    assert_routed,
    assert_scale_gradient,
    assert_sorted,
)
from ._route_probes import telling_tokens
from .formats import decode_fp8, quantize
from .moe import Integers
from .tensors import round_to, to_numpy, to_tensor

_CANDIDATES = 256  # tokens, among which the probes of `route` are found
_ONLY_OF_THE_OP = ("zero_padding", "return_row_experts", "return_ends")


class MoEChecks(Checks):
    def check_route(
        self, shape: Sequence[int], top_k: int, *, dtype: str = "float32", **options: Any
    ) -> None:
        """`shape` is `[T, E]`. Scores that float32 cannot tell apart may come in either order."""
        random = self._random()
        logits = round_to(random.standard_normal(shape), dtype)
        leaf = to_tensor(logits, dtype, stop_gradient=not self.gradients)
        given = on_device(options)
        if (scale := given.get("expert_scale")) is not None:
            scale.stop_gradient = not self.gradients
        weights, chosen = self._ops.route(leaf, top_k, **given)
        assert_routed(weights, chosen, logits, top_k, least_firm_share=0, **options)

        # Small logits let a small bias decide.
        spreads = np.geomspace(2, 1e-3, _CANDIDATES)[:, None]
        candidates = round_to(spreads * random.standard_normal((_CANDIDATES, shape[-1])), dtype)
        for name, token in telling_tokens(candidates, top_k, options):
            with on_probe(name):
                rows = np.broadcast_to(candidates[token], shape)
                routed = self._ops.route(to_tensor(rows, dtype), top_k, **on_device(options))
                assert_routed(routed[0], routed[1], rows, top_k, least_firm_share=0, **options)
        if not self.gradients:
            return

        d_weights = round_to(random.uniform(-1, 1, chosen.shape), "float32")
        leaves = [leaf] if scale is None else [leaf, scale]
        grads = paddle.grad(weights, leaves, to_tensor(d_weights))
        options["expert_ids"] = to_numpy(chosen)
        assert_route_gradient(grads[0], logits, d_weights, dtype, **options)
        if scale is not None:
            assert_scale_gradient(grads[1], logits, d_weights, **options)

    def check_route_and_dispatch(
        self,
        shape: Sequence[int],
        num_logits: int,
        top_k: int,
        *,
        dtype: str = "bfloat16",
        format: str | None = None,
        **options: Any,
    ) -> None:
        """`shape` is `[T, H]`, and a token has `num_logits`. The routing must be that of the
        reference, and the rest must follow from it exactly."""
        random, layout = self._random(), options.get("scale_layout")
        logits = round_to(random.standard_normal((shape[0], num_logits)), "float32")
        sizes = np.exp2(random.integers(-6, 6, (shape[0], shape[1] // 16 + 1))).repeat(16, 1)
        values = round_to(random.uniform(-1, 1, shape) * sizes[:, : shape[1]], dtype)
        inputs = to_tensor(values, dtype), to_tensor(logits), top_k
        options.setdefault("zero_padding", False)
        given = {"format": format, **on_device(options)}

        def call() -> list[Any]:
            weights, ids, sent = self._ops.route_and_dispatch(*inputs, **given)
            return [weights, ids, *(getattr(sent, name) for name in moe.Dispatched._fields)]

        weights, ids, *fields = on_used_memory(call)
        routing = {name: options.pop(name) for name in options.keys() & ROUTE_OPTIONS}
        assert_routed(weights, ids, logits, top_k, least_firm_share=0, **routing)

        rows, scale = values, options.pop("global_scale", None)
        if format is not None:
            by_column = "column_major" if layout == "column_major" else "row_major"
            rows, options["x_scale"] = quantize(
                values, format, scale_layout=by_column, global_scale=scale
            )
        options.setdefault("num_experts", num_logits // routing.get("num_routers", 1))
        _assert_sent(moe.Dispatched(*fields), rows, to_numpy(ids), options)

    def check_dispatch(
        self,
        shape: Sequence[int],
        top_k: int,
        num_experts: int,
        capacity: int | None = None,
        *,
        dtype: str = "bfloat16",
        **options: Any,
    ) -> None:
        """`shape` is `[T, H]`. The dtype "float8_e4m3fn" moves scales too."""
        random, layout = self._random(), options.get("scale_layout")
        ids = _skewed_ids(random, shape[0], top_k, num_experts) + options.get("first_expert", 0)
        x = _rows(random, shape, dtype, self.gradients)
        if capacity is not None:
            options["capacity"] = capacity
        if dtype == FP8 and "x_scale" not in options:
            scales = random.integers(1, 255, (shape[0], -(-shape[1] // 128)), np.uint8)
            options["x_scale"] = scales if layout == "swizzled" else scales / 256

        call = functools.partial(
            self._ops.dispatch, x, on_device(ids), num_experts, **on_device(options)
        )
        sent = on_used_memory(call) if options.get("zero_padding") else call()
        expected = _assert_sent(sent, to_numpy(x), ids, {"num_experts": num_experts, **options})
        if self.gradients and "x_scale" not in options:
            d_rows = round_to(random.uniform(-1, 1, expected.x.shape), dtype)
            (grad,) = paddle.grad(sent.x, [x], to_tensor(d_rows, dtype))
            assert_dispatch_gradient(grad, d_rows, expected.slots, dtype)

    def check_sort_by_expert(
        self,
        shape: Sequence[int],
        num_experts: int,
        align: int = 1,
        *,
        first_expert: int = 0,
        return_slots: bool = False,
    ) -> None:
        """`shape` is `[T, K]`."""
        ids = _skewed_ids(self._random(), shape[0], shape[1], num_experts) + first_expert
        asked = {"return_slots": True} if return_slots else {}
        rows = self._ops.sort_by_expert(
            on_device(ids), num_experts, align, first_expert=first_expert, **asked
        )
        if return_slots:
            is_local = (first_expert <= ids) & (ids < first_expert + num_experts)
            slots = np.where(is_local, np.arange(ids.size).reshape(ids.shape), -1)
            require(len(rows) > 3, "sort_by_expert returns the slots")
            assert_equal(rows.slots, slots, "the slots of sort_by_expert")
        assert_sorted(rows, moe.sort_by_expert(ids, num_experts, align, first_expert=first_expert))

    def check_choose_replicas(
        self, shape: Sequence[int], num_experts: int, num_physical: int, *, offset: Any = 0
    ) -> None:
        """`shape` is `[T, K]`. The most popular experts get the spare copies."""
        random = self._random()
        ids = _skewed_ids(random, shape[0], shape[1], num_experts)
        spare = (num_experts * random.random(num_physical - num_experts) ** 3).astype(np.int64)
        owners = random.permutation(np.append(np.arange(num_experts), spare))
        lengths = np.bincount(owners)
        replicas = np.full((num_experts, lengths.max()), -1)
        replicas[np.arange(lengths.max()) < lengths[:, None]] = np.argsort(owners)

        def choose(ids: Integers, offset: Any) -> Any:
            tables = on_device((ids, replicas))
            return self._ops.choose_replicas(*tables, num_physical, offset=on_device(offset))

        chosen = choose(ids, offset)
        assert_replicated(chosen, ids, replicas, num_physical)

        share = (to_numpy(chosen.loads) / lengths)[owners]
        uneven = abs(to_numpy(chosen.counts) - share)
        require(uneven <= 6 * np.sqrt(share) + 6, "the replicas of an expert share its load")

        if np.any(offset):
            popular = np.full((64, 1), lengths.argmax())
            shifted = to_numpy(choose(popular, offset).ids)[1:]
            assert_equal(choose(popular[1:], offset + 1).ids, shifted, "the ids at the next offset")

    def check_combine(
        self,
        shape: Sequence[int],
        top_k: int,
        *,
        dtype: str = "bfloat16",
        addends: int = 0,
        **options: Any,
    ) -> None:
        """`shape` is `[T, H]`, that of the result. `addends` counts the tensors of `add`. Without
        any, the dtype may be "float8_e4m3fn"."""
        random, (tokens, width) = self._random(), shape
        slots = random.permutation(tokens * top_k).reshape(tokens, top_k)
        slots[random.random(slots.shape) < 0.1] = -1
        slots[1:-1][:1] = -1  # a token of padding
        slots.flat[-1:] = slots.flat[:-1].max(initial=0)  # a row named twice sums its gradients
        weights = round_to(random.random(slots.shape) / top_k, "float32")
        x = _rows(random, [slots.size, width], dtype, self.gradients)
        leaf = to_tensor(weights, stop_gradient=x.stop_gradient)
        table = to_tensor(slots, "int32")
        add = [_rows(random, shape, dtype, self.gradients) for _ in range(addends)]
        if add:
            options["add"] = add if addends > 1 else add[0]
        out = on_used_memory(lambda: self._ops.combine(x, table, leaf, **options))

        result, rows = out, to_numpy(x)
        if dtype == FP8:
            result, rows = decode_fp8(to_numpy(out)), decode_fp8(rows)
        if not (add or options.get("zero_padding", True)):
            result = np.where((slots >= 0).any(axis=1, keepdims=True), as_array(result), 0)
        assert_combined(result, rows, slots, weights, dtype, add=[*map(to_numpy, add)])
        if dtype == FP8 or not self.gradients:
            return

        d_out = round_to(random.uniform(-1, 1, shape), dtype)
        gradients = paddle.grad(out, [x, leaf, *add], to_tensor(d_out, dtype))
        assert_combine_gradients(gradients, rows, slots, weights, d_out, dtype)
        for gradient in gradients[2:]:
            assert_equal(gradient, d_out, "the gradient of combine for add")


def _assert_sent(sent: Any, rows: Any, ids: Integers, options: dict[str, Any]) -> moe.Dispatched:
    """`options` are those of `dispatch`. Returns the reference's result."""
    placement = {name: options[name] for name in options if name not in _ONLY_OF_THE_OP}
    expected = moe.dispatch(rows, ids, **placement)
    assert_dispatched(
        sent, expected, bool(options.get("zero_padding")), options.get("scale_layout")
    )
    for name in "row_experts", "ends":
        if options.get(f"return_{name}"):
            what = f"the {name.replace('_', ' ')} of dispatch"
            assert_equal(getattr(sent, name), getattr(expected, name), what)
    return expected


def _rows(
    random: np.random.Generator, shape: Sequence[int], dtype: str, gradients: bool
) -> paddle.Tensor:
    values = random.uniform(-1, 1, shape)
    if dtype == FP8:  # Paddle cannot make these from NumPy without a kernel
        return OURS.quantize(to_tensor(values), "fp8_block")[0]
    return to_tensor(values, dtype, stop_gradient=not gradients)


def _skewed_ids(random: np.random.Generator, tokens: int, top_k: int, experts: int) -> Integers:
    """Low ids are the most popular, and a few lie just outside either end."""
    return ((experts + 2) * random.random((tokens, top_k)) ** 1.5).astype(np.int64) - 1
