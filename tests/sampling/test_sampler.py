"""`Sampler`: what a request keeps between steps, where it ends, and what a step reports."""

import itertools

import numpy as np
import paddle
import pytest
from backend import EMULATED
from inputs import DTYPES
from request_model import (
    LENGTH,
    NO_TOKEN,
    STOP,
    Batch,
    Checked,
    Request,
    Traffic,
    as_arrays,
    one_hot,
)
from sampling_inputs import FALLING, f32, log, pack_bits, softmax

import paddle_fused as pf
from paddle_fused.testing import to_numpy, to_tensor
from paddle_fused.testing._frequencies import assert_drawn_from
from paddle_fused.testing._sampling_calls import sample, verify
from paddle_fused.testing._speculative_asserts import Expected

inf, nan = np.inf, np.nan
NOTHING = [], 0
FLAT = np.zeros(100)


def texts(sampler, slots, row, steps):
    """`[len(slots), steps]` tokens, all queued before any is read."""
    logits, slots = to_tensor([row] * len(slots)), to_tensor(slots, "int64")
    results = [sampler.step(logits, slots) for _ in range(steps)]
    return np.hstack([to_numpy(result.token_ids) for result in results])


def test_each_step_sees_the_token_of_the_last_without_a_wait():
    sampler = pf.Sampler(1, 3, 16)
    slot = sampler.add([], temperature=0.0, presence_penalty=2.0)
    assert texts(sampler, [slot], [3, 2.5, 2], 3).tolist() == [[0, 1, 2]]


def test_a_reused_slot_is_as_good_as_new():
    used, fresh = Checked(1), Checked(1)
    used.add(
        [1, 2, 3],
        **dict(temperature=0.5, top_k=2, top_p=0.4, min_p=0.3, seed=5, min_tokens=20),
        **dict(repetition_penalty=4.0, frequency_penalty=0.5, presence_penalty=1.0, max_tokens=20),
        logit_bias={1: 8.0, 4: -inf, 9: 5.0},
        allowed_token_ids=[1, 2, 3, 9],
        bad_words_ids=[[5], [1, 1], [2, 3]],
        stop_token_ids=[6, 7],
        stop_sequences=[[0], [8]],
        output_ids=[9] * 14 + [2],
    )
    assert len(used.decode(0, np.zeros(10), 6)) == 5
    used.remove(0)

    # The bias of 0 and the minimum make it read each table that the last request wrote.
    options = dict(repetition_penalty=2.0, frequency_penalty=9.0, logit_bias={1: 0.0}, min_tokens=3)
    for checked in used, fresh:
        checked.add(**options, stop_sequences=[[2, 9]])
        assert checked.decode(0, np.arange(10.0) / 2, 11) == [9, 8, 7, 6, 5, 4, 3, 2, 1, 0, 9]


def test_the_lowest_free_slot_is_taken():
    sampler = pf.Sampler(4, 10, 16)
    assert [sampler.add([1]) for _ in range(4)] == [0, 1, 2, 3] and sampler.num_free == 0
    for slot in 3, 0, 2:
        sampler.remove(slot)
    assert sampler.num_free == 3 and [sampler.add([1]) for _ in range(3)] == [0, 2, 3]


def test_the_memory_of_a_slot_does_not_grow_with_the_length():
    short, long = (pf.Sampler(2, 1000, length).bytes_per_request for length in (16, 131_072))
    assert short == long > 0


@pytest.mark.parametrize("child", [0, 3])
def test_a_preempted_request_goes_on_in_another_slot_with_the_same_tokens(child):
    sampler, row = pf.Sampler(2, 6, 32), np.linspace(2, 0, 6)
    options = dict(seed=3, child=child, repetition_penalty=1.3, frequency_penalty=0.7)
    whole = texts(sampler, [sampler.add([0, 1], **options)], row, 10)[0].tolist()
    sampler.remove(0)

    first = texts(sampler, [sampler.add([0, 1], **options)], row, 5)[0].tolist()
    sampler.remove(0)
    assert [sampler.add([2]), sampler.add([0, 1], **options, output_ids=first)] == [0, 1]
    assert first + texts(sampler, [1], row, 5)[0].tolist() == whole
    assert len(set(whole)) > 3


def test_resumed_tokens_count_towards_both_limits():
    checked = Checked()
    slot = checked.add(output_ids=[1, 1], min_tokens=3, max_tokens=5, stop_token_ids=[9])
    assert checked.step([one_hot(9)], [slot]) == [([0], 0)]
    assert checked.offer(slot, [2, 3, 4]) == ([2, 3], LENGTH)


