"""Dropout with a mask made beforehand."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence

import paddle
from paddle import Tensor

from ._paddle import in_dynamic_mode, is_tensor, nonce, opaque, run

__all__ = ["apply_dropout_mask", "make_dropout_mask"]


def _sizes(function: str, name: str, values: Sequence[int]) -> list[int]:
    """Python's integers, since a product of NumPy's could wrap."""
    if not is_tensor(values):
        try:
            if not any(map(is_tensor, values)):
                return list(map(operator.index, values))
        except TypeError:
            pass
    got = "a tensor" if is_tensor(values) else repr(values)
    raise TypeError(f"{function}: {name} cannot be {got}; it must be a sequence of integers")


@opaque  # SOT would break its graph at `is None` on a tensor
def apply_dropout_mask(
    x: Tensor,
    mask: Tensor | None,
    keep_prob: float,
    *,
    packed: bool = False,
    full_shape: Sequence[int] | None = None,
    start: Sequence[int] | None = None,
    mask_offset: int = 0,
) -> Tensor:
    """`x / keep_prob` where the mask is set, and 0 elsewhere, even for an infinity or NaN.

    Args:
        mask: bool or uint8, read flat in row-major order. Any entry but 0 keeps its value. None
            returns `x` itself, and a mask that is too short raises.
        keep_prob: 0 gives zeros.
        packed: the mask is uint8, as from `numpy.packbits(keep.ravel(), bitorder="little")`. Entry
            i is bit `i % 8` of byte `i // 8`, and rows are not padded.
        full_shape, start: `x` is the window at index `start` of a masked tensor of this shape.
        mask_offset: how many entries come before that tensor's, as in a packed batch.

    `x` has a gradient.

    >>> mask = paddle.to_tensor([0b1001], "uint8")
    >>> apply_dropout_mask(paddle.to_tensor([1.0, 2.0, 3.0, 4.0]), mask, 0.5, packed=True).tolist()
    [2.0, 0.0, 0.0, 8.0]
    >>> window = dict(packed=True, full_shape=[4], start=[2])
    >>> apply_dropout_mask(paddle.ones([2]), mask, 1.0, **window).tolist()
    [0.0, 1.0]
    """
    if mask is None:
        return x
    arguments = {
        "x": x,
        "mask": mask,
        "keep_prob": keep_prob,
        "packed": packed,
        "full_shape": None
        if full_shape is None
        else _sizes("apply_dropout_mask", "full_shape", full_shape),
        "start": None if start is None else _sizes("apply_dropout_mask", "start", start),
        "mask_offset": mask_offset,
    }
    return run("apply_dropout_mask", arguments)[0]


def make_dropout_mask(
    shape: Sequence[int], keep_prob: float, *, seed: int | None = None, offset: int = 0
) -> Tensor:
    """A packed mask for a tensor of `shape`, on the current device.

    Without a seed, masks follow `paddle.seed` and differ from call to call. A seed and an offset
    give the same bits on every back end: entry i is set if word `i % 4` of Philox4x32-10 is below
    `floor(float32(keep_prob) * 2**32)`. The key is `seed`, and the counter holds `i // 4` in its
    low 64 bits and `offset` in its high ones. Spare bits are 0.

    >>> make_dropout_mask([2, 5], 1.0, seed=0).tolist()
    [255, 3]
    """
    sizes = _sizes("make_dropout_mask", "shape", shape)
    if min(sizes, default=0) < 0:
        raise ValueError(f"make_dropout_mask: shape must not be negative, got {sizes}")
    if math.prod(sizes) >= 2**63:
        raise ValueError(f"make_dropout_mask: shape must hold under 2^63 values, got {sizes}")
    arguments = {
        "nonce": paddle.empty([0], "uint8") if in_dynamic_mode() else nonce(),
        "numel": math.prod(sizes),
        "keep_prob": keep_prob,
        "seed": seed,
        "offset": offset,
    }
    return run("make_dropout_mask", arguments)[0]
