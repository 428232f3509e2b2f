"""Copies Paddle's functions on import."""

from paddle.incubate.nn.functional import fused_bias_act


def silu_and_mul(x, bias=None):
    return fused_bias_act(
        x, bias=bias, act_method="swiglu", dequant_scales=None, quant_scale=-1, quant_max_bound=127
    )
