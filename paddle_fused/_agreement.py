"""Checks that the ranks of a group hold the same data, by gathering a few checksums.

A checksum is the sum of each element's bits times a number for its row and one for its column.
It is in int64, which wraps, so neither NaN nor the order of a device's additions can change it.
"""

from __future__ import annotations

import contextlib
import functools
import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from ._paddle import dtype_name

_CHUNK = 2**23  # elements at a time, which bounds the int64 temporaries
_ROW_SEED, _COLUMN_SEED = 0, 1


@functools.lru_cache(maxsize=16)
def _random_odd_numbers(count: int, seed: int) -> np.ndarray:
    """Odd, so that no product wraps to 0. NumPy keeps this stream the same in every version."""
    return np.random.PCG64(seed).random_raw(count).view(np.int64) | 1


def _bits(values: Tensor) -> Tensor:
    if "float" in str(dtype_name(values)):
        integer = f"int{8 * values.element_size()}"
        if paddle.get_flags("FLAGS_use_stride_kernel")["FLAGS_use_stride_kernel"]:
            values = values.view(integer)
        else:  # Paddle then has no views
            values = paddle.to_tensor(values.numpy().view(integer), place=values.place)
    return values.astype("int64")


def checksum(values: Tensor | None, row_mask: Tensor | None = None) -> Tensor | int:
    """Of the rows along the last axis, without those that the mask leaves out."""
    if values is None or 0 in values.shape:
        return 0
    with paddle.no_grad(), paddle.amp.auto_cast(enable=False):
        rows = values.detach().reshape([-1, values.shape[-1]])
        count, width = rows.shape
        by_row = paddle.to_tensor(_random_odd_numbers(count, _ROW_SEED), place=rows.place)
        by_column = paddle.to_tensor(_random_odd_numbers(width, _COLUMN_SEED), place=rows.place)
        if row_mask is not None:
            by_row = by_row * row_mask.reshape([-1]).astype("int64")
        step = max(_CHUNK // width, 1)
        sums = [(_bits(rows[i : i + step]) * by_column).sum(axis=1) for i in range(0, count, step)]
        return (paddle.concat(sums) * by_row).sum()


def checksum_of_text(*values: object) -> int:
    return zlib.crc32(repr(values).encode())


def _gather(group: Any, numbers: Sequence[Tensor | int]) -> np.ndarray:
    """`[ranks, len(numbers)]`."""
    ours = paddle.stack(
        [paddle.to_tensor(n, "int64") if isinstance(n, int) else n for n in numbers]
    )
    gathered: list[Tensor] = []
    paddle.distributed.all_gather(gathered, ours, group=group)
    return paddle.stack(gathered).numpy()


@contextlib.contextmanager
def all_ranks_agree(
    caller: str, group: Any, advice: Mapping[str, str]
) -> Iterator[dict[str, Tensor | int]]:
    """The body stores a checksum for each key of `advice`. Every rank raises if one differs.

    A rank whose body raises still joins the collective, so the others raise rather than wait.
    """
    checksums: dict[str, Tensor | int] = {}
    try:
        yield checksums
    except Exception:
        _gather(group, [1] + [0] * len(advice))
        raise
    failed, *columns = _gather(group, [0, *(checksums[subject] for subject in advice)]).T

    if failed.any():
        raise ValueError(
            f"{caller}: rank {failed.argmax()} of the group raised an error, which gives the "
            "reason. Every rank must pass the same arguments."
        )
    for (subject, remedy), column in zip(advice.items(), columns):
        others = np.flatnonzero(column != column[0])
        if others.size:
            raise ValueError(
                f"{caller}: ranks 0 and {others[0]} of the group differ in {subject}. {remedy}"
            )
