"""What `MoELayer` means, in float64."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from .activation import Floats, swiglu
from .moe import route


def layer_reference(
    state: Mapping[str, Floats],
    x: Floats,
    top_k: int,
    capacity: int | None = None,
    beta: float = 1.0,
    **options: Any,
) -> Floats:
    """A sum over each token's choices, with no permutation. `options` are those of `route`."""

    def expert(token: Floats, up_gate: Floats, down: Floats) -> Floats:
        return swiglu(token @ up_gate, beta=beta) @ down

    tokens, bias = x.reshape(-1, x.shape[-1]), state.get("router.correction_bias")
    weights, ids = route(tokens @ state["router.weight"], top_k, bias=bias, **options)
    out, taken = np.zeros(tokens.shape), np.zeros(len(state["down_weight"]))
    for (t, k), e in np.ndenumerate(ids):
        if 0 <= e < len(taken) and (capacity is None or taken[e] < capacity):
            taken[e] += 1
            result = expert(tokens[t], state["up_gate_weight"][e], state["down_weight"][e])
            out[t] += weights[t, k] * result
    if "shared_down_weight" in state:
        out += expert(tokens, state["shared_up_gate_weight"], state["shared_down_weight"])
    return out.reshape(x.shape)
