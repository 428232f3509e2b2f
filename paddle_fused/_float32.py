"""A layer whose tensors stay float32 when the model around it is cast.

Paddle has a switch for this only in `amp.decorate`, so each other way of casting is met where it
enters a sublayer.
"""

from __future__ import annotations

import weakref
from typing import Any

import numpy as np
import paddle
from paddle import Tensor
from paddle.base.framework import EagerParamBase


def _skip_next_cast(tensor: Tensor) -> None:
    reference = weakref.ref(tensor)

    def move_only(device: Any = None, dtype: Any = None, *options: Any, **named: Any) -> Tensor:
        this: Any = reference()
        del this._to
        return this._to(device, None, *options, **named)

    tensor._to = move_only


def _widen_on_load(tensor: Tensor) -> None:
    reference = weakref.ref(tensor)

    def set_value(value: Any) -> None:
        if isinstance(value, Tensor) and value.dtype in (paddle.float16, paddle.bfloat16):
            value = value.numpy()
        if isinstance(value, np.ndarray) and value.dtype == np.uint16:  # how Paddle holds bfloat16
            value = (value.astype(np.uint32) << 16).view(np.float32)
        elif isinstance(value, np.ndarray) and value.dtype == np.float16:
            value = value.astype(np.float32)
        Tensor.set_value(reference(), value)

    tensor.set_value = set_value


class Float32Layer(paddle.nn.Layer):
    """Follows a model to another device, but not to another dtype. It loads 16-bit values too."""

    def __init__(self) -> None:
        super().__init__()
        self._cast_to_low_precision = self._cast_to_low_precison = False  # Paddle 3, and 2

    def _apply(self, func: Any, device: Any, dtype: Any, *options: Any, **named: Any) -> None:
        """`to` of a parent comes through here."""
        super()._apply(func, device, None, *options, **named)

    def _to_impl(self, device: Any = None, dtype: Any = None, *options: Any, **named: Any) -> Any:
        """`to`, `float16` and `bfloat16` come through here."""
        return super()._to_impl(device, None, *options, **named)

    def __setattr__(self, name: str, value: Any) -> None:
        """`astype` only sets `_dtype` on a sublayer, and then calls `_to` on each tensor."""
        if name != "_dtype" or name not in vars(self):
            super().__setattr__(name, value)
        elif value is not None:
            for tensor in self._patchable_tensors():
                _skip_next_cast(tensor)

    def _state_dict_impl(self, *options: Any, **named: Any) -> Any:
        """`set_state_dict` gathers tensors here, and calls a `set_value` that wants one dtype."""
        for tensor in self._patchable_tensors():
            _widen_on_load(tensor)
        return super()._state_dict_impl(*options, **named)

    def _patchable_tensors(self) -> list[Tensor]:
        for name, buffer in self._buffers.items():
            # In Paddle 2, only a parameter takes new attributes. This one shares the memory.
            if isinstance(buffer, Tensor) and not hasattr(buffer, "__dict__"):
                alias = EagerParamBase(
                    buffer.shape, buffer.dtype, trainable=False, name=buffer.name
                )
                buffer._share_underline_tensor_to(alias)
                self._buffers[name] = alias
        tensors = *self._parameters.values(), *self._buffers.values()
        return [tensor for tensor in tensors if isinstance(tensor, Tensor)]
