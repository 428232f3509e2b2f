"""The LM head's output on its way to our sampler, without the cast and the fill of the padding."""

from __future__ import annotations

import dataclasses
import math
from typing import Any

from paddle import Tensor


@dataclasses.dataclass(frozen=True)
class HeadLogits:
    """Stands for the result of a model's `compute_logits`. It is no tensor, so that nothing can
    take it for that by mistake."""

    values: Tensor
    vocab_size: int
    awaits_log_softmax: bool = False


def logits_arguments(logits: Any) -> dict[str, Any]:
    """As our ops take them."""
    if isinstance(logits, HeadLogits):
        return {"logits": logits.values, "vocab_size": logits.vocab_size}
    return {"logits": logits, "vocab_size": None}


def widened(logits: Any) -> Any:
    """As any other reader gets them."""
    if not isinstance(logits, HeadLogits):
        return logits
    wide = logits.values.astype("float32")
    if logits.vocab_size < wide.shape[-1]:
        wide[:, logits.vocab_size :] = -math.inf
    return wide
