"""The plugin that FastDeploy calls in its engine and in each worker, if `FD_PLUGINS` names it.

It lies outside the package, so that a server which does not want the swap never loads our library.
"""

from __future__ import annotations

import logging
import os

NAME = "paddle_fused"

# FastDeploy leaves the root logger without a handler. A worker's stderr goes to its workerlog.
_handler = logging.StreamHandler()
_handler.setFormatter(logging.Formatter("[paddle_fused %(process)d] %(levelname)s: %(message)s"))
logger = logging.getLogger(NAME)
logger.addHandler(_handler)
logger.setLevel(logger.level or logging.INFO)
logger.propagate = False


def is_listed() -> bool:
    """Whether FastDeploy would load us. It does not strip the names."""
    return NAME in os.environ.get("FD_PLUGINS", "").split(",")


def wanted_parts() -> list[str] | None:
    """Those that the environment asks for, or None for the default ones."""
    wanted = os.environ.get("PADDLE_FUSED_INSTALL", "").strip() or str(int(is_listed()))
    if wanted in ("0", "1"):
        return None if wanted == "1" else []
    return [part.strip() for part in wanted.split(",")]


def register() -> None:
    """Swaps the parts that are wanted. It never raises."""
    parts = wanted_parts()
    if parts == []:
        return
    try:
        from paddle_fused.fastdeploy import install

        install(parts)
    except Exception as error:
        logger.warning("nothing is swapped: %s: %s", type(error).__name__, error)
