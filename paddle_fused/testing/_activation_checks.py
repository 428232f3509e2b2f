"""Checks of the gated activations and dropout masks."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import paddle
from numpy.typing import ArrayLike

from . import activation, dropout
from ._activation_asserts import assert_activation, assert_gradient
from ._base import Checks
from ._calls import on_used_memory
from ._compare import assert_equal, assert_rounded, require
from ._differences import STEP, elementwise_gradients
from .activation import Floats
from .tensors import round_to, to_numpy, to_tensor

_BOUND = 4  # of most inputs
_LARGEST_LIMIT = 1e3  # that the inputs cross


def gate_inputs(
    random: np.random.Generator, shape: Sequence[int], dtype: str, options: dict[str, Any]
) -> Floats:
    """Some lie past the limit or the caps, or an op that ignores those would pass."""
    limit = max(options.get(name) or 0 for name in ("limit", "gate_cap", "up_cap"))
    values = random.uniform(-_BOUND, _BOUND, shape)
    if 0 < limit <= _LARGEST_LIMIT:
        values.flat[::3] *= limit / 2
        values.flat[:1] = 1.5 * limit
    return round_to(values, dtype)


class _Rows:
    """Moves the live rows of a masked tensor, so that a large capacity costs little time here."""

    def __init__(
        self, shape: Sequence[int], counts: ArrayLike | None, offsets: ArrayLike | None
    ) -> None:
        self.counts = None if counts is None else to_tensor(counts, "int32")
        self.live = None if counts is None else activation.live_rows(counts, shape[-2], offsets)
        self.shape = list(shape) if self.live is None else [self.live.sum(), shape[-1]]

    def tensor(self, values: Floats, dtype: str) -> paddle.Tensor:
        """The other rows hold NaN, which no op may let through."""
        if self.live is None:
            return to_tensor(values, dtype)
        nan = to_tensor([np.nan], dtype).numpy()
        stored = np.full((*self.live.shape, values.shape[-1]), nan)
        stored[self.live] = to_tensor(values, dtype).numpy()
        return paddle.to_tensor(stored)

    def read(self, what: str, tensor: paddle.Tensor, zero_padding: bool) -> Floats:
        if self.live is None:
            return to_numpy(tensor)
        stored = tensor.numpy()
        if zero_padding:
            require(self.live | ~stored.any(axis=-1), f"{what} is zero past the counts")
        return to_numpy(paddle.to_tensor(stored[self.live]))


class ActivationChecks(Checks):
    def check_swiglu(
        self, shape: Sequence[int], *, dtype: str = "bfloat16", pair: bool = False, **options: Any
    ) -> None:
        """`shape` is that of x, and with `pair` that of y too."""
        self._check_gated("swiglu", shape, dtype, pair, **options)

    def check_geglu(
        self, shape: Sequence[int], *, dtype: str = "bfloat16", pair: bool = False, **options: Any
    ) -> None:
        """`shape` is that of x, and with `pair` that of y too."""
        self._check_gated("geglu", shape, dtype, pair, **options)

    def check_glu(self, shape: Sequence[int], *, dtype: str = "bfloat16", **options: Any) -> None:
        self._check_gated("glu", shape, dtype, False, **options)

    def check_group_swiglu_with_masked(
        self,
        shape: Sequence[int],
        counts: ArrayLike | None = None,
        *,
        dtype: str = "bfloat16",
        **options: Any,
    ) -> None:
        """`shape` is `[E, M, 2H]`. By default the first expert is full and others have few rows."""
        if counts is None:
            few = self._random().integers(0, min(shape[1], 8) + 1, shape[0])
            counts = np.where(np.arange(shape[0]) == 0, shape[1], few)
        self._check_gated("group_swiglu_with_masked", shape, dtype, False, counts, **options)

    def _check_gated(
        self,
        name: str,
        shape: Sequence[int],
        dtype: str,
        pair: bool,
        counts: ArrayLike | None = None,
        offsets: ArrayLike | None = None,
        **options: Any,
    ) -> None:
        random, rows = self._random(), _Rows(shape, counts, offsets)
        limit, zero_padding = options.get("limit"), bool(options.get("zero_padding"))
        axis = options.get("axis", -1) if counts is None else -1
        half = list(rows.shape)
        half[axis] //= 1 if pair else 2

        def operand() -> Floats:
            values = gate_inputs(random, half, dtype, options)
            gated = activation.swiglu(values, 1, beta=options.get("beta", 1))
            on_kink = (abs(np.stack([abs(values), gated]) - (limit or np.inf)) < 2 * STEP).any(
                axis=0
            )
            return np.where(on_kink, 0, values)

        def join(g: Floats, u: Floats) -> list[Floats]:
            if options.get("interleaved"):
                return [np.stack([g, u], -1).reshape(rows.shape)]
            return [g, u] if pair else [np.concatenate([g, u], axis)]

        def reference(g: Floats, u: Floats) -> Floats:
            if name == "glu":
                return activation.glu(join(g, u)[0], axis)
            return (activation.geglu if name == "geglu" else activation.swiglu)(
                *join(g, u), **options
            )

        g, u = operand(), operand()
        inputs = [rows.tensor(values, dtype) for values in join(g, u)]
        for tensor in inputs:
            tensor.stop_gradient = not self.gradients
        keyword = "token_nums_per_expert" if name == "group_swiglu_with_masked" else "counts"
        masked = {} if counts is None else {keyword: rows.counts}
        if offsets is not None:
            masked["offsets"] = to_tensor(offsets, "int32")
        call = functools.partial(getattr(self._ops, name), *inputs, **masked, **options)
        out = on_used_memory(call) if zero_padding else call()
        assert_activation(rows.read(name, out, zero_padding), reference(g, u), dtype, name)
        if not self.gradients:
            return

        d_out = round_to(random.uniform(-1, 1, half), dtype)
        slopes = join(*elementwise_gradients(reference, [g, u], d_out))
        what, bound = f"the gradient of {name}", abs(u).max(initial=_BOUND)
        for grad, slope in zip(paddle.grad(out, inputs, rows.tensor(d_out, dtype)), slopes):
            assert_gradient(rows.read(what, grad, zero_padding=True), slope, dtype, bound, what)

    def check_apply_dropout_mask(
        self,
        shape: Sequence[int],
        keep_prob: float = 0.9,
        *,
        dtype: str = "bfloat16",
        **options: Any,
    ) -> None:
        random = self._random()
        entries = options.get("mask_offset", 0) + math.prod(options.get("full_shape") or shape)
        mask: Any = random.random(entries) < keep_prob
        if options.get("packed"):
            mask = np.packbits(mask, bitorder="little")
        values, d_out = round_to(random.uniform(-_BOUND, _BOUND, (2, *shape)), dtype)

        x = to_tensor(values, dtype, stop_gradient=not self.gradients)
        out = self._ops.apply_dropout_mask(x, to_tensor(mask, "uint8"), keep_prob, **options)
        expected = dropout.apply_dropout_mask(values, mask, keep_prob, **options)
        assert_rounded(out, expected, dtype, what="apply_dropout_mask")
        if not self.gradients:
            return
        (grad,) = paddle.grad(out, [x], to_tensor(d_out, dtype))
        expected = dropout.apply_dropout_mask(d_out, mask, keep_prob, **options)
        assert_rounded(grad, expected, dtype, what="the gradient of apply_dropout_mask")

    def check_make_dropout_mask(
        self,
        shape: Sequence[int],
        keep_prob: float = 0.9,
        *,
        seed: int | None = None,
        offset: int = 0,
    ) -> None:
        seed = self.seed if seed is None else seed
        mask = self._ops.make_dropout_mask(shape, keep_prob, seed=seed, offset=offset)
        expected = dropout.make_dropout_mask(shape, keep_prob, seed=seed, offset=offset)
        assert_equal(mask, expected, "make_dropout_mask")
