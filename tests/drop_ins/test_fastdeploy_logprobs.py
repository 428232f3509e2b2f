"""FastDeploy's logprob helpers."""

from types import SimpleNamespace

import numpy as np
import paddle
import pytest
from inputs import DTYPES
from sampling_inputs import ROWS, f32, log, make_rows, real_logits, softmax

from paddle_fused.fastdeploy import (
    compute_logprobs,
    gather_logprobs,
)
from paddle_fused.testing import round_to, to_numpy, to_tensor
from paddle_fused.testing._calls import on_device
from paddle_fused.testing._sampling_asserts import assert_logprobs_close

inf, nan = np.inf, np.nan
LOWEST = {"float32": -(2 - 2**-23) * 2**127, "float16": -65504, "bfloat16": -(2 - 2**-7) * 2**127}


def log_softmax(logits):
    shifted = logits - np.max(logits, axis=1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True))


def metadata(lengths=None, **fields):
    defaults = dict(temp_scaled_logprobs=None, top_p_normalized_logprobs=None, share_inputs=None)
    if lengths is not None:
        names = ["seq_lens_this_time", "seq_lens_encoder", "seq_lens_decoder"]
        fields["share_inputs"] = dict(zip(names, np.int32(lengths).T[:, :, None]))
    return SimpleNamespace(**on_device({**defaults, **fields}))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("vocab", [200, 1029])
def test_compute_logprobs_is_a_log_softmax(vocab, dtype):
    logits = make_rows(ROWS, vocab, dtype)
    for options in [(), (metadata(),)]:
        logprobs = compute_logprobs(to_tensor(logits, dtype), *options)
        assert logprobs.dtype == paddle.float32
        assert_logprobs_close(to_numpy(logprobs), log_softmax(logits))


def test_compute_logprobs_of_unlikely_and_hostile_tokens():
    got = compute_logprobs(to_tensor([[0, -inf, -100], [nan, 0, -1e10], [-inf] * 3]))
    assert_logprobs_close(to_numpy(got), [[0, -inf, -100], [-inf, 0, -1e10], [-inf] * 3])
    assert compute_logprobs(to_tensor(np.zeros((0, 5)))).shape == [0, 5]


def test_compute_logprobs_scales_only_the_rows_that_ask():
    logits = make_rows(["peaked"] * 3, 150)
    options = metadata(temperature=[[0.5], [0.5], [0], [2]], temp_scaled_logprobs=[True, False] * 2)
    got = compute_logprobs(to_tensor(logits), options)
    assert_logprobs_close(to_numpy(got), log_softmax(logits / [[0.5], [1], [1]]))


def test_compute_logprobs_normalises_only_the_active_rows_that_ask():
    # top_p, the switch, the three lengths, and the number of tokens kept
    table = [
        (0.5, True, [1, 0, 0], 3),  # a token with exactly p ahead of it stays
        (0.49, True, [0, 1, 0], 2),
        (0, True, [0, 0, 1], 1),
        (1, True, [1, 0, 0], 4),
        (0.3, False, [1, 0, 0], 4),
        (0.3, True, [0, 0, 0], 4),
    ]
    top_p, switches, lengths, kept = map(np.array, zip(*table))
    logits, options = np.zeros((6, 4)), dict(top_p=top_p, top_p_normalized_logprobs=switches)
    got = compute_logprobs(to_tensor(logits), metadata(lengths, **options))
    assert_logprobs_close(to_numpy(got), log((np.arange(4) < kept[:, None]) / kept[:, None]))
    got = compute_logprobs(to_tensor(logits), metadata(**options))
    assert_logprobs_close(to_numpy(got), log_softmax(logits))


def test_compute_logprobs_with_both_options_on_real_logits():
    logits, temperature, top_p = real_logits()[:2], f32([[0.75], [1.5]]), f32([[0.9], [0.6]])
    switches = dict(temp_scaled_logprobs=[True] * 2, top_p_normalized_logprobs=[True] * 2)
    options = metadata([[1, 0, 5]] * 2, temperature=temperature, top_p=top_p, **switches)
    scaled = logits / temperature
    for row, p in zip(scaled, top_p):
        order = np.argsort(-row, kind="stable")
        row[order[1:][np.cumsum(softmax(row)[order])[:-1] > p]] = -inf
    got = compute_logprobs(to_tensor(logits, "bfloat16"), options)
    assert_logprobs_close(to_numpy(got), log_softmax(scaled))


