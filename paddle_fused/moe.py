"""The steps of a mixture-of-experts layer around its GEMMs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

from paddle import Tensor

from ._options import flag, is_text
from ._paddle import (
    dtype_name,
    is_tensor,
    may_need_gradient,
    opaque,
    require_strides,
    run,
    run_padded,
)
from .quant import Format, ScaleLayout, quantize

__all__ = [
    "Dispatched",
    "Replicated",
    "SortedByExpert",
    "SortedWithSlots",
    "choose_replicas",
    "combine",
    "dispatch",
    "route",
    "route_and_dispatch",
    "sort_by_expert",
]

Scoring = Literal["softmax", "sigmoid", "sqrt_softplus"]
GroupScore = Literal["top2_sum", "max"]

ROUTE_OPTIONS = frozenset(
    """scoring bias n_group topk_group renormalize routed_scale expert_ids group_score token_mask
    num_routers expert_scale""".split()
)
_DISPATCH_OPTIONS = frozenset(
    """num_experts capacity first_expert zero_padding align scale_layout return_row_experts
    return_ends""".split()
)


class Dispatched(NamedTuple):
    """The result of `dispatch`. Read it by field, since it may gain some. The tables are int32.

    Attributes:
        x: `[E, capacity, H]`, or `[R, H]` sorted by expert. R is T * K unless experts are aligned.
        x_scale: the scales of those rows; None if none were given.
        slots: `[T, K]`: the row that each choice went to, counted over all experts, or -1.
        counts: `[E]`: the rows that each expert received.
        offsets: `[E + 1]`: each expert's first row, and then the end.
        dropped: `[1]`: how many choices found their expert full.
        row_experts: the expert of each row, or -1 if it is unused; None unless it was asked for.
        ends: `[E]`: where each expert's live rows end; None unless it was asked for.
    """

    x: Tensor
    x_scale: Tensor | None
    slots: Tensor
    counts: Tensor
    offsets: Tensor
    dropped: Tensor
    row_experts: Tensor | None = None
    ends: Tensor | None = None


class Replicated(NamedTuple):
    """The result of `choose_replicas`.

    Attributes:
        ids: `[T, K]` int64: physical experts, or -1.
        counts: `[num_physical]` int32: the choices that each physical expert received.
        loads: `[E]` int32: those of each logical expert, which a balancer needs.
    """

    ids: Tensor
    counts: Tensor
    loads: Tensor


class SortedByExpert(NamedTuple):
    """The result of `sort_by_expert`, in int32.

    Attributes:
        choices: `[R]`: the choice `t * K + k` that each row stands for; `T * K` on padding.
        block_experts: `[R / align]`: the expert of each block of rows, and then -1.
        num_rows: `[1]`: where the last expert's blocks end.
    """

    choices: Tensor
    block_experts: Tensor
    num_rows: Tensor


class SortedWithSlots(NamedTuple):
    """A `SortedByExpert` with one more field.

    Attributes:
        slots: `[T, K]`: `t * K + k`, or -1 for padding and for another rank's expert. With these,
            `combine` reads a GEMM's results in the order of the choices, and skips unwritten ones.
    """

    choices: Tensor
    block_experts: Tensor
    num_rows: Tensor
    slots: Tensor


def route(
    logits: Tensor,
    top_k: int,
    *,
    scoring: Scoring = "softmax",
    bias: Tensor | None = None,
    n_group: int = 1,
    topk_group: int = 1,
    renormalize: bool = True,
    routed_scale: float = 1.0,
    expert_ids: Tensor | None = None,
    group_score: GroupScore = "top2_sum",
    token_mask: Tensor | None = None,
    num_routers: int = 1,
    expert_scale: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Chooses each token's `top_k` experts, best first, with ties to the lower id.

    Args:
        logits: `[T, E]`, with E up to 4,096. Further leading axes are flattened into T.
        scoring: "softmax", "sigmoid" or "sqrt_softplus".
        bias: `[E]`, added to the scores for choosing, but not for the weights.
        n_group, topk_group: choose only within the best `topk_group` of `n_group` equal groups.
        group_score: "top2_sum", the sum of a group's two best experts, or "max", its best.
        renormalize: make a token's weights sum to 1, before `routed_scale` multiplies them.
        expert_ids: `[T, top_k]`, or with the leading axes of `logits`, of any integer type: weigh
            these experts and choose none. An invalid id weighs 0.
        token_mask: bool, one for each token. False marks padding, which gets ids -1 and weights 0.
        num_routers: `logits` is `[T, num_routers * E]`, router by router. Each router scores its
            own E logits, and an expert's scores add.
        expert_scale: float32 `[E]`, which multiplies the weights last. It has a gradient.

    Returns:
        float32 weights and int64 expert ids, both `[T, top_k]`.

    >>> weights, ids = route(paddle.to_tensor([[0.0, 5.0, 5.0, 1.0]]), 2)
    >>> weights.tolist(), ids.tolist()
    ([[0.5, 0.5]], [[1, 2]])
    """
    arguments = {
        "logits": logits,
        "top_k": top_k,
        "scoring": scoring,
        "bias": bias,
        "n_group": n_group,
        "topk_group": topk_group,
        "renormalize": renormalize,
        "routed_scale": routed_scale,
        "expert_ids": expert_ids,
        "group_score": group_score,
        "token_mask": token_mask,
        "num_routers": num_routers,
    }
    weights, ids = _run_route(arguments, expert_scale)
    return weights, ids


