"""What `Sampler` takes, and that it refuses the rest by name and without a trace."""

import re

import numpy as np
import paddle
import pytest
from backend import TYPE_ERRORS
from request_model import as_arrays

import paddle_fused as pf
from paddle_fused.testing import to_tensor

inf, nan = np.inf, np.nan
VOCAB = 10
EITHER = TypeError, ValueError


class OnDevice:
    """Stands for a tensor, which cannot be made before the test's device is set."""

    def __init__(self, values, dtype="int64"):
        self.values, self.dtype = values, dtype

    def __repr__(self):
        return f"tensor({self.dtype}, {list(np.shape(self.values))})"


def zeros(*shape, dtype="int64"):
    return OnDevice(np.zeros(shape), dtype)


def made(value):
    return to_tensor(value.values, value.dtype) if isinstance(value, OnDevice) else value


def cases(names, type_errors=(), value_errors=(), either=()):
    kinds = [(TYPE_ERRORS, type_errors), (ValueError, value_errors), (EITHER, either)]
    return [
        pytest.param(name, value, error, id=f"{name}={' '.join(repr(value).split()):.30}")
        for name in names.split()
        for error, values in kinds
        for value in values
    ]


def assert_names(raised, caller, name):
    message = str(raised.value)
    assert re.match(rf"{re.escape(caller)}: .*\b{name}\b", message), message


def start():
    """Slot 1 is free, between a seeded and an unseeded request."""
    paddle.seed(0)
    sampler = pf.Sampler(4, VOCAB, 16)
    sampler.add([1], seed=1, frequency_penalty=2.0, max_tokens=2)
    sampler.add([2])
    sampler.add([3])
    sampler.remove(1)
    return sampler


def future(sampler):
    """What it does from here on. The free slot is stepped before it is filled, too."""
    logits = to_tensor(np.zeros((3, VOCAB)))
    before = sampler.step(logits, [0, 1, 2], num_logprobs=0, logprobs_mode="processed")
    slots = sampler.num_free, sampler.add([4])
    after = sampler.step(logits, [0, 1, 2], num_logprobs=0, logprobs_mode="processed")
    return slots, [
        np.nan_to_num(part).tolist() for part in as_arrays(before)[:5] + as_arrays(after)[:5]
    ]


@pytest.fixture(scope="module")
def undisturbed():
    return {}


@pytest.fixture
def refused(place, undisturbed):
    """Checks that `call(sampler)` raises an error that names the argument, and changes nothing."""
    if place not in undisturbed:
        undisturbed[place] = future(start())

    def check(call, error, caller, name):
        sampler = start()
        with pytest.raises(error) as raised:
            call(sampler)
        assert future(sampler) == undisturbed[place]
        assert_names(raised, caller, name)
        return str(raised.value)

    return check


NO_NUMBERS = ["1", True, [1], np.array([1, 2]), OnDevice([1])]
NO_INTEGERS = [*NO_NUMBERS, 2.0, np.float32(2), nan]


@pytest.mark.parametrize(
    "name, value, error",
    cases("max_requests vocab_size max_length", [None, *NO_INTEGERS], [0, -1, 2**31, 2**70])
    + cases("group", ["world", 2, [0, 1]]),
)
def test_bad_sizes(name, value, error):
    with pytest.raises(error) as raised:
        pf.Sampler(**{"max_requests": 2, "vocab_size": VOCAB, "max_length": 16, name: made(value)})
    assert_names(raised, "Sampler", name)


ID_LISTS = "prompt_ids output_ids allowed_token_ids stop_token_ids"
SEQUENCES = "bad_words_ids stop_sequences"
NO_ID_LISTS = [3, "12", b"\1", np.array(1), [1, 2.0], [1, "2"], [1, None], [[1, 2]]]
NO_ID_LISTS += [np.ones(2), np.ones((1, 2), int), zeros(2, dtype="float32"), zeros(1, 2)]


