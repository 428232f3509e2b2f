"""CPU kernels ignore the caller's floating-point mode, and leave it as it was."""

import contextlib
import ctypes
import platform
import struct
import sys

import numpy as np
import paddle
import pytest
from op_table import assert_same, read
from processes import python_path, run

import paddle_fused as pf

pytestmark = [
    pytest.mark.host,
    pytest.mark.skipif(platform.machine() != "x86_64", reason="sets bits of x86's MXCSR"),
]

MODES = {
    "flush_to_zero": 0x8000,
    "denormals_are_zero": 0x40,
    "round_down": 0x2000,
    "round_up": 0x4000,
    "round_to_zero": 0x6000,
}
FEMODE = struct.Struct("HHI")  # glibc's femode_t: x87's control word, padding and MXCSR
STATUS_FLAGS = 0x3F
libm = ctypes.CDLL("libm.so.6")


def current_mode():
    buffer = ctypes.create_string_buffer(FEMODE.size)
    libm.fegetmode(buffer)
    x87, _, mxcsr = FEMODE.unpack(buffer.raw)
    return x87, mxcsr & ~STATUS_FLAGS


@contextlib.contextmanager
def float_mode(bits):
    x87, mxcsr = current_mode()
    libm.fesetmode(FEMODE.pack(x87, 0, mxcsr | bits))
    try:
        yield
        assert current_mode() == (x87, mxcsr | bits)
    finally:
        libm.fesetmode(FEMODE.pack(x87, 0, mxcsr))


def calls(rows):
    """One call of each CPU kernel, on ordinary values and on denormals."""
    rng = np.random.default_rng(0)
    values = rng.standard_normal([rows, 256]) * rng.choice([1, 1e-39], [rows, 256])
    x, zeros = (paddle.to_tensor(array.astype("float32")) for array in (values, 0 * values))
    mask = paddle.to_tensor(values > 0)
    slots = paddle.to_tensor(rng.integers(0, rows, [rows, 2]).astype("int32"))
    weights = paddle.to_tensor(rng.random([rows, 2], "float32"))
    return [
        lambda: pf.sampling_probs(zeros, top_k=2),
        lambda: pf.sample(x, top_p=0.75, seed=1, offset=0, num_logprobs=2),
        lambda: pf.swiglu(x),
        lambda: pf.quantize(x, "fp8_block")[1],
        lambda: pf.apply_dropout_mask(x, mask, 0.5),
        lambda: pf.route(x, 4),
        lambda: pf.combine(x.reshape([1, rows, 256]), slots, weights),
    ]


@pytest.mark.parametrize("rows", [4, 2048], ids=["one_thread", "workers"])
@pytest.mark.parametrize("mode", MODES)
def test_results_do_not_depend_on_the_mode(mode, rows):
    for call in calls(rows):
        expected = read(call())
        with float_mode(MODES[mode]):
            outputs = call()
        assert_same(read(outputs), expected)


FIRST_CALL_IN_A_PREDICTOR = """
import numpy as np, paddle, paddle_fused as pf

paddle.set_device("cpu")
def forward(logits):
    return pf.sampling_probs(logits, top_k=2)

spec = paddle.static.InputSpec([-1, 256])
paddle.jit.save(paddle.jit.to_static(forward, [spec], full_graph=True), "model")
predictor = paddle.inference.create_predictor(paddle.inference.Config("model.json", ""))
logits = paddle.zeros([4000, 256])
for probs in predictor.run([logits])[0], forward(logits):
    np.testing.assert_array_equal(probs.numpy().sum(axis=1), 1)
"""


@pytest.mark.skipif(
    paddle.__version__.startswith(("2.", "3.0.")), reason="needs a newer Paddle's Predictor"
)
def test_the_predictors_flushing_reaches_neither_its_own_call_nor_later_ones(tmp_path):
    settings = dict(PYTHONPATH=python_path(), PADDLE_FUSED_NUM_THREADS=3)
    (tmp_path / "script.py").write_text(FIRST_CALL_IN_A_PREDICTOR)
    run(sys.executable, "script.py", cwd=tmp_path, **settings)