def test_offsets_advance_by_the_tokens_emitted():
    checked = Checked(3, vocab=100)
    slots = [checked.add(temperature=1.0, seed=7) for _ in range(3)]
    text = sample([FLAT] * 4, seed=[7] * 4, offset=[0, 1, 2, 3]).token_ids.tolist()
    assert len(set(text)) == 4
    drafts = [text[:2], [-1, -1], text[:2]]
    outputs = checked.step([FLAT] * 6, slots, drafts, row_starts=[0, 3, 6, 6])
    assert outputs == [(text[:3], 0), (text[:1], 0), NOTHING]
    assert checked.step([FLAT] * 3, slots) == [([text[offset]], 0) for offset in (3, 1, 0)]


def test_counts_advance_by_the_tokens_emitted():
    checked = Checked(3)
    slots = [checked.add(frequency_penalty=1.0) for _ in range(3)]
    outputs = checked.step(
        one_hot([1] * 6), slots, [[1, 1], [2, 1], [1, 1]], row_starts=[0, 3, 6, 6]
    )
    assert outputs == [([1, 1, 1], 0), ([1], 0), NOTHING]

    # Token 1 leads by 3.5, so it wins until it has been emitted four times.
    row = [0, 3.5] + [-9] * 8
    assert [checked.decode(slot, row, 5).index(0) for slot in slots] == [1, 3, 4]


def test_the_children_of_a_seed_differ_and_each_repeats():
    sampler = pf.Sampler(8, 100, 32)
    pairs = [(7, 0), (7, 1), (7, 2), (7, 2**31 - 1), (8, 0), (8, 1), (7, 1)]
    slots = [sampler.add([], seed=seed, child=child) for seed, child in pairs]
    *different, again, default = texts(sampler, [*slots, sampler.add([], seed=7)], FLAT, 8).tolist()
    assert again == different[1] and default == different[0]
    assert default == sample([FLAT] * 8, seed=[7] * 8, offset=np.arange(8)).token_ids.tolist()

    # Nor is one another's text, some tokens later.
    triples = {tuple(text[start : start + 3]) for text in different for start in range(6)}
    assert len(triples) == 6 * 6


@pytest.mark.parametrize("kind", ["unseeded", "children"])
def test_requests_follow_the_distribution_each_on_its_own(kind):
    paddle.seed(1)
    batch, steps = (40, 20) if EMULATED else (200, 50)
    sampler = pf.Sampler(batch, 4, 64)
    for child in range(batch):
        sampler.add([], top_k=3, **({"seed": 5, "child": child} if kind == "children" else {}))
    tokens, probs = texts(sampler, range(batch), FALLING, steps), np.array([4, 3, 2, 0]) / 9
    assert_drawn_from([tokens.ravel()], [probs])
    for pairs in 4 * tokens[::2] + tokens[1::2], 4 * tokens[:, ::2] + tokens[:, 1::2]:
        assert_drawn_from([pairs.ravel()], [np.outer(probs, probs).ravel()])


def test_unseeded_requests_differ_and_repeat_under_paddles_seed():
    def serve():
        sampler = pf.Sampler(3, 100, 32)
        slots = [sampler.add([], seed=seed) for seed in (None, -1, -1)]
        first = texts(sampler, slots, FLAT, 5).tolist()
        sampler.remove(0)
        return [*first, *texts(sampler, [sampler.add([])], FLAT, 5).tolist()]

    runs = []
    for seed in 3, None, 4, 3:
        if seed is not None:
            paddle.seed(seed)
        runs.append(serve())
    assert runs.pop() == runs[0]
    assert len({tuple(text) for run in runs for text in run}) == 12


@pytest.mark.parametrize(
    "word, expected",
    [
        ([4, 5, 6], [[6], [5, 1], [5, 1]]),
        ([4, 4, 6], [[6], [5, 6, 0], [5, 6, 6]]),
        ([5, 6, 6], [[6], [5, 6, 0], [5, 6, 1]]),
    ],
)
def test_a_bad_word_is_read_up_to_each_position_among_the_drafts(word, expected):
    checked = Checked()
    slots = [checked.add(output_ids=[4], bad_words_ids=[word]) for _ in range(3)]

    # Request j prefers 6 in row j, and the drafts before it.
    logits = one_hot([[6, 0, 0], [5, 6, 0], [5, 6, 6]]) + one_hot(1) / 9
    outputs = checked.step(logits, slots, [[5, 6]] * 3)
    assert outputs == [(tokens, 0) for tokens in expected]


def test_a_bad_word_holds_across_steps_and_only_after_its_prefix():
    checked = Checked()
    slot = checked.add(bad_words_ids=[[1, 2], [3, 3, 3], [4]])
    wanted = [2, 1, 2, 2, 3, 3, 3, 3, 4]
    emitted = [checked.decode(slot, one_hot(token), 1)[0] for token in wanted]
    assert emitted == [2, 1, 0, 2, 3, 3, 0, 3, 0]


def test_sequences_do_not_see_the_prompt():
    checked = Checked()
    for options in dict(bad_words_ids=[[7, 8]]), dict(stop_sequences=[[7, 8]], stop_token_ids=[7]):
        assert checked.offer(checked.add([7], **options), [8, 1]) == ([8, 1], 0)


