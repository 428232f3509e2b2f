"""The doctor's calls of the routing, dispatch and combine ops.

Upstream orders an expert's rows as its atomics fall, so rows are compared through each op's map.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import paddle

import paddle_fused

from ...testing import to_numpy, to_tensor
from .. import _dispatch
from .case import Call, Case, Inputs, Part, everything, part

_GROUPS = 4, 2  # and how many of them are kept
_BLOCK = 32


def _rows(inputs: Inputs, count: int = 0) -> paddle.Tensor:
    return inputs.normal(count or inputs.tokens, inputs.width, dtype="bfloat16")


def _logits(inputs: Inputs) -> paddle.Tensor:
    return inputs.normal(inputs.tokens, inputs.experts)


def _bias(inputs: Inputs) -> paddle.Tensor:
    return to_tensor(inputs.random.random(inputs.experts) / 10)


def _weights(inputs: Inputs) -> paddle.Tensor:
    return to_tensor(inputs.random.random((inputs.tokens, inputs.top_k)) / inputs.top_k)


def _noaux(inputs: Inputs) -> Call:
    scores = inputs.random.random((inputs.tokens, inputs.experts))
    biased = to_tensor(scores + to_numpy(_bias(inputs)))
    return Call(to_tensor(scores), biased, *_GROUPS, inputs.top_k, True, 2.5)


def _redundant(inputs: Inputs) -> Call:
    """With one copy of each expert, since upstream's choice among several is its own."""
    table = np.c_[inputs.random.permutation(inputs.experts), np.full(inputs.experts, -1)]
    return Call(
        gating_logits=_logits(inputs),
        expert_id_to_ep_rank_array=to_tensor(table, "int32"),
        expert_in_rank_num_list=to_tensor(np.ones(inputs.experts), "int32"),
        tokens_per_expert_stats_list=to_tensor(np.arange(inputs.experts), "int32"),
        bias=None,
        moe_topk=inputs.top_k,
        apply_norm_weight=True,
        enable_softmax_top_k_fused=False,
        redundant_ep_rank_num_plus_one=2,
    )


def _with_loads(result: Any, call: Call) -> Sequence[Part]:
    return [*everything(result, call), part(call.named["tokens_per_expert_stats_list"])]


def _expert_dispatch(inputs: Inputs) -> Call:
    tensors = _rows(inputs), _logits(inputs), None, None
    return Call(*tensors, inputs.top_k, False, "w16a16", topk_only_mode=False)


def _sorted_rows(result: Any, call: Call) -> Sequence[Part]:
    rows, ends, row_map, weights, ids, experts, *_ = result
    by_choice = [part(table, to_numpy(row_map)) for table in (rows, experts)]
    return [*by_choice, part(ends), part(weights), part(ids)]


def _reduce(inputs: Inputs) -> Call:
    _, _, row_map, weights, ids, *_ = _expert_dispatch(inputs).on(_dispatch.moe_expert_dispatch)
    rows = _rows(inputs, inputs.tokens * inputs.top_k)
    return Call(rows, weights, row_map, ids, None, norm_topk_prob=True, routed_scaling_factor=1.0)


def _ep_dispatch(inputs: Inputs) -> Call:
    ids = inputs.expert_ids()
    counts = np.bincount(ids.ravel(), minlength=inputs.experts).tolist()
    tensors = _rows(inputs), to_tensor(ids, "int64"), _weights(inputs)
    return Call(*tensors, None, counts, ids.size, "w16a16")


def _through(row_map: paddle.Tensor, *by_row: paddle.Tensor) -> list[Part]:
    rows = to_numpy(row_map)
    return [Part(rows >= 0), *(part(table, rows[rows >= 0]) for table in by_row)]


def _ep_rows(result: Any, call: Call) -> Sequence[Part]:
    rows, row_map, ends, weights, _, _, experts, *_ = result
    return [*_through(row_map, rows, weights, experts), part(ends)]


def _fp8_dispatch(inputs: Inputs) -> Call:
    ids = to_tensor(inputs.expert_ids(), "int64")
    counts = to_numpy(_dispatch.count_tokens_per_expert_func(ids, inputs.experts))
    tensors = *paddle_fused.quantize(_rows(inputs), "fp8_block"), ids, _weights(inputs)
    return Call(*tensors, *(to_tensor(row, "int32") for row in counts), False, -1)


def _fp8_rows(result: Any, call: Call) -> Sequence[Part]:
    rows, scales, row_map, running, ends, weights, _, _, experts = result
    return [*_through(row_map, rows, scales, weights), part(running), part(ends), part(experts)]


def _ep_combine(inputs: Inputs) -> Call:
    rows, row_map, _, weights, chosen, *_ = _ep_dispatch(inputs).on(
        _dispatch.ep_moe_expert_dispatch
    )
    return Call(_rows(inputs, len(rows)), weights, row_map, chosen, None, False, 1.0)


def _ids(inputs: Inputs, *options: int) -> Call:
    return Call(to_tensor(inputs.expert_ids(), "int64"), inputs.experts, *options)


def _blocks(result: Any, call: Call) -> Sequence[Part]:
    slots, experts, (total,) = map(to_numpy, result)
    pairs = np.c_[experts[: total // _BLOCK].repeat(_BLOCK), slots[:total]]
    return [Part(pairs[np.lexsort(pairs.T)])]


def _permute(inputs: Inputs) -> Call:
    ids = to_tensor(inputs.expert_ids(), "int64")
    tensors = *paddle_fused.quantize(_rows(inputs), "fp8_block"), ids
    return Call(*tensors, inputs.experts, inputs.tokens, False)


def _masked_rows(result: Any, call: Call) -> Sequence[Part]:
    rows, scales, slots, counts = result
    places = np.divmod(to_numpy(slots), rows.shape[1])
    return [part(rows, places), part(scales, places), Part(places[0]), part(counts)]


def _depermute(inputs: Inputs) -> Call:
    rows = inputs.normal(inputs.top_k, inputs.tokens, inputs.width, dtype="bfloat16")
    slots = inputs.random.permutation(inputs.tokens * inputs.top_k).reshape(inputs.tokens, -1)
    return Call(rows, to_tensor(slots, "int32"), _weights(inputs), inputs.tokens)


CASES = {
    "moe_topk_select": Case(lambda x: Call(_logits(x), None, x.top_k, True, False)),
    "moe_redundant_topk_select": Case(_redundant, _with_loads),
    "noaux_tc": Case(_noaux),
    "grouped_topk": Case(lambda x: Call(_logits(x), _bias(x), *_GROUPS, x.top_k, True, 2.5)),
    "layers get_moe_scores": Case(
        lambda x: Call(_logits(x), *_GROUPS, x.top_k, 2.5, _bias(x), True)
    ),
    "moe_expert_dispatch": Case(_expert_dispatch, _sorted_rows),
    "moe_expert_reduce": Case(_reduce),
    "ep_moe_expert_dispatch": Case(_ep_dispatch, _ep_rows),
    "ep_moe_expert_dispatch_fp8": Case(_fp8_dispatch, _fp8_rows),
    "ep_moe_expert_combine": Case(_ep_combine),
    "count_tokens_per_expert_func": Case(_ids),
    "tritonmoe_preprocess": Case(lambda inputs: _ids(inputs, _BLOCK), _blocks),
    "tritonmoe_preprocess_func": Case(lambda inputs: _ids(inputs, _BLOCK), _blocks),
    "prefill_permute_to_masked_gemm": Case(_permute, _masked_rows),
    "depermute_prefill_combine": Case(_depermute),
}
