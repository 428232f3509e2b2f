"""FastDeploy's activation ops."""

from __future__ import annotations

from typing import Any, Literal

from paddle import Tensor

from ... import activation
from ..._options import is_text
from ..._paddle import dtype_name, opaque, run

_SHORT_NAMES: dict[Any, str] = {"float32": "fp32", "float16": "fp16", "bfloat16": "bf16"}


@opaque
def group_swiglu_with_masked(
    input: Tensor,
    token_nums_per_expert: Tensor,
    *,
    zero_padding: bool = False,
    **swiglu_options: Any,
) -> Tensor:
    """Our function of this name. As upstream, it leaves the other rows unwritten by default."""
    return activation.group_swiglu_with_masked(
        input, token_nums_per_expert, zero_padding=zero_padding, **swiglu_options
    )


def swigluoai(
    fc1_out_tensor: Tensor, alpha: float, limit: float, type: Literal["interleave", "halves"]
) -> Tensor:
    """gpt-oss's activation if `type` is "interleave". On "halves" it is a different
    function: `u * g * sigmoid(clip(alpha * g, -limit, limit))`."""
    arguments = {"fc1_out_tensor": fc1_out_tensor, "alpha": alpha, "limit": limit, "type": type}
    return run("swigluoai", arguments)[0]


def gelu_tanh(input: Tensor) -> Tensor:
    """gelu in its tanh form, on any shape."""
    return run("gelu_tanh", {"input": input})[0]


def fused_bias_act(
    x: Tensor,
    bias: Tensor | None = None,
    dequant_scales: Tensor | None = None,
    shift: Tensor | None = None,
    smooth: Tensor | None = None,
    act_method: Literal["gelu", "relu", "swiglu", "geglu"] = "gelu",
    compute_dtype: str = "default",
    quant_scale: float = -1,
    quant_round_type: int = 0,
    quant_max_bound: float = 0,
    quant_min_bound: float = 0,
) -> Tensor:
    """Paddle's op, without its quantisation. The sum, the activation and the product are each
    rounded to the dtype of `x`, as they are there."""
    if any(each is not None for each in (dequant_scales, shift, smooth)) or quant_scale > 0:
        raise ValueError("fused_bias_act: quantisation is not supported")
    short_name = _SHORT_NAMES.get(dtype_name(x))
    if short_name is None or not (
        is_text(compute_dtype, "default") or is_text(compute_dtype, short_name)
    ):
        raise TypeError("fused_bias_act: x must be a floating-point tensor of the compute_dtype")
    return run("fused_bias_act", {"x": x, "bias": bias, "act_method": act_method})[0]
