"""Adds an op to the static graph that is being built, in either of Paddle's two forms.

Saving drops an in-place op unless later uses of its input take its output. Paddle keeps a table of
such updates, for `x[i] = v`. Translated code consults it, and so do our own ops.
"""

from __future__ import annotations

from importlib import import_module
from importlib.util import find_spec
from typing import Any

import paddle
from paddle.base.dygraph.base import in_to_static_mode
from paddle.base.layer_helper import LayerHelper

from ._library import IS_PADDLE_2, Op


def _is_pir() -> bool:
    return not IS_PADDLE_2 and paddle.framework.in_pir_mode()


def _updates() -> Any:
    if not _is_pir():
        return paddle.jit.api.ProgramTranslator.get_instance()._inplace_map
    package = "pir_dy2static" if find_spec("paddle.jit.pir_dy2static") else "dy2static"  # it moved
    return import_module(f"paddle.jit.{package}.parameter_recorder")._global_inplace_map


def _key(value: Any) -> tuple[Any, Any]:
    return paddle.static.default_main_program(), value if _is_pir() else value.desc.id()


def _latest(value: Any) -> Any:
    is_of_graph = isinstance(value, (paddle.pir.Value, paddle.static.Variable))
    updated = _updates().get(*_key(value)) if is_of_graph else None
    return value if updated is None else updated


def _append(op: Op, name: str, inputs: list[Any], options: str) -> list[Any]:
    helper = LayerHelper(name)
    outputs = [helper.create_variable(dtype="float32") for _ in op.outputs]  # the op retypes them

    # Here an update keeps its variable. But saving takes one that is fed for never written.
    if op.updates_input and not (in_to_static_mode() and getattr(inputs[0], "is_data", False)):
        outputs[0] = inputs[0]
    helper.append_op(
        type=name,
        inputs={key: tensor for key, tensor in zip(op.inputs, inputs) if tensor is not None},
        outputs=dict(zip(op.outputs, outputs)),
        attrs={"options": options},
    )
    return outputs


def add_to_graph(op: Op, inputs: list[Any], options: str) -> list[Any]:
    name, inputs = f"static_op_pf_{op.name}", paddle.utils.map_structure(_latest, inputs)
    if _is_pir():
        outputs = list(paddle._C_ops._run_custom_op(name, *inputs, options))
    else:
        outputs = _append(op, name, inputs, options)
    if (
        op.updates_input
        and outputs[0] is not inputs[0]
        and not isinstance(inputs[0], paddle.Tensor)
    ):
        _updates().add(*_key(inputs[0]), outputs[0])
    return outputs
