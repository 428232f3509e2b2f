"""Logit rows for the sampling benchmarks, rounded to bfloat16 so that ties are common."""

from __future__ import annotations

from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

VOCAB = 151_936
SECOND_MODEL = "XLM-RoBERTa"


def _load(file: str) -> NDArray[Any]:
    bits = np.load(Path(__file__).with_name(file))["bfloat16_bits"]
    return (bits.astype(np.uint32) << 16).view(np.float32)


def second_model_rows() -> NDArray[Any]:
    """7 rows of 250,002, with no filler."""
    return _load("real_logits_xlm_roberta.npz")


@cache
def real_rows(vocab: int = VOCAB) -> NDArray[Any]:
    """24 rows of a real model, cut to `vocab` or widened with values from each row's lower half."""
    rows = _load("real_logits.npz")[:, :vocab]
    lower_half = np.sort(rows)[:, : rows.shape[1] // 2]
    picks = np.random.default_rng(0).integers(
        lower_half.shape[1], size=(len(rows), vocab - rows.shape[1])
    )
    return np.hstack([rows, np.take_along_axis(lower_half, picks, 1)])
