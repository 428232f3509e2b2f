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
        mask: bool or uint8, read flat, one entry for each value. None returns `x` itself.
        packed: the entries are bits, low bit first, with no padding between rows.
        full_shape, start: `x` is the window at index `start` of a masked tensor of this shape.
        mask_offset: how many entries come before that tensor's, as in a packed batch.

    >>> mask = paddle.to_tensor([0b1001], "uint8")
    >>> apply_dropout_mask(paddle.to_tensor([1.0, 2.0, 3.0, 4.0]), mask, 0.5, packed=True).tolist()
    [2.0, 0.0, 0.0, 8.0]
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

    A seed and an offset give the same bits on every back end, and each offset gives a new mask.
    Without a seed, masks follow `paddle.seed` and differ from call to call.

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
