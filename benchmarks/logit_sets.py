"""The samplers' input sets on the GPU."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache, lru_cache

import torch

from .harness import Shared, num_sets
from .rows import XLM_ROBERTA, VOCAB, real_rows, xlm_roberta_rows


@cache
def _model_rows(kind: str, vocab: int) -> torch.Tensor:
    rows = xlm_roberta_rows() if kind == XLM_ROBERTA else real_rows(vocab)
    return torch.from_numpy(rows).cuda()


@lru_cache(maxsize=1)  # neighbouring cases share their inputs, so none may change them
def logit_sets(
    kind: str, batch: int, dtype: torch.dtype = torch.float32, vocab: int = VOCAB
) -> list[Shared]:
    """`kind` is "real", "flat", "equal" or the second model, whose rows keep their own size."""
    model = None if kind in ("flat", "equal") else _model_rows(kind, vocab).to(dtype)
    width = vocab if model is None else model.shape[1]

    def rows(first: int) -> torch.Tensor:
        if model is not None:
            return model[(first + torch.arange(batch)) % len(model)]
        normal = torch.randn(batch, width, device="cuda", dtype=torch.bfloat16)
        return (normal * (kind == "flat")).to(dtype)

    return [Shared(rows(i * batch)) for i in range(num_sets(batch * width * dtype.itemsize))]


def size_of(xs: Sequence[Shared]) -> int:
    return xs[0].torch.nbytes
