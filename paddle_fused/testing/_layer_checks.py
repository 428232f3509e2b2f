"""The check of `MoELayer`."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import paddle
from numpy.typing import ArrayLike

from ._base import Checks
from ._calls import on_device
from ._compare import assert_between, assert_dtype, assert_equal, on_probe, require
from ._layer import layer_gradients, layer_reference, layer_routing
from ._route_probes import are_firm, telling_tokens
from .activation import Floats
from .tensors import round_to, to_numpy, to_tensor

# The error allowed, as a share of a tensor's largest value. A 16-bit result has passed through up
# to 8 roundings. In float32 the sums count too: n terms add about sqrt(n) roundings.
_ERRORS = {"float32": 256 * 2.0**-24, "float16": 8 * 2.0**-11, "bfloat16": 8 * 2.0**-8}

_ROUTE_OPTIONS = (
    "scoring",
    "n_group",
    "topk_group",
    "group_score",
    "renormalize",
    "routed_scale",
    "num_routers",
)
_SPARE_TOKENS = 256


class LayerChecks(Checks):
    def check_moe_layer(
        self,
        shape: Sequence[int],
        intermediate_size: int,
        num_experts: int,
        top_k: int,
        *,
        dtype: str = "float32",
        expert_ids: ArrayLike | None = None,
        token_mask: ArrayLike | None = None,
        residual: bool = False,
        return_routing: bool = False,
        **options: Any,
    ) -> None:
        """Checks the output of a `MoELayer` with random weights, and every gradient.

        `shape` is `[..., hidden_size]`, and with `residual` that of a random residual too. Unlike
        the other checks this one runs Paddle's own kernels, matmul among them, so Paddle must have
        them for this device and dtype. With a `group`, every rank must make the same call.
        """
        random, hidden = self._random(), shape[-1]
        gating = dict(options.get("swiglu_options") or {})
        state = _random_state(random, hidden, intermediate_size, num_experts, dtype, options)
        routing = {name: options[name] for name in _ROUTE_OPTIONS if name in options}
        per_token = {"expert_ids": expert_ids, "token_mask": token_mask}
        per_token = {name: np.asarray(v) for name, v in per_token.items() if v is not None}
        rules = {"capacity": options.get("capacity"), **routing, **gating, **per_token}
        if expert_ids is not None:
            rules["expert_ids"] = np.reshape(expert_ids, (-1, top_k))

        unused = {name for name in ("gate", "gemm") if options.get(name) is not None}
        options.update({name: _noting_use(options[name], name, unused) for name in unused})
        sizes = hidden, intermediate_size, num_experts, top_k
        layer = self._ops.MoELayer(*sizes, dtype=dtype, **options)
        _load(layer, _share_of_rank(state, options.get("group")), dtype)

        # Rounding may decide a close choice of experts, so only tokens without one are used.
        count = int(np.prod(shape[:-1]))
        tokens = _on_grid(random.standard_normal((count + _SPARE_TOKENS, hidden)))
        routing["bias"] = state.get("router.correction_bias")
        tokens = tokens[are_firm(tokens @ state["router.weight"], top_k, routing)]

        added = _on_grid(random.uniform(-1, 1, shape)) if residual else np.zeros(shape)
        more: dict[str, Any] = {"residual": to_tensor(added, dtype)} if residual else {}
        more.update({"return_routing": True} if return_routing else {})

        def forward(x: Floats, trains: bool) -> tuple[paddle.Tensor, paddle.Tensor]:
            padded = (
                x
                if token_mask is None
                else np.where(np.reshape(token_mask, (*shape[:-1], 1)), x, np.nan)
            )
            leaf = to_tensor(padded, dtype, stop_gradient=not trains)
            with paddle.set_grad_enabled(trains):
                out = layer(leaf, **on_device(per_token), **more)
            if return_routing:
                require(isinstance(out, tuple), "MoELayer returns its routing")
                _assert_routing(out[1], layer_routing(state, x, top_k, **rules), dtype)
                out = out[0]
            assert_dtype(out, dtype, "MoELayer")
            _assert_near(out, layer_reference(state, x, top_k, **rules) + added, dtype, "MoELayer")
            return leaf, out

        with _exact_matmul():
            x = np.resize(tokens, shape)
            forward(x, trains=False)
            require(not unused, f"MoELayer calls its {' and '.join(sorted(unused))}")

            # A batch of equal tokens also overflows their experts, if any batch does.
            probes = list(telling_tokens(tokens @ state["router.weight"], top_k, routing))
            for name, token in probes + [("capacity", 0)] * (rules["capacity"] is not None):
                with on_probe(name):
                    forward(np.broadcast_to(tokens[token], shape), trains=False)
            if not self.gradients:
                return

            leaf, out = forward(x, trains=True)
            d_out = round_to(random.uniform(-1, 1, shape), dtype)
            out.backward(to_tensor(d_out, dtype))

        expected, uncancelled = layer_gradients(state, x, d_out, top_k, dtype, **rules)
        actual = {"x": leaf, **dict(layer.named_parameters())}
        for name, wanted in _share_of_rank(expected, options.get("group")).items():
            what, gradient = f"the gradient of MoELayer for {name}", actual[name].grad
            require(gradient is not None, f"{what} exists")
            least = abs(uncancelled).max() if name == "router.weight" else 0
            _assert_near(gradient, wanted, dtype, what, least)


def _assert_routing(routing: Any, expected: dict[str, Any], dtype: str) -> None:
    """Only the set of a token's experts is firm, and not their order."""
    ids, wanted = to_numpy(routing.expert_ids), expected["expert_ids"]
    assert_equal(np.sort(ids), np.sort(wanted), "the expert ids of MoELayer")
    actual, weights = (
        np.take_along_axis(values, np.argsort(order, kind="stable"), 1)
        for values, order in ((to_numpy(routing.weights), ids), (expected["weights"], wanted))
    )
    _assert_near(actual, weights, dtype, "the weights of MoELayer")
    live = (wanted >= 0).any(axis=1)
    _assert_near(
        to_numpy(routing.logits)[live], expected["logits"][live], dtype, "the logits of MoELayer"
    )
    for name in "counts", "dropped":
        assert_equal(getattr(routing, name), expected[name], f"the {name} of MoELayer")