def test_sequences_do_not_see_the_last_request_of_the_slot_or_its_blanks():
    checked = Checked(1)
    checked.remove(checked.add(output_ids=[7] * 4096))
    slot = checked.add(bad_words_ids=[[7, 8], [0, 8]], stop_sequences=[[7, 8], [0, 8]])
    assert checked.offer(slot, [8, 1]) == ([8, 1], 0)


@pytest.mark.parametrize("swapped", [False, True])
def test_each_request_has_its_own_stops(swapped):
    checked, stops = Checked(), [[7, 8], [1, 2, 3]]
    for stop in stops[::-1] if swapped else stops:
        checked.add(stop_sequences=[stop])
    best = np.array([[1, 2, 3, 5], [7, 8, 5, 5]])
    stopped, whole = [([1, 2, 3], STOP), ([7, 8], STOP)], [(row, 0) for row in best.tolist()]
    assert checked.step(one_hot(best), [1, 0], best[:, :3]) == (whole if swapped else stopped)


@pytest.mark.parametrize(
    "tokens, options, expected",
    [
        ([8, 9, 1], {}, ([8], STOP)),
        ([9, 7, 8], {}, ([9, 7, 8], STOP)),
        ([9, 8, 7], {}, ([9, 8, 7], 0)),
        ([8, 9, 1], dict(min_tokens=3), ([8, 9, 1], 0)),
        ([8, 9, 1], dict(min_tokens=2), ([8, 9, 1], 0)),
        ([8, 9, 1], dict(min_tokens=1), ([8], STOP)),
        ([8, 7, 8], dict(min_tokens=3), ([8, 7, 8], STOP)),
        ([9, 8, 1], dict(stop_token_ids=[8]), ([9, 8], STOP)),
        ([9, 5, 1], dict(stop_token_ids=[5], min_tokens=2), ([9, 5], STOP)),
        ([9, 5, 1], dict(stop_token_ids=[5], min_tokens=3), ([9, 0], 0)),
        ([9, 5, 1], dict(max_tokens=3), ([9, 5], LENGTH)),
        ([9, 5, 1], dict(max_tokens=4), ([9, 5, 1], LENGTH)),
        ([9, 5, 1], dict(max_tokens=3, stop_token_ids=[5]), ([9, 5], STOP)),
        ([8, 9, 1], dict(max_tokens=2), ([8], STOP)),
        ([8, 9, 1], dict(max_tokens=2, min_tokens=2), ([8], LENGTH)),
        ([9, 7, 8], dict(max_tokens=3), ([9, 7], LENGTH)),
    ],
)
def test_where_an_output_ends(tokens, options, expected):
    checked = Checked()
    drafted, plain = (checked.add(stop_sequences=[[7, 8]], **options) for _ in range(2))
    assert checked.step(one_hot([7, 7]), [drafted, plain]) == [([7], 0)] * 2
    assert checked.offer(drafted, tokens) == expected
    steps = [checked.step([one_hot(token)], [plain])[0] for token in tokens[: len(expected[0])]]
    assert ([token for (token,), _ in steps], steps[-1][1]) == expected


def test_a_refused_draft_is_no_stop_and_is_not_remembered():
    checked = Checked()
    slot = checked.add(stop_token_ids=[5], stop_sequences=[[6, 2]], bad_words_ids=[[5, 2]])
    assert checked.step([one_hot([1, 6, 2])], [slot], [[5, 6]]) == [([1], 0)]
    assert checked.offer(slot, [2, 3]) == ([2, 3], 0)


@pytest.mark.parametrize("options", [{}, dict(max_tokens=2**40), dict(min_tokens=2**40)])
def test_the_prompt_and_the_output_share_max_length(options):
    checked = Checked(max_length=5)
    assert checked.offer(checked.add([1, 1], **options), [2, 3, 4, 5]) == ([2, 3, 4], LENGTH)
    assert checked.offer(checked.add([1] * 4, **options), [2, 3]) == ([2], LENGTH)


def test_a_finished_request_emits_nothing_more_and_keeps_its_code():
    checked = Checked()
    slots = [
        checked.add(stop_token_ids=[1]),
        checked.add(max_tokens=1),
        checked.add(),
        checked.add(),
    ]
    first = checked.step([one_hot(1), one_hot(1), [nan] * 10, one_hot(1)], slots)
    assert first == [([1], STOP), ([1], LENGTH), ([], NO_TOKEN), ([1], 0)]
    ended = [([], STOP), ([], LENGTH), ([], NO_TOKEN)]
    assert checked.step(one_hot([2] * 4), slots) == [*ended, ([2], 0)]
    assert checked.step(one_hot([[2, 3]] * 4), slots, [[2]] * 4) == [*ended, ([2, 3], 0)]
    assert checked.step(np.zeros((0, 10)), slots, [[2]] * 4, row_starts=[0] * 5) == [
        *ended,
        NOTHING,
    ]
    checked.remove(0)
    assert checked.step(one_hot([2, 2]), [0, 1]) == [NOTHING, ([], LENGTH)]


