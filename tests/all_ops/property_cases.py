"""Random tensors for the property tests: odd shapes, views, and values that a device may hold.

PADDLE_FUSED_TEST_EXAMPLES multiplies the number of cases.
"""

import inspect
import os

import numpy as np
import paddle
from backend import EMULATED

from paddle_fused.testing import round_to, to_numpy, to_tensor
from paddle_fused.testing._calls import map_arrays

FLOATS = ["float32", "float16", "bfloat16"]
INTEGERS = ["int32", "int64"]

# Paddle's own kernels copy a strided view, and its PyPI GPU wheel lacks them for newer cards.
CAN_COPY_VIEWS = not paddle.__version__.startswith("2.")

ODD_FLOATS = [np.nan, np.inf, -np.inf, 0.0, -0.0]
EXTREME_FLOATS = [*ODD_FLOATS, 3e38, -3e38, 65504, 1e-38, 1e-45, -1.0, 1.0]
EXTREME_INTEGERS = [-1, -2, 2**31 - 1, -(2**31), 2**31, 2**32, 2**32 + 1, 2**63 - 1, -(2**63)]


def for_random_cases(count):
    """Runs `test(case)` on seeded cases, and names the seed of one that fails."""
    scale = float(os.environ.get("PADDLE_FUSED_TEST_EXAMPLES", 1)) / (3 if EMULATED else 1)

    def decorate(test):
        def run(**parameters):
            for seed in range(max(round(count * scale), 1)):
                case = Case(seed)
                try:
                    with np.errstate(all="ignore"):
                        test(case, **parameters)
                    case.assert_inputs_unchanged()
                except Exception as error:
                    raise AssertionError(f"case {seed}: {case.log}") from error

        # pytest supplies the parameters that follow `case`.
        run.__signature__ = inspect.Signature(list(inspect.signature(test).parameters.values())[1:])
        return run

    return decorate


class Case:
    def __init__(self, seed):
        self.rng, self.log, self._kept = np.random.default_rng(seed), [], []

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def chance(self, probability=0.5):
        return bool(self.rng.random() < probability)

    def size(self, most, least=0):
        """Mostly small, and often beside a power of two."""
        size = int(2 ** self.rng.uniform(0, np.log2(most + 2))) - 1
        if self.chance(0.4):
            size = 2 ** size.bit_length() // 2 + self.pick(-1, 0, 0, 1)
        return min(max(size, least), most)

    def sprinkle(self, values, choices):
        share = self.pick(0, 0, 0.02, 0.3, 0.95)
        odd = np.array(choices, values.dtype)[self.rng.integers(len(choices), size=values.shape)]
        return np.where(self.rng.random(values.shape) < share, odd, values)

    def floats(self, shape, dtype="float32", odd=ODD_FLOATS, bound=6):
        return round_to(self.sprinkle(self.rng.uniform(-bound, bound, shape), odd), dtype)

    def integers(self, shape, limit, dtype):
        """Mostly in `[0, limit)`."""
        bounds = np.iinfo(dtype)
        odd = [n for n in [*EXTREME_INTEGERS, limit, limit + 1] if bounds.min <= n <= bounds.max]
        return self.sprinkle(self.rng.integers(0, max(limit, 1), shape), odd).astype(dtype)

    def tensor(self, values, dtype=None, *, writable=False):
        """A fresh tensor, a view that starts at any element, or a view with gaps."""
        values = np.asarray(values)
        dtype = dtype or ("float32" if values.dtype.kind == "f" else values.dtype.name)
        layouts = ["fresh", "offset", "offset"] + ["gaps"] * (CAN_COPY_VIEWS and not writable)
        layout = self.pick(*layouts) if values.size and values.ndim else "fresh"
        self.log.append(f"{layout} {dtype}{list(values.shape)}")

        start = end = 0
        if layout == "offset":
            start, guard = self.pick(1, 2, 3, 4, 8), np.ones(8, values.dtype)
            whole = to_tensor(np.concatenate([guard[:start], values.ravel(), guard]), dtype)
            end = start + values.size
            tensor = whole[start:end].reshape(values.shape)
        elif layout == "gaps":
            whole = to_tensor(np.repeat(values, 2, axis=-1), dtype)
            tensor = whole[..., ::2]
        else:
            tensor = whole = to_tensor(values, dtype)
            end = values.size

        frozen = np.ones(whole.shape, bool)
        if writable:
            frozen.flat[start:end] = False
        self._kept.append((whole, frozen, to_numpy(whole)))
        return tensor

    def on_device(self, value):
        """Replaces each array among some options by a tensor."""
        return map_arrays(self.tensor, value)

    def assert_inputs_unchanged(self):
        for whole, frozen, before in self._kept:
            np.testing.assert_array_equal(to_numpy(whole)[frozen], before[frozen], "input changed")
