"""The ops of FastDeploy's speculative step that pass over whole rows."""

from __future__ import annotations

from typing import Any

from paddle import Tensor

from ..._paddle import run
from .logits import PENALTIES, name_tensors

_REST = "cur_dec_lens min_dec_lens eos_token_id seq_lens_this_time row_map starts"

# The order of the op's tensors in 2.6, 2.5 and 2.4.
_BY_COUNT = {
    15: f"token_ids prompt_lens logits {PENALTIES} bad_tokens_lens {_REST}".split(),
    14: f"token_ids logits {PENALTIES} bad_tokens_lens {_REST}".split(),
    13: f"token_ids logits {PENALTIES} {_REST}".split(),
}


def speculate_get_token_penalty_multi_scores(*arguments: Any) -> Tensor:
    """`get_token_penalty_multi_scores` for packed rows. Neither prompt nor drafts are penalised.

    Takes the 14, 15 or 16 positional arguments of FastDeploy 2.4, 2.5 or 2.6.
    """
    function, tensors = "speculate_get_token_penalty_multi_scores", arguments[:-1]
    if len(tensors) not in _BY_COUNT:
        raise TypeError(f"{function}: takes 14, 15 or 16 arguments, got {len(arguments)}")
    named = name_tensors(function, _BY_COUNT[len(tensors)], tensors)
    named.update(max_seq_len=arguments[-1], old_layout=len(tensors) == 13)
    return run("get_token_penalty_multi_scores", named)[0]


def top_p_candidates(
    probs: Tensor,
    top_p: Tensor,
    row_map: Tensor,
    candidates_len: int,
    max_seq_len: int,
    *,
    maps_by_padding: bool | None = None,
) -> list[Tensor]:
    """`[scores, ids, lens]`: each row's best tokens, up to the one that reaches its request's p.

    As upstream has it, the length is 0 if they all fall short, unless p is 1. `row_map` holds
    each row's request or, with `maps_by_padding`, 2.4's padding offset. None tells by the values.
    """
    arguments = {
        "probs": probs,
        "top_p": top_p,
        "row_map": row_map,
        "candidates_len": candidates_len,
        "max_seq_len": max_seq_len,
        "old_layout": maps_by_padding,
    }
    return list(run("top_p_candidates", arguments))
