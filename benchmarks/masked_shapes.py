"""The shapes and inputs of the ops that take `[experts, capacity, width]` with counts."""

from __future__ import annotations

from functools import lru_cache
from typing import NamedTuple

import torch

from .harness import Shared, normal_sets
from .models import Model, distinct

RANKS, DECODE_TOKENS, PREFILL_TOKENS = 8, 128, 4096


class Masked(NamedTuple):
    experts: int
    capacity: int
    width: int
    live_rows: int
    skewed: bool = False


def _on_one_rank(model: Model) -> dict[str, Masked]:
    """A decode buffer has room for every rank's tokens, and a prefill one for twice the mean."""
    experts = model.experts // RANKS
    decode, prefill = DECODE_TOKENS * model.top_k, PREFILL_TOKENS * model.top_k
    room = -(-2 * prefill // experts // 128) * 128
    return {
        f"{RANKS} ranks, decode": Masked(experts, RANKS * DECODE_TOKENS, model.inner, decode),
        f"{RANKS} ranks, prefill": Masked(experts, room, model.inner, prefill),
    }


OF_MODELS = {
    f"{label}, {phase}": shape
    for label, model in distinct(lambda model: (model.experts, model.top_k, model.inner)).items()
    for phase, shape in _on_one_rank(model).items()
}
# Other ways to deploy a few of the models.
VARIANTS = {
    "DeepSeek-V3, 32 ranks, decode": Masked(8, 4096, 2048, 256),
    "DeepSeek-V3, 8 ranks, skewed": Masked(32, 1024, 2048, 4096, skewed=True),
    "DeepSeek-V3, all experts": Masked(256, 128, 2048, 512),
    "Qwen3-30B, decode": Masked(128, 256, 768, 1024),
    "Qwen3-30B, prefill": Masked(128, 256, 768, 16384),
    "ERNIE-21B, decode": Masked(64, 256, 1536, 768),
    "ERNIE-300B, prefill": Masked(8, 4096, 3584, 16384),
}
MASKED = OF_MODELS | VARIANTS
OFF_GRID = {
    "ERNIE-300B TP8, width 448": Masked(64, 256, 448, 4096),
    "gpt-oss, width 2880": Masked(128, 128, 2880, 4096),
}


@lru_cache(maxsize=1)  # neighbouring cases share their inputs, so none may change them
def masked_inputs(shape: Masked, gated: bool) -> tuple[list[Shared], Shared, int]:
    """The input sets, the counts, and how many values the live rows of the output have."""
    ranks = torch.arange(1.0, shape.experts + 1, device="cuda")
    odds = 1 / ranks if shape.skewed else torch.ones_like(ranks)
    choices = torch.multinomial(odds, shape.live_rows, True)
    counts = Shared(choices.bincount(minlength=shape.experts).clamp(max=shape.capacity).int())
    values, halves = int(counts.torch.sum()) * shape.width, 2 if gated else 1
    xs = normal_sets(2 * halves * values, shape.experts, shape.capacity, halves * shape.width)
    return xs, counts, values
