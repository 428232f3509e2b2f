"""Programs built by hand and run by `paddle.static.Executor`: PIR on Paddle 3, the old IR on 2."""

import numpy as np
import paddle
import pytest
from op_table import DIFFERENTIABLE, SAVABLE, SEEDS, assert_same, each, normal, read

import paddle_fused as pf

# A seed tensor may hold -1, so a graph gives a draw a nonce, which is one of Paddle's own ops.
NEEDS_NONCE = [
    e
    for e in SAVABLE
    if e.op is pf.make_dropout_mask or (e.op in (pf.sample, pf.verify) and SEEDS in e.inputs)
]


@pytest.fixture(autouse=True)
def has_an_executor(place):
    if place == "cpu" and paddle.__version__.startswith("2.") and paddle.is_compiled_with_cuda():
        pytest.skip("needs oneDNN, which a GPU wheel cut down for testing lacks")


def build(call, inputs):
    """The program, and a function from input arrays to output arrays."""
    place, program = paddle.framework._current_expected_place(), paddle.static.Program()
    paddle.enable_static()
    try:
        with paddle.static.program_guard(program, paddle.static.Program()):
            variables = [
                paddle.static.data(f"x{i}", spec.shape, spec.dtype) for i, spec in enumerate(inputs)
            ]
            outputs = call(*variables)
    finally:
        paddle.disable_static(place)

    def run(arrays):
        feed = {f"x{i}": array for i, array in enumerate(arrays)}
        paddle.enable_static()
        try:
            return paddle.static.Executor(place).run(program, feed, outputs)
        finally:
            paddle.disable_static(place)

    return outputs, run


def check(example):
    outputs, run = build(example.call, example.inputs)
    for batch in (3, 1):
        got, expected = run(example.arrays(batch)), example.expected(batch)
        assert_same([np.asarray(array) for array in got], expected)
        for output, array in zip(outputs, expected):
            assert len(output.shape) == array.ndim
            assert all(size in (-1, real) for size, real in zip(output.shape, array.shape))


@each([example for example in SAVABLE if example not in NEEDS_NONCE])
def test_the_executor_gives_the_eager_results(example, monkeypatch):
    monkeypatch.setattr(paddle, "rand", lambda *_: pytest.fail("it belongs in NEEDS_NONCE"))
    if any("FLOAT8" in str(out.dtype).upper() for out in example.call(*example.tensors())):
        pytest.skip("Paddle's executor cannot fetch FP8")
    check(example)


@pytest.mark.paddle_kernels
@each(NEEDS_NONCE)
def test_the_executor_gives_the_eager_draws(example):
    check(example)


@each([example for example in DIFFERENTIABLE if example.op is not pf.token_logprobs])
def test_the_executor_gives_the_eager_gradients(example):
    check_gradients(example)


@pytest.mark.paddle_kernels
@each([example for example in DIFFERENTIABLE if example.op is pf.token_logprobs])
def test_the_executor_fills_in_the_gradient_of_an_unused_output(example):
    check_gradients(example)


def check_gradients(example):
    tensors = example.tracked()
    out = example.call(*tensors)[0]
    d_out = normal(*out.shape, dtype=str(out.dtype).split(".")[-1].lower())
    d_array = d_out.array(np.random.default_rng(1), 3)
    trained = [tensor for tensor in tensors if not tensor.stop_gradient]
    expected = read(paddle.grad(out, trained, paddle.to_tensor(d_array)))

    def backward(d_variable, *variables):
        trained = [x for x, spec in zip(variables, example.inputs) if spec.differentiable]
        for variable in trained:
            variable.stop_gradient = False
        return paddle.static.gradients(example.call(*variables)[0], trained, d_variable)

    _, run = build(backward, [d_out, *example.fixed_inputs()])
    assert_same(run([d_array, *example.arrays()]), expected)


def test_a_refused_call_raises_when_the_program_runs():
    _, run = build(lambda x: [pf.swiglu(x)], [normal(-1, -1)])
    with pytest.raises(ValueError, match="must have even length"):
        run([np.ones((2, 3), "float32")])
    assert run([np.ones((2, 4), "float32")])[0].shape == (2, 2)
