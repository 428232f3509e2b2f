"""The ops that we replace or absorb, in NumPy, with the quirks and faults of their kernels.

Their parameters have the names that FastDeploy declares. Where a release calls a tensor by another
name, or lacks it, that parameter is None.
"""

from ..library import traced
from . import activation, permutation, routing, sampling, speculative

OPS = {
    name: traced(getattr(module, name))
    for module in (activation, permutation, routing, sampling, speculative)
    for name in module.__all__
}