@pytest.mark.parametrize(
    "name, value, error",
    cases("temperature", [None, *NO_NUMBERS], [nan, -0.5])
    + cases("top_p min_p", [None, *NO_NUMBERS], [nan, -0.5, 1.5, 2**70])
    + cases("repetition_penalty", [None, *NO_NUMBERS], [nan, inf, 1e39, 0, -1])
    + cases("frequency_penalty presence_penalty", [None, *NO_NUMBERS], [nan, -inf, 1e39])
    + cases("top_k", [None, *NO_INTEGERS], [2**70])
    + cases("seed", [*NO_INTEGERS, -1.0])
    + cases("child", [None, *NO_INTEGERS], [-1, 2**31, 2**70])
    + cases("min_tokens", [None, *NO_INTEGERS], [-1, 2**70])
    + cases("max_tokens", [*NO_INTEGERS, inf], [0, -1, 2**70])
    + cases(ID_LISTS, NO_ID_LISTS, [[1, -1], [VOCAB], [2**32 + 1]], [[2**70]])
    + cases("allowed_token_ids", value_errors=[[], set(), np.zeros(0, int)])
    + cases(
        SEQUENCES,
        [3, "ab", ["ab"], [1, 2], [[1, 2.0]], [[1.0]], [["a"]], [[[1, 2]]], np.ones((2, 2))],
        [[[]], [[1], []], [[VOCAB]], [[1, VOCAB]], np.array([[1, -1]]), [[1] * 4097]],
        [[None], [[2**70]], [[1, 2**70]]],
    )
    + cases(
        "logit_bias",
        [[(1, 2.0)], "1", 3, np.zeros(VOCAB), {1: None}, {1: "2"}, {1: True}, {1: [1.0]}]
        + [{1: [1.0], 2: 1.0}, {1.0: 1}, {None: 1}, {(1, 2): 1}],
        [{1: nan}, {1: inf}, {1: 1e39}, {VOCAB: 1}, {-1: 1}, {str(VOCAB): 1}],
        [{"the": 1}, {"-1": 1}, {"1.0": 1}, {"": 1}, {2**70: 1}],
    ),
)
def test_a_bad_option(refused, name, value, error):
    # Had any of the good options been written, the slot's next request would show it.
    good = dict(prompt_ids=[1], logit_bias={2: 9.0}, allowed_token_ids=[2], stop_token_ids=[2])
    refused(lambda sampler: sampler.add(**{**good, name: made(value)}), error, "Sampler.add", name)


@pytest.mark.parametrize(
    "name, value, error",
    cases("allowed_token_ids", [np.arange(VOCAB) > 6])
    + cases("prompt_ids stop_token_ids", [[True]])
    + cases("bad_words_ids", [[[True, False]]])
    + cases("logit_bias", [{True: 1.0}]),
)
def test_bools_are_no_ids(refused, name, value, error):
    """A mask of the vocabulary would be read as the tokens 0 and 1."""
    refused(
        lambda sampler: sampler.add(**{"prompt_ids": [1], name: value}), error, "Sampler.add", name
    )


@pytest.mark.parametrize("ids", [[1, 2.5], [1, None], [[1, 2]], [2**70]], ids=str)
def test_the_message_for_a_bad_id_does_not_blame_the_list(refused, ids):
    message = refused(lambda sampler: sampler.add(ids), EITHER, "Sampler.add", "prompt_ids")
    assert "cannot be a list; it must be a list" not in message


@pytest.mark.parametrize(
    "options, name",
    [
        (dict(prompt_ids=[1] * 16), "max_length"),
        (dict(prompt_ids=[1] * 8, output_ids=[1] * 8), "max_length"),
        (dict(output_ids=[1] * 3, max_tokens=3), "max_tokens"),
        (dict(min_tokens=5, max_tokens=4), "min_tokens"),
        (dict(bad_words_ids=[[1, 2]] * 1024, stop_sequences=[[1]] * 2049), "stop_sequences"),
    ],
)
def test_options_that_do_not_fit_together(refused, options, name):
    options = {"prompt_ids": [1], **options}
    refused(lambda sampler: sampler.add(**options), ValueError, "Sampler.add", name)


