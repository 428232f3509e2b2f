"""Reference implementations, and checks of an installed build against them.

`OpChecks` is a mixin for tests of your own shapes. `python -m unittest paddle_fused.testing` runs
it on shapes that reach its ops' kernels, on the CPU and on the GPU if there is one.
"""

from __future__ import annotations

import unittest

from ._activation_checks import ActivationChecks
from ._format_checks import FormatChecks
from ._layer_checks import LayerChecks
from ._moe_checks import MoEChecks
from ._sampling_checks import SamplingChecks
from ._scoring_checks import ScoringChecks
from ._speculative_checks import SpeculativeChecks
from .tensors import round_to, to_numpy, to_tensor

__all__ = ["OpChecks", "round_to", "to_numpy", "to_tensor"]


class OpChecks(
    ActivationChecks,
    FormatChecks,
    LayerChecks,
    MoEChecks,
    SamplingChecks,
    ScoringChecks,
    SpeculativeChecks,
):
    """A mixin for `unittest.TestCase` that compares the ops with their float64 references.

    Each `check_<op>` makes random inputs of the given size, runs the op and its gradient on the
    current device, and raises `AssertionError` on a difference that rounding does not explain.
    Further options are the op's own, with NumPy arrays in place of tensors. Only
    `check_moe_layer` runs kernels of Paddle's.

    Attributes:
        seed: chooses the inputs.
        implementations: functions to check in place of ours, by the op's name; "MoELayer" names a
            class. Each is called with our signature, and returns what ours does.
        gradients: False checks only the forward pass.

    >>> class OurShapes(OpChecks, unittest.TestCase):
    ...     def test_decode(self):
    ...         self.check_group_swiglu_with_masked([8, 16, 1536], dtype="bfloat16")
    ...         self.check_sample([4, 32000], top_k=50, top_p=0.9)
    >>> OurShapes().test_decode()
    """


def load_tests(loader: unittest.TestLoader, *_: object) -> unittest.TestSuite:
    """The hook by which unittest finds the checks of an installed build."""
    from ._suite import OnCpu, OnGpu

    return unittest.TestSuite(map(loader.loadTestsFromTestCase, (OnCpu, OnGpu)))
