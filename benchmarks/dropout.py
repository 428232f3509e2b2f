"""Applying a bit mask to bfloat16 attention weights. The stream limit leaves out the mask."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

import paddle_fused

from .harness import Case, Target, as_torch, faster_than_peer, normal_sets, within_stream
from .native import Native

KEEP_PROB = 0.9


def dropout_case(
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

    def check() -> None:
        torch.testing.assert_close(as_torch(ours(0)), pytorch(0), rtol=2**-7, atol=0)

    return Case(
        "Dropout mask", name, size, size, ours, check, {"PyTorch, byte mask": pytorch}, [target]
    )


def cases(native: Native) -> Iterator[Case]:
    for shape in [(8, 16, 512, 512), (4, 32, 2048, 2048)]:
        yield dropout_case(
            " x ".join(map(str, shape)), shape, shape, (0, 0, 0, 0), faster_than_peer(1.12)
        )
    yield dropout_case(
        "rows of 509", (8, 16, 509, 509), (8, 16, 509, 509), (0, 0, 0, 0), within_stream(1.2)
    )
    yield dropout_case(
        "509 x 509 tiles of 1021 x 1021",
        (8, 16, 509, 509),
        (8, 16, 1021, 1021),
        (0, 0, 3, 5),
        within_stream(1.2),
    )
