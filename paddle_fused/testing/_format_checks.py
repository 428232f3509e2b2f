"""Checks of `quantize` and `swiglu_quantize`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import paddle
from numpy.typing import ArrayLike

from . import activation, formats
from ._activation_asserts import assert_activation
from ._activation_checks import gate_inputs
from ._base import Checks
from ._calls import on_device, on_used_memory
from ._compare import assert_equal, assert_shape, require
from .activation import Floats
from .tensors import round_to, to_numpy, to_tensor

_QUANTIZER_OPTIONS = ("scale_layout", "global_scale", "zero_padding", "offsets")


class FormatChecks(Checks):
    def check_quantize(
        self,
        shape: Sequence[int],
        format: str,
        counts: ArrayLike | None = None,
        *,
        dtype: str = "bfloat16",
        **options: Any,
    ) -> None:
        """Bytes, scales and the padding of the scales must be exact.

        For "nvfp4", `global_scale` defaults to the usual `448 * 6 / max|x|`.
        """
        random = self._random()
        sizes = np.exp2(random.uniform(-10, 8, (*shape[:-1], shape[-1] // 16 + 1)))
        sizes = np.repeat(sizes, 16, -1)[..., : shape[-1]]  # so that a misplaced scale shows
        values = round_to(random.uniform(-1, 1, shape) * sizes, dtype)
        x = to_tensor(_poisoned(values, counts, options.get("offsets")), dtype)
        _check_quantizer(functools.partial(self._ops.quantize, x), values, format, counts, options)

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
        values = gate_inputs(self._random(), shape, dtype, options)
        hidden = to_numpy(self._ops.swiglu(to_tensor(values, dtype), **options))
        assert_activation(hidden, activation.swiglu(values, **options), dtype, "swiglu")

        x = to_tensor(_poisoned(values, counts, quantizer.get("offsets")), dtype)
        op = functools.partial(self._ops.swiglu_quantize, x, **options)
        _check_quantizer(op, hidden, format, counts, quantizer)


def _check_quantizer(
    op: Callable[..., Any],
    values: Floats,
    format: str,
    counts: ArrayLike | None,
    options: dict[str, Any],
) -> None:
    """`op` takes the format and the options, and must quantise `values`."""
    if counts is not None:
        options["counts"] = counts
    if options.get("offsets") is not None:
        options["offsets"] = np.asarray(options["offsets"], np.int32)
    if format == "nvfp4":
        options.setdefault("global_scale", 448 * 6 / float(abs(values).max(initial=1)))
    call = functools.partial(op, format, **on_device(options))
    outputs = on_used_memory(call) if options.get("zero_padding") else call()
    assert_quantized_as(outputs, values, format, **options)


def _poisoned(values: Floats, counts: ArrayLike | None, offsets: ArrayLike | None) -> Floats:
    if counts is None:
        return values
    return np.where(
        activation.live_rows(counts, values.shape[-2], offsets)[..., None], values, np.nan
    )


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
            unwritten = ~activation.live_rows(counts, values.shape[-2], options.get("offsets"))[
                ..., None
            ]
            if part == "scales" and layout == "swizzled":
                unwritten = formats.swizzle(unwritten.repeat(wanted.shape[-1], -1))
            actual = np.where(unwritten, wanted, actual)
        assert_equal(actual, wanted, what)

    if layout == "column_major" and expected[1].size:
        column = -(-expected[1].shape[-2] // 4) * 4
        require(list(outputs[1].strides[-2:]) == [1, column], "the scales are column-major")
    elif min(expected[1].shape) > 1:
        require(outputs[1].strides[-1] == 1, "the scales are contiguous")
