"""The ops of FastDeploy's speculative step, against the originals in NumPy."""

import numpy as np
import pytest
from inputs import each_dtype, zeros
from numpy.testing import assert_allclose, assert_array_equal
from upstream.fastdeploys import calls, stand_in

from paddle_fused import fastdeploy as fd
from paddle_fused.testing import round_to, to_numpy, to_tensor

SLOTS, MAX_LEN = 7, 64
ROW_COUNTS = np.array([3, 0, 1, 4, 2])
OWNERS = np.repeat(np.arange(len(ROW_COUNTS)), ROW_COUNTS)
RELEASE_OF = {14: "2.4", 15: "2.5", 16: "2.6"}  # by the number of the penalty op's arguments


def layout(is_old):
    starts = np.cumsum([0, *ROW_COUNTS])
    padding = np.arange(len(ROW_COUNTS)) * MAX_LEN - starts[:-1]
    tables = (padding[OWNERS], padding) if is_old else ([*OWNERS, 10**6], starts)
    return [to_tensor(table, "int32") for table in tables]


def penalty_arguments(form, vocab, row_map=None):
    rng = np.random.default_rng(vocab)
    steps, prompt_lens = np.array([9, 3, 0, 5, -1, 2, 2]), rng.integers(1, 9, SLOTS)
    history = rng.integers(20, size=(SLOTS, MAX_LEN))  # form 16 must not read past its length
    if form < 16:
        history[:, 0] = history[np.arange(MAX_LEN) > abs(steps)[:, None]] = -1
    bad = rng.integers(-1, vocab + 2, (SLOTS, 5))
    integers = {
        "history": history,
        "prompt_lens": prompt_lens if form == 16 else None,
        "bad": bad if form > 14 else bad[0],
        "bad_lens": [1, 0, 9, 2, 3, 0, 0] if form > 14 else None,
    }
    first, prompts, bad, bad_lens = (
        [] if x is None else [to_tensor(x, "int64")] for x in integers.values()
    )
    reals = [to_tensor(rng.uniform(0.5, 2, (SLOTS, 1))) for _ in range(4)]
    limits = [to_tensor(x, "int64") for x in (steps, [11, 0, 1, 6, 9, 0, 0], [[2], [7]])]
    owners, starts = layout(form == 14)
    logits = to_tensor(3 * rng.standard_normal((len(OWNERS), vocab)))
    rows = (
        to_tensor(ROW_COUNTS, "int32"),
        owners if row_map is None else to_tensor(row_map, "int32"),
        starts,
    )
    return [*first, *prompts, logits, *reals, *bad, *bad_lens, *limits, *rows, MAX_LEN], logits


@pytest.mark.parametrize("form", [14, 15, 16])
@pytest.mark.parametrize("vocab", [30, 1001, 4096])
def test_each_form_of_the_penalty_op_edits_in_place(form, vocab):
    arguments, logits = penalty_arguments(form, vocab)
    assert len(arguments) == form
    assert fd.speculate_get_token_penalty_multi_scores(*arguments) is logits
    arguments, expected = penalty_arguments(form, vocab)
    with stand_in(RELEASE_OF[form]) as modules:
        modules.ops.speculate_get_token_penalty_multi_scores(*arguments)
    assert_allclose(to_numpy(logits), to_numpy(expected), rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("form", [14, 16])
def test_rows_of_no_request_are_untouched(form):
    hostile = [-1, 2**31 - 1, -(2**31), 5 if form == 16 else 5 * MAX_LEN]
    arguments, logits = penalty_arguments(form, 300, [0] * 6 + hostile)
    before = to_numpy(logits)
    fd.speculate_get_token_penalty_multi_scores(*arguments)
    assert (to_numpy(logits) != before).any(axis=1).tolist() == [True] * 6 + [False] * 4


@each_dtype
@pytest.mark.parametrize("is_old", [False, True])
@pytest.mark.parametrize("count, vocab", [(1, 30), (5, 1001), (100, 4096)])
def test_top_p_candidates(dtype, is_old, count, vocab):
    rng = np.random.default_rng(count)
    probs = to_tensor(0.01 + rng.dirichlet([3 / vocab] * vocab, len(OWNERS)), dtype)
    top_p = to_tensor([0.7, 0.5, -1, 0.99, 1, 0, 0], dtype)
    arguments = probs, top_p, layout(is_old)[0], count, MAX_LEN
    with stand_in("2.4" if is_old else "2.6") as modules:
        theirs = modules.ops.top_p_candidates(*arguments)
    for told in {}, {"maps_by_padding": is_old}:
        for got, expected in zip(fd.top_p_candidates(*arguments, **told), theirs):
            assert got.dtype == expected.dtype
            assert_array_equal(to_numpy(got), to_numpy(expected))


def test_a_padding_row_has_no_candidates():
    probs, owners = to_tensor([[0.25, 0.75]] * 2), to_tensor([0, -1], "int32")
    outputs = fd.top_p_candidates(probs, to_tensor([0.5]), owners, 2, MAX_LEN)
    assert [each.tolist() for each in outputs] == [[[0.75, 0], [0, 0]], [[1, 0], [0, 0]], [1, 0]]


@pytest.mark.parametrize("release, row_map", [("2.4", [0, 2]), ("2.6", [0, 1])])
def test_the_swap_knows_the_layout_where_the_values_cannot_tell(release, row_map):
    probs, owners = to_tensor([[0.25, 0.75]] * 2), to_tensor(row_map, "int32")
    with stand_in(release) as modules, fd.install():
        lens = modules.ops.top_p_candidates(probs, to_tensor([0.5, 0.9, 0.5]), owners, 2, 3)[2]
        assert lens.tolist() == [1, 2] and not calls()


def test_candidates_of_flat_short_and_signed_rows():
    probs = [[0.25] * 4, [0.25] * 4, [0, 0.5, 0, 0], [-3, 8, 2, 9]]
    tables = to_tensor([0.9, 1, 0.9, 10]), to_tensor(range(4), "int32")
    scores, ids, lens = fd.top_p_candidates(to_tensor(probs), *tables, 3, MAX_LEN)
    assert ids.tolist() == [[0, 1, 2], [0, 1, 2], [1, -1, -1], [3, 1, 0]]
    assert (
        scores.tolist() == round_to([[0.25] * 3] * 2 + [[0.5, 0, 0], [9, 8, 0]], "float32").tolist()
    )
    assert lens.tolist() == [0, 3, 0, 2]


def test_bad_arguments_are_refused():
    arguments, logits = penalty_arguments(16, 30)
    before, penalize = to_numpy(logits), fd.speculate_get_token_penalty_multi_scores
    probs, top_p, owners = zeros(2, 8), zeros(2), zeros(2, dtype="int32")
    for message, call in {
        "takes 14, 15 or 16": lambda: penalize(*arguments[3:]),
        "starts must be a paddle.Tensor": lambda: penalize(*arguments[:-2], None, MAX_LEN),
        "max_seq_len must be in": lambda: penalize(*arguments[:-1], 0),
        "row_map must have shape": lambda: penalize(*arguments[:-3], owners, *arguments[-2:]),
        "starts must have shape": lambda: penalize(*arguments[:-2], owners, MAX_LEN),
        "candidates_len must be in": lambda: fd.top_p_candidates(probs, top_p, owners, 9, 64),
        "too small to tell": lambda: fd.top_p_candidates(probs, top_p, owners, 2, 4),
    }.items():
        with pytest.raises((TypeError, ValueError), match=message):
            call()
    assert_array_equal(to_numpy(logits), before)
