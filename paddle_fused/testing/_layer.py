"""What `MoELayer` means, in float64."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from ..activation import SWIGLU_OPTIONS
from ._differences import STEP, elementwise_gradients, slope_along
from .activation import Floats, swiglu
from .moe import dispatch, route
from .tensors import round_to


def layer_reference(
    state: Mapping[str, Floats],
    x: Floats,
    top_k: int,
    capacity: int | None = None,
    **options: Any,
) -> Floats:
    """A sum over each token's choices, with no permutation.

    `options` are those of `route` and of `swiglu`.
    """
    gating = {name: options.pop(name) for name in SWIGLU_OPTIONS if name in options}

    def expert(token: Floats, up_gate: Floats, down: Floats) -> Floats:
        return swiglu(token @ up_gate, **gating) @ down

    tokens = _real_tokens(x, options)
    weights, ids = route(tokens @ state["router.weight"], top_k, **_router(state), **options)
    out, taken = np.zeros(tokens.shape), np.zeros(len(state["down_weight"]))
    for (t, k), e in np.ndenumerate(ids):
        if 0 <= e < len(taken) and (capacity is None or taken[e] < capacity):
            taken[e] += 1
            result = expert(tokens[t], state["up_gate_weight"][e], state["down_weight"][e])
            out[t] += weights[t, k] * result
    if "shared_down_weight" in state:
        out += expert(tokens, state["shared_up_gate_weight"], state["shared_down_weight"])
    return out.reshape(x.shape)


def layer_routing(
    state: Mapping[str, Floats], x: Floats, top_k: int, capacity: int | None = None, **options: Any
) -> dict[str, Any]:
    """The fields of `Routing`."""
    options = {name: options[name] for name in options if name not in SWIGLU_OPTIONS}
    logits = _real_tokens(x, options) @ state["router.weight"]
    weights, ids = route(logits, top_k, **_router(state), **options)
    sent = dispatch(np.zeros((len(ids), 0)), ids, len(state["down_weight"]), capacity)
    return dict(
        logits=logits, expert_ids=ids, weights=weights, counts=sent.counts, dropped=sent.dropped
    )


def layer_gradients(
    state: Mapping[str, Floats],
    x: Floats,
    d_out: Floats,
    top_k: int,
    dtype: str,
    capacity: int | None = None,
    **options: Any,
) -> tuple[dict[str, Floats], Floats]:
    """The gradients of "x" and of each weight; and the router's, were its terms not to cancel.

    SwiGLU's input is rounded to `dtype` as in the layer, since its slope jumps at the limit.
    """
    gating = {name: options.pop(name) for name in SWIGLU_OPTIONS if name in options}
    interleaved, limit = gating.pop("interleaved", False), gating.get("limit") or np.inf
    tokens, d_out = _real_tokens(x, options), _real_tokens(d_out, options)
    grads: dict[str, Floats] = {
        name: np.zeros(state[name].shape) for name in state if name.endswith("weight")
    }
    d_tokens = np.zeros(tokens.shape)

    def expert(rows: Any, d_result: Floats, prefix: str, index: Any) -> Floats:
        """Adds one expert's share to the gradients, and returns its result."""
        up_gate, down = (state[f"{prefix}{name}_weight"][index] for name in ("up_gate", "down"))
        product = round_to(tokens[rows] @ up_gate, dtype)
        half = product.shape[1] // 2
        g, u = (
            (np.s_[:, 0::2], np.s_[:, 1::2]) if interleaved else (np.s_[:, :half], np.s_[:, half:])
        )
        hidden = swiglu(product[g], product[u], **gating)

        # A value on the limit has the slope of those inside it.
        inside = product - np.where(abs(product) == limit, 2 * STEP * np.sign(product), 0)
        d_product = np.zeros(product.shape)
        d_product[g], d_product[u] = elementwise_gradients(
            lambda *halves: swiglu(*halves, **gating), [inside[g], inside[u]], d_result @ down.T
        )
        grads[f"{prefix}down_weight"][index] = hidden.T @ d_result
        grads[f"{prefix}up_gate_weight"][index] = tokens[rows].T @ d_product
        np.add.at(d_tokens, rows, d_product @ up_gate.T)
        return hidden @ down

    logits = tokens @ state["router.weight"]
    weights, ids = route(logits, top_k, **_router(state), **options)
    kept = dispatch(np.zeros((len(ids), 0)), ids, logits.shape[1], capacity).slots >= 0
    d_weights, uncancelled = np.zeros(weights.shape), np.zeros(logits.shape)
    for e in np.unique(ids[kept]):
        t, k = np.nonzero(kept & (ids == e))
        d_weights[t, k] = (expert(t, weights[t, k, None] * d_out[t], "", e) * d_out[t]).sum(axis=1)
        uncancelled[t, e] = weights[t, k] * d_weights[t, k]
    if "shared_down_weight" in state:
        expert(np.arange(len(tokens)), d_out, "shared_", ...)

    options["expert_ids"] = ids
    if "router.expert_scale" in state:
        terms = route(logits, top_k, **options)[0] * d_weights
        grads["router.expert_scale"] = d_scale = np.zeros(len(state["down_weight"]))
        np.add.at(d_scale, ids[kept], terms[kept])

    def losses(values: Floats) -> Floats:
        return (route(values, top_k, **_router(state), **options)[0] * d_weights).sum(axis=1)

    d_logits = np.stack([slope_along(losses, logits, e, STEP) for e in np.eye(logits.shape[1])], 1)
    grads["router.weight"] = tokens.T @ d_logits
    grads["x"] = (d_tokens + d_logits @ state["router.weight"].T).reshape(x.shape)
    return grads, tokens.T @ uncancelled


def _router(state: Mapping[str, Floats]) -> dict[str, Any]:
    return {
        "bias": state.get("router.correction_bias"),
        "expert_scale": state.get("router.expert_scale"),
    }


def _real_tokens(x: Floats, options: Mapping[str, Any]) -> Floats:
    """`[T, H]`, with zeros for padding."""
    mask = options.get("token_mask")
    return np.where(
        True if mask is None else np.reshape(mask, (-1, 1)), x.reshape(-1, x.shape[-1]), 0
    )