def test_a_full_sampler_refuses_a_request_until_a_slot_is_free():
    def serve(overfill):
        sampler = start()
        assert [sampler.add([1]), sampler.add([1])] == [1, 3]
        if overfill:
            with pytest.raises(RuntimeError, match="^Sampler.add: all 4 slots"):
                sampler.add([1])
        sampler.remove(1)
        return future(sampler)

    assert serve(overfill=True) == serve(overfill=False)


@pytest.mark.parametrize(
    "name, value, error",
    cases(
        "slot", value_errors=[1, 3, 4, -1, 2**70], either=[None, "0", 0.0, nan, False, [0], zeros()]
    ),
)
def test_only_a_taken_slot_can_be_removed(refused, name, value, error):
    refused(lambda sampler: sampler.remove(made(value)), error, "Sampler.remove", name)


def floats(*shape):
    return zeros(*shape, dtype="float32")


@pytest.mark.parametrize(
    "name, value, error",
    cases(
        "logits",
        [None, np.zeros((2, VOCAB), "f4"), [[0.0] * VOCAB] * 2, zeros(2, VOCAB)]
        + [zeros(2, VOCAB, dtype="float64")],
        [floats(), floats(VOCAB), floats(2, VOCAB - 1), floats(2, 0), floats(2, 1, VOCAB)],
    )
    + cases(
        "slots",
        [0, "02", {0, 2}, [0, 2.0], [0, None], np.zeros(2), floats(2), zeros(2, dtype="bool")],
        [[], [0], [0, 2, -1], zeros(3), zeros(1, 2), zeros(2, 2)],
        [None, np.array(0), [0, 2**70], [True, False]],
    )
    + cases(
        "token_bitmask",
        [np.zeros((2, 1), "i4"), zeros(2, 1), zeros(2, VOCAB, dtype="bool")],
        [zeros(1, 1, dtype="int32"), zeros(2, 0, dtype="int32")],
    )
    + cases("row_starts", value_errors=[OnDevice([0, 1, 2])])
    + cases("draft_probs", value_errors=[floats(2, 1, VOCAB)])
    + cases("num_logprobs", [1.0, True, "1"], [-1, VOCAB + 1, 2**70])
    + cases("logprobs_mode", [None, 1], ["raw_logprobs"])
    + cases("max_kept", [1.5, True], [-1, 2**40])
    + cases("return_entropy", ["no"]),
)
def test_a_bad_step(refused, name, value, error):
    arguments = {"logits": made(floats(2, VOCAB)), "slots": [0, 2], name: made(value)}
    refused(lambda sampler: sampler.step(**arguments), error, "Sampler.step", name)


@pytest.mark.parametrize(
    "name, value, error",
    cases("logits", value_errors=[floats(4, VOCAB), floats(2, 3, VOCAB), floats(2, 2, VOCAB - 1)])
    + cases("slots", value_errors=[[0, 0, 2, 2]])
    + cases(
        "draft_ids",
        [[[1], [1]], np.ones((2, 1), int), floats(2, 1)],
        [zeros(), zeros(2), zeros(3, 1), zeros(2, 256)],
    )
    + cases("token_bitmask", value_errors=[zeros(2, 1, dtype="int32")])
    + cases(
        "draft_probs",
        [np.zeros((2, 1, VOCAB), "f4"), zeros(2, 1, VOCAB)],
        [floats(2, 2, VOCAB), floats(2, 1, VOCAB - 1)],
    )
    + cases("row_starts", [[0, 2, 4], floats(3)], [zeros(2), zeros(4)]),
)
def test_a_bad_step_with_drafts(refused, name, value, error):
    logits = floats(4, VOCAB) if name == "row_starts" else floats(2, 2, VOCAB)
    arguments = {"logits": logits, "slots": [0, 2], "draft_ids": zeros(2, 1), name: value}
    arguments = {key: made(each) for key, each in arguments.items()}
    refused(lambda sampler: sampler.step(**arguments), error, "Sampler.step", name)


