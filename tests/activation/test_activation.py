"""`swiglu`, `geglu`, `glu` and `group_swiglu_with_masked`, forward and backward."""

import re
from typing import NamedTuple

import numpy as np
import paddle
import pytest
from backend import TYPE_ERRORS, emulator_only
from inputs import INPUT_BOUND, each_dtype, every_value, offset_view, poison_padding, uniform

import paddle_fused
from paddle_fused import geglu, glu, group_swiglu_with_masked, swiglu
from paddle_fused.testing import activation as reference
from paddle_fused.testing import to_numpy, to_tensor
from paddle_fused.testing._activation_asserts import (
    ACTIVATION_ERROR,
    assert_activation,
    assert_gradient,
)
from paddle_fused.testing._calls import forward_and_backward
from paddle_fused.testing._compare import assert_equal, assert_rounded, dtype_name
from paddle_fused.testing._differences import elementwise_gradients

inf, nan = np.inf, np.nan
LIMIT = 2.5 + 2**-12  # no 16-bit input lies on this kink
GPT_OSS = dict(beta=1.702, limit=LIMIT, up_bias=1.0)


class Variant(NamedTuple):
    name: str
    layout: str
    options: dict = {}

    def arrange(self, g, u):
        if self.layout == "interleaved":
            return [np.stack([g, u], -1).reshape(*g.shape[:-1], 2 * g.shape[-1])]
        return [g, u] if self.layout == "pair" else [np.concatenate([g, u], -1)]

    def run(self, module, *inputs, **masking):
        layout = dict(interleaved=True) if self.layout == "interleaved" else {}
        return getattr(module, self.name)(*inputs, **self.options, **layout, **masking)

    def __str__(self):
        return "-".join([self.name, self.layout, *self.options])


LAYOUTS = [Variant("swiglu", layout) for layout in ("halves", "pair", "interleaved")]
OPTIONS = [dict(beta=-0.75), dict(limit=LIMIT), dict(up_bias=-0.5), GPT_OSS]
VARIANTS = [
    *LAYOUTS,
    *(variant._replace(options=options) for variant in LAYOUTS for options in OPTIONS),
    *(Variant("geglu", layout) for layout in ("halves", "pair")),
    *(Variant("geglu", layout, dict(approximate=True)) for layout in ("halves", "pair")),
    Variant("glu", "halves"),
]
GATES = [v for v in VARIANTS if v.layout == "halves" and v.options not in OPTIONS[:3]]


def each(variants):
    return pytest.mark.parametrize("variant", variants, ids=str)


def check(variant, shape, dtype, counts=None, count_dtype="int32", offsets=(0, 0), **masking):
    """Checks the output of `shape` and the gradients. The padding of every input is NaN."""
    g, u = uniform((2, *shape), dtype)
    d_out, live = uniform(shape, dtype, seed=1, bound=1), ...

    def exact(g, u):
        return variant.run(reference, *variant.arrange(g, u), counts=counts)

    expected, slopes = exact(g, u), elementwise_gradients(exact, [g, u], d_out)
    if counts is not None:
        g, u, d_out = (poison_padding(rows, counts) for rows in (g, u, d_out))
        live = reference.live_rows(counts, shape[1])
        masking = {"zero_padding": False, **masking, "counts": to_tensor(counts, count_dtype)}

    arrays = variant.arrange(g, u)
    inputs = [offset_view(array, dtype, offset) for array, offset in zip(arrays, offsets)]
    plain = variant.run(paddle_fused, *inputs, **masking)
    out, gradients = forward_and_backward(
        lambda *xs: variant.run(paddle_fused, *xs, **masking), inputs, to_tensor(d_out, dtype)
    )

    written = ... if masking.get("zero_padding") else live
    assert (plain.shape, dtype_name(plain)) == (list(shape), dtype)
    assert_activation(out[written], expected[written], dtype)
    assert_equal(to_numpy(plain)[written], out[written])
    for gradient, slope, tensor, array in zip(gradients, variant.arrange(*slopes), inputs, arrays):
        assert_gradient(gradient, slope, dtype, INPUT_BOUND)
        assert_equal(tensor, array)
    if counts is not None:
        for zeroed in [*gradients, out] if written is ... else gradients:
            assert not zeroed[~live].any()


@each_dtype
@each(VARIANTS)
def test_every_option_holds_dense_and_masked(variant, dtype):
    for width in (24, 13):  # with and without vector loads
        check(variant, (5, width), dtype)
        check(variant, (3, 4, width), dtype, [4, 0, 2])
        check(variant, (3, 4, width), dtype, [1, 4, 0], zero_padding=True)


