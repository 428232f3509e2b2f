"""The doctor's calls of the activations and quantisers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import paddle

from ...testing import to_numpy, to_tensor
from ...testing.activation import live_rows
from .case import Call, Case, Inputs, Part, part

_CAPACITY = 16


def _rows(inputs: Inputs, halves: int = 1) -> paddle.Tensor:
    return inputs.normal(inputs.tokens, halves * inputs.width, dtype="bfloat16")


def _masked(inputs: Inputs, halves: int, *options: Any) -> Call:
    x = inputs.normal(inputs.experts, _CAPACITY, halves * inputs.width, dtype="bfloat16")
    counts = to_tensor(inputs.random.integers(_CAPACITY, size=len(x)), "int32")
    return inputs.declared_call(x, counts, *options)


def _dense(inputs: Inputs) -> Call:
    return inputs.declared_call(_rows(inputs), 128, False)


def _live_rows(result: Any, call: Call) -> Sequence[Part]:
    live = live_rows(to_numpy(call.arguments[1]), _CAPACITY)
    if not isinstance(result, (list, tuple)):
        return [part(result, live)]
    # One step of bfloat16 in a block's largest value moves its scale as much.
    return [part(result[0], live), part(result[1], live)._replace(relative=2**-7)]


def _real_rows(result: Any, call: Call) -> Sequence[Part]:
    return [part(each, slice(len(call.arguments[0]))) for each in result]


def _into_buffers(inputs: Inputs) -> Call:
    out = paddle.empty([inputs.tokens, inputs.width], getattr(paddle, "float8_e4m3fn", "uint8"))
    return Call(out, _rows(inputs), to_tensor(np.zeros((inputs.tokens, 1))), 0.0)


_CASES = {
    "group_swiglu_with_masked": Case(lambda inputs: _masked(inputs, 2), _live_rows),
    "gelu_tanh": Case(lambda x: Call(x.normal(x.tokens, x.width, dtype="float16"))),
    "swigluoai": Case(lambda inputs: Call(_rows(inputs, 2), 1.702, 7.0, "interleave")),
    "per_token_quant": Case(_dense),
    "per_token_quant_padding": Case(_dense, _real_rows),
    "masked_per_token_quant": Case(lambda inputs: _masked(inputs, 1, 128), _live_rows),
    "fused_mask_swiglu_fp8_quant": Case(lambda inputs: _masked(inputs, 2, 128, False), _live_rows),
    "dynamic_per_token_scaled_fp8_quant": Case(
        _into_buffers,
        lambda _, call: [part(call.arguments[0]), part(call.arguments[2])],
        result_is_read=False,
    ),
    "paddle swiglu": Case(lambda inputs: Call(inputs.normal(inputs.tokens, 2 * inputs.width))),
    "paddle fused_bias_act": Case(
        lambda x: Call(_rows(x, 2), x.normal(2 * x.width, dtype="bfloat16"), act_method="swiglu")
    ),
    "paddle fp8_quant_blockwise": Case(lambda inputs: Call(_rows(inputs), using_pow2_scale=False)),
}
CASES = {name: [case] for name, case in _CASES.items()}
