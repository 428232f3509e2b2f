"""What the doctor needs for one op: a call, and the part of its result that is defined."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import paddle
from numpy.typing import NDArray

from ..._paddle import dtype_name
from ...testing import to_numpy, to_tensor
from ...testing.formats import decode_fp8
from ..releases import Release

Array = NDArray[Any]

PADDED = "a padded buffer"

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


class Call:
    def __init__(self, *arguments: Any, **named: Any) -> None:
        self.arguments, self.named = arguments, named
        self.kept: dict[str, Any] = {}  # arguments by name, where their order differs by release

    def on(self, function: Callable[..., Any]) -> Any:
        return function(*self.arguments, **self.named)

    def options(self) -> list[str]:
        return [each for each in self.arguments if isinstance(each, str)]


class Inputs:
    """Makes the same tensors each time, since many ops overwrite theirs."""

    def __init__(self, sizes: Sizes, release: Release, parameters: Sequence[str] = ()) -> None:
        self.sizes, self.release, self.parameters = sizes, release, parameters
        self.tokens, self.width, self.experts, self.top_k, self.vocab = sizes
        self.random = np.random.default_rng(0)

    def afresh(self, sizes: Sizes | None = None) -> Inputs:
        return Inputs(sizes or self.sizes, self.release, self.parameters)

    def normal(self, *shape: int, dtype: str = "float32") -> paddle.Tensor:
        return to_tensor(self.random.standard_normal(shape), dtype)

    def each(self, value: float, count: int = 0) -> paddle.Tensor:
        """A column, by default with a row for each token."""
        dtype = {bool: "bool", int: "int64", float: "float32"}[type(value)]
        return to_tensor(np.full((count or self.tokens, 1), value), dtype)

    def declared_call(self, *arguments: Any) -> Call:
        """Without the last arguments, if only later releases take them."""
        return Call(*arguments[: len(self.parameters)])


class Part(NamedTuple):
    values: Array
    relative: float = 0.0
    absolute: float = 0.0
    dtype: str = ""

    def is_near(self, values: Array) -> bool:
        return self.values.shape == values.shape and np.allclose(
            self.values, values, self.relative, self.absolute, equal_nan=True
        )

    def matches(self, other: Part) -> bool:
        return self.dtype == other.dtype and self.is_near(other.values)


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


View = Callable[[Any, Call], Sequence[Part]]


class Fault(NamedTuple):
    """One that upstream is known to have, in some release."""

    description: str  # follows the word "theirs"
    reference: Callable[[Call], Sequence[Array]]  # in float64, a value for each part of the view


class Case(NamedTuple):
    build: Callable[[Inputs], Call]
    view: View = everything
    title: str = ""  # the op's usual call has none
    sizes: Sizes | None = None  # for the comparison, where those of the timing do not suit it
    fault: Fault | None = None
    applies: Callable[[Inputs], bool] = lambda inputs: True
    result_is_read: bool = True