@each_dtype
@each(LAYOUTS)
def test_any_width(variant, dtype):
    for width in (1, 2, 3, 4, 7, 8, 9, 12, 511, 512, 513, 1408, 3420):
        check(variant, (3, width), dtype)
        check(variant, (2, 2, width), dtype, [1, 2])


@each_dtype
@each(LAYOUTS)
def test_inputs_may_start_at_any_address(variant, dtype):
    for offsets in [(1, 0), (0, 1), (2, 3), (4, 4), (8, 8)]:
        check(variant, (3, 16), dtype, offsets=offsets)
        check(variant, (2, 3, 16), dtype, [3, 1], offsets=offsets)


@each(LAYOUTS)
@pytest.mark.parametrize("shape", [(5,), (2, 3, 1, 4), (1, 2, 1, 2, 1, 2, 1, 8)], ids=str)
def test_any_rank(variant, shape):
    check(variant, shape, "float16")


def test_two_scalars_are_a_pair():
    out, gradients = forward_and_backward(swiglu, [to_tensor(1), to_tensor(2)], to_tensor(1))
    assert out.shape == ()
    assert [out, *gradients] == pytest.approx([1.462117, 1.855341, 0.731059], abs=1e-6)


@pytest.mark.parametrize("width", [1, 2, pytest.param(8, marks=pytest.mark.large)])
def test_more_rows_than_a_grid_axis_holds(width):
    check(LAYOUTS[0], (66_000, width), "bfloat16")


@each(LAYOUTS)
def test_empty_tensors_have_outputs_and_gradients(variant):
    for shape in [(0, 128), (3, 0), (0,), (2, 0, 5)]:
        check(variant, shape, "float32")
    for shape in [(0, 3, 8), (2, 0, 8), (2, 3, 0)]:
        check(variant, shape, "float32", np.ones(shape[0], int))
    check(variant, (2, 3, 8), "float32", [0, 0])


@each_dtype
@pytest.mark.parametrize(
    "shape", [(2, 2, 2), (4, 6, 16), (2, 2, 7), (3, 2, 1), (6, 1, 10, 3), (4, 0, 2)], ids=str
)
def test_glu_splits_any_even_axis(shape, dtype):
    x = uniform(shape, dtype)
    for axis in (axis for axis in range(-x.ndim, x.ndim) if shape[axis] % 2 == 0):

        def exact(*halves, axis=axis):
            return reference.glu(np.concatenate(halves, axis), axis)

        halves = np.split(x, 2, axis)
        d_out = uniform(halves[0].shape, dtype, seed=1, bound=1)
        out, [gradient] = forward_and_backward(
            lambda x, axis=axis: glu(x, axis), [to_tensor(x, dtype)], to_tensor(d_out, dtype)
        )
        assert_activation(out, exact(*halves), dtype)
        slopes = elementwise_gradients(exact, halves, d_out)
        assert_gradient(gradient, np.concatenate(slopes, axis), dtype, INPUT_BOUND)


@pytest.mark.parametrize("zero_padding", [False, True])
@pytest.mark.parametrize(
    "count_dtype, counts",
    [
        ("int32", [-1, 4, 2**31 - 1, -(2**31), 2]),
        ("int64", [2**32, 2**32 + 1, -(2**32) + 1, 2**63 - 1, 2]),
        ("int32", [[0], [0], [3], [0], [1]]),
        ("int64", [[1], [3], [2], [0], [0]]),
    ],
)
def test_counts_of_either_width_are_clamped(count_dtype, counts, zero_padding):
    check(LAYOUTS[0], (5, 3, 8), "bfloat16", counts, count_dtype, zero_padding=zero_padding)


# A block scans 256 counts at a time, and shared memory holds a little over 12,000.
@pytest.mark.parametrize("num_experts", [1, 33, 256, 257, 1000, 12_000, 12_289])
def test_any_number_of_experts(num_experts):
    counts = np.random.default_rng(num_experts).choice([0, 0, 0, 1, 2], num_experts)
    counts[-1] = 2
    check(LAYOUTS[0], (num_experts, 2, 4), "float32", counts)


def test_one_hot_expert_is_shared_by_all_threads():
    check(LAYOUTS[0], (4, 130, 520), "bfloat16", [0, 130, 0, 1])


