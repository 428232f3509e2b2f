"""Calls an op in whichever mode Paddle is in, and hides how Paddle's versions differ."""

from __future__ import annotations

import inspect
import math
import numbers
import operator
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import paddle
from paddle.base.layer_helper import LayerHelper

from ._library import library

Function = TypeVar("Function", bound=Callable[..., Any])

_PADDLE_2 = paddle.__version__.startswith("2.")
_TENSOR_TYPES = (paddle.Tensor, paddle.pir.Value, paddle.static.Variable)
_call_directly = library.call
in_dynamic_mode = paddle.in_dynamic_mode


def _int64(value: Any) -> int:
    if not -(2**63) <= operator.index(value) < 2**63:
        raise OverflowError
    return operator.index(value)


def wrap_int64(value: int) -> int:
    """Seeds may be any integer; attributes are signed and 64 bits wide."""
    return (operator.index(value) + 2**63) % 2**64 - 2**63


# Paddle's own dispatch wants exactly these types. They refuse what the direct entry refuses.
_ATTRIBUTE_TYPES: dict[str, Callable[[Any], Any]] = {
    "bool": bool,
    "int64_t": _int64,
    "float": lambda value: math.ldexp(value, 0),  # `float` would also parse a string
    "std::string": str.__str__,
    "std::vector<int64_t>": lambda values: [_int64(value) for value in values],
}

_opaque_functions: weakref.WeakSet[Any] = weakref.WeakSet()


def opaque(function: Function) -> Function:
    """Has `to_static` call a function as it is, without translating its Python."""
    _opaque_functions.add(function)
    unified = getattr(getattr(paddle.jit, "marker", None), "unified", None)
    return (unified or paddle.jit.not_to_static)(function)


def keep_untranslated(members: Iterable[object]) -> None:
    """Has `to_static` trace the functions among `members` as written, or else run them eagerly.

    None of them branches on a tensor. Paddle's translation of source loses keyword-only arguments,
    and its translation of bytecode (SOT) turns a named tuple into a plain one at a graph break.
    """
    functions = [member for member in members if inspect.isfunction(member)]
    for function in functions:
        if function not in _opaque_functions:  # this would replace their stronger mark
            paddle.jit.not_to_static(function)
    files = {__file__, *(function.__code__.co_filename for function in functions)}
    paddle.base.core.eval_frame_skip_file_prefix(tuple(files))


def is_tensor(value: object) -> bool:
    return not isinstance(value, (int, float)) and isinstance(value, _TENSOR_TYPES)


@opaque
def run(op: str, *arguments: Any) -> Sequence[paddle.Tensor]:
    """Runs the op `pf_<op>` on its inputs and then its attributes, and returns all its outputs.

    An input `x` that has an attribute `x_scalar` takes a tensor or a number, and that attribute is
    not passed. A `seed` or an `offset` counts modulo 2^64.
    """
    if in_dynamic_mode():
        outputs = _call_directly(op, arguments)
        if outputs is not None:
            return outputs
    return _run_through_paddle(op, arguments)


def _attribute(function: str, name: str, kind: str, value: Any) -> Any:
    try:
        return wrap_int64(value) if name in ("seed", "offset") else _ATTRIBUTE_TYPES[kind](value)
    except (TypeError, OverflowError) as error:
        refusal = ValueError if isinstance(error, OverflowError) else TypeError
        raise refusal(f"{function}: {name} cannot be {value!r}") from None


def inputs_and_attributes(op: str, arguments: Sequence[Any]) -> tuple[list[Any], dict[str, Any]]:
    """The arguments of `run` as the op declares them. `Signature` in module.cc does the same."""
    function, input_names, declarations, _, _ = library.ops[op]
    kinds = dict(declaration.split(": ") for declaration in declarations)

    inputs, scalars = [], {}
    for declared, value in zip(input_names, arguments):
        name = declared.removesuffix("@OPTIONAL")
        if f"{name}_scalar" in kinds:
            # SOT passes a number that changes as a 0-D tensor, until that meets a TypeError.
            if is_tensor(value) and value.ndim == 0:
                raise TypeError(f"{function}: {name} must have shape [N] or [N, 1], got []")
            # The op checks the attribute even beside a tensor, and 1 is always valid.
            value, scalars[f"{name}_scalar"] = (value, 1) if is_tensor(value) else (None, value)
        elif not is_tensor(value) and not (value is None and declared.endswith("@OPTIONAL")):
            got = type(value).__name__
            raise TypeError(f"{function}: {name} must be a paddle.Tensor, got {got}")
        inputs.append(value)

    attributes, rest = {}, iter(arguments[len(inputs) :])
    for name, kind in kinds.items():
        value = scalars[name] if name in scalars else next(rest)
        attributes[name] = _attribute(function, name.removesuffix("_scalar"), kind, value)
    return inputs, attributes


def _run_through_paddle(op: str, arguments: tuple[Any, ...]) -> Sequence[paddle.Tensor]:
    function, input_names, _, output_names, updates_input = library.ops[op]
    inputs, attributes = inputs_and_attributes(op, arguments)

    name = f"static_op_pf_{op}"
    if in_dynamic_mode():
        # Paddle would update a contiguous copy and silently leave the view as it was.
        if updates_input and not inputs[0].is_contiguous():
            raise ValueError(
                f"{function}: {input_names[0]} is updated in place, so it must be contiguous"
            )
        return paddle.base.core.eager._run_custom_op(name, *inputs, *attributes.values())

    if not _PADDLE_2 and paddle.framework.in_pir_mode():
        outputs = paddle._C_ops._run_custom_op(name, *inputs, *attributes.values())
    else:
        helper = LayerHelper(name)
        outputs = [helper.create_variable(dtype="float32") for _ in output_names]  # the op retypes
        if updates_input:
            outputs[0] = inputs[0]
        given = {name: tensor for name, tensor in zip(input_names, inputs) if tensor is not None}
        helper.append_op(
            type=name, inputs=given, outputs=dict(zip(output_names, outputs)), attrs=attributes
        )

    # Otherwise a graph that trains would look for this op's gradient, and fail.
    if f"{op}_grad" not in library.ops:
        for output in outputs:
            output.stop_gradient = True
    return outputs


@opaque
def nonce(seed: Any = -1) -> paddle.Tensor | None:
    """An input that stops a static graph from merging two random calls or folding one away.

    A call needs none if its seed is a number other than -1.
    """
    if in_dynamic_mode() or (isinstance(seed, numbers.Integral) and wrap_int64(int(seed)) != -1):
        return None
    return paddle.rand([1], "float32")


def require_strides(function: str) -> None:
    if not in_dynamic_mode():
        raise NotImplementedError(
            f"{function}: its scales are column-major, and a static graph does not keep strides. "
            "Call it in eager mode."
        )
