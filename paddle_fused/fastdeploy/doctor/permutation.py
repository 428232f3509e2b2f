"""The doctor's calls of the dispatch and combine ops.

Upstream orders an expert's rows as its atomics fall, so rows are compared through each op's map.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import paddle

import paddle_fused

from ...testing import to_numpy, to_tensor
from ..ops import dispatch
from ..swap import routed_once
from . import routing
from .case import PADDED, Array, Call, Case, Fault, Inputs, Part, View, everything, part

_BLOCK = 32


def _rows(inputs: Inputs, count: int = 0) -> paddle.Tensor:
    return inputs.normal(count or inputs.tokens, inputs.width, dtype="bfloat16")


def _weights(inputs: Inputs) -> paddle.Tensor:
    return to_tensor(inputs.random.random((inputs.tokens, inputs.top_k)) / inputs.top_k)


def _ids(inputs: Inputs, is_padded: bool) -> paddle.Tensor:
    """In a padded buffer the live tokens come first, and some of their experts are elsewhere."""
    ids = inputs.random.random((inputs.tokens, inputs.experts)).argsort()[:, : inputs.top_k]
    if is_padded:
        ids[inputs.tokens // 2 :] = ids[::2, 1::2] = -1
    return to_tensor(ids, "int64")


def _expert_dispatch(inputs: Inputs, quant_type: str = "w16a16", has_bias: bool = False) -> Call:
    correction = routing.bias(inputs) if has_bias else None
    tensors = _rows(inputs), routing.logits(inputs), correction, None
    return Call(*tensors, inputs.top_k, False, quant_type, topk_only_mode=False)


def _by_row(table: paddle.Tensor, rows: Array) -> list[Part]:
    return [Part(np.array(table.shape)), part(table, rows)]


def _sorted_rows(result: Any, call: Call) -> Sequence[Part]:
    rows, ends, row_map, weights, ids, experts, ranges, *_ = result
    tables = [rows, experts, ranges] if "w4afp8" in call.options() else [rows, experts]
    by_choice = [each for table in tables for each in _by_row(table, to_numpy(row_map))]
    return [*by_choice, part(ends), part(weights), part(ids)]


def _routed_dispatch(inputs: Inputs) -> Call:
    """As GLM and DeepSeek call it, on the scores of the swapped `get_moe_scores`."""
    scores, _, _ = routing.moe_scores(inputs).on(routed_once.get_moe_scores)
    return Call(
        _rows(inputs), scores, None, None, inputs.top_k, False, "w16a16", topk_only_mode=True
    )


def _rows_by_expert(result: Any, call: Call) -> Sequence[Part]:
    """A token's choices may come in any order."""
    rows, ends, row_map, weights, ids, *_ = result
    by_expert = np.arange(len(ids))[:, None], to_numpy(ids).argsort(axis=1)
    choices = part(weights, by_expert), part(ids, by_expert)
    return [*_by_row(rows, to_numpy(row_map).T[by_expert]), part(ends), *choices]


def _reduce(inputs: Inputs) -> Call:
    _, _, row_map, weights, ids, *_ = _expert_dispatch(inputs).on(dispatch.moe_expert_dispatch)
    rows = _rows(inputs, inputs.tokens * inputs.top_k)
    return Call(rows, weights, row_map, ids, None, norm_topk_prob=True, routed_scaling_factor=1.0)


def _ep_dispatch(inputs: Inputs, is_padded: bool, quant_type: str = "w16a16") -> Call:
    ids = _ids(inputs, is_padded)
    counts = np.bincount(to_numpy(ids).ravel() + 1, minlength=inputs.experts + 1)[1:].tolist()
    return Call(_rows(inputs), ids, _weights(inputs), None, counts, sum(counts), quant_type)


def _through(row_map: paddle.Tensor, *tables: paddle.Tensor) -> list[Part]:
    rows = to_numpy(row_map)
    return [Part(rows >= 0), *(x for table in tables for x in _by_row(table, rows[rows >= 0]))]


def _ep_rows(result: Any, call: Call) -> Sequence[Part]:
    rows, row_map, ends, weights, _, _, experts, ranges = result
    tables = [rows, weights, experts, *[ranges] * ("w4afp8" in call.options())]
    return [*_through(row_map, *tables), part(ends)]


def _fp8_dispatch(inputs: Inputs, is_padded: bool) -> Call:
    ids = _ids(inputs, is_padded)
    counts = to_numpy(dispatch.count_tokens_per_expert_func(ids, inputs.experts))
    tensors = *paddle_fused.quantize(_rows(inputs), "fp8_block"), ids, _weights(inputs)
    rooms = (True, int(counts[1].sum())) if is_padded else (False, -1)
    return Call(*tensors, *(to_tensor(row, "int32") for row in counts), *rooms)


def _fp8_rows(result: Any, call: Call) -> Sequence[Part]:
    rows, scales, row_map, running, ends, weights, _, _, experts = result
    return [*_through(row_map, rows, scales, weights), part(running), part(ends), part(experts)]


