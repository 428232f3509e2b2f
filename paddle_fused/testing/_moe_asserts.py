"""Compares the results of route, dispatch and combine with the references."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import paddle
from numpy.typing import NDArray

from . import moe
from ._compare import (
    EPSILON,
    UNDERFLOW,
    as_array,
    assert_between,
    assert_dtype,
    assert_equal,
    assert_rounded,
    assert_shape,
    require,
)
from ._differences import loss_gradient, slope_along
from .formats import unswizzle
from .moe import Floats, Integers
from .tensors import to_numpy

Flags = NDArray[np.bool_]

# An exponent of 20 carries 20 float32 roundings into its result, and a sum of 4,096 scores 64.
WEIGHT_RTOL = 1e-5

# The relative and the absolute error of rounding once.
_ROUNDING = {"float32": (EPSILON, 0.0), "float16": (2**-11, 2**-25), "bfloat16": (2**-8, 0.0)}


def assert_routed(
    weights: paddle.Tensor,
    chosen: paddle.Tensor,
    logits: Floats,
    top_k: int,
    *,
    least_firm_share: float = 0.5,
    **options: Any,
) -> None:
    """Scores that float32 cannot tell apart may come in either order.

    At least `least_firm_share` of the tokens must have no such scores, or little would be tested.
    """
    assert_dtype(weights, "float32", "the weights of route")
    assert_dtype(chosen, "int64", "the ids of route")
    ids, wanted = to_numpy(chosen), moe.route(logits, top_k, **options)[1]
    assert_shape(ids, wanted, "the ids of route")
    if options.get("expert_ids") is None:
        padding = wanted[:, :1] < 0
        experts = logits.shape[1] // options.get("num_routers", 1)
        require(padding | (0 <= ids) & (ids < experts), "the ids of route are in range")
        require(padding | (np.diff(np.sort(ids)) > 0), "the ids of route are distinct")
        close, excused = _close_calls(logits, ids, wanted, **options) & ~padding.T
        require(np.sum(~close) >= least_firm_share * len(ids), "these inputs test enough")
        wanted = np.where(excused[:, None], ids, wanted)
    assert_equal(ids, wanted, "the ids of route")

    expected, _ = moe.route(logits, top_k, **{**options, "expert_ids": ids})
    error = WEIGHT_RTOL * abs(expected) + UNDERFLOW
    assert_between(weights, expected - error, expected + error, "the weights of route")


def _close_calls(
    logits: Floats,
    ids: Integers,
    wanted: Integers,
    *,
    scoring: str = "softmax",
    bias: Any = None,
    n_group: int = 1,
    topk_group: int = 1,
    group_score: str = "top2_sum",
    num_routers: int = 1,
    **_: Any,
) -> Flags:
    """The tokens whose choice float32 cannot resolve, and those among them whose `ids` will do."""
    tokens, experts = len(logits), logits.shape[1] // num_routers
    everyone = np.broadcast_to(np.arange(experts), (tokens, experts))
    scorer: dict[str, Any] = {"scoring": scoring, "num_routers": num_routers}
    scores = moe.route(logits, experts, renormalize=False, expert_ids=everyone, **scorer)[0]
    shift = np.ravel(0.0 if bias is None else bias)
    is_nan = num_routers == 1 and np.isnan(logits)
    biased = np.where(is_nan, 0 if bias is None else -np.inf, scores + shift)
    resolution = 1e-6 * (scores.max(axis=1, keepdims=True) + abs(shift).max())

    def are_near(gaps: Floats) -> Flags:
        return (gaps != 0) & (abs(gaps) < resolution)

    close, excused = np.zeros((2, tokens), bool)
    with np.errstate(invalid="ignore"):
        if topk_group < n_group:
            pairs = moe._group_leaders(biased, n_group, group_score)
            order = np.argsort(-pairs.sum(axis=2))
            gaps = pairs - pairs[np.arange(tokens), order[:, topk_group - 1], None]
            contested = abs(gaps.sum(axis=2)) < resolution
            close |= (contested & gaps.any(axis=2)).any(axis=1)
            excused |= close & contested[np.arange(tokens), order[:, topk_group]]
        if bias is not None or num_routers > 1:  # otherwise the logits themselves give the order
            depth = min(ids.shape[1] + 1, experts // n_group * topk_group)
            best = moe.route(
                logits,
                depth,
                bias=bias,
                n_group=n_group,
                topk_group=topk_group,
                group_score=group_score,
                **scorer,
            )[1]
            crowded = are_near(np.diff(np.take_along_axis(biased, best, 1))).any(axis=1)
            got, expected = (np.take_along_axis(biased, i, 1) for i in (ids, wanted))
            close |= crowded
            excused |= crowded & (are_near(got - expected) | (ids == wanted)).all(axis=1)
    return np.stack([close, excused])


def assert_route_gradient(
    gradient: paddle.Tensor, logits: Floats, d_weights: Floats, dtype: str, **options: Any
) -> None:
    """`options` include the `expert_ids` that were chosen.

    It is checked along a random direction for each token and, up to 512 logits, one by one.
    """
    what, (tokens, top_k) = "the gradient of route", d_weights.shape
    assert_shape(gradient, logits, what)

    def terms(values: Floats) -> Floats:
        return moe.route(values, top_k, **options)[0] * d_weights

    rows = to_numpy(gradient).reshape(tokens, logits.shape[-1])
    direction = np.random.default_rng(0).choice([-1.0, 1.0], rows.shape)
    slope = slope_along(terms, logits.reshape(rows.shape), direction, 1e-5).sum(1)
    relative, absolute = _ROUNDING[dtype]
    error = 2 * WEIGHT_RTOL * abs(moe.route(logits, top_k, **options)[0]).sum(1)
    error += (relative * abs(rows) + absolute).sum(1)
    assert_between((rows * direction).sum(1), slope - error, slope + error, what)

    if logits.size <= 512:
        expected = loss_gradient(lambda values: terms(values).sum(), logits)
        error = WEIGHT_RTOL * abs(terms(logits)).max(initial=0)
        assert_rounded(gradient, expected, dtype, error, what)


def assert_scale_gradient(gradient: Any, logits: Floats, d_weights: Floats, **options: Any) -> None:
    """`options` include the `expert_ids` that were chosen, and the `expert_scale`."""
    experts = np.arange(len(options.pop("expert_scale")))
    weights, ids = moe.route(logits, d_weights.shape[1], **options)
    terms = (ids.ravel() == experts[:, None]) * (weights * d_weights).ravel()
    error = (WEIGHT_RTOL + len(ids) * EPSILON) * abs(terms).sum(axis=1)
    assert_rounded(gradient, terms.sum(axis=1), "float32", error, "the gradient of expert_scale")


def assert_live_rows_equal(
    actual: Any, expected: NDArray[Any], slots: Integers, what: str = "the rows"
) -> None:
    assert_shape(actual, expected, what)
    live = np.unravel_index(slots[slots >= 0], expected.shape[:-1])
    assert_equal(as_array(actual)[live], expected[live], what)


def assert_dispatched(
    sent: Any, expected: moe.Dispatched, zero_padding: bool = False, scale_layout: str | None = None
) -> None:
    for name in ("slots", "counts", "offsets", "dropped"):
        assert_dtype(getattr(sent, name), "int32", f"the {name} of dispatch")
        assert_equal(getattr(sent, name), getattr(expected, name), f"the {name} of dispatch")
    require((sent.x_scale is None) == (expected.x_scale is None), "dispatch returns given scales")
    scales: list[Any] = [sent.x_scale, expected.x_scale]
    if expected.x_scale is not None and scale_layout == "swizzled":
        assert_shape(sent.x_scale, expected.x_scale, "the scales of dispatch")
        num_rows = expected.x.shape[-2]
        scales = [unswizzle(as_array(table))[..., :num_rows, :] for table in scales]
    elif expected.x_scale is not None and scale_layout and min(expected.x_scale.shape[-2:]) > 1:
        axis = -2 if scale_layout == "column_major" else -1
        require(sent.x_scale.strides[axis] == 1, f"the scales of dispatch are {scale_layout}")
    for name, actual, wanted in [("rows", sent.x, expected.x), ("scales", scales[0], scales[1])]:
        if wanted is not None and zero_padding:
            assert_equal(actual, wanted, f"the {name} of dispatch")
        elif wanted is not None:
            assert_live_rows_equal(actual, wanted, expected.slots, f"the {name} of dispatch")


def assert_sorted(rows: Any, expected: tuple[Integers, Integers, Integers]) -> None:
    for name, actual, wanted in zip(("choices", "block experts", "rows"), rows, expected):
        assert_dtype(actual, "int32", f"the {name} of sort_by_expert")
        assert_equal(actual, wanted, f"the {name} of sort_by_expert")


def assert_replicated(chosen: Any, ids: Integers, replicas: Integers, num_physical: int) -> None:
    """Any of an expert's copies will do. `replicas` is `[E, W]`, and holds no id twice."""
    physical, known = to_numpy(chosen[0]), (0 <= ids) & (ids < len(replicas))
    assert_dtype(chosen[0], "int64", "the ids of choose_replicas")
    assert_shape(physical, ids, "the ids of choose_replicas")
    copies = np.where(known[..., None], replicas[np.where(known, ids, 0)], -1)
    is_a_copy = (copies == physical[..., None]).any(axis=-1) & (physical >= 0)
    require(np.where(copies[..., 0] < 0, physical == -1, is_a_copy), "each id names a replica")
    counts = np.bincount(physical[physical >= 0], minlength=num_physical)
    assert_equal(chosen[1], counts, "the counts of choose_replicas")
    loads = np.bincount(ids[known], minlength=len(replicas))
    assert_equal(chosen[2], loads, "the loads of choose_replicas")