def check_gather(logprobs, count, tokens, dtype="float32"):
    tensor, clipped = to_tensor(logprobs, dtype), np.maximum(logprobs, LOWEST[dtype])
    result = gather_logprobs(tensor, num_logprobs=count, token_ids=on_device(tokens))
    np.testing.assert_array_equal(to_numpy(tensor), clipped)

    best = np.argsort(-clipped, axis=1, kind="stable")[:, : max(count, 0)]
    ids = np.hstack([np.reshape(tokens, (-1, 1)), best])
    values = np.take_along_axis(clipped, ids, axis=1)
    ranks = (clipped >= values[:, :1]).sum(axis=1)
    assert [part.dtype for part in result] == [paddle.int64, tensor.dtype, paddle.int64]
    np.testing.assert_array_equal(to_numpy(result.logprob_token_ids), ids)
    np.testing.assert_array_equal(to_numpy(result.logprobs), values)
    np.testing.assert_array_equal(to_numpy(result.selected_token_ranks), ranks)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("count", [-1, 0, 1, 20, 257, 401])
def test_gather_logprobs_gives_the_token_then_the_best(count, dtype):
    logprobs = round_to(log_softmax(make_rows(ROWS, 401)), dtype)
    tokens = np.array([logprobs[0].argmax(), 400, 7, 128, 0, logprobs[5].argmin(), 3])
    check_gather(logprobs, count, np.int32(tokens[:, None]) if count % 2 else tokens, dtype)


@pytest.mark.parametrize("dtype", DTYPES)
def test_gather_logprobs_ranks_after_clipping(dtype):
    check_gather(np.array([[-inf, LOWEST[dtype], 0, -inf]]), 4, [1], dtype)


def test_gather_logprobs_of_an_empty_batch():
    check_gather(np.zeros((0, 5)), 2, np.zeros(0, np.int64))


def test_gather_logprobs_of_a_token_outside_the_vocabulary():
    result = gather_logprobs(to_tensor([[-2, -1]] * 3), 1, to_tensor([-1, 2, 2**32], "int64"))
    ids, values, ranks = map(to_numpy, result)
    assert ids.tolist() == [[-1, 1], [2, 1], [2**32, 1]] and not ranks.any()
    np.testing.assert_array_equal(values, [[nan, -1]] * 3)


@pytest.mark.parametrize(
    ("count", "tokens", "message"),
    [(3, [0, 0], "num_logprobs"), (1, [0], "token_ids"), (1, [0.0, 0.0], "token_ids")],
)
def test_a_bad_gather_raises_and_leaves_the_logprobs(count, tokens, message):
    logprobs = to_tensor([[0, -inf]] * 2)
    with pytest.raises((ValueError, TypeError), match=f"gather_logprobs: {message}"):
        gather_logprobs(logprobs, count, on_device(tokens))
    assert to_numpy(logprobs).tolist() == [[0, -inf]] * 2


def test_speculative_rows_take_the_options_of_their_own_request():
    logits = np.tile([1.0, 0.0, 0.0], (6, 1))
    options = metadata(
        [[2, 0, 5], [0, 0, 0], [3, 0, 9]],
        temperature=[[0.5], [9], [2], [9]],
        temp_scaled_logprobs=[True] * 4,
        top_p=[[0.1], [0.1], [1], [0.1]],
        top_p_normalized_logprobs=[True] * 4,
    )
    options.share_inputs["accept_num"] = to_tensor([2, 0, 3, 7], "int32")
    expected = log_softmax(logits / np.c_[[0.5, 0.5, 2, 2, 2, 1]])  # the last row has no request
    expected[:2] = [0, -inf, -inf]
    assert_logprobs_close(to_numpy(compute_logprobs(to_tensor(logits), options)), expected)


def test_each_of_many_speculative_requests_finds_its_rows():
    rng = np.random.default_rng(0)
    counts, temperatures = rng.integers(-1, 4, 700), 2.0 ** rng.integers(-2, 3, 700)
    options = SimpleNamespace(
        temp_scaled_logprobs=to_tensor(np.ones(700), "bool"),
        temperature=to_tensor(temperatures),
        share_inputs={"accept_num": to_tensor(counts, "int32")},
    )
    by_row = np.append(np.repeat(temperatures, counts.clip(0)), np.ones(300))
    for rows in len(by_row), 500:  # with rows of no request, and with requests of no row
        logits = np.tile([0.0, 1.0], (rows, 1))
        got = to_numpy(compute_logprobs(to_tensor(logits), options))
        assert_logprobs_close(got, log_softmax(logits / by_row[:rows, None]))


def test_the_tensors_have_upstreams_methods():
    logprobs = to_tensor([[-1, -2, -3], [-6, -5, -4]])
    tensors = gather_logprobs(logprobs, 1, to_tensor([2, 2], "int64"))
    second = tensors.slice_rows(1, 2)
    assert all(part.place.is_cpu_place() for part in second)
    assert second.tolists() == tensors.tolists().slice_rows(1, 2) == ([[2, 2]], [[-4, -4]], [1])
    assert tensors.tolists().slice_columns(1, 2) == ([[0], [2]], [[-1], [-4]], [3, 1])
    assert tensors.tolists().sampled_token_ranks == [3, 1]
    for make in (tensors.empty, tensors.empty_cpu):
        assert [(t.shape, t.dtype) for t in make(2, 2)] == [(t.shape, t.dtype) for t in tensors]
