"""FastDeploy's ops that edit logits in place."""

from types import SimpleNamespace

import numpy as np
import paddle
import pytest
from inputs import DTYPES
from sampling_inputs import make_rows, pack_bits

from paddle_fused._paddle import run
from paddle_fused.fastdeploy import (
    apply_penalty_multi_scores,
    apply_token_mask,
    gather_logprobs,
    get_token_penalty_multi_scores,
)
from paddle_fused.testing import round_to, to_numpy, to_tensor
from paddle_fused.testing._calls import on_device

inf, nan = np.inf, np.nan

NUMBERS = "repetition frequency presence temperature"
FORMS = {
    "2.6": f"all_ids logits {NUMBERS} bad bad_len prompt_len step min_len eos",
    "2.5": f"generated prompt prompt_len logits {NUMBERS} bad bad_len step min_len eos",
    "2.4": f"generated prompt prompt_len logits {NUMBERS} bad step min_len eos",
}
every_form = pytest.mark.parametrize("form", FORMS)


def request(rows, **changes):
    """A server's buffers, neutral but for `changes`."""
    neutral = dict(prompt=-1, prompt_len=0, generated=-1, bad=-1, bad_len=1, step=0, min_len=0)
    neutral.update(repetition=1.0, frequency=0.0, presence=0.0, temperature=1.0)
    buffers = {name: np.full((rows, 1), value) for name, value in neutral.items()}
    buffers.update(eos=np.array([-1]))
    return {**buffers, **{name: np.array(value) for name, value in changes.items()}}