@emulator_only
@pytest.mark.parametrize("num_experts", [3, 12_289])
def test_padded_rows_are_left_unwritten(num_experts):
    x, counts = to_tensor(np.ones((num_experts, 2, 8))), to_tensor([1] * num_experts, "int32")
    out = to_numpy(group_swiglu_with_masked(x, counts, zero_padding=False))
    assert np.isfinite(out[:, 0]).all() and np.isnan(out[:, 1]).all()


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize(
    "options, expected",
    [({}, 99.9955), (dict(limit=inf), 99.9955), (dict(limit=1e300), 99.9955)]
    + [(dict(limit=7), 48.9554), (dict(limit=7, beta=1.702, up_bias=1), 55.9996)],
)
def test_known_values(options, expected, interleaved):
    x, counts = to_tensor(np.full((1, 2, 2), 10)), to_tensor([1], "int32")
    options = dict(options, interleaved=interleaved, zero_padding=True)
    assert to_numpy(swiglu(x, **options)).ravel() == pytest.approx([expected] * 2, abs=1e-4)
    for out in (
        to_numpy(group_swiglu_with_masked(x, counts, **options)),
        reference.group_swiglu_with_masked(to_numpy(x), [1], **options),
    ):
        assert out.ravel() == pytest.approx([expected, 0], abs=1e-4)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@each(GATES)
def test_every_finite_gate_gives_the_right_value_and_a_finite_gradient(variant, dtype):
    gates = every_value(dtype)
    gates = gates[abs(gates) < 1e38]  # so that (u + 1) * g is finite in float32
    ones = np.ones_like(gates)
    [x] = variant.arrange(*((ones, gates) if variant.name == "glu" else (gates, ones)))
    out, [gradient] = forward_and_backward(
        lambda x: variant.run(paddle_fused, x), [to_tensor(x, dtype)], to_tensor(ones, dtype)
    )
    assert_activation(out, variant.run(reference, x), dtype)
    assert np.isfinite(gradient).all()


def test_the_negative_tail_keeps_its_relative_precision():
    g = -np.arange(1, 320) / 4
    x, sigmoid = to_tensor(np.stack([g, np.ones_like(g)], -1)), 1 / (1 + np.exp(-g))
    out, [gradient] = forward_and_backward(swiglu, [x], to_tensor(np.ones((len(g), 1))))
    slack = ACTIVATION_ERROR * sigmoid * (1 - g)
    assert_rounded(out[:, 0], g * sigmoid, "float32", slack)
    assert_rounded(gradient[:, 0], sigmoid * (1 + g * (1 - sigmoid)), "float32", slack)


@each_dtype
@each(GATES)
def test_nan_and_infinity_reach_only_their_own_output(variant, dtype):
    g, u = np.meshgrid([nan, inf, -inf, 0, 1, -2, 3, 6e4], [nan, inf, -inf, 0, 1, -2, 3, 256])
    x = to_tensor(*variant.arrange(g, u), dtype)
    assert_activation(variant.run(paddle_fused, x), variant.run(reference, to_numpy(x)), dtype)


def test_a_value_on_the_limit_has_a_gradient_and_one_past_it_has_none():
    g, u = to_tensor([2, 3, -3, 1, 1, 1]), to_tensor([1, 1, 1, 2, -2, -3])
    _, (d_g, d_u) = forward_and_backward(
        lambda g, u: swiglu(g, u, limit=2), [g, u], to_tensor(np.ones(6))
    )
    assert (d_g != 0).tolist() == [True, False, True, True, True, True]
    assert (d_u != 0).tolist() == [True, True, True, True, True, False]


@pytest.mark.parametrize("trained", [0, 1])
def test_a_second_backward_agrees_and_either_input_may_be_frozen(trained):
    inputs, d_out = [to_tensor([1, -100]), to_tensor([2, 2])], to_tensor([1, 1])
    inputs[trained].stop_gradient = False
    out = swiglu(*inputs)
    for _ in range(2):
        [gradient] = paddle.grad(out, inputs[trained], d_out, retain_graph=True)
        assert to_numpy(gradient) == pytest.approx([(1.855341, 0.731059)[trained], 0], abs=1e-6)
    assert_equal(d_out, [1, 1])


