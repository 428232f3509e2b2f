"""The experts' two GEMMs and the SwiGLU between them, on rows that are sorted by expert."""

import numpy as np

from .memory import op


@op
def moe_expert_ffn(a):
    if a.quant_method != "w16a16" or a.activation != "swiglu" or "up_gate_proj_bias" in a:
        raise NotImplementedError("the CPU has only unquantised SwiGLU experts")
    out = np.zeros_like(a.permute_input)
    ends = a.tokens_expert_prefix_sum
    for expert, rows in enumerate(map(slice, [0, *ends], ends)):
        gate, up = np.split(a.permute_input[rows] @ a.up_gate_proj_weight[expert], 2, axis=1)
        out[rows] = (gate / (1 + np.exp(-gate)) * up) @ a.down_proj_weight[expert]
    return out
