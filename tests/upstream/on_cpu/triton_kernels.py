"""A `triton` whose `jit` gives a NumPy form of each kernel that a server launches."""

import numpy as np

from .absent import Absent
from .memory import view


def count_greater_kernel(x_ptr, y_ptr, out_ptr, **_):
    view(out_ptr)[:] = (view(x_ptr) >= view(y_ptr)[:, None]).sum(axis=1)


def seeded_gumbel_kernel(out, seeds, *_, **__):
    for row, seed in zip(view(out), view(seeds)):
        row[:] = np.random.default_rng(int(seed)).exponential(size=row.size)


def qk_rmsnorm_fused_kernel(x_ptr, q_weight_ptr, k_weight_ptr, q_size, kv_size, eps, head_dim, **_):
    heads = view(x_ptr).reshape(len(x_ptr), x_ptr.shape[1] // head_dim, head_dim)
    q, k, _ = np.split(heads, [q_size // head_dim, (q_size + kv_size) // head_dim], axis=1)
    for part, weight in (q, q_weight_ptr), (k, k_weight_ptr):
        part *= view(weight) / np.sqrt(np.mean(part**2, axis=-1, keepdims=True) + eps)


KERNELS = {
    "count_greater_kernel": count_greater_kernel,
    "_seeded_gumbel_kernel": seeded_gumbel_kernel,
    "qk_rmsnorm_fused_kernel": qk_rmsnorm_fused_kernel,
}


class Jitted:
    def __init__(self, function):
        self.fn = function

    def __getitem__(self, grid):
        if self.fn.__name__ not in KERNELS:
            raise NotImplementedError(f"the Triton kernel {self.fn.__name__} has no CPU form")
        return KERNELS[self.fn.__name__]


def triton():
    module = Absent("triton")
    module.__path__ = ["triton"]
    module.__version__ = "3.0.0"
    module.jit = lambda function=None, **options: Jitted(function) if function else Jitted
    module.autotune = module.heuristics = lambda *args, **kwargs: lambda jitted: jitted
    module.cdiv = lambda a, b: -(-a // b)
    module.next_power_of_2 = lambda n: 1 << (n - 1).bit_length()
    return module
