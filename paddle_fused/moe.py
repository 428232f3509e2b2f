"""The steps of a mixture-of-experts layer around its GEMMs."""

from __future__ import annotations

from typing import Literal, NamedTuple

from paddle import Tensor

from ._options import flag, is_text
from ._paddle import require_strides, run, run_padded
from .quant import ScaleLayout

__all__ = [
    "Dispatched",
    "Replicated",
    "SortedByExpert",
    "choose_replicas",
    "combine",
    "dispatch",
    "route",
    "sort_by_expert",
]

Scoring = Literal["softmax", "sigmoid", "sqrt_softplus"]
GroupScore = Literal["top2_sum", "max"]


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
    """

    x: Tensor
    x_scale: Tensor | None
    slots: Tensor
    counts: Tensor
    offsets: Tensor
    dropped: Tensor
    row_experts: Tensor | None = None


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
    }
    weights, ids = run("route", arguments)
    return weights, ids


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
        return_row_experts: fill the field `row_experts`.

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
    if flag("dispatch", "return_row_experts", return_row_experts):
        outputs = run_padded("dispatch_with_row_experts", {"caller": "dispatch", **arguments})
        row_experts = outputs[5]
    else:
        outputs, row_experts = run_padded("dispatch", arguments), None
    rows, slots, counts, offsets, dropped = outputs[:5]
    scales = None if x_scale is None else outputs[-1]
    return Dispatched(rows, scales, slots, counts, offsets, dropped, row_experts)


def sort_by_expert(
    expert_ids: Tensor, num_experts: int, align: int = 1, *, first_expert: int = 0
) -> SortedByExpert:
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
    return SortedByExpert(*run("sort_by_expert", arguments))


def combine(x: Tensor, slots: Tensor, weights: Tensor, *, zero_padding: bool = True) -> Tensor:
    """`out[t] = sum(weights[t, k] * x[slots[t, k]])`, in float32 and in the order of k.

    Args:
        x: the experts' results, in either layout of `dispatch`.
        slots: `[T, K]`. A slot outside `x`, such as -1, is skipped whatever its weight.
        weights: `[T, K]`.
        zero_padding: write zeros for a token with no slot. `False` leaves its row unwritten, so
            that a buffer of mostly padding costs only its live rows. A token whose experts are all
            full, or all another rank's, has no slot either.

    Returns:
        `[T, H]`, of the dtype of `x`.
    """
    arguments = {"x": x, "slots": slots, "weights": weights, "zero_padding": zero_padding}
    return run("combine", arguments)[0]
