"""Tells the logger `paddle_fused` what is swapped, and what falls back."""

from __future__ import annotations

import logging
import re

logger = logging.getLogger("paddle_fused")


class OnceLog:
    """Messages that differ only in their numbers count as one, since shapes change at each step."""

    def __init__(self) -> None:
        self._seen: set[str] = set()

    def __call__(self, message: str) -> None:
        if not logger.isEnabledFor(logging.INFO):
            return
        kind = re.sub(r"\b\d+", "", message)
        if kind not in self._seen:
            self._seen.add(kind)
            logger.info(message)
