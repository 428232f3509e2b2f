"""FastDeploy's compiled op library, from its declarations and from functions in Python.

Each op is as strict about its arguments as the compiled one, and wraps its result alike.
"""

import functools
import inspect
import os
import sys
import types
from collections import Counter
from inspect import Parameter

from paddle.base.framework import OpProtoHolder
from paddle.base.proto import framework_pb2

CALLS = Counter()


def count(name):
    CALLS[name] += 1


def traced(function):
    """Marks an original that the swap replaces, so that a worker's log shows each of its calls."""

    @functools.wraps(function)
    def original(*arguments, **named):
        if os.environ.get("UPSTREAM_TRACE"):
            print(f"[upstream] {function.__name__}", file=sys.stderr, flush=True)
        return function(*arguments, **named)

    return original


def _signature(words, keywords=True):
    kind = Parameter.POSITIONAL_OR_KEYWORD if keywords else Parameter.POSITIONAL_ONLY
    return inspect.Signature(
        Parameter(word.rstrip("?"), kind, default=None if "?" in word else Parameter.empty)
        for word in words.split()
    )


def _runner(name, declaration, implementation):
    """Takes the op's arguments in order, and gives its outputs as a list."""
    words = declaration.get("bound", declaration.get("registered")).split()
    names = [word.rstrip("?") for word in words]
    wanted = inspect.signature(implementation).parameters if implementation else {}
    takes_all = any(each.kind is Parameter.VAR_KEYWORD for each in wanted.values())

    def run(signature, arguments, named):
        bound = signature.bind(*arguments, **named)
        bound.apply_defaults()
        if implementation is None:
            raise NotImplementedError(f"{name} has no form for the CPU")
        count(name)
        values = {key: x for key, x in zip(names, bound.args) if takes_all or key in wanted}
        result = implementation(**values)
        return list(result) if isinstance(result, (list, tuple)) else [result]

    return run


def _pybind_function(name, declaration, run):
    signature = _signature(declaration["bound"], declaration["keywords"])

    def function(*arguments, **named):
        outputs = run(signature, arguments, named)
        if declaration["returns"] == "nothing":
            return None
        return (
            outputs[: declaration.get("results")]
            if declaration["returns"] == "list"
            else outputs[0]
        )

    shown = (
        word if declaration["keywords"] else f"arg{at}"
        for at, word in enumerate(signature.parameters)
    )
    function.__name__ = name
    function.__doc__ = f"{name}({', '.join(f'{word}: object' for word in shown)}) -> object\n"
    return function


def _registered_function(name, declaration, run):
    proto = framework_pb2.OpProto(type=f"static_op_{name}")
    for word in declaration["registered"].split():
        proto.inputs.add(name=word)
    for at in range(declaration["outputs"]):
        proto.outputs.add(name=f"output_{at}")
    OpProtoHolder.instance().op_proto_map[proto.type] = proto

    def function(*arguments, **named):
        outputs = run(function.__signature__, arguments, named)[: declaration["outputs"]]
        return outputs[0] if len(outputs) == 1 else outputs

    function.__name__ = proto.type
    function.__signature__ = _signature(declaration["registered"].lower())
    return function


def make_library(declarations, implementations):
    """An implementation gets, by their declared names, those of the arguments that it names."""
    library = types.ModuleType("fastdeploy_ops")
    for name, declaration in declarations.items():
        run = _runner(name, declaration, implementations.get(name))
        if "bound" in declaration:
            setattr(library, name, _pybind_function(name, declaration, run))
        if "registered" in declaration:
            setattr(library, f"static_op_{name}", _registered_function(name, declaration, run))
    return library
