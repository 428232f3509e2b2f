"""What a call does when it leaves an option out: the right thing, or it raises."""

import numpy as np
import paddle
import pytest
from backend import emulator_only
from op_table import read

import paddle_fused as pf
from paddle_fused import fastdeploy as fd
from paddle_fused.testing import moe, to_numpy, to_tensor


def ids(values):
    return to_tensor(values, "int64")


# Each gives [2, 4, ...], of which only the first row of each expert is live.
PADDED = {
    "swiglu": lambda x, counts: pf.swiglu(x, counts=counts),
    "swiglu_pair": lambda x, counts: pf.swiglu(x, x, counts=counts),
    "geglu": lambda x, counts: pf.geglu(x, counts=counts),
    "glu": lambda x, counts: pf.glu(x, counts=counts),
    "group_swiglu_with_masked": pf.group_swiglu_with_masked,
    "quantize": lambda x, counts: pf.quantize(x, "int8_token", counts=counts)[1],
    "swiglu_quantize": lambda x, counts: pf.swiglu_quantize(x, "int8_token", counts=counts)[1],
    "dispatch": lambda x, counts: pf.dispatch(to_tensor([[1.0]]), ids([[0, 1]]), 2, 4).x,
}
each_padded = pytest.mark.parametrize("call", PADDED.values(), ids=PADDED)


def padding_of(call):
    out = to_numpy(call(to_tensor(np.ones((2, 4, 64))), ids([1, 1])))
    assert (out[:, 0] > 0).all()
    return out[:, 1:]


@each_padded
def test_padding_is_zero_while_gradients_are_on(call):
    for _ in range(3):
        to_tensor(np.full((2, 4, 64), np.nan))  # for the allocator to hand out again
        assert (padding_of(call) == 0).all()


@emulator_only
@each_padded
def test_padding_is_unwritten_under_no_grad(call):
    with paddle.no_grad():
        assert np.isnan(padding_of(call)).all()


@emulator_only
def test_fastdeploys_op_leaves_padding_unwritten():
    assert np.isnan(padding_of(fd.group_swiglu_with_masked)).all()


@pytest.mark.host
@pytest.mark.paddle_kernels
def test_a_graph_that_is_built_under_no_grad_zeroes_its_padding():
    def call(x, counts):
        return pf.swiglu(x, counts=counts)

    with paddle.no_grad():
        graph = paddle.jit.to_static(call, full_graph=True)
        assert (padding_of(graph) == 0).all()
    assert "zero_padding=True" in str(graph.main_program)


@pytest.mark.parametrize(
    "capacity, options, rows",
    [
        (16, dict(scale_layout="column_major"), 128),
        (129, dict(scale_layout="column_major"), 256),
        (128, dict(scale_layout="column_major"), 128),
        (16, dict(scale_layout="column_major", align=8), 16),
        (16, {}, 16),
    ],
)
def test_a_capacity_with_column_major_scales_becomes_whole_tiles(capacity, options, rows):
    x, experts, scales = (
        np.arange(40.0).reshape(20, 2),
        np.arange(40).reshape(20, 2) % 3,
        np.ones((20, 2)),
    )
    sent = pf.dispatch(
        to_tensor(x), ids(experts), 3, capacity, x_scale=to_tensor(scales), **options
    )
    expected = moe.dispatch(x, experts, 3, rows, x_scale=scales)
    assert sent.x_scale.is_contiguous() == (not options)
    for name in "x", "x_scale", "slots", "offsets":
        np.testing.assert_array_equal(to_numpy(getattr(sent, name)), getattr(expected, name))


def sample(**options):
    return pf.sample(to_tensor(np.zeros((2, 1000))), **options)


def verify(**options):
    return pf.verify(to_tensor(np.zeros((2, 1, 1000))), ids(np.zeros((2, 0))), **options)


def history(**options):
    return pf.Penalties(ids([[0], [0]]), **{"prompt_lens": 0, **options})


# fmt: off
REFUSED = [
    ("pass the step as offset", lambda: dict(seed=7)),
    ("pass the step as offset", lambda: dict(seed=ids([7, 8]))),
    ("logprobs_mode needs num_logprobs", lambda: dict(logprobs_mode="filtered")),
    ("banned_lens needs banned_ids", lambda: dict(banned_lens=1)),
    ("banned_lens must not be negative", lambda: dict(banned_ids=ids([1]), banned_lens=-1)),
    ("token_lens must not be negative", lambda: dict(penalties=history(token_lens=-1))),
    ("prompt_lens must not be negative", lambda: dict(penalties=history(prompt_lens=-1))),
    ("repetition must be finite", lambda: dict(penalties=history(repetition=np.inf))),
    ("token_ids must be a paddle.Tensor", lambda: dict(penalties=pf.Penalties(None, 0))),
    ("must be a paddle_fused.Penalties", lambda: dict(penalties=history()[:7])),
    ("nothing to hold back", lambda: dict(penalties=history(min_new_tokens=5))),
    ("nothing to hold back", lambda: dict(penalties=history(min_new_tokens=ids([5, 0])))),
    ("eos_ids .* flatten it .* -1", lambda: dict(penalties=history(eos_ids=ids([[1], [2]])))),
    ("a bit for each token, so 32 words",
     lambda: dict(token_bitmask=to_tensor(np.ones((2, 1000)), "int32"))),
]
# fmt: on


