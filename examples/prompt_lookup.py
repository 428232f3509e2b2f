"""Drafts without a second model: what followed these words may follow again."""

from __future__ import annotations

# A match of one token is so often wrong that its drafts cost more than they save.
MATCH_LENGTHS = (4, 3, 2)


def look_up(tokens: list[int], count: int) -> list[int]:
    """Up to `count` tokens that came after the latest, longest match of the end of `tokens`."""
    for length in MATCH_LENGTHS:
        for end in range(len(tokens) - 1, length - 1, -1):
            if tokens[end - length : end] == tokens[-length:]:
                return tokens[end : end + count]
    return []
