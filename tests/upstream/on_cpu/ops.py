"""The tree's `fastdeploy_ops`, with NumPy in place of every kernel that a server launches."""

from upstream import originals
from upstream.declarations import read_ops
from upstream.library import make_library

from . import attention, batch, drafting, experts, memory, speculation, token_queue  # noqa: F401


def load(tree):
    return make_library(read_ops(tree), {**originals.OPS, **memory.OPS})
