"""The kept sets and the entropies of `sample` and `verify`."""

import numpy as np
import pytest
from backend import EMULATED
from numpy.testing import assert_allclose, assert_array_equal
from sampling_inputs import real_logits

import paddle_fused as pf
from paddle_fused.testing import OpChecks, round_to, sampling, to_numpy, to_tensor
from paddle_fused.testing._report_asserts import check_kept_and_entropy
from paddle_fused.testing._sampling_calls import draw, sample, verify

MODES = "raw", "processed", "filtered"
FILTERS = [
    {},
    {"temperature": 0.0},
    {"top_p": 0.8, "temperature": 0.7},
    {"top_p": 0.99},
    {"top_p": 0.05, "temperature": 3.0},
    {"top_p": 0.9, "top_p_mode": "truncated"},
    {"top_k": 20, "top_p": 0.8},
    {"top_k": 150},
    {"top_k": 1000, "top_p": 0.95, "top_p_mode": "truncated"},
    {"top_k": 2000, "top_p": 0.99},
    {"min_p": 0.01},
    {"min_p": 1.0},
    {"min_p": 0.001, "top_p": 0.9, "absolute_top_p": True},
]
each_filter = pytest.mark.parametrize("filters", FILTERS, ids=str)


def normal(*shape, spread=3):
    return round_to(spread * np.random.default_rng(0).standard_normal(shape), "bfloat16")


def check(logits, max_kept, mode="filtered", dtype="float32", **options):
    asked = {"max_kept": max_kept, "return_entropy": True, "logprobs_mode": mode}
    return check_kept_and_entropy(logits, asked, dtype, **options)


@each_filter
@pytest.mark.parametrize("rows, max_kept", [(1, 512), (9, 40)])
def test_every_filter(filters, rows, max_kept):
    check(normal(rows, 5003), max_kept, dtype="bfloat16", vocab_size=5000, **filters)


@pytest.mark.large
@each_filter
@pytest.mark.parametrize("rows", [1, 8, 18])
@pytest.mark.parametrize("file", ["real_logits.npz", "real_logits_gpt2.npz"])
def test_every_filter_on_a_models_rows(filters, rows, file):
    logits = real_logits(file)
    check(np.resize(logits, (rows, logits.shape[1])), 512, MODES[rows % 3], **filters)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("edits", [{}, {"banned_ids": [3, 700]}], ids=["plain", "edited"])
def test_enough_16_bit_rows_to_fill_the_card(place, edits, mode, dtype):
    logits = round_to(normal(270 if place == "gpu" else 5, 16_384), dtype)
    check(logits, 40, mode, dtype, top_p=0.8, **edits)


@pytest.mark.parametrize("max_kept", [0, 1, 1280, 1281, 2600, 6000])
@pytest.mark.parametrize("filters", [{}, {"top_k": 2561}, {"top_p": 0.7}], ids=str)
def test_any_width(max_kept, filters):
    check(normal(2, 5000, spread=0.5), max_kept, **filters)


@pytest.mark.parametrize("mode", MODES)
def test_a_vocabulary_whose_tiles_outgrow_shared_memory(mode):
    asked = {"max_kept": 1300, "return_entropy": True, "logprobs_mode": mode, "num_logprobs": 1}
    check_kept_and_entropy(normal(1, 270_000), asked, top_p=0.9, temperature=0.9)


@pytest.mark.parametrize(
    "probs, filters, kept",
    [
        ([0.4, 0.2, 0.2, 0.2], {"top_p": 0.5}, [0, 1]),
        ([0.5, 0.25, 0.15, 0.1], {"top_k": 3, "top_p": 0.8}, [0, 1]),
        ([0.2, 0.4, 0.4], {"temperature": 0.0}, [1]),
        ([0.2, 0.4, 0.4], {"top_k": 1}, [1]),
        ([0.1, 0.3, 0.6], {"top_p": 0.7, "top_p_mode": "truncated"}, [2, 1]),
    ],
)
def test_ties_and_the_order_of_filters_are_those_of_the_draw(probs, filters, kept):
    result = sample(np.log([probs]), max_kept=4, **filters)
    assert result.kept_ids.tolist() == [kept + [-1] * (4 - len(kept))]
    assert result.kept_counts == len(kept)
    assert_allclose(np.exp(result.kept_log_mass), np.take(probs, kept).sum(), 1e-6)
    assert set(draw(np.log([probs]), 200, **filters)[0]) == set(kept)


def test_the_count_goes_past_the_width():
    result = sample(np.zeros((1, 1024)), top_p=0.75, max_kept=512)
    assert result.kept_counts == 768 and result.kept_ids.tolist() == [list(range(512))]


def test_masked_and_hopeless_tokens_are_not_kept():
    logits = [[0, -np.inf, np.nan, -1e10, -600, 1], [-np.inf] * 6]
    result = check(logits, 4, banned_ids=np.array([5]))
    assert result.kept_ids.tolist() == [[0, 4, -1, -1], [-1] * 4]
    assert result.kept_log_mass.tolist() == [0, -np.inf] and result.entropy.tolist() == [0, 0]