def random_request(rows, vocab, length=30):
    """Its numbers are dyadic, so that float32 is exact until the division by the temperature."""
    rng = np.random.default_rng(0)
    pool = np.r_[-1, -1, 0, vocab - 1, vocab, 2**32 + 1, rng.integers(0, vocab, length)]

    def column(*choices):
        return np.resize(rng.permutation(choices), (rows, 1))

    return dict(
        prompt=rng.choice(pool, (rows, length)),
        prompt_len=column(0, 1, length // 2, length),
        generated=rng.choice(pool, (rows, length + 3)),
        bad=rng.choice(pool, (rows, 4)),
        bad_len=column(-1, 0, 2, 4, 9),
        step=column(-1, 0, 3, 3, 4, 9),
        min_len=column(4),
        eos=np.r_[rng.choice(pool, 2), -1, vocab, vocab // 2][:, None],
        repetition=column(0.5, 1, 2),
        frequency=column(-0.25, 0, 0.5),
        presence=column(-1, 0, 0.75),
        temperature=column(0, 0.5, 1, 2, 0.75),
    )


def penalty_arguments(form, logits, buffers, dtype="float32"):
    all_ids = np.full((len(buffers["prompt"]), 0), -1)
    if form == "2.6":
        parts = zip(buffers["prompt"], buffers["prompt_len"].ravel(), buffers["generated"])
        all_ids = np.array([np.r_[ids[:n], new, [-1] * (len(ids) - n)] for ids, n, new in parts])
    given = {**buffers, "all_ids": all_ids.astype(buffers["generated"].dtype), "logits": logits}
    if form == "2.4":
        given["bad"] = buffers["bad"][0]
    if form != "2.6":
        given.update({name: to_tensor(given[name], dtype) for name in NUMBERS.split()[:3]})
    return [on_device(given[name]) for name in FORMS[form].split()]


def penalize(form, logits, buffers, dtype="float32", function=get_token_penalty_multi_scores):
    tensor = to_tensor(logits, dtype)
    result = function(*penalty_arguments(form, tensor, buffers, dtype))
    np.testing.assert_array_equal(to_numpy(result), to_numpy(tensor))
    return to_numpy(tensor)


def penalized(form, logits, buffers, dtype):
    table, vocab = np.array(logits, np.float64), np.shape(logits)[1]

    def counts(ids):
        return np.bincount(ids[(0 <= ids) & (ids < vocab)], minlength=vocab)

    for index, row in enumerate(table):
        own = SimpleNamespace(**{k: v[index] for k, v in buffers.items() if k != "eos"})
        if own.step >= 0:
            if own.step < own.min_len:
                row[counts(buffers["eos"]) > 0] = -1e4 if dtype == "float16" else -1e10
            generated = counts(own.generated)
            seen = generated + counts(own.prompt[: own.prompt_len[0]]) > 0
            row[seen] *= np.where(row[seen] < 0, own.repetition, 1 / own.repetition)
            row -= generated * own.frequency + (generated > 0) * own.presence
        row /= own.temperature if own.temperature > 0 else 1
        bad = buffers["bad"][0] if form == "2.4" else own.bad[: max(own.bad_len[0], 0)]
        row[counts(bad) > 0] = -1e10
    return round_to(np.where(np.greater(logits, -inf), table, logits), dtype)


def check_penalties(form, logits, buffers, dtype="float32"):
    logits = round_to(np.round(64 * logits) / 64, dtype)
    got, expected = penalize(form, logits, buffers, dtype), penalized(form, logits, buffers, dtype)
    # Only a held EOS, at -1e10, is rounded more than once.
    np.testing.assert_allclose(got, expected, 2**-22 if dtype == "float32" else 0)


@pytest.mark.parametrize("form", ["2.6", "2.5", "2.4"])
@pytest.mark.parametrize("function", [get_token_penalty_multi_scores, apply_penalty_multi_scores])
def test_penalties_count_the_right_tokens_of_each_row(function, form):
    history = dict(prompt=[[0, 0, 1, -1], [3, 0, 0, 0]], generated=[[2, -1, 2], [-1] * 3])
    numbers = dict(repetition=[2.0] * 2, frequency=[0.5] * 2, presence=[0.25] * 2)
    buffers = request(2, prompt_len=[4, 1], **history, **numbers)
    got = penalize(form, [[2, -2, 2, 2]] * 2, buffers, function=function)
    assert got.tolist() == [[1, -4, -0.25, 2], [2, -2, 2, 1]]


@every_form
@pytest.mark.parametrize(
    ("dtype", "held", "bad"), [("float32", -1e10, -1e10), ("float16", -1e4, -inf)]
)
def test_eos_passes_through_the_later_steps_and_a_bad_token_does_not(dtype, held, bad, form):
    buffers = request(
        4,
        step=[0, 2, -1, 1],
        min_len=[2] * 4,
        temperature=[0.5, 0.5, 0.5, 0],
        generated=[[0, 1]] * 4,
        repetition=[2.0] * 4,
        eos=[0, 1],
        bad=[[1]] * 4,
    )
    expected = [[4 * held, bad, 6], [1, bad, 6], [2, bad, 6], [2 * held, bad, 3]]
    assert penalize(form, [[1, 2, 3]] * 4, buffers, dtype).tolist() == expected


@every_form
def test_neutral_values_change_nothing(form):
    logits = round_to([[0.1, -0.3, inf, -inf, nan, 3e38]], "float32")
    buffers = request(1, generated=[[0, 1, 2, 3, 4, 5]])
    np.testing.assert_array_equal(penalize(form, logits, buffers), logits)


@every_form
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("vocab", "length"), [(1, 2), (37, 30), (4200, 700)])
def test_penalties_in_buffers_longer_than_the_batch(vocab, length, dtype, form):
    logits = make_rows(["peaked"] * 11, vocab)
    check_penalties(form, logits, random_request(13, vocab, length), dtype)


@every_form
def test_penalties_with_int32_ids_and_lengths(form):
    buffers = random_request(6, 200)
    narrow = {k: v.astype(np.int32) if v.dtype.kind == "i" else v for k, v in buffers.items()}
    check_penalties(form, make_rows(["peaked"] * 6, 200), narrow)


@pytest.mark.parametrize(("batch", "vocab"), [(0, 100), (1030, 5), (1, 2049 * 128)])
def test_penalties_at_any_size(batch, vocab):
    logits = make_rows(["peaked"] * batch, vocab).reshape(batch, vocab)
    check_penalties("2.6", logits, random_request(batch + 1, vocab, 4))


@pytest.mark.parametrize("form", ["2.6", "2.5"])
@pytest.mark.parametrize("step", [0, 7, 2999])
def test_a_history_that_goes_on_past_its_step_counts_whole(form, step):
    generated = np.r_[np.arange(3000), [-1] * 2000][None]
    buffers = request(1, generated=generated, step=[[step]], frequency=[[0.5]])
    check_penalties(form, make_rows(["peaked"], 3100), buffers)


def test_a_bad_token_list_as_wide_as_the_vocabulary():
    buffers = request(2, bad=np.tile(np.arange(300)[::-1], (2, 1)), bad_len=[[299], [1]])
    check_penalties("2.6", make_rows(["peaked"] * 2, 300), buffers)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("temperature", [1.0], "temperatures"),
        ("repetition", [1, 1], "penalty_scores"),
        ("step", [0.0, 0.0], "cur_dec_lens"),
        ("bad", [[0]], "bad_tokens"),
        ("eos", [[0, 1]], "eos_token_id"),
    ],
)
def test_bad_penalty_arguments_raise_and_leave_the_logits(name, value, message):
    logits = to_tensor([[1, 2]] * 2)
    buffers = request(2, **{"temperature": [2.0] * 2, name: value})
    with pytest.raises((ValueError, TypeError), match=f"multi_scores: {message}"):
        get_token_penalty_multi_scores(*penalty_arguments("2.6", logits, buffers))
    assert to_numpy(logits).tolist() == [[1, 2]] * 2


