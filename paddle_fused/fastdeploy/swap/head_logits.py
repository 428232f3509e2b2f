"""The LM head's output on its way to our sampler, without the cast and the fill of the padding."""

from __future__ import annotations

import dataclasses
import math
from typing import Any

import paddle
from paddle import Tensor

from ..._vocab_shards import all_gather


@dataclasses.dataclass(frozen=True)
class HeadLogits:
    """Stands for the result of a model's `compute_logits`. It is no tensor, so that nothing can
    take it for that by mistake."""

    values: Tensor
    vocab_size: int
    group: Any = None  # over which the columns are still sharded
    awaits_log_softmax: bool = False


def group_of(logits: Any) -> Any:
    return logits.group if isinstance(logits, HeadLogits) else None


def gathered(logits: Any) -> Any:
    """With all of their columns. Every rank must call this alike."""
    if group_of(logits) is None:
        return logits
    (rows, width), ranks = logits.values.shape, logits.group.nranks
    shards = paddle.empty([ranks, rows, width], logits.values.dtype)
    if rows:  # gloo refuses an empty tensor
        all_gather(shards, logits.values.detach(), logits.group)
    return HeadLogits(shards.transpose([1, 0, 2]).reshape([rows, ranks * width]), logits.vocab_size)


def logits_arguments(logits: Any) -> dict[str, Any]:
    """As our ops take them."""
    if isinstance(logits, HeadLogits):
        return {"logits": logits.values, "vocab_size": logits.vocab_size}
    return {"logits": logits, "vocab_size": None}


def widened(logits: Any) -> Any:
    """As any other reader gets them."""
    if not isinstance(logits, HeadLogits):
        return logits
    wide = gathered(logits).values.astype("float32")
    if logits.vocab_size < wide.shape[-1]:
        wide[:, logits.vocab_size :] = -math.inf
    return wide
