"""Calls an op in whichever mode Paddle is in, and hides how Paddle's versions differ."""

from __future__ import annotations

import functools
import inspect
import numbers
import re
import weakref
from collections.abc import Callable, Container, Iterable, Sequence
from contextvars import ContextVar
from typing import Any, TypeVar

import paddle

from ._graphs import add_to_graph
from ._library import IS_PADDLE_2, OPS, Op, eager_name, library

Function = TypeVar("Function", bound=Callable[..., Any])


_GRAPH_TYPES = (paddle.pir.Value, paddle.static.Variable)
_TENSOR_TYPES = (paddle.Tensor, *_GRAPH_TYPES)
_PADDLES_WRAPPING = re.compile(r"^\(\w+\) | \(at \S+\)\s*$")
_call_directly = library.call
in_dynamic_mode = paddle.in_dynamic_mode


def copy_view(view: paddle.Tensor) -> paddle.Tensor:
    return view.detach().contiguous()  # Paddle 2's `contiguous` changes its own tensor


library.connect(_GRAPH_TYPES, paddle.is_grad_enabled, copy_view)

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
    files = {
        __file__,
        add_to_graph.__code__.co_filename,
        *(function.__code__.co_filename for function in functions),
    }
    paddle.base.core.eval_frame_skip_file_prefix(tuple(files))


def is_tensor(value: object) -> bool:
    if type(value) is paddle.Tensor:
        return True
    return not isinstance(value, (int, float)) and isinstance(value, _TENSOR_TYPES)


def may_need_gradient(*values: Any) -> bool:
    """Any graph may be trained later."""
    if not in_dynamic_mode():
        return True
    return paddle.is_grad_enabled() and any(is_tensor(x) and not x.stop_gradient for x in values)


@functools.lru_cache(maxsize=None, typed=True)  # to name a dtype takes microseconds
def _name_of(dtype: Any) -> str:
    name = str(dtype).rpartition(".")[2].lower()
    return re.sub("^fp", "float", re.sub("^bf16", "bfloat16", name))


def dtype_name(value: Any) -> str | None:
    """Such as "bfloat16", in any mode and version of Paddle. None for what is not a tensor."""
    return _name_of(value.dtype) if is_tensor(value) else None


@opaque
def run(
    op: str, arguments: dict[str, Any], may_be_0d: Container[str] = ()
) -> Sequence[paddle.Tensor]:
    """Runs an op, which refuses any argument that it does not read.

    Outputs that the call does not use may be left out, or be empty. A function that runs another's
    op passes its own name as the argument `caller`. `may_be_0d` names the options that the op also
    takes as tensors with no axes.
    """
    if in_dynamic_mode():
        outputs = _call_directly(op, arguments)
        if outputs is not None:
            return outputs

    declared = OPS[op]
    function = arguments.get("caller", declared.function)
    if in_dynamic_mode() and declared.updates_input:
        return _update_tracked(function, op, arguments)

    inputs, option_tensors, options = library.pack(op, arguments)
    inputs.append(option_tensors or None)
    if in_dynamic_mode():
        outputs = _run_with_autograd(op, inputs, options)
    else:
        _check_graph_tensors(function, declared, arguments, may_be_0d)
        outputs = add_to_graph(declared, inputs, options)

    # Otherwise a graph that trains would look for their gradients, and fail. An updated input keeps
    # its own, which the op then refuses.
    differentiable = OPS[f"{op}_grad"].inputs if declared.has_gradient else []
    for name, output in list(zip(declared.outputs, outputs))[declared.updates_input :]:
        if f"{name}@GRAD" not in differentiable:
            output.stop_gradient = True
    return outputs


@opaque
def run_padded(
    op: str, arguments: dict[str, Any], may_be_0d: Container[str] = ()
) -> Sequence[paddle.Tensor]:
    """`run`, where `zero_padding=None` means whenever a gradient may follow. Unwritten rows can
    hold NaN, which a GEMM's backward pass would spread. Any graph may be trained later."""
    if arguments["zero_padding"] is None:
        arguments["zero_padding"] = not in_dynamic_mode() or paddle.is_grad_enabled()
    return run(op, arguments, may_be_0d)


def _update_tracked(function: str, op: str, arguments: dict[str, Any]) -> Sequence[paddle.Tensor]:
    """Servers often run without `no_grad`, so only a backward pass is refused."""
    name = OPS[op].inputs[0]
    # A backward pass through a tensor that shares the memory would miss the hook below.
    if (is_leaf := arguments[name].is_leaf) or library.shares_memory(arguments[name]):
        raise ValueError(
            f"{function}: {name} is a {'leaf' if is_leaf else 'view'} that needs a gradient, so it "
            "cannot be updated in place; call this under paddle.no_grad()"
        )

    def refuse(gradient: paddle.Tensor) -> None:
        raise NotImplementedError(f"{function}: an update in place has no gradient")

    with paddle.no_grad():
        outputs = run(op, arguments)
    arguments[name].register_hook(refuse)
    return outputs


def saves_under_hooks() -> bool:
    """Paddle has no query for `saved_tensors_hooks`. But under them, a PyLayer's context repacks
    what it saves into a tuple, and an empty list shows that without calling them."""
    context = paddle.base.core.eager.PyLayer()
    context.container = []
    return isinstance(context.container, tuple)


def _run_with_autograd(op: str, inputs: list[Any], options: str) -> list[Any]:
    if IS_PADDLE_2 and saves_under_hooks():  # it would crash
        raise NotImplementedError(
            f"{OPS[op].function}: Paddle 2 cannot run a custom op under saved_tensors_hooks"
        )
    try:
        return list(
            paddle.base.core.eager._run_custom_op(eager_name(OPS[op].name), *inputs, options)
        )
    except (ValueError, TypeError) as error:
        raise type(error)(_PADDLES_WRAPPING.sub("", str(error))) from None


def _check_graph_tensors(
    function: str, declared: Op, arguments: dict[str, Any], may_be_0d: Container[str]
) -> None:
    for name, value in arguments.items():
        if not is_tensor(value):
            continue
        if hasattr(value, "is_dist") and value.is_dist():
            raise TypeError(f"{function}: {name} must be a dense tensor, and not a distributed one")
        # SOT passes a number that changes as a 0-D tensor, until that meets a TypeError.
        if value.ndim == 0 and name not in declared.inputs and name not in may_be_0d:
            raise TypeError(f"{function}: {name} cannot be a tensor of shape []")


@opaque
def is_seed(seed: Any) -> bool:
    """Whether it is a number other than -1, so that no row of a call is unseeded."""
    return isinstance(seed, numbers.Integral) and (int(seed) + 1) % 2**64 != 0


@opaque
def nonce(seed: Any = None) -> paddle.Tensor | None:
    """An input that stops a static graph from merging two random calls or folding one away."""
    if in_dynamic_mode() or is_seed(seed):
        return None
    return paddle.rand([1], "float32")


# Set while a swap stands in for an op that upstream puts into its own graphs, whatever the risk.
stands_in_for_upstream = ContextVar("stands_in_for_upstream", default=False)


def require_eager_mode(function: str, reason: str) -> None:
    if not in_dynamic_mode() and not stands_in_for_upstream.get():
        raise NotImplementedError(f"{function}: {reason}. Call it in eager mode.")


def require_strides(function: str) -> None:
    reason = "its scales are column-major, and a static graph does not keep strides"
    require_eager_mode(function, reason)