@pytest.mark.parametrize("idle", [-1, -2, 0, 2, 3, 4, 2**31, 2**32 + 1, 2**63 - 1, -(2**63)])
def test_a_row_without_a_request_of_its_own_emits_nothing_and_harms_none(idle):
    checked = Checked()
    for _ in range(3):
        checked.add(presence_penalty=16.0, max_tokens=4)
    checked.remove(2)
    outputs = checked.step(one_hot([1, 2, 3, 2]), [0, idle, 1, idle])
    assert outputs == [([1], 0), NOTHING, ([3], 0), NOTHING]
    logits = [one_hot([2, 4]), np.full((2, 10), nan), one_hot([2, 4])]
    assert checked.step(logits, [0, idle, 1], [[2]] * 3) == [([2, 4], 0), NOTHING, ([2, 4], 0)]
    assert checked.step(one_hot([5, 5]), [0, 1]) == [([5], LENGTH)] * 2


def test_the_first_mention_of_a_slot_wins_however_far_the_next_is():
    checked, size = Checked(), 300 if EMULATED else 1100
    slots = [-1] * size
    slots[1] = slots[33] = slots[-2] = checked.add(max_tokens=2)
    slots[34] = slots[-1] = checked.add(max_tokens=1)
    outputs = checked.step(one_hot(np.arange(size) % 10), slots)
    assert {row: got for row, got in enumerate(outputs) if got != NOTHING} == {
        1: ([1], 0),
        34: ([4], LENGTH),
    }
    assert checked.step(one_hot([5] * 4), [1, 1, 0, 0]) == [
        ([], LENGTH),
        NOTHING,
        ([5], LENGTH),
        NOTHING,
    ]


@pytest.mark.parametrize("drafts", [None, np.zeros((0, 2))], ids=["plain", "drafts"])
def test_an_empty_batch(drafts):
    checked = Checked()
    slot = checked.add(max_tokens=1)
    batch = Batch(np.zeros((0, 10) if drafts is None else (0, 3, 10)), [], drafts)
    assert checked.run(batch) == checked.run(batch, slots=[]) == []
    assert checked.offer(slot, [1, 2]) == ([1], LENGTH)


COUNTS = [*range(17), 300, 70_000]


def assert_counts(sampler, counts, scale=1):
    """Token 9 leads its neighbours by half more than its count, so it wins exactly once more."""
    rows = np.full((len(counts), 12), -0.25)
    rows[:, 8], rows[:, 9] = 0, scale * (np.array(counts) + 0.5)
    for token in 9, 8:
        result = sampler.step(to_tensor(rows), list(range(len(counts))))
        assert result.token_ids.tolist() == [[token]] * len(counts)


def emit_nines(sampler, counts, per_step):
    logits = np.where(np.arange(12) == 9, 2.0**20, 0)
    left = np.array(counts)
    while len(slots := np.flatnonzero(left)):
        rows = np.minimum(left[slots], per_step)
        drafts = {}
        if per_step > 1:
            drafts["draft_ids"] = to_tensor(np.full((len(slots), rows.max() - 1), 9), "int64")
            drafts["row_starts"] = to_tensor(np.cumsum([0, *rows]), "int64")
        result = sampler.step(to_tensor(np.tile(logits, (rows.sum(), 1))), slots, **drafts)
        assert result.lengths.tolist() == rows.tolist()
        left[slots] -= rows


@pytest.mark.parametrize("in_prompt", [False, True])
@pytest.mark.parametrize("per_step", [0, 1, 5, 256], ids=["resumed", "steps", "drafts", "at_once"])
def test_every_count_is_exact(per_step, in_prompt):
    sampler, scale = pf.Sampler(len(COUNTS), 12, 2**17), 1 + in_prompt
    emitted = np.minimum(COUNTS, 300 if per_step else 0)
    for count in COUNTS - emitted:
        options = dict(temperature=0.0, frequency_penalty=1.0, repetition_penalty=scale)
        sampler.add([9, 9] * in_prompt, output_ids=[9] * count, **options)
    emit_nines(sampler, emitted, per_step)
    assert_counts(sampler, COUNTS, scale)


@pytest.mark.large
def test_a_count_of_70_000_from_drafts_alone():
    sampler = pf.Sampler(1, 12, 2**17)
    sampler.add([], temperature=0.0, frequency_penalty=1.0)
    emit_nines(sampler, [70_000], 256)
    assert_counts(sampler, [70_000])


