"""`sample` and `sampling_probs`: the kept set, the draw, the seeds and bad input."""

import numpy as np
import paddle
import pytest
from sampling_checks import (
    BATCHES,
    DRAWS,
    DTYPES,
    EMULATED,
    MODES,
    PROB_RTOL,
    ROWS,
    assert_drawn_from,
    check_draws,
    check_probs,
    draw,
    f32,
    log,
    make_rows,
    map_arrays,
    on_device,
    pack_bits,
    random_edits,
    real_logits,
    repeated_tensor,
    sample,
    sampling_probs,
    supports,
)

import paddle_fused
from paddle_fused import Penalties
from paddle_fused.testing import round_to, to_numpy, to_tensor
from paddle_fused.testing import sampling as reference

inf, nan = np.inf, np.nan
large = pytest.mark.large
FALLING = log([0.4, 0.3, 0.2, 0.1])

# temperature, top_k, top_p, min_p
MIXES = [
    (1, 0, 1, 0),
    (0, 0, 0.9, 0),
    (0.7, 0, 0.83, 0),
    (1, 7, 1, 0),
    (1.5, 0, 1, 0.11),
    (0.8, 50, 0.67, 0),
    (2, 0, 0.991, 0),
    (1, 0, 0.0313, 0),
    (1.2, 300, 0.913, 0.02),
]


def filters(mixes):
    temperature, top_k, top_p, min_p = zip(*mixes)
    return dict(
        temperature=f32(temperature), top_k=np.array(top_k), top_p=f32(top_p), min_p=f32(min_p)
    )


KNOWN = {
    "tie_at_k": (log([0.125, 0.25, 0.25, 0.25, 0.125]), dict(top_k=2), [0, 1, 1, 0, 0]),
    "tie_at_p": ([0] * 8, dict(top_p=0.5), [1, 1, 1, 1, 0, 0, 0, 0]),
    "tie_at_p_truncated": ([0] * 4, dict(top_p=0.625, top_p_mode="truncated"), [2, 2, 1, 0]),
    "signed_zeros": ([-0.0, 0.0], dict(top_k=1), [1, 0]),
    "signed_zeros_at_k": ([-0.0, 0.0, 0.0], dict(top_k=2), [1, 1, 0]),
    "greedy_tie": ([1, 3, 3], dict(temperature=0), [0, 1, 0]),
    "whole_rule": (log([0.6, 0.3, 0.1]), dict(top_p=0.7), [6, 3, 0]),
    "truncated_rule": (log([0.6, 0.3, 0.1]), dict(top_p=0.7, top_p_mode="truncated"), [6, 1, 0]),
    "p_follows_k": (FALLING, dict(top_k=2, top_p=0.5), [1, 0, 0, 0]),
    "p_follows_min_p": (FALLING, dict(min_p=0.6, top_p=0.5), [1, 0, 0, 0]),
    "min_p": (log([0.5, 0.3, 0.15, 0.05]), dict(min_p=0.4), [5, 3, 0, 0]),
    "min_p_of_1": ([2, 1, 2], dict(min_p=1.0), [1, 0, 1]),
    "min_p_follows_temperature": (FALLING, dict(temperature=0.5, min_p=0.3), [16, 9, 0, 0]),
    "k_over_what_is_left": ([-inf, 0, -inf, 0, -inf], dict(top_k=3), [0, 1, 0, 1, 0]),
    "nan": ([nan, 1, -inf], {}, [0, 1, 0]),
    "inf": ([0, inf, 0], {}, [0, 1, 0]),
    "two_infs": ([inf, 0, inf], dict(temperature=0.5, top_p=0.9), [1, 0, 1]),
    "one_left": ([0, -inf], {}, [1, 0]),
    "widest_gap": ([-3e38, 3e38], dict(temperature=2.0), [0, 1]),
    "lowest_floats": ([-3e38, -inf, -3e38], {}, [1, 0, 1]),
    "tiny_temperature": ([1e4, 2e4, 2e4], dict(temperature=1e-38), [0, 1, 1]),
    "denormal_temperature": ([1, 3, 2], dict(temperature=1e-44), [0, 1, 0]),
    "small_temperature": ([0, 1e-6 * np.log(3)], dict(temperature=1e-6), [1, 3]),
    "huge_temperature": ([1, -inf, 5], dict(temperature=1e30), [1, 0, 1]),
    "padding": ([0, 0, inf, nan], dict(vocab_size=2), [1, 1, 0, 0]),
    "bitmask": ([0, 9, 0, 9], dict(token_bitmask=np.int32([[0b0101]])), [1, 0, 1, 0]),
    "short_bitmask": ([0] * 40, dict(token_bitmask=np.int32([[-(2**31)]])), np.arange(40) == 31),
    "long_bitmask": ([0, 0], dict(token_bitmask=np.int32([[-1] * 9])), [1, 1]),
    "ban_beats_bias": ([0, 0], dict(banned_ids=[[1]], logit_bias=([[1]], [[inf]])), [1, 0]),
    "bias_of_minus_inf": ([0, 0], dict(logit_bias=([[0]], [[-inf]])), [0, 1]),
    "last_bias_wins": ([0, 2], dict(logit_bias=([[0, -1, 0]], [[9.0, nan, 2.0]])), [1, 1]),
    "bias_before_penalty": (
        [-1, 2],
        dict(logit_bias=([[0]], [[5.0]]), penalties=Penalties([[0]], 1, repetition=2.0)),
        [1, 1],
    ),
    "hostile_ids": ([0, 0, 0], dict(banned_ids=[[3, -7, 2**32, 2**32 + 1, 2]]), [1, 1, 0]),
}


