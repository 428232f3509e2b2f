"""Tells the logger `paddle_fused` what is swapped, what we serve, and what falls back."""

from __future__ import annotations

import logging
import re

from paddle_fused_plugin import logger


class Log:
    """Says each thing once. Shapes change at each step, so numbers make no message new."""

    def __init__(self) -> None:
        self._seen: set[str] = set()

    def say(self, message: str) -> None:
        if not logger.isEnabledFor(logging.INFO):
            return
        kind = re.sub(r"\b\d+", "", message)
        if kind not in self._seen:
            self._seen.add(kind)
            logger.info(message)

    def serves(self, name: str, only_logits: bool = False) -> None:
        how = "leaves the logits in the model's type" if only_logits else "runs on our kernels"
        self.say(f"{name} {how}")

    def falls_back(self, name: str, reason: object) -> None:
        self.say(f"{name} goes to the original: {reason}")