@pytest.mark.parametrize("count", [0, 9, 11, 12, 13, 14, 15, 300])
def test_drafts_add_to_the_count_within_their_step(count):
    checked = Checked()
    slot = checked.add(output_ids=[1] * count, frequency_penalty=1.0)
    row = [0, count + 4.5] + [-9] * 8
    assert checked.step([[row] * 7], [slot], [[1] * 6]) == [([1] * 5 + [0], 0)]


def test_only_the_repetition_penalty_sees_the_prompt():
    checked, row = Checked(vocab=3), [3, 2, -9]
    assert checked.decode(checked.add([0], frequency_penalty=9, presence_penalty=9), row, 1) == [0]
    assert checked.decode(checked.add([0], repetition_penalty=2.0), row, 2) == [1, 0]
    assert checked.decode(checked.add([0], repetition_penalty=2.0), [-2, -3, -9], 2) == [1, 0]


@pytest.mark.parametrize("before", [4092, 4093, 4094, 4095, 4096, 8190, 70_000])
@pytest.mark.parametrize("resumed, drafted", [(3, 1), (0, 1), (1, 3)])
def test_sequences_match_across_the_end_of_the_ring(before, resumed, drafted):
    checked, ids = Checked(), [1, 2, 3, 4]
    output = [9] * before + ids[:resumed]
    slots = [
        checked.add(output_ids=output, **{name: [ids]})
        for name in ("stop_sequences", "bad_words_ids")
    ]
    for start in range(resumed, 4, drafted):
        best = ids[start : start + drafted]
        outputs = checked.step(one_hot([best] * 2), slots, [best[:-1]] * 2)
    assert outputs == [(best, STOP), ([*best[:-1], 0], 0)]


@pytest.mark.parametrize("before", [0, 1, 5000])
@pytest.mark.parametrize("name", ["stop_sequences", "bad_words_ids"])
def test_a_sequence_as_long_as_the_ring(name, before):
    checked, ids = Checked(), np.random.default_rng(0).integers(1, 9, 4096).tolist()
    for wrong in None, 0, 2000:
        output = [9] * before + [9 if at == wrong else token for at, token in enumerate(ids[:-3])]
        checked.add(output_ids=output, **{name: [ids]})
    best = [*ids[-3:], 9, 9]
    matched = (ids[-3:], STOP) if name == "stop_sequences" else ([*ids[-3:-1], 0], 0)
    outputs = checked.step(one_hot([best] * 3), [0, 1, 2], [best[:-1]] * 3)
    assert outputs == [matched, (best, 0), (best, 0)]


def test_the_last_of_very_many_sequences_counts():
    checked = Checked(vocab=5000)
    stops = checked.add(stop_sequences=[[token] for token in range(10, 4106)])
    assert checked.offer(stops, [4106, 4105, 1]) == ([4106, 4105], STOP)

    # Bad words of one id take none of the room.
    words = [[3, token] for token in range(2048, 0, -1)] + [[token] for token in range(10, 5000)]
    assert checked.offer(checked.add(bad_words_ids=words), [1, 3, 1]) == ([1, 3, 0], 0)
    assert checked.offer(checked.add(bad_words_ids=words), [9, 4999]) == ([9, 0], 0)


@pytest.mark.parametrize("vocab", [1, 127, 128, 129, 4097, 8200, 262_145])
def test_vocabularies_at_the_edges_of_tiles(vocab):
    last = vocab - 1
    checked = Checked(3, vocab)
    checked.add(allowed_token_ids=[last], temperature=1.0, seed=1, stop_token_ids=[last])
    checked.add(logit_bias={last: 1.5}, frequency_penalty=1.0)
    first, second = checked.step(np.zeros((2, 3, vocab)), [0, 1], [[last] * 2] * 2)
    assert (first, second) == (([last], STOP), ([last, last, 0], 0))

    # Padding in the last tile must not win for want of a token.
    checked.add(allowed_token_ids=[last], bad_words_ids=[[last]])
    assert checked.step(np.zeros((1, vocab + 3)), [2]) == [([], NO_TOKEN)]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "vocab, width",
    [(1, 1), (127, 128), (128, 128), (129, 129), (129, 600), (4097, 4104), (8200, 8200)]
    + [pytest.param(262_200, 262_272, marks=pytest.mark.large)],
)
def test_mixed_requests_in_any_vocabulary_and_dtype(vocab, width, dtype):
    checked = Checked(3, vocab, dtype=dtype)
    traffic, emitted = Traffic(checked, seed=vocab + DTYPES.index(dtype), width=width), 0
    for num_drafts in [None, 2] * (1 if vocab > 10_000 else 2 if EMULATED else 5):
        for slot in [slot for slot, code in checked.codes.items() if code]:
            checked.remove(slot)
        while checked.sampler.num_free:
            checked.admit(traffic.request())
        outputs = checked.run(traffic.batch(3, num_drafts, masked=num_drafts is None))
        emitted += sum(len(tokens) for tokens, _ in outputs)
    assert emitted > 0