@pytest.mark.paddle_kernels
def test_strided_inputs_and_output_gradients_are_read_correctly():
    x, d_out = uniform((6, 20)), uniform((8, 6), seed=1)
    expected = forward_and_backward(swiglu, [to_tensor(x[:, 2:18])], to_tensor(d_out.T))
    out, [gradient] = forward_and_backward(
        swiglu, [to_tensor(x)[:, 2:18]], to_tensor(d_out).transpose([1, 0])
    )
    assert_equal(out, expected[0])
    assert_equal(gradient, expected[1][0])
    assert_equal(swiglu(to_tensor(x)[:, 2:18]), out)


def ones(*shape, dtype="float32"):
    return to_tensor(np.ones(shape), dtype)


def ints(*shape):
    return ones(*shape, dtype="int32")


masked = group_swiglu_with_masked
BAD_VALUES = {
    "glu: axis 1 of x must have even length, got shape [4, 7]": lambda: glu(ones(4, 7)),
    "glu: axis 0 of x must have even length": lambda: glu(ones(3, 2), -2),
    "glu: x has no axis 2, got shape [4, 6]": lambda: glu(ones(4, 6), 2),
    "glu: x has no axis -3": lambda: glu(ones(4, 6), -3),
    "glu: only the last axis": lambda: glu(ones(2, 4, 6), 1, counts=ints(2)),
    "swiglu: x has no axis -1, got shape []": lambda: swiglu(ones()),
    "swiglu: axis 0 of x must have even length": lambda: swiglu(ones(3), interleaved=True),
    "geglu: y must have shape [2, 4], got [4]": lambda: geglu(ones(2, 4), ones(4)),
    "swiglu: interleaved needs one input": lambda: swiglu(ones(2), ones(2), interleaved=True),
    "swiglu: limit must be 0 or more, got -1": lambda: swiglu(ones(2), limit=-1),
    "swiglu: limit must be 0 or more, got nan": lambda: swiglu(ones(2), limit=nan),
    "beta must be finite, got inf": lambda: swiglu(ones(2), beta=inf),
    "up_bias must be finite, got nan": lambda: swiglu(ones(2), up_bias=nan),
    "group_swiglu_with_masked: input must have 3 axes": lambda: masked(ones(2, 4), ints(2)),
    "token_nums_per_expert must have shape [2] or [2, 1], got [3]": lambda: masked(
        ones(2, 3, 4), ints(3)
    ),
    "token_nums_per_expert must have shape [2] or [2, 1], got [0]": lambda: masked(
        ones(2, 3, 4), ints(0)
    ),
    "token_nums_per_expert must have shape [2] or [2, 1], got [1, 2]": lambda: masked(
        ones(2, 3, 4), ints(1, 2)
    ),
    "token_nums_per_expert must have shape [1] or [1, 1], got []": lambda: masked(
        ones(1, 3, 4), ints()
    ),
}
BAD_TYPES = {
    "swiglu: x must be float32, float16 or bfloat16, got int32": lambda: swiglu(ints(2)),
    "glu: x must be float32, float16 or bfloat16": lambda: glu(ones(2, dtype="float64")),
    "y must be float32, got float16": lambda: swiglu(ones(2), ones(2, dtype="float16")),
    "token_nums_per_expert must be int32 or int64, got float32": lambda: masked(
        ones(2, 3, 4), ones(2)
    ),
    "swiglu: x must be a paddle.Tensor, got": lambda: swiglu(np.ones(2)),
    "token_nums_per_expert must be a paddle.Tensor, got list": lambda: masked(ones(1, 3, 4), [1]),
    "token_nums_per_expert must be a paddle.Tensor": lambda: masked(ones(1, 3, 4), None),
    "beta cannot be 'one'": lambda: swiglu(ones(2), beta="one"),
    "limit cannot be 'one'": lambda: swiglu(ones(2), limit="one"),
    "axis cannot be 0.5": lambda: glu(ones(2), 0.5),
    "masked: has no option 'alpha'": lambda: masked(ones(1, 3, 4), ints(1), alpha=2),
}


@pytest.mark.parametrize("message", [*BAD_VALUES, *BAD_TYPES])
def test_bad_arguments_raise(message):
    with pytest.raises(TypeError if message in BAD_TYPES else ValueError, match=re.escape(message)):
        {**BAD_VALUES, **BAD_TYPES}[message]()


def test_bad_arguments_raise_under_autograd_too():
    x = to_tensor(np.ones((2, 3)), stop_gradient=False)
    with pytest.raises(ValueError, match="swiglu: axis 1 of x must have even length"):
        swiglu(x)
    with pytest.raises(TYPE_ERRORS, match="swiglu: y must be float32, got int32"):
        swiglu(x, ints(2, 3))
