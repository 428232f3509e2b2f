"""What the dropout ops mean. The options are theirs, with NumPy arrays in place of tensors."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray

__all__ = ["apply_dropout_mask", "make_dropout_mask"]

_WORD = 2**32


def apply_dropout_mask(
    x: ArrayLike,
    mask: ArrayLike | None,
    keep_prob: float,
    *,
    packed: bool = False,
    full_shape: Sequence[int] | None = None,
    start: Sequence[int] | None = None,
    mask_offset: int = 0,
) -> NDArray[np.float64]:
    """`keep_prob` is rounded to float32 first, as the op's attribute is."""
    values, divisor = np.asarray(x, np.float64), float(np.float32(keep_prob))
    if mask is None:
        return values
    if divisor == 0:
        return np.zeros_like(values)

    entries = np.asarray(mask, np.uint8).ravel()
    if packed:
        entries = np.unpackbits(entries, bitorder="little")
    full = values.shape if full_shape is None else full_shape
    keep = entries[mask_offset : mask_offset + math.prod(full)].reshape(full)
    first = [0] * values.ndim if start is None else start
    tile = tuple(slice(index, index + size) for index, size in zip(first, values.shape))
    return np.where(keep[tile], values / divisor, 0.0)


def _philox(counters: ArrayLike, key: int) -> NDArray[np.uint64]:
    """Philox4x32-10. The last axis holds four 32-bit words, low word first, in and out."""
    words = np.array(counters, np.uint64)
    keys = np.array([key % _WORD, key // _WORD], np.uint64)
    for _ in range(10):
        products = words[..., 2::-2] * np.array([0xCD9E8D57, 0xD2511F53], np.uint64)
        words[..., 0::2] = (products // _WORD) ^ words[..., 1::2] ^ keys
        words[..., 1::2] = products % _WORD
        keys = (keys + np.array([0x9E3779B9, 0xBB67AE85], np.uint64)) % _WORD
    return words


def make_dropout_mask(
    shape: Sequence[int], keep_prob: float, *, seed: int, offset: int = 0
) -> NDArray[np.uint8]:
    """Value i is kept if word `i % 4` of Philox is below `floor(float32(keep_prob) * 2**32)`.

    The key is `seed`; the counter's low 64 bits are `i // 4` and its high 64 bits are `offset`.
    """
    numel, offset = math.prod(shape), offset % 2**64
    index = np.arange((numel + 3) // 4)
    counter = np.broadcast_arrays(index % _WORD, index // _WORD, offset % _WORD, offset // _WORD)
    words = _philox(np.stack(counter, -1), seed % 2**64).ravel()[:numel]
    return np.packbits(words < int(float(np.float32(keep_prob)) * _WORD), bitorder="little")