@pytest.mark.parametrize("gap", [1, 8])
@pytest.mark.parametrize("dtype", DTYPES)
def test_rows_that_lie_a_stride_apart(dtype, gap):
    def view(values, dtype, filler):
        pads = [(0, 0)] * (values.ndim - 1) + [(0, gap)]
        wider = to_tensor(np.pad(values, pads, constant_values=filler), dtype)
        return paddle.as_strided(wider, values.shape, wider.get_strides())

    checked = Checked(3, 256, dtype=dtype)
    slots = [checked.add(temperature=t, seed=1, presence_penalty=2.0) for t in (0.0, 0.5, 1.0)]
    best = np.arange(9).reshape(3, 3) * 30 + 15
    logits, drafts = 4 * one_hot(best, 256), best[:, :2]
    outputs = checked.run(Batch(logits[:, 0], slots), logits=view(logits[:, 0], dtype, 99))
    assert outputs == [([15], 0), ([105], 0), ([195], 0)]
    views = dict(logits=view(logits, dtype, 99), draft_ids=view(drafts, "int64", 0))
    assert checked.run(Batch(logits, slots, drafts), **views) == [(ids, 0) for ids in best.tolist()]


@pytest.mark.parametrize(
    "convert",
    [
        list,
        tuple,
        np.array,
        np.int32,
        lambda slots: to_tensor(slots, "int32"),
        lambda slots: to_tensor(slots, "int64"),
        lambda slots: to_tensor(np.c_[slots], "int64"),
        lambda slots: range(2, -2, -1),
    ],
    ids=["list", "tuple", "array", "array32", "int32", "int64", "column", "range"],
)
def test_slots_of_any_kind(convert):
    checked = Checked()
    for token in range(3):
        checked.add(allowed_token_ids=[token + 4])
    batch = Batch(np.zeros((4, 10)), [2, 1, 0, -1])
    assert checked.run(batch, slots=convert(batch.slots)) == [([6], 0), ([5], 0), ([4], 0), NOTHING]


def test_a_step_leaves_its_inputs_and_the_results_of_the_last_as_they_are():
    checked = Checked()
    slot = checked.add([1], repetition_penalty=2.0, logit_bias={2: 1.0}, bad_words_ids=[[3]])
    batch = Batch(one_hot([[1, 2]]), [slot], [[1]], np.ones((1, 2, 10), bool))
    tensors = batch.tensors()
    first, _ = (
        checked.sampler.step(**tensors),
        checked.sampler.step(to_tensor([one_hot(5)]), [slot]),
    )
    assert first.token_ids.tolist() == [[1, 2]] and first[4:] == (None,) * 8
    for name, array in batch.arrays().items():
        np.testing.assert_array_equal(to_numpy(tensors[name]), array)


def test_every_combination_of_edits_on_one_token():
    choices = [
        [{}, dict(logit_bias={5: -3.0})],
        [{}, dict(allowed_token_ids=[4, 5, 5]), dict(allowed_token_ids=[4, 6])],
        [{}, dict(bad_words_ids=[[5]])],
        [{}, dict(stop_token_ids=[5])],
        [{}, dict(prompt_ids=[5]), dict(output_ids=[5, 4])],
    ]
    combinations = list(itertools.product(*choices))
    checked = Checked(len(combinations), vocab=8)
    for parts in combinations:
        options = {"output_ids": [4, 4], **{k: v for part in parts for k, v in part.items()}}
        penalties = dict(repetition_penalty=2.0, frequency_penalty=0.25, presence_penalty=0.5)
        checked.add(**options, **penalties, min_tokens=3)

    # The first step holds a stop id back. With the bias, the logit changes its sign in the second.
    for logit in 12, 2, 12, 12:
        row = np.where(np.arange(8) == 5, logit, 0.0)
        running = [slot for slot, code in checked.codes.items() if not code]
        requests = [checked.requests[slot] for slot in running]
        expected = log(softmax(np.array([r.scores(row, True, r.output_ids) for r in requests])))
        batch = Batch([row] * len(running), running)
        reports = dict(num_logprobs=8, logprobs_mode="processed")
        result = as_arrays(checked.sampler.step(**batch.tensors(), **reports))
        checked.compare(batch, *result[:4])
        np.testing.assert_array_equal(result.top_ids[:, 0], np.argsort(-expected, kind="stable"))
        np.testing.assert_allclose(result.top_logprobs[:, 0], -np.sort(-expected), atol=1e-5)
    assert set(checked.codes.values()) == {0, STOP}