def text(sampler, slot, steps=6):
    logits = to_tensor([np.arange(VOCAB) / 2])
    return [sampler.step(logits, [slot]).token_ids.tolist()[0][0] for _ in range(steps)]


@pytest.mark.parametrize(
    "convert",
    [tuple, set, iter, np.array, np.uint8, dict.fromkeys, lambda ids: list(np.int32(ids))]
    + [lambda ids: to_tensor(ids, "int32"), lambda ids: to_tensor(ids, "int64")],
    ids="tuple set iterator array uint8 keys scalars int32 int64".split(),
)
def test_ids_in_any_container(convert):
    sampler = pf.Sampler(1, VOCAB, 16)
    slot = sampler.add(
        convert([8]),
        **dict(temperature=0.0, repetition_penalty=8.0, min_tokens=3),
        output_ids=convert([7]),
        allowed_token_ids=convert([2, 3, 4, 5, 6, 7, 8]),
        stop_token_ids=convert([5]),
        bad_words_ids=(convert(word) for word in ([6], [1, 2])),
        stop_sequences=[convert([1, 3])],
    )
    assert text(sampler, slot, 4) == [4, 3, 5, -1]


@pytest.mark.parametrize("convert", [np.array, lambda ids: to_tensor(ids, "int64")])
def test_sequences_of_one_length_in_a_matrix(convert):
    sampler = pf.Sampler(1, VOCAB, 16)
    lists = dict(bad_words_ids=convert([[1, 1], [9, 9]]), stop_sequences=convert([[1, 1], [8, 9]]))
    assert text(sampler, sampler.add([], temperature=0.0, **lists), 4) == [9, 8, 9, -1]


@pytest.mark.parametrize(
    "bias",
    [
        {3: 100},
        {"3": 100},
        {np.int64(3): np.float16(100)},
        {"3": 0.25, **dict.fromkeys("456789", -inf)},
    ],
    ids=["integers", "text", "numpy", "bans"],
)
def test_a_logit_bias_as_clients_send_it(bias):
    sampler = pf.Sampler(1, VOCAB, 16)
    assert text(sampler, sampler.add([], temperature=0, logit_bias=bias), 1) == [3]


@pytest.mark.parametrize(
    "options, same",
    [
        (
            dict(temperature=np.float32(2), top_p=np.float64(0.75)),
            dict(temperature=2.0, top_p=0.75),
        ),
        (dict(temperature=2, presence_penalty=1), dict(temperature=2.0, presence_penalty=1.0)),
        (dict(top_k=np.int32(3), max_tokens=np.uint8(4)), dict(top_k=3, max_tokens=4)),
        (dict(seed=np.int64(5), child=np.int8(1)), dict(seed=5, child=1)),
        (dict(seed=2**64 + 5), dict(seed=5)),
        (dict(seed=np.uint64(2**63)), dict(seed=-(2**63))),
        (dict(top_k=-1), {}),
        (dict(top_k=2**32 + 1), {}),
        (dict(top_p=0), dict(temperature=0)),
        (dict(logit_bias={}, bad_words_ids=[], stop_sequences=[], stop_token_ids=[]), {}),
    ],
    ids=str,
)
def test_options_that_mean_the_same(options, same):
    sampler = pf.Sampler(np.int64(2), np.int32(VOCAB), np.int64(16))
    got, expected = (
        text(sampler, sampler.add([1], **{"seed": 9, **each})) for each in (options, same)
    )
    assert got == expected


def test_a_request_keeps_none_of_the_callers_lists():
    sampler, allowed, bias = pf.Sampler(1, VOCAB, 16), np.array([1, 2]), {1: 9.0}
    slot = sampler.add([], temperature=0.0, allowed_token_ids=allowed, logit_bias=bias)
    allowed[:], bias[1] = 5, -9.0
    assert text(sampler, slot, 1) == [1]


def test_a_slot_may_be_a_numpy_integer():
    sampler = start()
    sampler.remove(np.int32(0))
    slot = sampler.add([1])
    assert slot == 0 and type(slot) is int