@pytest.mark.parametrize("op", [sample, verify])
@pytest.mark.parametrize("message, options", REFUSED, ids=[message for message, _ in REFUSED])
def test_what_would_silently_go_wrong_raises(op, message, options):
    with pytest.raises((TypeError, ValueError), match=f"^{op.__name__}: .*{message}"):
        op(**options())


def test_the_neighbours_of_those_calls_are_served():
    assert sample(seed=-1).valid.tolist() == [True, True]
    assert (
        sample(token_bitmask=to_tensor(np.full((2, 64), 2), "int32")).valid.tolist() == [True] * 2
    )
    assert verify(stop_ids=ids([[1, -1], [2, -1]])).lengths.tolist() == [1, 1]
    with pytest.raises(ValueError, match="stop_ids of shape .2, 1. is ambiguous"):
        verify(stop_ids=ids([[1], [2]]))
    with pytest.raises(ValueError, match="a bit for each token"):
        fd.apply_token_mask(to_tensor(np.zeros((1, 4))), to_tensor([[1, 0, 0, 1]], "int32"))


@pytest.mark.parametrize("eos_ids, held_token", [(None, 1), ([1], 0)])
def test_a_minimum_length_holds_the_stop_ids_and_then_lets_them_end_the_output(eos_ids, held_token):
    logits = to_tensor([[[1.0, 2.0, 3.0]] * 4])
    penalties = pf.Penalties(ids([[0]]), 1, min_new_tokens=2, eos_ids=eos_ids and ids(eos_ids))
    drafts = ids([[held_token, held_token, 2]])
    result = pf.verify(logits, drafts, stop_ids=ids([2]), penalties=penalties, temperature=0)
    assert result.token_ids.tolist() == [[held_token, held_token, 2, -1]]


def test_an_output_ends_before_a_position_with_no_token():
    logits = np.tile([0.0, 9.0], (4, 3, 1))
    logits[0, 0] = logits[1, 1] = logits[2, 1] = -np.inf
    result = pf.verify(
        to_tensor(logits), ids([[1, 1], [1, 0], [0, 1], [1, 1]]), top_k=1, num_logprobs=1
    )
    assert result.token_ids.tolist() == [[-1, -1, -1], [1, -1, -1], [1, -1, -1], [1, 1, 1]]
    assert (result.lengths.tolist(), result.valid.tolist()) == (
        [0, 1, 1, 3],
        [False, False, True, True],
    )
    assert (np.isnan(to_numpy(result.logprobs)) == (to_numpy(result.token_ids) < 0)).all()


def test_a_tensor_with_no_axes_stands_for_its_number():
    logits = to_tensor(np.random.default_rng(0).standard_normal((300, 50)))
    numbers = dict(temperature=0.5, top_k=9, top_p=0.75, offset=2**40 + 3)
    tensors = {
        name: to_tensor(x, "int64" if x == int(x) else "float32") for name, x in numbers.items()
    }
    assert tensors["offset"].ndim == 0
    draws = [
        pf.sample(logits, seed=3, **options).token_ids.tolist() for options in (numbers, tensors)
    ]
    assert draws[0] == draws[1] != pf.sample(logits, seed=3, offset=0).token_ids.tolist()


@pytest.mark.host
@pytest.mark.paddle_kernels
def test_a_graph_takes_numbers_that_depend_on_its_inputs():
    def call(x, history):
        offset, scale = history.shape[1], 448 * 6 / x.abs().max()
        tokens = pf.sample(x, seed=1, offset=offset).token_ids
        return tokens, pf.quantize(x, "nvfp4", global_scale=scale)[0]

    specs = [
        paddle.static.InputSpec([64, 16], stop_gradient=True),
        paddle.static.InputSpec([1, -1], "int64", stop_gradient=True),
    ]
    graph = paddle.jit.to_static(call, specs, full_graph=True)
    graph.eval()  # or Paddle 2 looks for a gradient of each op
    x = to_tensor(np.random.default_rng(0).standard_normal((64, 16)))
    for length in 2, 5:
        tensors = [x, ids(np.zeros((1, length)))]
        for got, expected in zip(read(graph(*tensors)), read(call(*tensors))):
            np.testing.assert_array_equal(got, expected)
