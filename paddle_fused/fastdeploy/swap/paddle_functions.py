"""Our versions of Paddle's own functions, and which calls only Paddle can serve.

Shapes, dtypes and places are not tested here: our op refuses those, and the swap then calls
Paddle. What remains is what our op would accept, and treat differently.
"""

from __future__ import annotations

from typing import Any

import paddle
from paddle import Tensor
from paddle.base import core, framework

from ... import activation, sampling
from ..._paddle import in_dynamic_mode, is_tensor
from ..ops.sampling import beside

_FLAGS = core.globals()  # several times quicker than `paddle.get_flags`
_HAS_FAST_MATH_FLAG = "FLAGS_use_fast_math" in _FLAGS.keys()  # only GPU builds do
_NO_AMP = int(core.AmpLevel.O0)
_HALVES = paddle.float16, paddle.bfloat16
_DISTRIBUTED = "a tensor is distributed"
_NOT_PLAIN = "it is in a graph, or under AMP or the check for NaN"


def _is_plain_eager_mode() -> bool:
    """Paddle's ops cast under AMP and may check for NaN. While a graph is built, it is not known
    which inputs will be distributed, empty, or on which device."""
    return (
        in_dynamic_mode()
        and not _FLAGS["FLAGS_check_nan_inf"]
        and int(framework._dygraph_tracer()._amp_level) == _NO_AMP
    )


def _is_on_cpu(x: Any) -> bool:
    if not is_tensor(x):
        return False
    return x.place.is_cpu_place() if in_dynamic_mode() else paddle.get_device() == "cpu"


def swiglu(x: Tensor, y: Tensor | None = None, name: str | None = None) -> Tensor:
    return activation.swiglu(x, y, zero_padding=False)


def swiglu_needs_paddle(x: Tensor, y: Tensor | None = None, name: str | None = None) -> str | None:
    needs_gradient = False
    for tensor in x, y:
        if isinstance(tensor, Tensor):
            if tensor.is_dist():
                return _DISTRIBUTED
            needs_gradient |= not tensor.stop_gradient
    # Whether a gradient will be differentiated again is not known until the backward pass.
    if _is_plain_eager_mode() and not (needs_gradient and paddle.is_grad_enabled()):
        return None
    has_no_kernel = _is_on_cpu(x) and x.dtype in _HALVES
    return None if has_no_kernel else f"it needs a gradient, or {_NOT_PLAIN}"


def top_p_sampling(
    x: Tensor,
    ps: Tensor,
    threshold: Tensor | None = None,
    topp_seed: Tensor | None = None,
    *options: Any,
    **named: Any,
) -> tuple[Tensor, ...]:
    """`paddle_fused.top_p_sampling`, but it copies options from the host, as Paddle does."""
    try:
        return sampling.top_p_sampling(x, ps, threshold, topp_seed, *options, **named)
    except ValueError:  # asking each tensor for its place first would slow every call
        on_device: Any = beside(x, ps), beside(x, threshold), beside(x, topp_seed)
    return sampling.top_p_sampling(x, *on_device, *options, **named)


def top_p_sampling_needs_paddle(
    x: Tensor,
    ps: Tensor,
    threshold: Tensor | None = None,
    topp_seed: Tensor | None = None,
    *options: Any,
    **named: Any,
) -> str | None:
    for tensor in x, ps, threshold, topp_seed:
        if isinstance(tensor, Tensor) and tensor.is_dist():
            return _DISTRIBUTED
    return None if _is_plain_eager_mode() or _is_on_cpu(x) else _NOT_PLAIN  # it has no CPU kernel


def fused_op_needs_paddle(x: Any = None, *_: Any, **named: Any) -> str | None:
    """These have no gradient, and servers run them in graphs, so a graph is no reason."""
    if isinstance(x, Tensor) and x.is_dist():
        return _DISTRIBUTED
    if in_dynamic_mode() and not _is_plain_eager_mode():
        return "it is under AMP or the check for NaN"
    if _HAS_FAST_MATH_FLAG and _FLAGS["FLAGS_use_fast_math"]:
        return "FLAGS_use_fast_math is set"
    return None
