"""Layers that need none of Paddle's kernels, and what they must give."""

import numpy as np
import paddle

from paddle_fused import MoELayer
from paddle_fused.testing import formats, gemms, moe, round_to, to_numpy, to_tensor


class FromNumPy(paddle.nn.initializer.Initializer):
    """Seeded."""

    def forward(self, weight, block=None):
        shape, dtype = weight.shape, "float32" if weight.dtype == paddle.float32 else "bfloat16"
        values = np.random.default_rng(shape).normal(0, shape[-2] ** -0.5, shape)
        to_tensor(values, dtype)._share_underline_tensor_to(weight)


def numpy_gate(x, weight):
    return to_tensor(to_numpy(x) @ to_numpy(weight))


def bare_layer(hidden=256, inner=128, experts=6, top_k=2, gate=numpy_gate, **options):
    return MoELayer(hidden, inner, experts, top_k, gate=gate, weight_attr=FromNumPy(), **options)


def state_of(layer):
    return {name: to_numpy(tensor) for name, tensor in layer.state_dict().items()}


def fp8_reference(layer, x, routing, **swiglu_options):
    """The routed experts' sum in float64, with each rounding that the FP8 layer makes."""
    state, ids = state_of(layer), to_numpy(routing.expert_ids)

    def product(quantized, name, expert):
        parts = (state[f"fp8.{name}_{part}"][expert] for part in ("weight", "scale"))
        rows = formats.dequantize(*quantized, "fp8_block")
        return round_to(rows @ gemms.dequantize_weight(*parts).T, "bfloat16")

    rows = np.zeros((*ids.shape, x.shape[1]))
    for expert in range(len(state["fp8.down_scale"])):
        t, k = np.nonzero(ids == expert)
        both = product(formats.quantize(x[t], "fp8_block"), "up_gate", expert)
        hidden = formats.swiglu_quantize(both, "fp8_block", dtype="bfloat16", **swiglu_options)
        rows[t, k] = product(hidden, "down", expert)
    slots = np.arange(ids.size).reshape(ids.shape)
    return moe.combine(rows, slots, to_numpy(routing.weights))


def errors_by_token(actual, expected):
    sizes = np.linalg.norm(expected, axis=-1)
    return np.linalg.norm(actual - expected, axis=-1) / np.where(sizes > 0, sizes, 1e-30)
