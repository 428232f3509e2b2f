"""Applying a bit mask to bfloat16 attention weights. The stream limit leaves out the mask."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

import paddle_fused

from .harness import (
    Case,
    Deferred,
    Peer,
    Target,
    as_torch,
    defer,
    faster_than_peer,
    normal_sets,
    within_stream,
)
from .native import Native

KEEP_PROB = 0.9


def dropout_case(
    table: str,
    name: str,
    shape: tuple[int, ...],
    full_shape: tuple[int, ...],
    start: tuple[int, ...],
    target: Target,
) -> Case:
    size = 2 * torch.Size(shape).numel()
    xs = normal_sets(size, *shape)
    masks = [paddle_fused.make_dropout_mask(full_shape, KEEP_PROB, seed=i) for i in range(len(xs))]
    tile = tuple(slice(first, first + length) for first, length in zip(start, shape))
    shifts = torch.arange(8, device="cuda", dtype=torch.uint8)
    count = torch.Size(full_shape).numel()
    byte_masks = [
        (as_torch(mask)[:, None] >> shifts & 1).flatten()[:count].view(full_shape)[tile].bool()
        for mask in masks
    ]

    def ours(i: int) -> Any:
        return paddle_fused.apply_dropout_mask(
            xs[i].paddle, masks[i], KEEP_PROB, packed=True, full_shape=full_shape, start=start
        )

    def pytorch(i: int) -> torch.Tensor:
        return torch.ops.aten.native_dropout_backward(xs[i].torch, byte_masks[i], 1 / KEEP_PROB)

    def check(out: Any) -> None:
        expected = xs[0].torch * byte_masks[0] / KEEP_PROB
        torch.testing.assert_close(as_torch(out), expected, rtol=2**-7, atol=0)

    peers = {"PyTorch, byte mask": Peer(pytorch, check)}
    return Case(table, name, size, size, ours, lambda: check(ours(0)), peers, [target])


def cases(native: Native) -> Iterator[Deferred]:
    case, origin, odd = partial(defer, dropout_case, "Dropout mask"), (0,) * 4, (8, 16, 509, 509)
    for shape in [(8, 16, 512, 512), (4, 32, 2048, 2048)]:
        yield case(" x ".join(map(str, shape)), shape, shape, origin, faster_than_peer(1.12))
    yield case("rows of 509", odd, odd, origin, within_stream(1.2))
    yield case(
        "509 x 509 tiles of 1021 x 1021", odd, (8, 16, 1021, 1021), (0, 0, 3, 5), within_stream(1.2)
    )