@pytest.mark.parametrize("temperature", [0.0, 1.0])
@pytest.mark.parametrize("dtype", DTYPES)
def test_no_edit_revives_a_logit_of_nan_or_minus_infinity(dtype, temperature):
    checked = Checked(vocab=5, dtype=dtype)
    options = dict(logit_bias={0: 99.0, 1: 99.0}, presence_penalty=-99.0, output_ids=[1, 2, 3])
    slot = checked.add([0], **options, repetition_penalty=0.5, temperature=temperature, seed=1)
    assert checked.decode(slot, [nan, -inf, nan, -inf, -64], 2) == [4, 4]
    assert checked.step([[nan, -inf, nan, -inf, nan]], [slot]) == [([], NO_TOKEN)]


@pytest.mark.parametrize("temperature", [0.0, 1.0])
@pytest.mark.parametrize(
    "options, mask, emitted",
    [
        (dict(allowed_token_ids=[1], bad_words_ids=[[1]]), [1, 1, 1], []),
        (dict(allowed_token_ids=[1], bad_words_ids=[[1, 1, 1]]), [1, 1, 1], [1, 1]),
        (dict(allowed_token_ids=[1], stop_token_ids=[1], min_tokens=1), [1, 1, 1], []),
        (dict(allowed_token_ids=[1]), [1, 0, 1], []),
        (dict(logit_bias={0: -inf, 2: -inf}, bad_words_ids=[[1, 1]]), [1, 1, 1], [1]),
        ({}, [0, 0, 0], []),
    ],
)
def test_a_request_with_no_token_left_ends_after_those_that_it_had(
    options, mask, emitted, temperature
):
    checked = Checked(vocab=3)
    slots = [checked.add(**options, temperature=temperature, seed=1), checked.add()]
    masks = np.array([[mask] * 4, [[0, 1, 0]] * 4], bool)
    outputs = checked.step(np.zeros((2, 4, 3)), slots, [[1, 1, 1]] * 2, masks=masks)
    assert outputs == [(emitted, NO_TOKEN), ([1] * 4, 0)]


def test_a_row_with_no_token_that_is_never_reached_ends_nothing():
    checked, logits = Checked(), [one_hot(1), [nan] * 10]
    slots = [checked.add(), checked.add(stop_token_ids=[1]), checked.add(max_tokens=1)]
    outputs = checked.step([logits] * 3, slots, [[2], [1], [1]])
    assert outputs == [([1], 0), ([1], STOP), ([1], LENGTH)]


@pytest.mark.parametrize(
    "options, length, code",
    [
        (dict(frequency_penalty=2.0**-5), 256, 0),
        (dict(stop_sequences=[[255, 256]]), 256, STOP),
        (dict(stop_sequences=[list(range(20, 201))], max_tokens=201), 200, STOP),
        (dict(bad_words_ids=[list(range(1, 256))]), 255, 0),
        (dict(max_tokens=129), 129, LENGTH),
    ],
)
def test_255_drafts(options, length, code):
    checked = Checked(vocab=257)
    slot = checked.add(**options)
    tokens, finished = checked.offer(slot, list(range(1, 257)))
    assert (len(tokens), finished) == (length, code)
    assert checked.step([one_hot(256, 257) / 1024], [slot]) == [
        ([], code) if code else ([256 * (length < 256)], 0)
    ]


def padded(lists):
    table = np.full((len(lists), max(2, *map(len, lists))), -1)
    for row, ids in zip(table, lists):
        row[: len(ids)] = ids
    return table


def options_of_verify(requests, batch, vocab):
    """All but the seeds. Allowed ids and bad words become part of each row's mask."""

    def each(name):
        return [getattr(request, name) for request in requests]

    masks = batch.masks.copy()
    for index, request in enumerate(requests):
        lists = Request(
            allowed_token_ids=request.allowed_token_ids, bad_words_ids=request.bad_words_ids
        )
        for position, mask in enumerate(batch.rows(masks, index)):
            mask &= lists.allows(vocab, [*request.output_ids, *batch.drafts[index, :position]])
    strengths = (f32(each(f"{kind}_penalty")) for kind in ("repetition", "frequency", "presence"))
    history = padded([request.prompt_ids + request.output_ids for request in requests])
    bias_ids = padded([list(biases) for biases in each("logit_bias")])
    biases = [
        [biases.get(token, 0) for token in ids] for biases, ids in zip(each("logit_bias"), bias_ids)
    ]
    return dict(
        **{name: f32(each(name)) for name in ("temperature", "top_p", "min_p")},
        top_k=np.array(each("top_k")),
        penalties=pf.Penalties(
            history, list(map(len, each("prompt_ids"))), *strengths, each("min_tokens")
        ),
        logit_bias=(bias_ids, f32(biases)),
        stop_ids=padded(each("stop_token_ids")),
        max_tokens=np.array([r.max_tokens - len(r.output_ids) for r in requests]),
        token_bitmask=pack_bits(masks.reshape(-1, vocab)),
        row_starts=batch.row_starts,
    )