@opaque  # SOT would break its graph at `is None` on a tensor
def _run_route(arguments: dict[str, Any], expert_scale: Tensor | None) -> Sequence[Tensor]:
    logits = arguments["logits"]
    if expert_scale is None or not may_need_gradient(logits, expert_scale):
        return run("route", {**arguments, "expert_scale": expert_scale})
    weights, ids = run("route", arguments)
    return _scaled(weights, ids, expert_scale, logits.shape[-1] // arguments["num_routers"]), ids


def _scaled(weights: Tensor, ids: Tensor, expert_scale: Tensor, num_experts: int) -> Tensor:
    """A scale is a row of one value. So `combine` gives its gradient, and in a fixed order."""
    if dtype_name(expert_scale) != "float32":
        got = dtype_name(expert_scale) or type(expert_scale).__name__
        raise TypeError(f"route: expert_scale must be float32, got {got}")
    if list(expert_scale.shape) != [num_experts]:
        got = str(list(expert_scale.shape))
        raise ValueError(f"route: expert_scale must have shape [{num_experts}], got {got}")
    columns = [tensor.reshape([-1, 1]) for tensor in (expert_scale, ids, weights)]
    return combine(*columns).reshape([-1, weights.shape[1]])


def choose_replicas(
    expert_ids: Tensor, replicas: Tensor, num_physical: int, *, offset: int | Tensor = 0
) -> Replicated:
    """Sends each choice of a logical expert to one of its copies, evenly and reproducibly.

    Args:
        expert_ids: `[T, K]`. An id outside `[0, E)` gives -1.
        replicas: `[E, W]`, each expert's physical ids padded with -1; or `[E]`, one for each.
        offset: added to each token's index. Vary it by step or by rank, so that small batches
            spread too.

    >>> chosen = choose_replicas(paddle.to_tensor([[0, 1, -1]]), paddle.to_tensor([3, 0, 1]), 4)
    >>> chosen.ids.tolist(), chosen.counts.tolist(), chosen.loads.tolist()
    ([[3, 0, -1]], [1, 0, 0, 1], [1, 1, 0])
    """
    arguments = {
        "expert_ids": expert_ids,
        "replicas": replicas,
        "num_physical": num_physical,
        "offset": offset,
    }
    return Replicated(*run("choose_replicas", arguments, ("offset",)))


def dispatch(
    x: Tensor,
    expert_ids: Tensor,
    num_experts: int,
    capacity: int | None = None,
    *,
    x_scale: Tensor | None = None,
    first_expert: int = 0,
    zero_padding: bool | None = None,
    align: int | None = None,
    scale_layout: ScaleLayout | None = None,
    return_row_experts: bool = False,
    return_ends: bool = False,
) -> Dispatched:
    """Copies each token's row to its experts, which fill in token order.

    Args:
        x: `[T, H]`: float32, 16-bit, or the codes that `quantize` gives.
        expert_ids: `[T, K]`. Ids outside `[first_expert, first_expert + num_experts)` get slot -1.
        capacity: rows for each expert; later choices are dropped. None drops nothing.
        x_scale: `[T, S]` scales of quantised rows, row- or column-major, to be moved with them.
        zero_padding: write zeros to unused rows, which are otherwise left unwritten. By default it
            does so unless this is an eager call under `paddle.no_grad()`.
        align: each expert starts at a multiple of this, as a grouped GEMM needs. The default is 1,
            but a capacity with column-major scales is rounded up to a multiple of 128.
        scale_layout: of the moved scales, as in `quantize`, and by default "row_major".
        return_row_experts, return_ends: fill the field `row_experts`, or `ends`.

    >>> sent = dispatch(paddle.to_tensor([[1.0], [2.0]]), paddle.to_tensor([[1, 0], [0, -1]]), 2)
    >>> sent.slots.tolist(), sent.counts.tolist()
    ([[2, 0], [1, -1]], [2, 1])
    """
    if is_text(scale_layout, "column_major"):
        require_strides("dispatch")
    arguments = {
        "x": x,
        "expert_ids": expert_ids,
        "num_experts": num_experts,
        "capacity": capacity,
        "x_scale": x_scale,
        "first_expert": first_expert,
        "zero_padding": zero_padding,
        "align": align,
        "scale_layout": scale_layout,
    }
    labels_rows = flag("dispatch", "return_row_experts", return_row_experts)
    has_ends = flag("dispatch", "return_ends", return_ends)
    if has_ends:
        more = {"caller": "dispatch", "return_row_experts": labels_rows}
        outputs = run_padded("dispatch_with_ends", {**more, **arguments})
    elif labels_rows:
        outputs = run_padded("dispatch_with_row_experts", {"caller": "dispatch", **arguments})
    else:
        outputs = run_padded("dispatch", arguments)
    return _dispatched(outputs, labels_rows, has_ends, x_scale is not None)


def _dispatched(
    outputs: Sequence[Tensor], labels_rows: bool, has_ends: bool, has_scales: bool
) -> Dispatched:
    """An output that was not asked for takes no place."""
    rows, slots, counts, offsets, dropped = outputs[:5]
    after_labels = 6 if labels_rows else 5
    row_experts = outputs[5] if labels_rows else None
    ends = outputs[after_labels] if has_ends else None
    scales = outputs[after_labels + 1 if has_ends else after_labels] if has_scales else None
    return Dispatched(rows, scales, slots, counts, offsets, dropped, row_experts, ends)


def route_and_dispatch(
    x: Tensor, logits: Tensor, top_k: int, *, format: Format | None = None, **options: Any
) -> tuple[Tensor, Tensor, Dispatched]:
    """`route`, `quantize` and `dispatch`, and equal to them bit for bit.

    Up to 128 tokens take one launch. Where a gradient may follow, and so in any static graph, it
    calls the three.

    Args:
        format: of `quantize`. None copies the rows as they are.
        options: those of `route`, those of `dispatch` but `x_scale`, and `global_scale`.
            `num_experts` counts this rank's experts, and by default is all of them.

    Returns:
        The weights, the expert ids, and what was dispatched.

    >>> x, logits = paddle.to_tensor([[1.0], [2.0]]), paddle.to_tensor([[0.0, 1.0], [1.0, 0.0]])
    >>> weights, ids, sent = route_and_dispatch(x, logits, 1)
    >>> ids.tolist(), sent.x.tolist()
    ([[1], [0]], [[2.0], [1.0]])
    """
    if is_text(options.get("scale_layout", ""), "column_major"):  # SOT needs each default
        require_strides("route_and_dispatch")
    outputs = _run_route_and_dispatch(x, logits, top_k, format, options)
    asked = options.get("return_row_experts", False), options.get("return_ends", False)
    sent = _dispatched(outputs, *asked, format is not None)
    return outputs[-2], outputs[-1], sent


@opaque
def _run_route_and_dispatch(
    x: Tensor, logits: Tensor, top_k: int, format: Format | None, options: dict[str, Any]
) -> Sequence[Tensor]:
    """The outputs of the dispatch, and then the weights and the ids."""
    if others := options.keys() - ROUTE_OPTIONS - _DISPATCH_OPTIONS - {"global_scale"}:
        raise TypeError(f"route_and_dispatch: has no option {min(others)!r}")
    if may_need_gradient(x, logits, *options.values()):
        weights, ids, sent = _route_then_dispatch(x, logits, top_k, format, options)
        outputs = sent.x, *sent[2:], sent.x_scale, weights, ids
        return [output for output in outputs if output is not None]
    arguments = {"x": x, "logits": logits, "top_k": top_k, "format": format, "zero_padding": None}
    return run_padded("route_and_dispatch", {**arguments, **options}, ("global_scale",))


def _route_then_dispatch(
    x: Tensor, logits: Tensor, top_k: int, format: Format | None, options: dict[str, Any]
) -> tuple[Tensor, Tensor, Dispatched]:
    weights, ids = route(logits, top_k, **{n: options[n] for n in options.keys() & ROUTE_OPTIONS})
    sending = {name: options[name] for name in options.keys() & _DISPATCH_OPTIONS}
    if sending.get("num_experts") is None:
        sending["num_experts"] = logits.shape[-1] // options.get("num_routers", 1)
    if format is not None:  # scales go into tiles only with the rows that they belong to
        by_column = is_text(options.get("scale_layout"), "column_major")
        x, sending["x_scale"] = quantize(
            x,
            format,
            scale_layout="column_major" if by_column else "row_major",
            global_scale=options.get("global_scale"),
        )
    elif options.get("global_scale") is not None:
        raise ValueError("route_and_dispatch: global_scale needs a format")
    return weights, ids, dispatch(x, ids, **sending)


def sort_by_expert(
    expert_ids: Tensor,
    num_experts: int,
    align: int = 1,
    *,
    first_expert: int = 0,
    return_slots: bool = False,
) -> SortedByExpert | SortedWithSlots:
    """The layout of `dispatch(align=align)`, for a GEMM that gathers the rows itself.

    >>> rows = sort_by_expert(paddle.to_tensor([[1], [0], [1]]), 2, align=2)
    >>> rows.choices.tolist(), rows.block_experts.tolist(), rows.num_rows.tolist()
    ([1, 3, 0, 2], [0, 1], [4])
    """
    arguments = {
        "expert_ids": expert_ids,
        "num_experts": num_experts,
        "align": align,
        "first_expert": first_expert,
    }
    if flag("sort_by_expert", "return_slots", return_slots):
        return SortedWithSlots(*run("sort_with_slots", {"caller": "sort_by_expert", **arguments}))
    return SortedByExpert(*run("sort_by_expert", arguments))


def combine(
    x: Tensor,
    slots: Tensor,
    weights: Tensor,
    *,
    add: Tensor | Sequence[Tensor] | None = None,
    zero_padding: bool = True,
) -> Tensor:
    """`out[t] = sum(weights[t, k] * x[slots[t, k]])`, in float32 and in the order of k.

    Args:
        x: the experts' results, in either layout of `dispatch`.
        slots: `[T, K]`. A slot outside `x`, such as -1, is skipped whatever its weight.
        weights: `[T, K]`.
        add: one or two `[T, H]` tensors of the dtype of `x`, such as a shared expert's result and
            the residual. They join the sum before it is rounded, and every token is then written.
        zero_padding: write zeros for a token with no slot. `False` leaves its row unwritten, so
            that a buffer of mostly padding costs only its live rows. A token whose experts are all
            full, or all another rank's, has no slot either.

    Returns:
        `[T, H]`, of the dtype of `x`.
    """
    arguments: dict[str, Any] = {
        "x": x,
        "slots": slots,
        "weights": weights,
        "zero_padding": zero_padding,
    }
    return _run_combine(arguments, add)


@opaque
def _run_combine(arguments: dict[str, Any], add: Any) -> Tensor:
    if add is None:
        return run("combine", arguments)[0]
    addends = [add] if is_tensor(add) else add
    if not (isinstance(addends, (list, tuple)) and all(is_tensor(each) for each in addends)):
        raise TypeError("combine: add must be a tensor, or a list or tuple of them")
    if len(addends) > 2:
        raise ValueError(f"combine: add takes at most two tensors, got {len(addends)}")
    arguments = {
        **arguments,
        **dict(zip(("addend", "second_addend"), addends)),
        "caller": "combine",
    }
    return run(("combine", "combine_add", "combine_add_pair")[len(addends)], arguments)[0]
