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
    """The result of `dispatch`, with a capacity M or without one. Its tables are int32.

    Attributes:
        x: `[E, M, H]`, or `[R, H]` sorted by expert. R is T * K unless experts are aligned. It is
            then what the worst routing needs: `(m + (T * K - m) // align) * align`, with
            `m = min(T * K, E)`.
        x_scale: the scales of those rows, `[E, M, C]` or `[R, C]`; None if none were given.
        slots: `[T, K]`: the row that each choice went to, such as `e * M + m`, or -1.
        counts: `[E]`: the rows that each expert received, at most M.
        offsets: `[E + 1]`: each expert's first row, such as `e * M`, and then the end of the last
            one's padding.
        dropped: `[1]`: how many choices found their expert full.
        row_experts: `[E, M]` or `[R]`: each row's expert, or -1; None unless it was asked for.
        ends: `[E]`: `offsets[e] + counts[e]`; None unless it was asked for.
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
        scoring: "softmax", "sigmoid", or DeepSeek-V4's "sqrt_softplus": `sqrt(log(1 + exp(x)))`.
        bias: `[E]`, added to the scores for choosing, but not for the weights.
        n_group, topk_group: choose only within the best `topk_group` of `n_group` equal groups.
        group_score: "top2_sum", the sum of a group's two best experts; or "max", its best, as in
            DeepSeek-V2.
        renormalize, routed_scale: make a token's weights sum to 1, and then multiply them.
        expert_ids: replays a routing: these experts are weighed, and none is chosen. It is
            `[T, top_k]`, or has the leading axes of `logits`, and is of any integer type. An id
            outside `[0, E)` weighs 0.
        token_mask: bool `[T]`, `[T, 1]` or the leading axes of `logits`. False marks padding: its
            ids are -1, and its weights and gradient 0, whatever its logits.
        num_routers: as in ERNIE 5.5, `logits` is `[T, num_routers * E]`, router by router. Each
            router scores its own E logits, and an expert's scores add; one under 2^-100 counts as
            0. The sum takes a launch of its own.
        expert_scale: float32 `[E]`, which multiplies the weights last.

    Returns:
        float32 weights and int64 expert ids, both `[T, top_k]`. The weights have a gradient for
        `logits` and `expert_scale`, and none for `bias`.

    A NaN logit scores 0, and with one router comes last. +inf counts as the largest float. Chosen
    ids are always distinct and in range.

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
    """Sends each choice of a logical expert to one of its redundant copies.

    The choice depends only on the expert and on the token's index plus `offset`. Consecutive tokens
    take the copies in turn, and tokens at any other spacing are spread no worse than by fair dice.
    The weights of `route` stay as they are.

    Args:
        expert_ids: `[T, K]`. An id outside `[0, E)` gives -1.
        replicas: `[E, W]`, each expert's physical ids up to its first -1; or `[E]`, one for each.
            An entry outside `[0, num_physical)` gives -1.
        offset: a number, or a tensor of one value. Pass the step or the rank, or a batch of one
            always takes the same copy.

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
        x: `[T, H]`: float32, 16-bit, FP8, int8 or uint8. It has a gradient unless `x_scale` is
            given.
        expert_ids: `[T, K]`. An id outside `[first_expert, first_expert + num_experts)` is skipped,
            and gets slot -1.
        capacity: rows for each expert; later choices are dropped. None drops nothing.
        x_scale: `[T, C]` scales to move with the rows, as `quantize` gives them in a row- or
            column-major layout.
        zero_padding: write zeros to unused rows. For the default, see
            docs/guarantees.md#masked-rows.
        align: each expert starts at a multiple of this, up to 65,536, and a capacity must be one.
            None is 1, except that a capacity with column-major scales is rounded up to a multiple
            of 128: DeepGEMM's masked GEMM stores whole tiles, which would overwrite the next
            expert.
        scale_layout: of the moved scales, as in `quantize`, and by default "row_major". They keep
            their dtype. So give row-major bytes for "swizzled", and column-major words for
            DeepGEMM's int32 ones.
        return_row_experts: fill the field `row_experts`. With `align=128` that is DeepGEMM's
            `m_indices`.
        return_ends: fill the field `ends`. With `align=128` that is the layout of DeepGEMM's
            `use_psum_layout=True`, which skips all padding.

    The limits are 4,096 experts, 16 MiB a row, K up to 2^30, and under 2^31 rows and choices.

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

    Args:
        format: of `quantize`. None copies the rows as they are.
        options: those of `route`, those of `dispatch` but `x_scale`, and `global_scale`.
            `num_experts` counts this rank's experts, and by default is all of them.

    Returns:
        The weights, the expert ids, and a `Dispatched`.

    A decode step is one launch: up to 128 tokens on sm_90, or 16 on other cards, with up to 32
    choices among about 500 experts. A row must be whole vectors of 16 bytes, 16 KiB at most, and
    16-bit if it is quantised. Other calls launch the three kernels. So does one that may need a
    gradient, and so any in a static graph. `zero_padding` adds the launches that clear.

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
    """The layout of `dispatch(align=align)`, for a Triton-style GEMM that gathers the rows itself.

    Returns:
        A `SortedByExpert`, or with `return_slots` a `SortedWithSlots`.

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
        x: the experts' results, in either layout of `dispatch`. It may be FP8.
        slots, weights: `[T, K]`. A slot outside `x`, such as -1, is skipped whatever its weight.
        add: one or two `[T, H]` tensors of the dtype of `x`, such as a shared expert's result and
            the residual. They join the sum before it is rounded, and every token is then written.
        zero_padding: write zeros for a token with no slot. `False` leaves its row unwritten, so
            that a buffer of mostly padding costs only its live rows. A token whose experts are all
            full, or all another rank's, has no slot either.

    Returns:
        `[T, H]`, of the dtype of `x`. Unless that is FP8, `x`, `weights` and `add` have gradients.
        That of a row which several slots name is their sum.

    >>> x, weights = paddle.to_tensor([[10.0], [20.0]]), paddle.full([2, 2], 0.5)
    >>> combine(x, paddle.to_tensor([[0, 1], [1, -1]]), weights).tolist()
    [[15.0], [10.0]]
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
