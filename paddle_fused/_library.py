"""Finds the compiled library, checks that it suits the running Paddle, and loads it and its ops."""

from __future__ import annotations

import functools
import importlib
import importlib.util
import re
import threading
from pathlib import Path
from typing import Any, NamedTuple

import paddle
from paddle.base.framework import OpProtoHolder, get_all_op_protos

IS_PADDLE_2 = paddle.__version__.startswith("2.")

_REBUILD = (
    "run `pip install --force-reinstall --no-deps --no-cache-dir .` in the paddle_fused checkout"
)


def _running_paddle() -> str:
    kind = "cuda" if paddle.is_compiled_with_cuda() else "cpu"
    backend = "rocm" if paddle.is_compiled_with_rocm() else kind
    return f"{paddle.__version__}+{backend}.{paddle.version.commit[:12]}"


def _tell_paddles_python() -> None:
    """Or the next library to load would take our ops for its own."""
    known = OpProtoHolder.instance().op_proto_map
    known.update((op.type, op) for op in get_all_op_protos() if "_op_pf_" in op.type)


def _load() -> Any:
    spec = importlib.util.find_spec(f"{__package__}._C")
    if spec is None or spec.origin is None:
        raise ImportError(
            f"paddle_fused in {Path(__file__).parent} is not built for this Python: {_REBUILD}"
        )

    # Read as bytes first: loading a library built for another Paddle can crash the process.
    stamp = re.search(
        rb"paddle_fused was built for Paddle ([!-~]+)", Path(spec.origin).read_bytes()
    )
    built_for = stamp[1].decode() if stamp else "unknown"
    if built_for != _running_paddle():
        raise ImportError(
            f"paddle_fused was built for Paddle {built_for}, "
            f"but this is Paddle {_running_paddle()}. To rebuild it, {_REBUILD}"
        )

    module = importlib.import_module(spec.name)
    _tell_paddles_python()
    return module


library = _load()


class Op(NamedTuple):
    """What an op's PD_BUILD_STATIC_OP chain declares."""

    name: str  # as it is registered
    function: str
    inputs: list[str]
    attributes: list[str]
    outputs: list[str]
    updates_input: bool
    has_gradient: bool
    is_adapter: bool


REGISTERED_OPS = [Op(name, **fields) for name, fields in library.ops.items()]

# Today's. One has "_v2" in its registered name if a released op has taken the plain one.
OPS = {op.name.replace("_v2", ""): op for op in REGISTERED_OPS if not op.is_adapter}


_declaring = threading.Lock()


@functools.cache
def eager_name(op: str) -> str:
    """Puts the op of this registered name into Paddle's eager table, and gives its name there.

    Every eager call of any library's custom op copies that table, so only autograd asks for this.
    """
    with _declaring:
        name = library.declare_for_autograd(op)
        paddle.base.core.load_op_meta_info_and_register_op(library.__file__)
        _tell_paddles_python()
    return name
