"""The doctor's calls of the routers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import paddle

from ...testing import moe as reference
from ...testing import to_numpy, to_tensor
from .case import Array, Call, Case, Fault, Inputs, Part, Sizes, part

# DeepSeek-V3's router. Upstream has kernels of their own for some numbers of experts.
WIDE = Sizes(tokens=64, width=128, experts=256, top_k=8, vocab=0)
WITH_BIAS = "256 experts with a bias"
_TWO_COPIES = "two copies of each expert"
_SCALE = 2.5


def logits(inputs: Inputs) -> paddle.Tensor:
    return inputs.normal(inputs.tokens, inputs.experts)


def bias(inputs: Inputs) -> paddle.Tensor:
    """As large as a high softmax score, so that it changes the choice."""
    return to_tensor(inputs.random.random((1, inputs.experts)) * 4 / inputs.experts)


def _groups(inputs: Inputs) -> tuple[int, int, int]:
    """How many groups there are, how many of them are kept, and how many experts."""
    return (8, 4, inputs.top_k) if inputs.experts == WIDE.experts else (4, 2, inputs.top_k)


def _select(inputs: Inputs, has_bias: bool) -> Call:
    return Call(logits(inputs), bias(inputs) if has_bias else None, inputs.top_k, True, False)


def _exact_selection(call: Call) -> Sequence[Array]:
    scores, correction, top_k = call.arguments[:3]
    weights, ids = reference.route(to_numpy(scores), top_k, bias=to_numpy(correction))
    return ids, weights


def _noaux(inputs: Inputs) -> Call:
    scores = inputs.random.random((inputs.tokens, inputs.experts))
    biased = to_tensor(scores + to_numpy(bias(inputs)))
    return Call(to_tensor(scores), biased, *_groups(inputs), True, _SCALE)


def _grouped(inputs: Inputs) -> Call:
    return Call(logits(inputs), bias(inputs), *_groups(inputs), True, _SCALE)


def moe_scores(inputs: Inputs, **tables: Any) -> Call:
    return Call(logits(inputs), *_groups(inputs), _SCALE, bias(inputs), True, **tables)


def _tables(inputs: Inputs, copies: int) -> dict[str, Any]:
    table = inputs.random.permutation(2 * inputs.experts).reshape(-1, 2)
    return {
        "expert_id_to_ep_rank_array": to_tensor(
            np.where([0, 1] < np.r_[copies], table, -1), "int32"
        ),
        "expert_in_rank_num_list": to_tensor(np.full(inputs.experts, copies), "int32"),
        "tokens_per_expert_stats_list": to_tensor(np.arange(inputs.experts), "int32"),
        "redundant_ep_rank_num_plus_one": 2,
    }


def _redundant(inputs: Inputs, copies: int) -> Call:
    return Call(
        gating_logits=logits(inputs),
        bias=bias(inputs),
        moe_topk=inputs.top_k,
        apply_norm_weight=True,
        enable_softmax_top_k_fused=False,
        **_tables(inputs, copies),
    )


def _by_expert(ids: paddle.Tensor, weights: paddle.Tensor, call: Call) -> Sequence[Part]:
    """Each side has its own way to choose among copies, so this names their experts, or -1."""
    table = to_numpy(call.named["expert_id_to_ep_rank_array"])
    expert_of = {copy: expert for (expert, _), copy in np.ndenumerate(table) if copy >= 0}
    experts = np.vectorize(lambda copy: expert_of.get(copy, -1))(to_numpy(ids))
    return Part(experts), part(weights), part(call.named["tokens_per_expert_stats_list"])


def _selected_copies(result: Any, call: Call) -> Sequence[Part]:
    return _by_expert(result[0], result[1], call)


def _scored_copies(result: Any, call: Call) -> Sequence[Part]:
    return _by_expert(result[2], result[1], call)


def _with_loads(routed: tuple[Array, Array], call: Call) -> Sequence[Array]:
    (weights, ids), before = routed, to_numpy(call.named["tokens_per_expert_stats_list"])
    return ids, weights, before + np.bincount(ids.ravel(), minlength=len(before))


def _exact_redundant(call: Call) -> Sequence[Array]:
    scores, correction = (to_numpy(call.named[name]) for name in ("gating_logits", "bias"))
    return _with_loads(reference.route(scores, call.named["moe_topk"], bias=correction), call)


def _exact_moe_scores(call: Call) -> Sequence[Array]:
    scores, n_group, topk_group, top_k, scale, correction, _ = call.arguments
    routed = reference.route(
        to_numpy(scores),
        top_k,
        scoring="sigmoid",
        bias=to_numpy(correction),
        n_group=n_group,
        topk_group=topk_group,
        routed_scale=scale,
    )
    return _with_loads(routed, call)


_WRONG_COPY = "takes some copies from outside the expert's row of the table"

CASES = {
    "moe_topk_select": [
        Case(lambda inputs: _select(inputs, False)),
        Case(
            lambda inputs: _select(inputs, True),
            title=WITH_BIAS,
            sizes=WIDE,
            fault=Fault("gives half of the experts another's bias", _exact_selection),
        ),
    ],
    "moe_redundant_topk_select": [
        Case(lambda inputs: _redundant(inputs, 1), _selected_copies),
        Case(lambda inputs: _redundant(inputs, 1), _selected_copies, WITH_BIAS, WIDE),
        Case(
            lambda inputs: _redundant(inputs, 2),
            _selected_copies,
            _TWO_COPIES,
            WIDE,
            Fault(_WRONG_COPY, _exact_redundant),
        ),
    ],
    "noaux_tc": [Case(_noaux), Case(_noaux, title=WITH_BIAS, sizes=WIDE)],
    "grouped_topk": [Case(_grouped), Case(_grouped, title=WITH_BIAS, sizes=WIDE)],
    "layers get_moe_scores": [
        Case(moe_scores),
        Case(moe_scores, title=WITH_BIAS, sizes=WIDE),
        Case(
            lambda inputs: moe_scores(inputs, **_tables(inputs, 2)),
            _scored_copies,
            _TWO_COPIES,
            WIDE,
            Fault(_WRONG_COPY, _exact_moe_scores),
        ),
    ],
}
