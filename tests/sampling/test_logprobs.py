"""The logprobs and ranks that `sample` reports."""

import numpy as np
import paddle
import pytest
from backend import EMULATED
from inputs import DTYPES
from sampling_inputs import MIXES, MODES, ROWS, filters, log, make_rows, random_edits, real_logits

import paddle_fused
from paddle_fused.testing import round_to, to_tensor
from paddle_fused.testing._sampling_asserts import SLACK, assert_logprobs_close, check_logprobs
from paddle_fused.testing._sampling_calls import sample

inf, nan = np.inf, np.nan
every_stage = pytest.mark.parametrize("stage", ["raw", "processed", "filtered"])


@pytest.mark.parametrize(
    ("stage", "expected"),
    [
        ("raw", [-0.4076, -1.4076, -2.4076]),
        ("processed", [-0.1429, -2.1429, -4.1429]),
        ("filtered", [-0.1269, -2.1269, -inf]),
    ],
)
def test_each_stage_has_its_known_values(stage, expected):
    result = check_logprobs([[2, 1, 0]] * 40, stage, 3, temperature=0.5, top_k=2)
    assert set(result.token_ids) == {0, 1}
    np.testing.assert_allclose(result.top_logprobs, [expected] * 40, 0, 5e-5)
    np.testing.assert_allclose(result.logprobs, np.take(expected, result.token_ids), 0, 5e-5)
    np.testing.assert_array_equal(result.ranks, result.token_ids + 1)


def test_the_default_stage_is_raw():
    result = sample([log([0.25, 0.75])], temperature=0.5, banned_ids=[1], num_logprobs=1)
    assert (result.token_ids, result.ranks, result.top_ids) == (0, 2, 1)
    assert_logprobs_close(result.logprobs, log([0.25]))


@pytest.mark.parametrize(("mode", "weights"), [(MODES[0], [6, 3, 0]), (MODES[1], [6, 1, 0])])
def test_filtered_logprobs_follow_the_top_p_rule(mode, weights):
    result = check_logprobs([log([0.6, 0.3, 0.1])] * 40, "filtered", 3, top_p=0.7, top_p_mode=mode)
    assert set(result.token_ids) == {0, 1}
    np.testing.assert_allclose(np.exp(result.top_logprobs[0]) * sum(weights), weights, 0, 7 * SLACK)


@every_stage
def test_unlikely_tokens_keep_their_logprobs(stage):
    result = sample([[0, -inf, -100, -1e4]], num_logprobs=4, logprobs_mode=stage)
    assert result.top_ids.tolist() == [[0, 2, 3, 1]]
    assert_logprobs_close(result.top_logprobs, [[0, -100, -1e4, -inf]])


@every_stage
def test_ties_raise_the_rank_and_go_to_the_lower_id(stage):
    result = check_logprobs(np.zeros((1, 256)), stage, 4, top_k=2)
    assert result.top_ids.tolist() == [[0, 1, 2, 3]] and result.ranks == 256


@every_stage
def test_a_greedy_row_reports_at_temperature_1_or_as_certain(stage):
    result = check_logprobs([log([0.25, 0.75])], stage, 2, temperature=0)
    assert_logprobs_close(
        result.top_logprobs, log([[1, 0] if stage == "filtered" else [0.75, 0.25]])
    )


@every_stage
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("kind", ["peaked", "flat", "tied", "mostly_masked"])
def test_filter_mixes(kind, mode, stage):
    check_logprobs(make_rows([kind] * len(MIXES), 517), stage, 9, top_p_mode=mode, **filters(MIXES))


@every_stage
@pytest.mark.parametrize("dtype", DTYPES)
def test_all_options_together(dtype, stage):
    vocab = 700
    logits = np.round(64 * make_rows(["peaked", "flat", "tied"] * 3, vocab + 131)) / 64
    logits[:, vocab:] = [[inf], [nan], [99]] * 3
    options = dict(vocab_size=vocab, **filters(MIXES), **random_edits(len(MIXES), vocab, 200))
    check_logprobs(round_to(logits, dtype), stage, 20, dtype, **options)


@pytest.mark.parametrize("name", ["penalties", "logit_bias", "banned_ids", "token_bitmask"])
def test_raw_logprobs_ignore_each_edit(name):
    logits = make_rows(["tied"] * 4, 40)
    check_logprobs(logits, "raw", 40, **{name: random_edits(4, 40)[name]})


@pytest.mark.parametrize("count", [0, 1, 11, 12, 255, 256, 257, 513, 1300])
def test_top_n_around_the_tile_count_and_the_shortlist(count):
    check_logprobs(make_rows(ROWS, 1300), "raw", count)


@pytest.mark.parametrize("count", [33, 256, 300])
def test_top_n_with_more_tiles_than_the_shortlist(count):
    logits = make_rows(["flat", "tied", "rising", "mostly_masked"], 260 * 128 + 5)
    check_logprobs(
        logits[count % 2 :: 2] if EMULATED else logits, "processed", count, temperature=2
    )


@every_stage
def test_a_row_past_the_shared_memory_limit(stage):
    logits = make_rows(["peaked"], 2049 * 128 - 3, "bfloat16")
    check_logprobs(logits, stage, 5, "bfloat16", temperature=0.75, top_k=40, top_p=0.9)


@every_stage
def test_real_logits(stage):
    mixes = MIXES[-2:] if EMULATED else MIXES
    check_logprobs(real_logits()[: len(mixes)], stage, 20, "bfloat16", **filters(mixes))


@every_stage
def test_hostile_and_empty_rows(stage):
    logits = [[nan] * 3, [-inf] * 3, [nan, 1, 2], [inf, -inf, inf], [1, 2, 3]]
    result = check_logprobs(logits, stage, 3, banned_ids=[[-1] * 3] * 4 + [[0, 1, 2]])
    assert result.valid.tolist() == [False, False, True, True, False]


@pytest.mark.parametrize(("batch", "count"), [(0, 3), (2, 0), (2, 3)])
def test_output_shapes_and_dtypes(batch, count):
    result = paddle_fused.sample(to_tensor(np.zeros((batch, 9)), "float16"), num_logprobs=count)
    assert [(part.shape, part.dtype) for part in result[2:6]] == [
        ([batch], paddle.float32),
        ([batch], paddle.int64),
        ([batch, count], paddle.int64),
        ([batch, count], paddle.float32),
    ]


@pytest.mark.parametrize(
    "options",
    [
        dict(num_logprobs=10),
        dict(num_logprobs=4, vocab_size=3),
        dict(num_logprobs=-1),
        dict(num_logprobs=2**70),
        dict(logprobs_mode="final", num_logprobs=1),
        dict(logprobs_mode="final"),
    ],
    ids=str,
)
def test_bad_requests_raise(options):
    with pytest.raises(ValueError, match=f"sample: {next(iter(options))}"):
        sample(np.zeros((2, 4)), **options)