@pytest.mark.parametrize("mode", ["raw", "processed", "filtered"])
@pytest.mark.parametrize(
    "layout, dtype",
    [(layout, "float32") for layout in ("plain", "dense", "packed", "draft_probs")]
    + [("plain", "float16"), ("dense", "bfloat16")],
)
def test_reports_and_draft_probs_are_those_of_verify(layout, dtype, mode):
    size, vocab = 4 if EMULATED else 9, 300
    checked = Checked(size, vocab)
    traffic = Traffic(checked, seed=len(layout + mode), sampled_share=0.8)
    reports = dict(num_logprobs=3, logprobs_mode=mode, max_kept=5, return_entropy=True)
    lengths = set()
    for _ in range(2 if EMULATED else 6):
        while checked.sampler.num_free:
            seed, most = int(traffic.rng.integers(2**63)), traffic.pick(9, 12)
            history = traffic.ids(0, 8)
            checked.admit(
                traffic.request(seed=seed, max_tokens=most, stop_sequences=[], output_ids=history)
            )
        slots = traffic.rng.permutation(size).tolist()
        batch = traffic.batch(size, 0 if layout == "plain" else 2, layout == "packed", True, slots)
        requests = [checked.requests[slot] for slot in slots]
        options, arguments = options_of_verify(requests, batch, vocab), batch.tensors(dtype)
        if layout == "plain":
            arguments = Batch(batch.logits[:, 0], slots, masks=batch.masks[:, 0]).tensors(dtype)
        if layout == "draft_probs":
            options["draft_probs"] = f32(softmax(np.fmax(batch.logits[:, :2], -20) / 2))
            arguments["draft_probs"] = to_tensor(options["draft_probs"])

        result = as_arrays(checked.sampler.step(**arguments, **reports))
        Expected(batch.logits, batch.drafts, **options, **reports).assert_possible(result)
        seeds = dict(seed=[r.seed for r in requests], offset=[len(r.output_ids) for r in requests])
        verified = verify(batch.logits, batch.drafts, **options, **reports, **seeds)
        for name, expected in verified._asdict().items():
            np.testing.assert_array_equal(getattr(result, name), expected, name)

        # The model cannot tell which drafts `draft_probs` accepts, so it takes the tokens as given.
        for row, (slot, request) in enumerate(zip(slots, requests)):
            tokens = result.token_ids[row, : result.lengths[row]].tolist()
            request.output_ids = request.output_ids + tokens
            ending = request.ending(checked.max_length) if tokens else 0
            assert result.finished[row] == (ending if result.valid[row] else NO_TOKEN)
            if result.finished[row]:
                checked.remove(slot)
        lengths |= set(result.lengths.tolist())
    assert max(lengths) > (layout != "plain")


def test_reports_are_padded_after_a_stop_sequence_and_in_idle_rows():
    sampler = pf.Sampler(2, 3, 16)
    slot = sampler.add([], temperature=0.0, stop_sequences=[[0, 2]])
    logits = to_tensor([[[2, 1, 0], [0, 0, 3], [1, 0, 0]]] * 4)
    reports = dict(num_logprobs=1, max_kept=1, return_entropy=True)
    result = sampler.step(logits, [-1, slot, slot, 1], to_tensor([[0, 2]] * 4, "int64"), **reports)
    logprobs = [-0.4076, -0.0949]
    for name, padding, emitted in [
        ("token_ids", -1, [0, 2]),
        ("logprobs", nan, logprobs),
        ("ranks", 0, [1, 1]),
        ("top_ids", -1, [0, 2]),
        ("top_logprobs", nan, logprobs),
        ("kept_ids", -1, [0, 2]),
        ("kept_counts", 0, [1, 1]),
        ("kept_log_mass", nan, logprobs),
        ("entropy", nan, [0.8324, 0.3666]),
    ]:
        expected = np.full((4, 3), padding, float)
        expected[1, :2] = emitted
        got = to_numpy(getattr(result, name)).reshape(4, 3)
        np.testing.assert_allclose(got, expected, atol=1e-4, err_msg=name)


@pytest.mark.parametrize(
    "asked, fields",
    [
        (dict(num_logprobs=0), ["logprobs", "ranks", "top_ids", "top_logprobs"]),
        (dict(max_kept=2), ["kept_ids", "kept_counts", "kept_log_mass"]),
        (dict(return_entropy=True), ["entropy"]),
    ],
)
def test_each_report_comes_alone(asked, fields):
    sampler = pf.Sampler(1, 4, 16)
    result = as_arrays(sampler.step(to_tensor([FALLING]), [sampler.add([], seed=1)], **asked))
    expected = verify([[FALLING]], np.zeros((1, 0)), seed=[1], **asked)
    assert [name for name in result._fields[4:] if getattr(result, name) is not None] == fields
    for name in ["token_ids", *fields]:
        np.testing.assert_array_equal(getattr(result, name), getattr(expected, name), name)