def _on_grid(values: Floats, step: float = 2.0**-4) -> Floats:
    """Every dtype holds these, and float32 their products' sums. So the first GEMM is exact, and
    the layer and the reference agree on which of its results pass SwiGLU's limit."""
    return np.rint(values / step) * step


def _random_state(
    random: np.random.Generator,
    hidden: int,
    intermediate: int,
    experts: int,
    dtype: str,
    options: dict[str, Any],
) -> dict[str, Floats]:
    limit = dict(options.get("swiglu_options") or {}).get("limit") or 1
    spread = np.clip(limit, 1, 16)  # of SwiGLU's inputs, so that some pass the limit

    def up_gate(*shape: int) -> Floats:
        size = 2.0 ** np.rint(np.log2(spread / hidden**0.5))
        return size * _on_grid(random.standard_normal(shape))

    def down(*shape: int) -> Floats:
        return round_to(random.standard_normal(shape) / (spread**2 * shape[-2] ** 0.5), dtype)

    state = {
        "router.weight": round_to(
            random.normal(0, hidden**-0.5, (hidden, options.get("num_routers", 1) * experts)),
            "float32",
        ),
        "up_gate_weight": up_gate(experts, hidden, 2 * intermediate),
        "down_weight": down(experts, intermediate, hidden),
    }
    if options.get("correction_bias"):
        scores = 1 / experts if options.get("scoring", "softmax") == "softmax" else 0.25
        state["router.correction_bias"] = round_to(random.uniform(0, scores, experts), "float32")
    if options.get("expert_scale"):
        state["router.expert_scale"] = round_to(random.uniform(0.5, 2, experts), "float32")
    shared = options.get("num_shared_experts", 0) * intermediate
    if shared:
        state["shared_up_gate_weight"] = up_gate(hidden, 2 * shared)
        state["shared_down_weight"] = down(shared, hidden)
    return state


def _share_of_rank(state: dict[str, Floats], group: Any) -> dict[str, Floats]:
    if group is None:
        return state
    sharded = ("up_gate_weight", "down_weight")
    return {**state, **{name: np.split(state[name], group.nranks)[group.rank] for name in sharded}}


def _load(layer: paddle.nn.Layer, state: dict[str, Floats], dtype: str) -> None:
    tensors = layer.state_dict()
    require(set(tensors) == set(state), f"the state of MoELayer has the keys {sorted(state)}")
    for name, values in state.items():
        stored, what = "float32" if name.startswith("router.") else dtype, f"the {name} of MoELayer"
        assert_dtype(tensors[name], stored, what)
        require(tuple(tensors[name].shape) == values.shape, f"{what} has shape {values.shape}")
        tensors[name].set_value(to_tensor(values, stored))


def _noting_use(function: Callable[..., Any], name: str, unused: set[str]) -> Callable[..., Any]:
    def call(*arguments: Any) -> Any:
        unused.discard(name)
        return function(*arguments)

    return call


@contextlib.contextmanager
def _exact_matmul() -> Iterator[None]:
    """A GPU build would multiply float32 matrices with 10-bit fractions."""
    core = paddle.base.core
    with contextlib.ExitStack() as stack:
        if hasattr(core, "set_cublas_switch"):
            stack.callback(core.set_cublas_switch, core.get_cublas_switch())
            core.set_cublas_switch(False)
        yield


def _assert_near(actual: Any, expected: Floats, dtype: str, what: str, least: float = 0) -> None:
    error = _ERRORS[dtype] * abs(expected).max(initial=least)
    assert_between(actual, expected - error, expected + error, what)