def test_an_unknown_penalty_signature_raises():
    arguments = penalty_arguments("2.6", to_tensor([[1, 2]]), request(1))
    with pytest.raises(TypeError, match="12 or 13 tensors, got 11"):
        get_token_penalty_multi_scores(*arguments[:11])
    with pytest.raises(TypeError, match="eos_token_id must be a paddle.Tensor, got list"):
        get_token_penalty_multi_scores(*arguments[:11], [0])


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("vocab", [1, 33, 128, 4131])
def test_the_token_mask_clears_forbidden_tokens_in_place(vocab, dtype):
    logits = make_rows(["peaked"] * 4, vocab, dtype)
    allowed = np.random.default_rng(0).random((5, vocab)) < [[0.5], [0], [1], [0.99], [0.5]]
    tensor = to_tensor(logits, dtype)
    result = apply_token_mask(tensor, on_device(pack_bits(allowed)))
    for got in (tensor, result):
        np.testing.assert_array_equal(to_numpy(got), np.where(allowed[:4], logits, -inf))


@pytest.mark.parametrize("indices", [[2, 0], [], [1, 1]], ids=str)
@pytest.mark.parametrize("kind", [list, tuple, lambda rows: to_tensor(rows, "int64")])
def test_the_token_mask_touches_only_the_listed_rows(kind, indices):
    tensor = to_tensor(np.zeros((3, 3)))
    apply_token_mask(tensor, np.int32([[0b110], [0b101], [0b011]]), kind(indices))
    masked = np.diag([row in indices for row in range(3)])
    np.testing.assert_array_equal(to_numpy(tensor), np.where(masked, -inf, 0))


@pytest.mark.parametrize("index", [-1, 2, 3, 2**32])
@pytest.mark.parametrize("kind", [list, np.array, lambda rows: to_tensor(rows, "int64").cpu()])
def test_a_bad_index_on_the_host_raises(kind, index):
    tensor = to_tensor(np.zeros((3, 3)))
    with pytest.raises(
        ValueError, match=rf"apply_token_mask: indices must be in \[0, 2\), got {index}"
    ):
        apply_token_mask(tensor, np.int32([[0], [0]]), kind([0, index]))
    assert not to_numpy(tensor).any()


def test_a_bad_index_that_only_the_op_sees_is_skipped():
    tensor, mask = to_tensor(np.zeros((3, 2))), to_tensor([[1], [1]], "int32")
    indices = to_tensor([-1, 3, 1, 2, 2**32], "int64")
    run("apply_token_mask", {"logits": tensor, "token_bitmask": mask, "indices": indices})
    assert to_numpy(tensor).tolist() == [[0, 0], [0, -inf], [0, 0]]


