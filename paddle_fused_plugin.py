"""The plugin that FastDeploy calls in its engine and in each worker.

It lies outside the package, so that a server which does not want the swap never loads our library.
"""

from __future__ import annotations

import logging
import os

_handler = logging.StreamHandler()  # a worker's stderr goes to its workerlog
_handler.setFormatter(logging.Formatter("[paddle_fused %(process)d] %(levelname)s: %(message)s"))


def register() -> None:
    """Swaps all if `PADDLE_FUSED_INSTALL` is 1, or the parts that it lists. It never raises."""
    wanted = os.environ.get("PADDLE_FUSED_INSTALL", "").strip()
    if wanted in ("", "0"):
        return
    logger = logging.getLogger("paddle_fused")
    logger.addHandler(_handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False
    try:
        from paddle_fused.fastdeploy import install

        install(None if wanted == "1" else [part.strip() for part in wanted.split(",")])
    except Exception as error:
        logger.warning("nothing is swapped: %s: %s", type(error).__name__, error)
