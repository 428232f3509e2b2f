"""Checks of `quantize` and `swiglu_quantize`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import paddle
from numpy.typing import ArrayLike

import paddle_fused

from . import activation, formats
from ._activation_asserts import assert_activation
from ._calls import on_device
from ._compare import assert_equal, assert_shape, require
from ._seeded import Seeded
from .activation import Floats
from .tensors import round_to, to_numpy, to_tensor

_QUANTIZER_OPTIONS = ("scale_layout", "global_scale", "zero_padding")


class FormatChecks(Seeded):
    def check_quantize(
        self,
        shape: Sequence[int],
        format: str,
        counts: ArrayLike | None = None,
        *,
        dtype: str = "bfloat16",
        **options: Any,
    ) -> None:
        """Bytes, scales and the padding of the scales must be exact."""
        random = self._random()
        sizes = np.exp2(random.uniform(-10, 8, (*shape[:-1], shape[-1] // 16 + 1)))
        sizes = np.repeat(sizes, 16, -1)[..., : shape[-1]]  # so that a misplaced scale shows
        values = _poisoned(round_to(random.uniform(-1, 1, shape) * sizes, dtype), counts)
        options["counts"] = counts
        outputs = paddle_fused.quantize(to_tensor(values, dtype), format, **on_device(options))
        assert_quantized_as(outputs, values, format, **options)

    def check_swiglu_quantize(
        self,
        shape: Sequence[int],
        format: str,
        counts: ArrayLike | None = None,
        *,
        dtype: str = "bfloat16",
        **options: Any,
    ) -> None:
        """The result must be the exact quantisation of that of `swiglu`, which is checked too."""
        quantizer = {name: options.pop(name) for name in _QUANTIZER_OPTIONS if name in options}
        values = round_to(self._random().uniform(-4, 4, shape), dtype)
        hidden = to_numpy(paddle_fused.swiglu(to_tensor(values, dtype), **options))
        assert_activation(hidden, activation.swiglu(values, **options), dtype, "swiglu")

        x, quantizer["counts"] = to_tensor(_poisoned(values, counts), dtype), counts
        outputs = paddle_fused.swiglu_quantize(x, format, **on_device(quantizer), **options)
        assert_quantized_as(outputs, hidden, format, **quantizer)


def _poisoned(values: Floats, counts: ArrayLike | None) -> Floats:
    if counts is None:
        return values
    return np.where(activation.live_rows(counts, values.shape[1])[..., None], values, np.nan)


def assert_quantized_as(
    outputs: Sequence[paddle.Tensor], values: Floats, format: str, **options: Any
) -> None:
    """Everything that the op must write has the reference's bits."""
    counts, layout = options.get("counts"), options.get("scale_layout")
    expected = formats.quantize(values, format, **options)
    for part, tensor, wanted in zip(("bytes", "scales"), outputs, expected):
        what, actual = f"the {part} of {format}", to_numpy(tensor)
        assert_shape(actual, wanted, what)
        if counts is not None and not options.get("zero_padding"):
            unwritten = ~activation.live_rows(counts, values.shape[1])[..., None]
            if part == "scales" and layout == "swizzled":
                unwritten = formats.swizzle(unwritten.repeat(wanted.shape[-1], -1))
            actual = np.where(unwritten, wanted, actual)
        assert_equal(actual, wanted, what)

    if layout == "column_major" and expected[1].size:
        column = -(-expected[1].shape[-2] // 4) * 4
        require(list(outputs[1].strides[-2:]) == [1, column], "the scales are column-major")
