"""The samplers' input sets on the GPU."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache, lru_cache

import torch

from .harness import Shared
from .rows import GPT2, VOCAB, XLM_ROBERTA, gpt2_rows, real_rows, xlm_roberta_rows
from .timing import num_sets

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}

Rows = tuple[str, int, torch.dtype, int]  # the arguments of logit_sets


@cache
def _model_rows(kind: str, vocab: int) -> torch.Tensor:
    widened = gpt2_rows if kind == GPT2 else real_rows
    rows = xlm_roberta_rows() if kind == XLM_ROBERTA else widened(vocab)
    return torch.from_numpy(rows).cuda()


@lru_cache(maxsize=1)  # neighbouring cases share their inputs, so none may change them
def logit_sets(
    kind: str, batch: int, dtype: torch.dtype = torch.float32, vocab: int = VOCAB
) -> list[Shared]:
    """`kind` is "real", "flat", "equal", GPT-2 or XLM-RoBERTa, whose rows keep their own size."""
    model = None if kind in ("flat", "equal") else _model_rows(kind, vocab).to(dtype)
    width = vocab if model is None else model.shape[1]

    def rows(first: int) -> torch.Tensor:
        if model is not None:
            return model[torch.arange(first, first + batch, device="cuda") % len(model)]
        normal = torch.randn(batch, width, device="cuda", dtype=torch.bfloat16)
        return (normal * (kind == "flat")).to(dtype)

    return [Shared(rows(i * batch)) for i in range(num_sets(batch * width * dtype.itemsize))]


def size_of(xs: Sequence[Shared]) -> int:
    return xs[0].torch.nbytes