def test_with_indices_the_mask_may_have_fewer_rows():
    tensor = to_tensor(np.zeros((3, 2)))
    apply_token_mask(tensor, np.int32([[0], [1]]), [1])
    assert to_numpy(tensor).tolist() == [[0, 0], [0, -inf], [0, 0]]


def test_columns_past_the_token_mask_are_forbidden_and_no_mask_allows_all():
    tensor = to_tensor(np.zeros((1, 200)))
    assert apply_token_mask(tensor, None) is tensor and not to_numpy(tensor).any()
    on_host = paddle.to_tensor(np.int32([[-1]]), place=paddle.CPUPlace())
    apply_token_mask(tensor, on_host, indices=None, is_cuda_platform=False)
    assert to_numpy(tensor).tolist() == [[0] * 32 + [-inf] * 168]


@pytest.mark.parametrize(
    ("mask", "indices", "message"),
    [
        (np.zeros((2, 1), np.int64), None, "token_bitmask"),
        (np.zeros((1, 1), np.int32), None, "token_bitmask"),
        (np.zeros(2, np.int32), None, "token_bitmask"),
        (np.zeros((2, 1), np.int32), [[0]], "indices"),
        (np.zeros((2, 1), np.int32), [0.5], "indices"),
    ],
)
def test_a_bad_token_mask_raises_and_leaves_the_logits(mask, indices, message):
    logits = to_tensor(np.zeros((2, 4)))
    with pytest.raises((ValueError, TypeError), match=f"apply_token_mask: {message}"):
        apply_token_mask(logits, mask, indices)
    assert not to_numpy(logits).any()


IN_PLACE = {
    "get_token_penalty_multi_scores": lambda logits: get_token_penalty_multi_scores(
        *penalty_arguments("2.6", logits, request(3, temperature=[2.0] * 3))
    ),
    "apply_token_mask": lambda logits: apply_token_mask(logits, np.zeros((3, 1), np.int32)),
    "gather_logprobs": lambda logits: gather_logprobs(logits, 1, to_tensor([0] * 3, "int64")),
}


def test_the_token_mask_of_an_empty_batch():
    assert apply_token_mask(to_tensor(np.zeros((0, 40))), np.zeros((2, 2), np.int32)).shape == [
        0,
        40,
    ]


@pytest.mark.paddle_kernels
@pytest.mark.parametrize("name", IN_PLACE)
def test_updating_a_slice_of_columns_writes_through_and_no_further(name):
    whole, alone = to_tensor([[1, -inf, 2, -inf]] * 3), to_tensor([[1, -inf, 2]] * 3)
    IN_PLACE[name](whole[:, :3]), IN_PLACE[name](alone)
    assert to_numpy(whole).tolist() == [[*row, -inf] for row in to_numpy(alone).tolist()]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", IN_PLACE)
def test_updating_a_slice_of_rows_writes_through_and_no_further(name, dtype):
    row = [1, -inf, 2, 3, 4]
    whole, alone = to_tensor([row] * 4, dtype), to_tensor([row] * 2, dtype)
    IN_PLACE[name](whole[1:3]), IN_PLACE[name](alone)
    assert to_numpy(whole).tolist() == [row, *to_numpy(alone).tolist(), row] != [row] * 4


@every_form
@pytest.mark.parametrize(
    "changes",
    [
        dict(generated=[[1]], repetition=[[-1.0]]),
        dict(generated=[[1]], frequency=[[-inf]]),
        dict(eos=[1], min_len=[[5]]),
        dict(bad=[[1]]),
        dict(temperature=[[-1.0]]),
        dict(temperature=[[inf]]),
    ],
    ids=str,
)
def test_no_penalty_revives_a_masked_token(form, changes):
    assert penalize(form, [[0, -inf]], request(1, **changes)).tolist() == [[0, -inf]]


@pytest.mark.parametrize("pre_token_ids", [None, [[0]]])
def test_the_newest_wrapper_takes_a_thirteenth_argument(pre_token_ids):
    def wrapper(*tensors):
        return apply_penalty_multi_scores(*tensors, on_device(pre_token_ids))

    buffers = request(1, generated=[[1]], repetition=[[2.0]])
    assert penalize("2.6", [[4, 4]], buffers, function=wrapper).tolist() == [[4, 2]]
