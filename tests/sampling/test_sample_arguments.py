"""`sample` and `sampling_probs`: the forms of their arguments, and bad input."""

import numpy as np
import paddle
import pytest
from backend import TYPE_ERRORS
from inputs import DTYPES
from sampling_inputs import FALLING, make_rows, random_edits

import paddle_fused
from paddle_fused import Penalties, _paddle
from paddle_fused.testing import sampling as reference
from paddle_fused.testing import to_numpy, to_tensor
from paddle_fused.testing._calls import on_device
from paddle_fused.testing._sampling_asserts import PROB_RTOL, check_probs
from paddle_fused.testing._sampling_calls import sample, sampling_probs

inf, nan = np.inf, np.nan


@pytest.mark.parametrize("integer", ["int32", "int64"])
@pytest.mark.parametrize("real", DTYPES)
@pytest.mark.parametrize("shape", [(4,), (4, 1)])
def test_options_of_any_width_in_buffers_longer_than_the_batch(integer, real, shape):
    options = dict(
        top_k=[1, 3, 2, 1],
        temperature=[1, 2, 0.5, 0],
        top_p=[1, 0.5, 1, 0],
        min_p=[0, 0.25, 0.5, 1],
    )
    tensors = {
        name: to_tensor(np.reshape(values, shape), integer if name == "top_k" else real)
        for name, values in options.items()
    }
    expected = reference.sampling_probs([FALLING] * 3, **options)
    np.testing.assert_allclose(sampling_probs([FALLING] * 3, **tensors), expected, PROB_RTOL)


@pytest.fixture(params=["direct", "through_paddle"])
def either_entry(request, monkeypatch):
    if request.param == "through_paddle":
        monkeypatch.setattr(_paddle, "_call_directly", lambda op, arguments: None)


@pytest.mark.parametrize("name", ["seed", "offset"])
def test_seeds_and_offsets_count_modulo_two_to_the_64(name, either_entry):
    def ids(value):
        return sample(np.zeros((16, 100)), **{"seed": 1, name: value}).token_ids.tolist()

    assert ids(5) == ids(5 + 2**64) == ids(5 - 2**70) != ids(5 + 2**63)
    assert ids(-2) == ids(2**64 - 2) == ids(np.uint64(2**64 - 2))


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("temperature", None, TYPE_ERRORS),
        ("top_p", [0.5], TypeError),
        ("top_k", 2**64, ValueError),
        ("seed", 1.5, TYPE_ERRORS),
    ],
)
def test_an_option_that_is_neither_tensor_nor_number_is_named(name, value, error, either_entry):
    with pytest.raises(error, match=f"sample: {name} cannot be"):
        paddle_fused.sample(to_tensor([FALLING]), **{name: value})


def test_a_number_is_not_a_seed_for_each_row():
    with pytest.raises(TypeError, match="topp_seed must be a paddle.Tensor, got int"):
        paddle_fused.top_p_sampling(to_tensor([[1.0]]), to_tensor([1.0]), topp_seed=3)


def test_numpy_scalars_are_numbers():
    options = dict(temperature=np.float32(0.5), top_k=np.int64(3), top_p=np.float64(0.8))
    check_probs([FALLING], **options)


@pytest.mark.parametrize(
    "name", ["temperature", "top_p", "min_p", "repetition", "frequency", "presence"]
)
def test_hostile_option_values_harm_no_other_row(name):
    logits, seeds = make_rows(["peaked"] * 7, 300), np.arange(7)
    logits[:, ::2] = -inf

    def run(values):
        history = np.tile(np.arange(0, 300, 7), (7, 1))
        options = {name: values}
        if name in Penalties._fields:
            options = dict(penalties=Penalties(history, 10, **options))
        return sample(logits, seed=seeds, **options), sampling_probs(logits, **options)

    (hostile, probs), (calm, calm_probs) = run([nan, inf, -inf, -1, 0, 7, 0.5]), run([0.5] * 7)
    assert hostile.token_ids[-1] == calm.token_ids[-1]
    np.testing.assert_array_equal(probs[-1], calm_probs[-1])
    assert hostile.valid.all() and (probs[np.arange(7), hostile.token_ids] > 0).all()
    np.testing.assert_allclose(probs.sum(axis=1), 1, PROB_RTOL)


def test_inputs_are_not_modified():
    logits, edits = make_rows(["peaked"] * 3, 300), random_edits(3, 300)
    tensor, tensors = to_tensor(logits), on_device(edits)
    paddle_fused.sample(tensor, temperature=0.5, top_k=9, num_logprobs=3, **tensors)
    paddle_fused.sampling_probs(tensor, temperature=0.5, top_k=9, **tensors)
    np.testing.assert_array_equal(to_numpy(tensor), logits)
    np.testing.assert_array_equal(
        to_numpy(tensors["penalties"].token_ids), edits["penalties"].token_ids
    )


