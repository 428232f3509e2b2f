"""`sample`: what a draw depends on, and what it does not."""

import numpy as np
import paddle
import pytest
from inputs import DTYPES
from sampling_inputs import BATCHES, MODES, filters, make_rows, random_edits

import paddle_fused
from paddle_fused.testing import to_numpy, to_tensor
from paddle_fused.testing._calls import map_arrays, on_device
from paddle_fused.testing._frequencies import assert_drawn_from
from paddle_fused.testing._sampling_calls import DRAWS, repeated_tensor, sample, sampling_probs


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("mode", MODES)
def test_a_seeded_request_is_the_same_in_any_batch_and_slot(mode, dtype):
    # An odd vocabulary gives the slots different alignments; 65 tiles fill the widest block.
    vocab, requests = 8195, 3
    logits = make_rows(["flat", "peaked", "flat"], vocab, dtype)
    options = dict(
        filters([(1, 0, 0.5, 0), (2, 0, 0.9, 0.001), (0.7, 300, 0.8, 0)]),
        seed=np.array([7, 8, 2**40]),
        offset=np.array([0, 5, 2**33]),
        **random_edits(requests, vocab),
    )
    stored = to_tensor(logits, dtype).numpy()

    def run(rows):
        chosen = on_device(map_arrays(lambda array: array[rows], options))
        tensor = paddle.to_tensor(stored[rows])
        result = paddle_fused.sample(tensor, top_p_mode=mode, num_logprobs=2, **chosen)
        return [to_numpy(part) for part in result if part is not None]

    alone = [np.concatenate(parts) for parts in zip(*(run([row]) for row in range(requests)))]
    for batch in BATCHES[1:]:
        rows = (np.arange(batch) + batch) % requests
        for got, expected in zip(run(rows), alone):
            np.testing.assert_array_equal(got, expected[rows])


@pytest.mark.parametrize("vocab", [128, 4100])
@pytest.mark.parametrize("dtype", DTYPES)
def test_rows_that_scan_themselves_draw_the_same_tokens(place, vocab, dtype):
    # In a large batch, aligned rows skip the scan kernel.
    logits = make_rows(["flat", "peaked", "flat"], vocab, dtype)
    logits[0, 5], logits[1, -1] = np.nan, logits[1].max()
    options = filters([(1, 0, 0.5, 0), (2, 0, 0.9, 0.001), (0.7, 50, 0.8, 0)])
    steps = np.arange(1200 if place == "gpu" else 24)

    def run(part):
        chosen = map_arrays(lambda array: array[part % 3], options)
        chosen = on_device(dict(chosen, seed=part % 3, offset=part))
        return to_numpy(paddle_fused.sample(to_tensor(logits[part % 3], dtype), **chosen).token_ids)

    in_parts = [run(part) for part in steps.reshape(4, -1)]
    np.testing.assert_array_equal(run(steps), np.concatenate(in_parts))


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_misaligned_view_gives_the_same_bits(dtype):
    row = make_rows(["flat"], 1029, dtype)
    tensor = repeated_tensor(row, 9, dtype)[1:]
    ids = paddle_fused.sample(
        tensor, top_p=0.7, seed=to_tensor([5] * 8, "int64"), offset=0
    ).token_ids
    assert (to_numpy(ids) == sample(row, dtype, top_p=0.7, seed=[5]).token_ids).all()
    assert (
        to_numpy(paddle_fused.sampling_probs(tensor, top_p=0.7))
        == sampling_probs(row, dtype, top_p=0.7)
    ).all()


def test_steps_of_one_seed():
    def steps(seed, **options):
        return sample(np.zeros((64, 1000)), seed=seed, offset=np.arange(64), **options).token_ids

    ids = steps([7] * 64)
    for step in (0, 1, 63):
        assert sample(np.zeros((1, 1000)), seed=[7], offset=step).token_ids == ids[step]
    np.testing.assert_array_equal(steps(np.full((64, 1), 7, np.int32)), ids)
    np.testing.assert_array_equal(steps([0] * 64), steps([0] * 64))

    # Two independent lists of 64 share 0.064 ids on average.
    assert len(set(ids)) > 55
    assert (steps([2**32 + 7] * 64) == ids).sum() < 4
    far = sample(np.zeros((64, 1000)), seed=[7] * 64, offset=2**32 + np.arange(64)).token_ids
    assert (far == ids).sum() < 4


@pytest.mark.parametrize("source", ["rows", "seeds", "offsets"])
def test_neighbouring_draws_are_independent(source):
    count = 2 * DRAWS
    options = {
        "rows": dict(seed=0),
        "seeds": dict(seed=np.arange(count)),
        "offsets": dict(seed=np.zeros(count, np.int64), offset=np.arange(count)),
    }[source]
    ids = sample(np.zeros((count, 3)), **options).token_ids
    assert_drawn_from([3 * ids[::2] + ids[1::2]], np.full((1, 9), 1 / 9))


@pytest.mark.parametrize("seed", [0, 2**63 + 5, -2])
def test_a_scalar_seed_repeats(seed):
    logits = np.zeros((16, 100))
    first = sample(logits, seed=seed).token_ids
    np.testing.assert_array_equal(sample(logits, seed=seed).token_ids, first)
    assert (sample(logits, seed=seed, offset=1).token_ids == first).sum() < 4


@pytest.mark.parametrize("seed", [None, -1, [-1] * 16], ids=["none", "scalar", "tensor"])
def test_unseeded_draws_follow_paddles_generator(seed):
    def two_calls(global_seed):
        paddle.seed(global_seed)
        return np.array([sample(np.zeros((16, 100)), seed=seed).token_ids for _ in range(2)])

    calls = two_calls(11)
    np.testing.assert_array_equal(two_calls(11), calls)
    assert (calls[0] == calls[1]).sum() < 4 and len(set(calls[0])) > 8
    assert (two_calls(12) == calls).sum() < 6


def test_seeded_and_unseeded_rows_mix():
    paddle.seed(0)
    first, second = (sample(np.zeros((32, 100)), seed=[5, -1] * 16).token_ids for _ in range(2))
    assert len({*first[::2], *second[::2]}) == 1
    assert (first[1::2] == second[1::2]).sum() < 4


@pytest.mark.large
def test_repeated_calls_give_the_same_bits(place):
    rows, calls = (8, 100) if place == "gpu" else (1, 3)
    logits = repeated_tensor(make_rows(["peaked"] * 8, 131072), rows)

    def run():
        result = paddle_fused.sample(logits, top_k=50, top_p=0.9, seed=1, offset=0, num_logprobs=5)
        probs = paddle_fused.sampling_probs(logits[:2], top_k=50, top_p=0.9)
        return [part.numpy().tobytes() for part in (*result, probs) if part is not None]

    first = run()
    assert all(run() == first for _ in range(calls))
