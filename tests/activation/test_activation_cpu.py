"""The CPU kernels for activations, FP8 and dropout give the same bits however they are run."""

import hashlib
import json
import os
import subprocess
import sys

import numpy as np
import paddle
import pytest
from inputs import DTYPES, every_value, uniform
from processes import python_path

import paddle_fused as ops
from paddle_fused import fastdeploy
from paddle_fused._library import library
from paddle_fused.testing import to_numpy, to_tensor
from paddle_fused.testing._calls import forward_and_backward


def results(dtype):
    """On enough values for several threads, with every 16-bit value among them."""
    values = uniform((5, 31, 1402), dtype)
    values.flat[: 2**16] = every_value("float16" if dtype == "float16" else "bfloat16")
    masking = dict(counts=to_tensor([31, 31, 0, 7, 20], "int32"), zero_padding=True)
    mask = ops.make_dropout_mask([5, 33, 1409], 0.8, seed=3)
    tile = dict(packed=True, full_shape=[5, 33, 1409], start=[0, 1, 3])
    functions = {
        "swiglu": lambda x: ops.swiglu(x, **masking),
        "gpt-oss": lambda x: fastdeploy.swigluoai(x, 1.702, 3, "interleave"),
        "clamped logit": lambda x: fastdeploy.swigluoai(x, 1.702, 3, "halves"),
        "geglu": ops.geglu,
        "gelu_tanh": fastdeploy.gelu_tanh,
        "glu": ops.glu,
        "dropout": lambda x: ops.apply_dropout_mask(x, mask, 0.8, **tile),
    }
    yield "mask", [to_numpy(mask)]
    for name, function in functions.items():
        x = to_tensor(values, dtype)
        out, gradients = forward_and_backward(function, [x], function(x))
        yield name, [out, *gradients]
    for op in (ops.quantize, ops.swiglu_quantize):
        for format in ("fp8_block", "fp8_block_ue8m0"):
            yield f"{op.__name__} {format}", map(to_numpy, op(x, format, **masking))


def digests():
    def digest(array):  # the sign of a NaN is not promised
        return hashlib.sha256(np.where(np.isnan(array), np.nan, array).tobytes()).hexdigest()

    return {
        f"{name} {dtype}": [digest(array) for array in arrays]
        for dtype in DTYPES
        for name, arrays in results(dtype)
    }


@pytest.mark.host
def test_portable_code_on_three_threads_equals_the_default():
    environment = dict(os.environ, PADDLE_FUSED_NO_AVX2="1", PADDLE_FUSED_NUM_THREADS="3")
    environment["PYTHONPATH"] = python_path()
    child = subprocess.run(
        [sys.executable, __file__], env=environment, capture_output=True, text=True
    )
    assert child.returncode == 0, child.stderr
    assert json.loads(child.stdout.splitlines()[-1]) == ["portable", digests()]


if __name__ == "__main__":
    paddle.set_device("cpu")
    print(json.dumps([library.cpu_kernels, digests()]))