def assert_combined(
    actual: Any,
    x: Floats,
    slots: Integers,
    weights: Floats,
    dtype: str,
    what: str = "combine",
    add: Sequence[Floats] = (),
) -> None:
    """A term of the float32 sum is rounded at most once for each term."""
    sizes = moe.combine(abs(x), slots, abs(weights), add=[abs(each) for each in add])
    error = (slots.shape[1] + len(add)) * EPSILON * sizes
    assert_rounded(actual, moe.combine(x, slots, weights, add=list(add)), dtype, error, what)


def assert_dispatch_gradient(actual: Any, d_rows: Floats, slots: Integers, dtype: str) -> None:
    ones = np.ones(slots.shape)
    assert_combined(actual, d_rows, slots, ones, dtype, "the gradient of dispatch")


def assert_combine_gradients(
    gradients: Any,
    x: Floats,
    slots: Integers,
    weights: Floats,
    d_out: Floats,
    dtype: str,
    weight_dtype: str = "float32",
) -> None:
    """`gradients` are those of `x` and `weights`."""
    rows = x.reshape(int(np.prod(x.shape[:-1])), x.shape[-1])
    live = (0 <= slots) & (slots < len(rows))
    d_choices = d_out[np.nonzero(live)[0]]

    # A row that is named once has one product, which is rounded correctly.
    d_rows, sizes = np.zeros((2, *rows.shape))
    np.add.at(d_rows, slots[live], weights[live][:, None] * d_choices)
    np.add.at(sizes, slots[live], abs(weights[live][:, None] * d_choices))
    uses = np.bincount(slots[live], minlength=len(rows))[:, None]
    error = (np.where(uses > 1, uses, 0) * EPSILON * sizes).reshape(x.shape)
    what = "the gradient of combine for"
    assert_rounded(gradients[0], d_rows.reshape(x.shape), dtype, error, f"{what} x")

    terms = np.zeros((*slots.shape, rows.shape[1]))
    terms[live] = rows[slots[live]] * d_choices
    error = (rows.shape[1] + 1) * EPSILON * abs(terms).sum(-1)
    assert_rounded(gradients[1], terms.sum(-1), weight_dtype, error, f"{what} weights")