@pytest.mark.parametrize("name", KNOWN)
def test_known_distributions(name):
    row, options, weights = KNOWN[name]
    expected = np.array([weights]) / np.sum(weights)
    np.testing.assert_allclose(reference.sampling_probs([row], **options), expected, 1e-12)
    np.testing.assert_allclose(sampling_probs([row], **options), expected, PROB_RTOL)
    assert_drawn_from(draw([row], DRAWS // 2, **options), expected)


@pytest.mark.parametrize("batch", [1, 8, 257])
def test_ties_do_not_depend_on_the_batch(batch):
    rows = np.tile(log([0.125, 0.25, 0.25, 0.25, 0.125]), (batch, 1))
    assert (sampling_probs(rows, top_k=2) == [0, 0.5, 0.5, 0, 0]).all()
    assert (sampling_probs(np.zeros((batch, 8)), top_p=0.5) == [0.25] * 4 + [0] * 4).all()
    assert not sample([[-0.0, 0.0]] * batch, top_k=1).token_ids.any()


@pytest.mark.parametrize("mode", MODES)
def test_top_p_end_points_mix_in_one_batch(mode):
    ids = draw([log([0.1, 0.6, 0.3, 0])] * 3, top_p=[0, 1e-9, 1], top_p_mode=mode)
    assert supports(ids) == [{1}, {1}, {0, 1, 2}]


def test_top_k_out_of_range_keeps_every_token():
    off = [0, -1, 4, 5, 2**31, 2**32 + 1, -(2**32) + 1]
    assert supports(draw([FALLING] * len(off), 150, top_k=off)) == [{0, 1, 2, 3}] * len(off)
    assert sampling_probs([FALLING] * len(off), top_k=off).all()
    assert all(sampling_probs([FALLING], top_k=k).all() for k in off)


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


def test_numpy_scalars_are_numbers():
    options = dict(temperature=np.float32(0.5), top_k=np.int64(3), top_p=np.float64(0.8))
    check_probs([FALLING], **options)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("kind", ROWS)
def test_kept_set_over_filter_mixes(kind, mode):
    check_probs(make_rows([kind] * len(MIXES), 1501), top_p_mode=mode, **filters(MIXES))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("vocab", [1, 2, 31, 33, 127, 128, 129, 257, 1026])
def test_odd_vocabularies(vocab, dtype):
    logits = make_rows(["peaked"] * len(MIXES), vocab, dtype)
    check_probs(logits, dtype, **filters(MIXES))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("vocab", [1, 33, 50257])
def test_the_last_token_can_win(vocab, dtype):
    logits = np.zeros((3, vocab))
    logits[:, -1] = 60
    result = sample(logits, dtype, temperature=[0.0, 1, 1], top_p=[1, 1, 0.5], seed=0)
    assert result.token_ids.tolist() == [vocab - 1] * 3


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("kind", ["peaked", "flat", "tied"])
def test_draws_over_filter_mixes(kind, mode):
    mixes = [MIXES[5], MIXES[8]] if EMULATED else MIXES
    logits = make_rows([kind] * len(mixes), 391)
    check_draws(logits, DRAWS // 2, top_p_mode=mode, **filters(mixes))


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("kept", [1.3, 3.5])
def test_draws_from_a_nucleus_too_small_for_rejection(kept, mode):
    # Each refusal leaves about 1/e of a flat row, so many rows reach the search after the eighth.
    vocab = 2000
    logits = make_rows(["flat"], vocab) / 1024
    check_draws(logits, top_p=kept / vocab, top_p_mode=mode)


@pytest.mark.parametrize("share", [0.05, 0.5, 0.95])
def test_a_straddling_token_is_drawn_for_its_share(share):
    logits = np.full((1, 300), -inf)
    logits[0, [299, 5, 130, 131]] = FALLING
    check_draws(logits, 2 * DRAWS, top_p=0.4 + 0.3 * share, top_p_mode="truncated")


@pytest.mark.parametrize("mode", MODES)
def test_draws_where_tile_summaries_settle_the_answer(mode):
    # With one heavy token a tile, the bounds are tight on both sides of the limit.
    logits = np.full((1, 640), -20.0)
    logits[0, [600, 3, 300, 128, 400]] = log([0.3, 0.25, 0.2, 0.15, 0.1])
    check_draws(logits, top_p=0.65, top_p_mode=mode)


@large
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("kind", ["flat", "equal", "rising"])
def test_draws_from_rows_that_are_weighed_in_parts(kind, mode):
    check_draws(make_rows([kind], 8191), 1500, top_p=0.6001, top_p_mode=mode)


@pytest.mark.parametrize("kind", ROWS)
def test_top_k_around_the_shortlist_and_the_tile_count(kind):
    ks = [2, 32, 33, 34, 255, 256, 257, 1025, 4199]
    check_probs(make_rows([kind] * len(ks), 4200), top_k=ks)


@pytest.mark.parametrize("kind", ["flat", "tied", "rising", "mostly_masked"])
def test_selection_with_more_tiles_than_the_shortlist(kind):
    mixes = [(1, 256, 1, 0), (1, 257, 1, 0), (1, 5000, 0.77, 0), (2, 0, 0.991, 0)]
    check_probs(make_rows([kind] * len(mixes), 260 * 128 + 5), **filters(mixes))


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("kept", [127, 128, 129, 256, 257, 1024])
def test_a_limit_that_falls_exactly_between_tokens(kept, mode):
    probs = sampling_probs(np.zeros((1, 2048)), top_p=kept / 2048, top_p_mode=mode)
    np.testing.assert_allclose(probs[0], (np.arange(2048) < kept) / kept, PROB_RTOL)


@pytest.mark.parametrize("tiles", [pytest.param(2048, marks=large), 2049])
def test_rows_at_and_past_the_shared_memory_limit(tiles):
    vocab = tiles * 128 - 3
    logits = make_rows(["peaked", "flat"], vocab, "bfloat16")
    options = filters([(1, 40, 0.9, 0), (1, 0, 0.5, 0)])
    check_probs(logits, "bfloat16", **options, **random_edits(2, vocab))


@large
def test_the_largest_vocabulary():
    vocab = 2**22
    logits = repeated_tensor(np.zeros((1, vocab)), 4)
    options = dict(top_p=[1, 0.5, 1, 1], top_k=[0, 0, vocab - 1, 3])
    probs = paddle_fused.sampling_probs(logits, **on_device(options)).numpy()
    for row, kept in zip(probs, [vocab, vocab // 2, vocab - 1, 3]):
        assert not row[kept:].any() and abs(row[:kept] * kept - 1).max() < PROB_RTOL

    last = on_device(dict(logit_bias=([vocab - 1], [60.0])))
    assert (
        to_numpy(paddle_fused.sample(logits, seed=0, **last).token_ids).tolist() == [vocab - 1] * 4
    )
    with pytest.raises(ValueError, match=f"sample: .*{vocab}"):
        paddle_fused.sample(paddle.empty([1, vocab + 1], "float32"))


@large
def test_more_rows_than_a_grid_dimension_holds():
    best = np.arange(70_000) % 5
    logits = np.eye(5)[best]
    np.testing.assert_array_equal(sample(logits, temperature=0).token_ids, best)
    np.testing.assert_array_equal(sampling_probs(logits, top_k=1), logits)


@pytest.mark.parametrize("mode", MODES)
def test_kept_set_on_real_logits(mode):
    logits = real_logits()[: 3 if EMULATED else None]
    mixes = [MIXES[-1 - row % len(MIXES)] for row in range(len(logits))]
    check_probs(logits, "bfloat16", top_p_mode=mode, **filters(mixes))


@large
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    "options", [dict(top_p=0.9), dict(temperature=1.5, top_k=50, top_p=0.8)], ids=str
)
def test_draws_on_real_logits(options, mode, place):
    logits = real_logits()[:: 1 if place == "gpu" else 8]
    tensor = repeated_tensor(logits, 25, "bfloat16")
    calls = [
        paddle_fused.sample(tensor, seed=3, offset=step, top_p_mode=mode, **options)
        for step in range(200 if place == "gpu" else 16)
    ]
    ids = np.hstack([to_numpy(call.token_ids).reshape(len(logits), -1) for call in calls])
    assert_drawn_from(ids, reference.sampling_probs(logits, top_p_mode=mode, **options))


def test_penalties_count_the_right_tokens():
    penalties = Penalties([[0, 0, 1, -1, 2, 2, -1], [3] + [-1] * 6], [4, 1], 2.0, 0.5, 0.25)
    expected = reference.sampling_probs([[1, -4, -0.25, 2], [2, -2, 2, 1]])
    for function in (sampling_probs, reference.sampling_probs):
        probs = function([[2, -2, 2, 2]] * 2, penalties=penalties)
        np.testing.assert_allclose(probs, expected, PROB_RTOL)


@pytest.mark.parametrize("eos_ids", [[3, 2], [[3, -1, 2]] * 4], ids=["shared", "per_row"])
def test_eos_is_held_until_enough_tokens_are_generated(eos_ids):
    history = [[0, 0, -1, -1], [0, 0, 1, -1], [0, 0, 1, 1], [0, 0, -1, -1]]
    penalties = Penalties(history, 2, min_new_tokens=[2, 2, 2, 0], eos_ids=eos_ids)
    result = sample([[0, 1, 2, 3]] * 4, temperature=0, penalties=penalties)
    assert result.token_ids.tolist() == [1, 1, 3, 3]


def test_prompt_lengths_outside_the_history():
    penalties = Penalties([[0, 1, 1]] * 3, [-5, 4, 2**32 + 1], 2.0, 0.5, 0.25)
    check_probs([[2, 1, 0]] * 3, penalties=penalties)


def test_a_count_beyond_sixteen_bits():
    penalties = Penalties(np.zeros((1, 2**16 + 2**14), np.int32), 0, frequency=2.0**-14)
    np.testing.assert_allclose(sampling_probs([[5, 0]], penalties=penalties), 0.5, PROB_RTOL)


@pytest.mark.parametrize("id_dtype", [np.int32, np.int64])
@pytest.mark.parametrize("name", ["penalties", "logit_bias", "banned_ids", "token_bitmask"])
def test_each_edit_alone(name, id_dtype):
    edits = random_edits(5, 301, id_dtype=id_dtype)
    check_probs(make_rows(["peaked"] * 4, 301), **{name: edits[name]})


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("vocab", "length"), [(7, 40), (300, 2500), (3001, 600)])
def test_all_options_together(vocab, length, dtype):
    logits = np.round(64 * make_rows(["peaked", "flat", "tied"] * 3, vocab + 131)) / 64
    logits[:, vocab:] = [[inf], [nan], [99]] * 3
    edits = random_edits(len(MIXES), vocab, length)
    check_probs(round_to(logits, dtype), dtype, vocab_size=vocab, **filters(MIXES), **edits)


@pytest.mark.parametrize("mode", MODES)
def test_draws_after_edits(mode):
    edits = random_edits(1, 200, 100)
    check_draws(
        make_rows(["tied"], 210), top_k=30, top_p=0.81, top_p_mode=mode, vocab_size=200, **edits
    )


def test_empty_and_shared_lists():
    none = np.zeros((2, 0), np.int64)
    empty = dict(penalties=Penalties(none, 0, 2.0), logit_bias=(none, f32(none)), banned_ids=none)
    check_probs([FALLING] * 2, **empty)
    check_probs([FALLING] * 2, banned_ids=[0, 2])


@pytest.mark.parametrize(
    "options", [{}, dict(temperature=0), dict(top_k=2), dict(top_p=0.5), dict(min_p=0.5)], ids=str
)
def test_a_row_with_nothing_left_is_invalid(options):
    logits = [[nan] * 3, [-inf, 0, -inf], [-inf] * 3, [1, 2, 3], [1, 2, 3], [nan, nan, 0]]
    options = dict(options, banned_ids=[[-1] * 3] * 3 + [[0, 1, 2]] + [[-1] * 3] * 2)
    options["token_bitmask"] = pack_bits(np.repeat(np.arange(6)[:, None] != 4, 3, axis=1))
    result = sample(logits, seed=0, **options)
    assert result.token_ids.tolist() == [0, 1, 0, 0, 0, 2]
    assert result.valid.tolist() == [False, True, False, False, False, True]
    check_probs(logits, **options)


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
        return [to_numpy(part) for part in result]

    alone = [np.concatenate(parts) for parts in zip(*(run([row]) for row in range(requests)))]
    for batch in BATCHES[1:]:
        rows = (np.arange(batch) + batch) % requests
        for got, expected in zip(run(rows), alone):
            np.testing.assert_array_equal(got, expected[rows])


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_misaligned_view_gives_the_same_bits(dtype):
    row = make_rows(["flat"], 1029, dtype)
    tensor = repeated_tensor(row, 9, dtype)[1:]
    ids = paddle_fused.sample(tensor, top_p=0.7, seed=to_tensor([5] * 8, "int64")).token_ids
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


@large
def test_repeated_calls_give_the_same_bits(place):
    rows, calls = (8, 100) if place == "gpu" else (1, 3)
    logits = repeated_tensor(make_rows(["peaked"] * 8, 131072), rows)

    def run():
        result = paddle_fused.sample(logits, top_k=50, top_p=0.9, seed=1, num_logprobs=5)
        probs = paddle_fused.sampling_probs(logits[:2], top_k=50, top_p=0.9)
        return [part.numpy().tobytes() for part in (*result, probs)]

    first = run()
    assert all(run() == first for _ in range(calls))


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
    "options", [dict(seed=[1, 2]), dict(seed=[1.0] * 3), dict(offset=[1])], ids=str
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
