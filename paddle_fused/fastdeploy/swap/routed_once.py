"""GLM and DeepSeek give the scores of `get_moe_scores` to `moe_expert_dispatch`, only for it to
choose the same experts again. So each thread remembers its last choices, in a graph too."""

from __future__ import annotations

import functools
import threading
from typing import Any, NamedTuple

from paddle import Tensor

from ..._paddle import run
from ..ops import dispatch, routing

_last = threading.local()  # a graph's values take no attribute


class _Choices(NamedTuple):
    scores: Tensor
    weights: Tensor
    ids: Tensor
    versions: list[int]


def _versions(*tensors: Tensor) -> list[int]:
    """Each update in place counts them up. A graph's values have none."""
    return [tensor.inplace_version for tensor in tensors if isinstance(tensor, Tensor)]


@functools.wraps(routing.get_moe_scores)
def get_moe_scores(
    gating_output: Tensor,
    n_group: int,
    topk_group: int,
    top_k: int,
    routed_scaling_factor: float,
    e_score_correction_bias: Tensor | None,
    renormalize: bool = False,
    expert_id_to_ep_rank_array: Tensor | None = None,
    *more: Any,
    **named: Any,
) -> tuple[Tensor, Tensor, Tensor]:
    scores, weights, ids = routing.get_moe_scores(
        gating_output,
        n_group,
        topk_group,
        top_k,
        routed_scaling_factor,
        e_score_correction_bias,
        renormalize,
        expert_id_to_ep_rank_array,
        *more,
        **named,
    )
    # Otherwise the ids are those of copies, or the chosen experts do not have the best scores.
    if expert_id_to_ep_rank_array is None and routed_scaling_factor > 0:
        _last.choices = _Choices(scores, weights, ids, _versions(scores, weights, ids))
    return scores, weights, ids


@functools.wraps(dispatch.moe_expert_dispatch)
def moe_expert_dispatch(*arguments: Any, **named: Any) -> list[Tensor]:
    given = dispatch.expert_dispatch_arguments(*arguments, **named)
    choices = vars(_last).pop("choices", None)
    if (
        choices is None
        or given["logits"] is not choices.scores
        or given["bias"] is not None
        or given["topk_only_mode"] is not True
        or given["top_k"] != choices.ids.shape[-1]
        or choices.versions != _versions(*choices[:3])
    ):
        return list(run("moe_expert_dispatch", given))
    outputs = list(run("moe_expert_dispatch", {**given, "routed_ids": choices.ids}))
    outputs[3] = choices.weights
    return outputs