def test_the_set_holds_a_token_that_only_rounding_let_through():
    """Top-p is swept in float32's steps across the mass ahead of the last, heavy token."""
    logits = np.r_[np.random.default_rng(0).uniform(0.001, 0.002, 30), 0][None]
    probs = sampling.sampling_probs(round_to(logits, "float32"))[0]
    rows = 300 if EMULATED else 20_000
    top_p = np.float32(1 - probs[-1]) + np.arange(rows) % 7 * 2.0**-24 - 3 * 2.0**-24
    result = sample(logits.repeat(rows, 0), top_p=top_p, seed=1, max_kept=31)
    assert set(result.kept_counts) == {30, 31} and (result.token_ids == 30).any()
    assert (result.kept_ids == result.token_ids[:, None]).any(axis=1).all()


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_entropy_of_each_mode_with_edits_and_odd_logits(mode, dtype):
    logits = normal(4, 700)
    logits[0, ::2], logits[1, 5], logits[2, [3, 650]] = -np.inf, np.nan, np.inf
    options = {"temperature": np.array([0.5, 2, 1, 0]), "top_k": 300, "top_p": 0.9}
    check(round_to(logits, dtype), 3, mode, dtype, **options)
    check(round_to(logits, dtype), 3, mode, dtype, banned_ids=np.arange(200), **options)


def test_only_what_is_asked_for_is_returned():
    logits = to_tensor(normal(2, 9))
    for asked, fields in [
        ({"return_entropy": True}, ["entropy"]),
        ({"max_kept": 2}, ["kept_ids", "kept_counts", "kept_log_mass"]),
        (
            {"num_logprobs": 1, "return_entropy": np.True_},
            ["logprobs", "ranks", "top_ids", "top_logprobs", "entropy"],
        ),
        ({"return_entropy": 0}, []),
    ]:
        result = pf.sample(logits, **asked)._asdict()
        assert [name for name in result if result[name] is not None][2:] == fields


@pytest.mark.parametrize(
    "options, message",
    [
        ({"max_kept": -1}, "max_kept must be in"),
        ({"max_kept": 2**32 + 1}, "max_kept must be in"),
        ({"max_kept": 1.5}, "max_kept"),
        ({"return_entropy": "yes"}, "return_entropy"),
        ({"max_kept": 2, "logprobs_mode": "filtered"}, "needs num_logprobs or return_entropy"),
    ],
)
def test_a_bad_option_is_named(options, message):
    with pytest.raises((ValueError, TypeError), match=f"^sample: .*{message}"):
        pf.sample(to_tensor(normal(2, 9)), **options)


def test_each_accepted_token_has_its_own_set():
    logits = np.zeros((4, 12))
    logits[np.arange(4), [1, 4, 7, 10]] = logits[np.arange(4), [2, 5, 8, 11]] = 20
    options = {"row_starts": np.array([0, 3, 4, 4]), "top_k": 2, "seed": 5, "max_kept": 3}
    drafts = np.full((3, 2), -1)
    for position in range(2):
        drafts[0, position] = verify(logits, drafts, **options).token_ids[0, position]
    result = verify(logits, drafts, return_entropy=True, **options)
    emitted = result.token_ids >= 0
    assert result.lengths.tolist() == [3, 1, 0]
    assert result.kept_ids[emitted].tolist() == [[1, 2, -1], [4, 5, -1], [7, 8, -1], [10, 11, -1]]
    assert_array_equal(result.kept_counts, 2 * emitted)
    assert (result.kept_ids[~emitted] == -1).all() and np.isnan(result.entropy[~emitted]).all()


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("with_draft_probs", [False, True])
def test_verify_reports_by_position(mode, with_draft_probs):
    history = pf.Penalties(np.arange(40).reshape(4, 10), 3, 2.0, 0.25)
    options = {"top_p": np.array([0.9, 1, 0.5, 0.99]), "penalties": history, "temperature": 0.5}
    options.update(max_kept=600, return_entropy=True, logprobs_mode=mode, num_logprobs=2)
    for counts in None, [3, 0, 1, 2]:
        OpChecks().check_verify(
            [4, 3, 700], draws=8, with_draft_probs=with_draft_probs, row_counts=counts, **options
        )


@pytest.mark.parametrize("filters", FILTERS[1:], ids=str)
def test_a_trainer_reproduces_the_rollouts_logprobs(filters):
    logits, temperature = to_tensor(normal(8, 3000), "bfloat16"), filters.get("temperature", 1.0)
    drawn = pf.sample(logits, max_kept=3000, num_logprobs=0, logprobs_mode="processed", **filters)
    scored = pf.token_logprobs(
        logits, drawn.token_ids, temperature=temperature, kept_ids=drawn.kept_ids
    )
    expected = to_numpy(drawn.logprobs) - to_numpy(drawn.kept_log_mass)
    assert_allclose(to_numpy(scored.logprobs), expected, atol=3e-6)
