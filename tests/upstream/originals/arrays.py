"""Between Paddle's tensors and NumPy, with none of paddle_fused's code."""

import numpy as np
import paddle

HAS_FP8 = hasattr(paddle, "float8_e4m3fn")


def dtype_of(tensor):
    name = str(tensor.dtype).rpartition(".")[2].lower()
    short = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16", "float8_e4m3fn": "fp8"}
    return short.get(name, name)


def read(tensor):
    """A copy, with floats as float64 and FP8 as its bytes."""
    array = np.array(tensor.numpy())
    if dtype_of(tensor) == "fp8":
        return array.view(np.uint8)
    if array.dtype == np.uint16:
        array = (array.astype(np.uint32) << 16).view(np.float32)
    return array.astype(np.float64) if array.dtype.kind == "f" else array


def column(tensor, rows=None):
    return read(tensor).reshape(-1)[:rows]


def make(values, dtype, place=None):
    with np.errstate(over="ignore", invalid="ignore"):
        array = np.array(
            values, {"bfloat16": "float32", "fp8": "uint8"}.get(dtype, dtype), order="C"
        )
    if dtype == "bfloat16":
        bits = array.view(np.uint32).astype(np.uint64)
        array = ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16)
    tensor = paddle.to_tensor(array, place=place)
    return tensor.view(paddle.float8_e4m3fn) if dtype == "fp8" and HAS_FP8 else tensor


def rounded(values, dtype):
    return read(make(values, dtype, paddle.CPUPlace()))


def overwrite(tensor, values):
    tensor.copy_(make(np.reshape(values, tensor.shape), dtype_of(tensor), tensor.place), True)
    return tensor


def softmax(x):
    terms = np.exp(x - x.max(-1, keepdims=True, initial=-np.inf))
    return terms / terms.sum(-1, keepdims=True)


def best_first(x):
    return np.argsort(-x, axis=-1, kind="stable")