def _ue8m0_dispatch(inputs: Inputs) -> Call:
    """With two words a row, each of them its own, since a row of one has no order to mistake."""
    call = _fp8_dispatch(inputs, False)
    words = to_tensor(np.arange(2 * inputs.tokens).reshape(-1, 2), "int32")
    return Call(call.arguments[0], words, *call.arguments[2:])


def _sent_scales(result: Any, call: Call) -> Sequence[Part]:
    rows = to_numpy(result[2])
    return [part(result[1], rows[rows >= 0])]


def _exact_scales(call: Call) -> Sequence[Array]:
    """By expert, and then by token."""
    scales, ids = map(to_numpy, call.arguments[1:3])
    return [scales[np.argsort(ids, axis=None, kind="stable") // ids.shape[1]]]


def _ep_combine(inputs: Inputs, is_padded: bool) -> Call:
    sent = _ep_dispatch(inputs, is_padded).on(dispatch.ep_moe_expert_dispatch)
    rows, row_map, _, weights, chosen, *_ = sent
    return Call(_rows(inputs, len(rows)), weights, row_map, chosen, None, False, 1.0)


def _counts(inputs: Inputs, is_padded: bool) -> Call:
    return inputs.declared_call(_ids(inputs, is_padded), inputs.experts, True)


def _preprocess(inputs: Inputs, is_padded: bool) -> Call:
    return Call(_ids(inputs, is_padded), inputs.experts, _BLOCK)


def _blocks(result: Any, call: Call) -> Sequence[Part]:
    slots, experts, (total,) = map(to_numpy, result)
    pairs = np.c_[experts[: total // _BLOCK].repeat(_BLOCK), slots[:total]]
    return [Part(pairs[np.lexsort(pairs.T)])]


def _permute(inputs: Inputs, is_padded: bool) -> Call:
    tensors = *paddle_fused.quantize(_rows(inputs), "fp8_block"), _ids(inputs, is_padded)
    return Call(*tensors, inputs.experts, inputs.tokens)


def _masked_rows(result: Any, call: Call) -> Sequence[Part]:
    rows, scales, slots, counts = result
    slots = to_numpy(slots)
    places = np.divmod(slots[slots >= 0], rows.shape[1])
    return [part(rows, places), part(scales, places), Part(slots // rows.shape[1]), part(counts)]


def _depermute(inputs: Inputs, is_padded: bool) -> Call:
    rows = inputs.normal(inputs.top_k, inputs.tokens, inputs.width, dtype="bfloat16")
    slots = inputs.random.permutation(inputs.tokens * inputs.top_k).reshape(inputs.tokens, -1)
    slots[to_numpy(_ids(inputs, is_padded)) < 0] = -1
    return Call(rows, to_tensor(slots, "int32"), _weights(inputs), inputs.tokens)


def _live_tokens(result: Any, call: Call) -> Sequence[Part]:
    return [part(result, (to_numpy(call.arguments[1]) >= 0).any(axis=1))]


def _full_and_padded(
    build: Callable[[Inputs, bool], Call], view: View = everything, **padded: Any
) -> list[Case]:
    return [
        Case(lambda inputs: build(inputs, False), view),
        Case(lambda inputs: build(inputs, True), view, PADDED, **padded),
    ]


_PREPROCESS = _full_and_padded(_preprocess, _blocks, applies=lambda x: x.release.skips_minus_one)

CASES = {
    "moe_expert_dispatch": [
        Case(_expert_dispatch, _sorted_rows),
        Case(
            partial(_expert_dispatch, has_bias=True), _sorted_rows, routing.WITH_BIAS, routing.WIDE
        ),
        Case(partial(_expert_dispatch, quant_type="w4afp8"), _sorted_rows, "dynamic FP8"),
        Case(_routed_dispatch, _rows_by_expert, "after get_moe_scores"),
    ],
    "moe_expert_reduce": [Case(_reduce)],
    "ep_moe_expert_dispatch": [
        *_full_and_padded(_ep_dispatch, _ep_rows),
        Case(lambda inputs: _ep_dispatch(inputs, True, "w4afp8"), _ep_rows, "dynamic FP8"),
    ],
    "ep_moe_expert_dispatch_fp8": [
        *_full_and_padded(_fp8_dispatch, _fp8_rows),
        Case(
            _ue8m0_dispatch,
            _sent_scales,
            "row-major UE8M0 scales",
            routing.WIDE._replace(width=1024, experts=32),
            Fault("reads them as column-major", _exact_scales),
        ),
    ],
    "ep_moe_expert_combine": _full_and_padded(_ep_combine),
    "count_tokens_per_expert_func": _full_and_padded(_counts),
    "tritonmoe_preprocess": _PREPROCESS,
    "tritonmoe_preprocess_func": _PREPROCESS,
    "prefill_permute_to_masked_gemm": _full_and_padded(_permute, _masked_rows),
    "depermute_prefill_combine": _full_and_padded(_depermute, _live_tokens),
}
