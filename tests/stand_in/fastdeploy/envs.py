"""Each variable is read at each access."""

import os

_DEFAULTS = {
    "FD_SAMPLING_CLASS": "base",
    "FD_DETERMINISTIC_LOG_MODE": "0",
    "FD_USE_PHI_MOE_TOPK": "0",
    "FD_PLUGINS": None,
}


def __getattr__(name):
    if name not in _DEFAULTS:
        raise AttributeError(name)
    return os.environ.get(name, _DEFAULTS[name])
