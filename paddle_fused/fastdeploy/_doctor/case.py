"""What the doctor needs for one op: a call, and the part of its result that is defined."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import paddle
from numpy.typing import NDArray

from ..._paddle import dtype_name
from ...testing import to_numpy, to_tensor
from ...testing.quant import decode_fp8

Array = NDArray[Any]

# Relative and absolute. Upstream rounds some 16-bit sums at each step, and some exponentials are
# approximate, which can move an FP8 code by one.
_TOLERANCES = {
    "float32": (1e-4, 1e-6),
    "float16": (2**-9, 2**-9),
    "bfloat16": (2**-6, 2**-5),
    "float8_e4m3fn": (2**-3, 2**-9),
}


class Sizes(NamedTuple):
    tokens: int
    width: int
    experts: int
    top_k: int
    vocab: int


class Inputs:
    """Makes the same tensors each time, since many ops overwrite theirs."""

    def __init__(self, sizes: Sizes) -> None:
        self.tokens, self.width, self.experts, self.top_k, self.vocab = sizes
        self.random = np.random.default_rng(0)

    def normal(self, *shape: int, dtype: str = "float32") -> paddle.Tensor:
        return to_tensor(self.random.standard_normal(shape), dtype)

    def each(self, value: float) -> paddle.Tensor:
        """One for each token."""
        dtype = {bool: "bool", int: "int64", float: "float32"}[type(value)]
        return to_tensor(np.full((self.tokens, 1), value), dtype)

    def expert_ids(self) -> Array:
        return self.random.random((self.tokens, self.experts)).argsort()[:, : self.top_k]


class Call:
    def __init__(self, *arguments: Any, **named: Any) -> None:
        self.arguments, self.named = arguments, named

    def on(self, function: Callable[..., Any]) -> Any:
        return function(*self.arguments, **self.named)


class Part(NamedTuple):
    values: Array
    relative: float = 0.0
    absolute: float = 0.0
    dtype: str = ""

    def matches(self, other: Part) -> bool:
        return (self.values.shape, self.dtype) == (other.values.shape, other.dtype) and np.allclose(
            self.values, other.values, self.relative, self.absolute, equal_nan=True
        )


def part(tensor: paddle.Tensor, index: Any = ...) -> Part:
    values, dtype = to_numpy(tensor), dtype_name(tensor) or ""
    if values.dtype == np.uint8:  # Paddle 2 has no FP8 type
        values, dtype = decode_fp8(values), "float8_e4m3fn"
    relative, absolute = _TOLERANCES.get(dtype, (0, 0))
    return Part(values[index], relative, absolute, dtype)


def everything(result: Any, call: Call) -> Sequence[Part]:
    return [part(each) for each in (result if isinstance(result, (list, tuple)) else [result])]


def have_one_form(ours: Any, theirs: Any) -> bool:
    """Whether a caller can unpack both alike. An output of None is one that no caller reads."""
    are_lists = [isinstance(each, (list, tuple)) for each in (ours, theirs)]
    if not all(are_lists):
        return not any(are_lists) and dtype_name(ours) == dtype_name(theirs)
    pairs = [pair for pair in zip(ours, theirs) if pair[0] is not None and pair[1] is not None]
    return len(ours) == len(theirs) and all(have_one_form(*pair) for pair in pairs)


class Case(NamedTuple):
    build: Callable[[Inputs], Call]
    view: Callable[[Any, Call], Sequence[Part]] = everything
    sizes: Sizes | None = None  # for the comparison, where those of the timing do not suit it
    result_is_read: bool = True