@pytest.mark.paddle_kernels
def test_a_strided_view_is_read_by_its_strides():
    logits = make_rows(["peaked"] * 4, 140)
    result = paddle_fused.sample(to_tensor(logits)[:, :129], temperature=0)
    np.testing.assert_array_equal(to_numpy(result.token_ids), logits[:, :129].argmax(axis=1))


@pytest.mark.parametrize("batch", [0, 2])
def test_output_shapes_and_dtypes(batch):
    logits = to_tensor(np.zeros((batch, 100)), "float16")
    result, probs = paddle_fused.sample(logits, top_k=5), paddle_fused.sampling_probs(logits)
    assert (result.token_ids.shape, result.token_ids.dtype) == ([batch], paddle.int64)
    assert (result.valid.shape, result.valid.dtype) == ([batch], paddle.bool)
    assert all(part is None for part in result[2:])
    assert (probs.shape, probs.dtype) == ([batch, 100], paddle.float32)


BAD_FILTERS = [
    ("temperature", dict(temperature=-1.0)),
    ("temperature", dict(temperature=nan)),
    ("temperature", dict(temperature="hot")),
    ("temperature", dict(temperature=np.ones((3, 2)))),
    ("top_k", dict(top_k=[1, 2])),
    ("top_k", dict(top_k=[1.0, 2.0, 3.0])),
    ("top_k", dict(top_k=2.5)),
    ("top_p", dict(top_p=1.5)),
    ("top_p", dict(top_p=-0.1)),
    ("top_p", dict(top_p=nan)),
    ("min_p", dict(min_p=2.0)),
    ("top_p_mode", dict(top_p_mode="nucleus")),
    ("vocab_size", dict(vocab_size=5)),
    ("vocab_size", dict(vocab_size=0)),
    ("banned_ids", dict(banned_ids=[[0], [1]])),
    ("banned_ids", dict(banned_ids=[0.0])),
    ("token_bitmask", dict(token_bitmask=np.ones((3, 1), np.int64))),
    ("token_bitmask", dict(token_bitmask=np.ones((2, 1), np.int32))),
    ("token_bitmask", dict(token_bitmask=np.ones(3, np.int32))),
    ("bias", dict(logit_bias=([[0]] * 3, [[1.0, 2.0]] * 3))),
    ("bias", dict(logit_bias=([[0]] * 3, None))),
    ("penalties", dict(penalties=([[0]] * 3, 1))),
    ("token_ids", dict(penalties=Penalties([[0]] * 2, 1))),
    ("prompt_lens", dict(penalties=Penalties([[0]] * 3, [1]))),
    ("repetition", dict(penalties=Penalties([[0]] * 3, 1, repetition=0.0))),
    ("frequency", dict(penalties=Penalties([[0]] * 3, 1, frequency=inf))),
]


@pytest.mark.parametrize(("name", "options"), BAD_FILTERS, ids=[name for name, _ in BAD_FILTERS])
def test_bad_options_raise(name, options):
    for function in (sample, sampling_probs):
        with pytest.raises((ValueError, TypeError), match=name):
            function([FALLING] * 3, **options)


@pytest.mark.parametrize(
    "options",
    [dict(seed=[1, 2]), dict(seed=[1.0] * 3), dict(seed=1.5), dict(offset=[1]), dict(offset="1")],
    ids=str,
)
def test_bad_seeds_raise(options):
    with pytest.raises((ValueError, TypeError), match=f"sample: {next(iter(options))}"):
        sample([FALLING] * 3, **options)


@pytest.mark.parametrize("function", [paddle_fused.sample, paddle_fused.sampling_probs])
def test_bad_logits_raise(function):
    shapes = [to_tensor(np.zeros(shape)) for shape in [(4,), (2, 2, 4), (2, 0)]]
    dtypes = [to_tensor([[0, 1]], dtype) for dtype in ["int32", "float64"]]
    for logits in [*shapes, *dtypes, np.zeros((2, 4), np.float32), None]:
        with pytest.raises((ValueError, TypeError), match=f"{function.__name__}: .*logits"):
            function(logits)


@pytest.mark.gpu
def test_an_option_on_another_device_raises():
    top_k = paddle.to_tensor(np.array([2]), place=paddle.CPUPlace())
    with pytest.raises((ValueError, TypeError), match="top_k"):
        sample([FALLING], top_k=top_k)


@pytest.mark.parametrize("best", [1e7, -1e7, 2.0**24, 3e38])
def test_min_p_holds_where_logits_lie_far_apart(best):
    logits = np.float32([[best, best, np.nextafter(np.float32(best), np.float32(-inf))]])
    check_probs(logits.astype(float), min_p=0.5)
    assert to_numpy(paddle_fused.sampling_probs(to_tensor(logits), min_p=0.5))[0, 2] == 0
