"""What both sides must return. FastDeploy orders an expert's rows by atomics, so any order is
right, and only live rows are read. Whole rows are compared for a sample of the tokens."""

from __future__ import annotations

from typing import Any

import torch

from ..harness import as_torch
from .inputs import Routing

CHECKED_TOKENS = 64
BFLOAT16_STEP = 2**-8


def sample_of(count: int) -> torch.Tensor:
    """Indices that include the first and the last."""
    return torch.linspace(0, count - 1, min(count, CHECKED_TOKENS), device="cuda").round().long()


def check_near(actual: torch.Tensor, expected: torch.Tensor, slack: Any) -> None:
    assert actual.shape == expected.shape, f"the shape is {tuple(actual.shape)}"
    assert ((actual.float() - expected).abs() <= slack).all(), "a value is wrong"


def check_rounded(actual: torch.Tensor, expected: torch.Tensor, slack: float = 1e-5) -> None:
    check_near(actual, expected, 1.01 * BFLOAT16_STEP * expected.abs() + slack)


def check_fp8(codes: torch.Tensor, scales: torch.Tensor, expected: torch.Tensor) -> None:
    """Rows whose scales each cover an equal part, whose range they map to 448."""
    parts = expected.float().view(*scales.shape, -1)
    ranges = parts.abs().amax(2, keepdim=True)
    check_near(scales[..., None] * 448, ranges, 2.1 * BFLOAT16_STEP * ranges)
    values = codes.view(torch.float8_e4m3fn).float().view_as(parts) * scales[..., None]
    check_near(values, parts, 0.07 * parts.abs() + 1e-5 * ranges)


def check_slots(slots: torch.Tensor, routing: Routing, rooms: torch.Tensor) -> None:
    """Each choice has a row of its own, among the first of its expert's."""
    live, starts = routing.is_live, rooms.cumsum(0) - rooms
    taken, ids = slots[live], routing.ids[live]
    places = taken - starts[ids]
    assert ((places >= 0) & (places < routing.counts[ids])).all(), "a row is not its expert's"
    assert len(taken.unique()) == routing.rows, "two choices share a row"


def check_expert_map(row_map: Any, routing: Routing, rooms: torch.Tensor) -> torch.Tensor:
    """Takes the `[E, T]` map, and returns the `[T, K]` slots."""
    by_token = as_torch(row_map).T
    assert int((by_token >= 0).sum()) == routing.rows, "an expert that was not chosen has a row"
    slots = by_token.gather(1, routing.ids.clamp(min=0)).long()
    check_slots(slots, routing, rooms)
    return slots


def sampled_choices(routing: Routing) -> tuple[torch.Tensor, torch.Tensor]:
    """The tokens and columns of some live choices."""
    tokens, columns = routing.is_live.nonzero()[sample_of(routing.rows)].unbind(1)
    return tokens, columns


def check_sum(
    out: Any, rows: torch.Tensor, slots: torch.Tensor, weights: torch.Tensor, roundings: int = 0
) -> None:
    """`roundings` counts those to bfloat16 before the last."""
    tokens = sample_of(len(slots))
    slots, weights = slots[tokens].long(), weights[tokens]
    terms = rows[slots.clamp(min=0)] * weights.where(slots >= 0, 0.0)[..., None]
    total = terms.sum(1)
    slack = 1.01 * BFLOAT16_STEP * (total.abs() + roundings * terms.abs().sum(1)) + 1e-5
    check_near(as_torch(out)[tokens], total, slack)
