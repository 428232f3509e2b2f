"""Logit rows for the sampling benchmarks, rounded to bfloat16 so that ties are common."""

from __future__ import annotations

from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .models import BY_NAME, VOCABS

VOCAB = BY_NAME["Qwen3-30B"].vocab  # of a case that names no model
OTHER_VOCABS = {vocab: label for vocab, label in VOCABS.items() if vocab != VOCAB}
GPT2, XLM_ROBERTA = "GPT-2", "XLM-RoBERTa"
GPT2_VOCAB = BY_NAME["ERNIE-4.5-21B"].vocab
COPY_STEP = 3


def batch_name(batch: int, vocab: int, form: str = "") -> str:
    return ", ".join(filter(None, [OTHER_VOCABS.get(vocab), form, f"batch {batch}"]))


def _load(file: str) -> NDArray[Any]:
    bits = np.load(Path(__file__).with_name(file))["bfloat16_bits"]
    return (bits.astype(np.uint32) << 16).view(np.float32)


def _to_bfloat16(values: NDArray[Any]) -> NDArray[Any]:
    bits = values.view(np.uint32)
    return ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16 << 16).view(np.float32)


def xlm_roberta_rows() -> NDArray[Any]:
    """7 rows of 250,002, with no filler."""
    return _load("real_logits_xlm_roberta.npz")


@cache
def gpt2_rows(vocab: int = GPT2_VOCAB) -> NDArray[Any]:
    """16 rows, cut to `vocab` or widened with shuffled copies, each 3 lower than the last."""
    rows, random = _load("real_logits_gpt2.npz"), np.random.default_rng(0)
    copies = [
        random.permuted(rows, axis=1) - np.float32(COPY_STEP * copy)
        for copy in range(1, -(-vocab // rows.shape[1]))
    ]
    return _to_bfloat16(np.hstack([rows, *copies])[:, :vocab].copy())


@cache
def real_rows(vocab: int = VOCAB) -> NDArray[Any]:
    """24 rows of a chat model, cut to `vocab` or widened with values from each row's lower half."""
    rows = _load("real_logits.npz")[:, :vocab]
    lower_half = np.sort(rows)[:, : rows.shape[1] // 2]
    picks = np.random.default_rng(0).integers(
        lower_half.shape[1], size=(len(rows), vocab - rows.shape[1])
    )
    return np.hstack([rows, np.take_along_axis(lower_half, picks, 1)])
