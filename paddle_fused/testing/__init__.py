"""Reference implementations, and checks of an installed build against them."""

from .tensors import round_to, to_numpy, to_tensor

__all__ = ["round_to", "to_numpy", "to_tensor"]
