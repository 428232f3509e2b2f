"""`verify`: where an output ends, what each position sees, and what it reports."""

import numpy as np
import paddle
import pytest
from backend import EMULATED, TYPE_ERRORS
from inputs import each_dtype
from sampling_inputs import MIXES, filters, log, make_rows, pack_bits, random_edits, softmax

import paddle_fused as pf
from paddle_fused import Penalties
from paddle_fused.testing import OpChecks, to_numpy, to_tensor
from paddle_fused.testing._calls import map_arrays, on_device
from paddle_fused.testing._sampling_calls import sample, verify
from paddle_fused.testing._speculative_asserts import Expected

inf, nan = np.inf, np.nan


def one_hot(best, vocab=5):
    return 9.0 * np.eye(vocab)[np.array(best, int)]


def outputs(result):
    """Each request's tokens, once the padding has been checked."""
    rows = list(zip(result.token_ids.tolist(), result.lengths.tolist()))
    assert all(set(ids[length:]) <= {-1} and -1 not in ids[:length] for ids, length in rows)
    return [ids[:length] for ids, length in rows]


@pytest.fixture(params=["scalar", "tensor", "draft_probs"])
def greedy(request):
    """Gives the outputs of greedy requests, by each of three sets of kernels."""

    def run(logits, drafts, **options):
        options["temperature"] = 0.0 if request.param == "scalar" else np.zeros(len(drafts))
        if request.param == "draft_probs":
            options["draft_probs"] = np.full([*np.shape(drafts), np.shape(logits)[-1]], 0.2)
        return outputs(verify(logits, drafts, **options))

    return run


@pytest.mark.parametrize(
    "drafts, expected",
    [([1, 2, 3], [1, 2, 3, 4]), ([1, 2, 0], [1, 2, 3]), ([0, 2, 3], [1]), ([-1, -1, -1], [1])],
)
@pytest.mark.parametrize("vocab", [5, 8])
def test_the_output_is_the_accepted_drafts_and_one_more_token(greedy, drafts, expected, vocab):
    assert greedy([one_hot([1, 2, 3, 4], vocab)], [drafts]) == [expected]


@pytest.mark.parametrize("bad", [-1, -7, 5, 2**32 + 2, 2**63 - 1, -(2**63)])
def test_padding_and_ids_outside_the_vocabulary_are_refused(greedy, bad):
    logits = one_hot([1, 2, 3, 4])
    assert greedy([logits], [[1, bad, 3]]) == [[1, 2]]
    logits[2:] = nan
    assert greedy([logits], [[1, bad, 3]]) == [[1, 2]]
    assert verify([logits], [[1, bad, 3]]).valid.tolist() == [True]


def test_a_draft_past_vocab_size_is_refused(greedy):
    assert greedy([[[0, 1, 9], [1, 0, 0]]], [[2]], vocab_size=2) == [[1]]


@pytest.mark.parametrize(
    "drafts, options, expected",
    [
        ([1, 2, 3], dict(stop_ids=[2]), [1, 2]),
        ([1, 2, 3], dict(stop_ids=[2], max_tokens=3), [1, 2]),
        ([1, 2, 3], dict(stop_ids=[[-1] * 70 + [3, 4]]), [1, 2, 3]),
        ([1, 2, 3], dict(stop_ids=[2**32 + 1]), [1, 2, 3, 4]),
        ([1, 2, 3], dict(max_tokens=1), [1]),
        ([1, 2, 3], dict(max_tokens=0), []),
        ([1, 2, 3], dict(max_tokens=[-5]), []),
        ([1, 2, 3], dict(max_tokens=[[2**32]]), [1, 2, 3, 4]),
        ([1, 0, 3], dict(stop_ids=[0]), [1, 2]),
    ],
)
def test_stop_ids_and_the_budget(greedy, drafts, options, expected):
    assert greedy([one_hot([1, 2, 3, 4])], [drafts], **options) == [expected]


def test_penalties_see_the_earlier_drafts_once(greedy):
    rows, seen = [[[3.5, 1, 0]] * 4], Penalties([[0]], 0, frequency=1.0)
    assert greedy(rows, [[0, 0, 0]], penalties=seen) == [[0, 0, 1]]
    assert greedy(rows, [[0, 0, 0]], penalties=seen, penalize_drafts=False) == [[0] * 4]
    empty = Penalties(np.zeros((1, 0), np.int64), 0, repetition=4.0)
    assert greedy(rows, [[0, 1, 0]], penalties=empty) == [[0, 1, 0, 0]]


@pytest.mark.parametrize("penalize_drafts", [True, False])
@pytest.mark.parametrize("steps", [None, [0]])
def test_drafts_count_towards_the_minimum_length(greedy, steps, penalize_drafts):
    held = Penalties([[-1]], 0, min_new_tokens=2, eos_ids=[2], steps=steps)
    options = dict(penalties=held, penalize_drafts=penalize_drafts)
    assert greedy([[[1, 0, 2]] * 4], [[0, 0, 0]], **options) == [[0, 0, 2]]


def test_a_negative_step_turns_penalties_off_at_every_position(greedy):
    off = Penalties([[0]], 0, frequency=9.0, min_new_tokens=9, eos_ids=[0], steps=[-1])
    assert greedy([[[1, 0, 0]] * 4], [[0, 0, 0]], penalties=off) == [[0] * 4]


@pytest.mark.parametrize(
    "seen", [Penalties([[0]], 1, 4.0), Penalties([[-1]], 1, 4.0, prompt_ids=[[0]])]
)
def test_the_prompt_can_be_hidden_from_the_penalties(greedy, seen):
    rows = [[[3, 2, 0]] * 2]
    assert greedy(rows, [[0]], penalties=seen) == [[1]]
    assert greedy(rows, [[0]], penalties=seen, penalize_prompt=False) == [[0, 1]]


def test_options_go_by_request(greedy):
    arguments = one_hot([1, 2, 3, 4, 0, 1]), [[1, 2], [-1, -1], [0, -1]]
    starts = [0, 3, 4, 6]
    assert greedy(*arguments, row_starts=starts) == [[1, 2, 3], [4], [0, 1]]
    banned = [[-1], [-1], [0]]
    assert greedy(*arguments, row_starts=starts, banned_ids=banned) == [[1, 2, 3], [4], [1]]


@pytest.mark.parametrize("shape", [(3, 1), (1, 3, 1)])
def test_masks_go_by_row(greedy, shape):
    words = np.reshape(np.int32([2, 4, 8]), shape)
    assert greedy(np.zeros((1, 3, 4)), [[1, 2]], token_bitmask=words) == [[1, 2, 3]]
    assert greedy(np.zeros((1, 3, 4)), [[1, -1]], token_bitmask=words) == [[1, 2]]


def test_drafts_end_where_the_rows_do_and_spare_rows_are_ignored(greedy):
    logits, stale = one_hot([0, 1, 2, 3, 3, 3, 3, 4]), [[1, 2], [2, 3], [2, 3], [3, 3]]
    assert greedy(logits, stale, row_starts=[1, 2, 2, 3, 7]) == [[1], [], [2], [3, 3, 3]]


def test_idle_requests_are_valid_and_padded(greedy):
    assert greedy(np.zeros((0, 4)), [[1], [2]], row_starts=[0, 0, 0]) == [[], []]
    result = verify(np.zeros((0, 4)), [[1]], row_starts=[0, 0], num_logprobs=1)
    assert result.valid.tolist() == [True] and result.ranks.tolist() == [[0, 0]]
    assert result.top_ids.tolist() == [[[-1], [-1]]]
    assert np.isnan(result.logprobs).all() and np.isnan(result.top_logprobs).all()


@pytest.mark.parametrize(
    "starts, expected",
    [
        ([0, 2, 99, 4], [[0, 1], [2, 3], []]),
        ([-1, 1, 2, 2**62], [[], [1], [2, 3]]),
        ([0, 2, -(2**63), 4], [[0, 1], [], []]),
        ([0, 2, 1, 4], [[0, 1], [], []]),
    ],
    ids=["past_the_end", "negative", "most_negative", "overlapping"],
)
def test_bad_row_starts_lose_only_their_own_requests(greedy, starts, expected):
    assert greedy(one_hot([0, 1, 2, 3]), [[0], [2], [2]], row_starts=starts) == expected


@pytest.mark.parametrize("with_probs", [False, True])
def test_a_row_with_no_token_ends_the_output_and_accepts_no_draft_of_0(with_probs):
    logits = np.where(one_hot([[1, 0, 2]] * 2) > 0, 0, -inf)
    logits[0, 1] = nan
    probs = np.full((2, 2, 5), 0.2) if with_probs else None
    result = verify(logits, [[1, 0]] * 2, draft_probs=probs)
    assert outputs(result) == [[1], [1, 0, 2]] and result.valid.tolist() == [False, True]


@pytest.mark.parametrize("count", [0, 16, 31, 32, 64, 255])
def test_any_number_of_drafts_up_to_the_limit(greedy, count):
    best = np.arange(count + 1) % 5
    drafts = np.tile(best[:-1], (2, 1))
    drafts[1, -1:] = -1
    assert greedy([one_hot(best)] * 2, drafts) == [best.tolist(), best[: max(count, 1)].tolist()]


def test_logprobs_are_those_of_the_inputs_which_stay_as_they_are():
    rows = [[[2, 1, 0], [0, 0, 3]]]
    logits, drafts = to_tensor(rows), to_tensor([[0]], "int64")
    result = pf.verify(logits, drafts, temperature=0.5, top_k=1, num_logprobs=0)
    np.testing.assert_allclose(to_numpy(result.logprobs), [[-0.4076, -0.0949]], atol=1e-4)
    assert to_numpy(logits).tolist() == rows and to_numpy(drafts).tolist() == [[0]]


def test_a_redrawn_token_reports_its_logprob_under_p_and_nothing_follows():
    logits, probs = log([[[0.1, 0.6, 0.3]] * 2] * 60), [[[0.6, 0.3, 0.1]]] * 60
    options = dict(draft_probs=probs, seed=1, num_logprobs=0, logprobs_mode="filtered")
    result = verify(logits, [[0]] * 60, **options)
    redrawn = result.logprobs[result.token_ids[:, 0] == 2]
    assert len(redrawn) > 5
    np.testing.assert_allclose(redrawn, [[-1.2040, nan]] * len(redrawn), atol=1e-4)


@pytest.mark.parametrize("with_probs", [False, True])
@pytest.mark.parametrize("stage", ["raw", "processed", "filtered"])
@pytest.mark.parametrize("counts", [None, [3, 1, 0, 2, 3, 3, 3, 0, 3]], ids=["padded", "packed"])
def test_every_option_at_once(counts, stage, with_probs):
    options = {**filters(MIXES), **random_edits(27, 700), "top_p_mode": "truncated"}
    OpChecks().check_verify(
        [9, 3, 700],
        draws=18 if EMULATED else 2000,
        with_draft_probs=with_probs,
        row_counts=counts,
        stop_ids=np.arange(0, 700, 9),
        num_logprobs=3,
        logprobs_mode=stage,
        **options,
    )


@pytest.mark.parametrize("with_probs", [False, True])
def test_rows_whose_tiles_exceed_shared_memory(with_probs):
    logits = make_rows(["peaked", "flat"], 2049 * 128)[None]
    options = dict(top_p=0.9, num_logprobs=2, draft_probs=None)
    if with_probs:
        options["draft_probs"] = softmax(2 * logits[:, :1]).astype(np.float32)
    drafts = logits[:, :1].argmax(axis=2)
    expected = Expected(logits, drafts, **options)
    for seed in range(2):
        expected.assert_possible(verify(logits, drafts, seed=seed, **options))


class Server:
    """Requests to a model whose logits and grammar depend on the last token and on the step."""

    BATCH, VOCAB, PROMPT, LENGTH = 4, 260, 6, 10 if EMULATED else 40

    def __init__(self, seed):
        rng = np.random.default_rng(0)
        self.table = make_rows(["peaked"] * 31, self.VOCAB) + 8 * (np.arange(self.VOCAB) % 40 == 0)
        self.masks = pack_bits(rng.random((31, self.VOCAB)) < 0.9)
        self.prompts = rng.integers(0, self.VOCAB, (self.BATCH, self.PROMPT))
        self.options = {**filters(MIXES[2:6]), **random_edits(self.BATCH, self.VOCAB), "seed": seed}
        del self.options["token_bitmask"]

    def state(self, request, text):
        return ([*self.prompts[request], *text][-1] + len(text)) % 31

    def options_after(self, texts):
        history = np.full((self.BATCH, self.PROMPT + self.LENGTH), 40)  # stale past the lengths
        for row, prompt, text in zip(history, self.prompts, texts):
            row[: self.PROMPT + len(text)] = [*prompt, *text]
        steps = np.array([len(text) for text in texts])
        seen = Penalties(history, self.PROMPT, 1.3, 0.2, 0.1, 7, [0, 80], self.PROMPT + steps)
        return {**self.options, "penalties": seen, "offset": steps}

    def decode(self):
        texts = [[] for _ in range(self.BATCH)]
        for _ in range(self.LENGTH):
            states = [self.state(*pair) for pair in enumerate(texts)]
            options = self.options_after(texts)
            drawn = sample(self.table[states], token_bitmask=self.masks[states], **options)
            texts = [[*text, token] for text, token in zip(texts, drawn.token_ids.tolist())]
        return texts

    def speculate(self, draft):
        """`draft(request, step)` gives up to four ids. Returns the texts, and how many calls."""
        texts, calls = [[] for _ in range(self.BATCH)], 0
        while (budgets := self.LENGTH - np.array([len(text) for text in texts])).any():
            drafts, states, starts = np.full((self.BATCH, 4), 40), [], [0]
            for request, text in enumerate(texts):
                ids = draft(request, len(text))
                drafts[request, : len(ids)] = ids
                rows = range(len(ids) + 1 if budgets[request] else 0)
                states += [self.state(request, text + ids[:row]) for row in rows]
                starts.append(len(states))
            options = dict(row_starts=starts, token_bitmask=self.masks[states], max_tokens=budgets)
            result = verify(self.table[states], drafts, **options, **self.options_after(texts))
            texts, calls = [text + new for text, new in zip(texts, outputs(result))], calls + 1
        return texts, calls


@pytest.mark.parametrize("seed", [7, [11, 12, 13, 14]], ids=["one_seed", "a_seed_each"])
def test_a_seeded_request_gives_the_text_of_plain_decoding_whatever_is_drafted(seed):
    server, rng = Server(seed), np.random.default_rng(1)
    expected = server.decode()

    def right(request, step):
        return expected[request][step : step + 4]

    def mostly_right(request, step):
        return [t if rng.random() < 0.7 else 40 for t in right(request, step)[: rng.integers(5)]]

    assert server.speculate(right) == (expected, server.LENGTH // 5)
    assert server.speculate(mostly_right)[0] == expected
    assert server.speculate(lambda *_: []) == (expected, server.LENGTH)


@pytest.mark.parametrize("with_probs", [False, True])
def test_a_seeded_request_does_not_depend_on_its_batch(with_probs):
    logits = make_rows(["flat"] * 27, 300).reshape(9, 3, 300)
    arguments = dict(draft_ids=logits[:, :2].argmax(axis=2), seed=np.arange(9), **filters(MIXES))
    if with_probs:
        arguments["draft_probs"] = softmax(3 * logits[:, :2])
    together = outputs(verify(logits, **arguments))
    for request in range(9):
        alone = map_arrays(lambda values, request=request: values[[request]], arguments)
        assert outputs(verify(logits[[request]], **alone)) == [together[request]]


def zeros(*shape, dtype="int64"):
    return np.zeros(shape, dtype)


@pytest.mark.parametrize(
    "changes, error, message",
    [
        (dict(logits=zeros(2, 2, 5, dtype="f4")), ValueError, r"must have shape \[2, 3, V\]"),
        (dict(logits=zeros(6, 5, dtype="f4")), ValueError, "or come with row_starts"),
        (dict(logits=zeros(2, 3, 0, dtype="f4")), ValueError, "the vocabulary must hold"),
        (dict(logits=zeros(2, 3, 5)), TYPE_ERRORS, "logits must be float32"),
        (dict(draft_ids=zeros(4)), ValueError, "draft_ids must have 2 axes"),
        (dict(draft_ids=zeros(2, 256)), ValueError, "may have 255 drafts"),
        (dict(draft_ids=zeros(2, 2, dtype="f4")), TYPE_ERRORS, "draft_ids must be int32 or int64"),
        (dict(row_starts=zeros(3)), ValueError, r"logits must have shape \[rows, V\]"),
        (dict(logits=zeros(6, 5, dtype="f4"), row_starts=zeros(2)), ValueError, r"shape \[3\]"),
        (dict(draft_probs=zeros(2, 3, 5, dtype="f4")), ValueError, r"shape \[2, 2, 5\]"),
        (dict(draft_probs=zeros(2, 2, 5), temperature=0), TYPE_ERRORS, "draft_probs must be float"),
        (dict(token_bitmask=zeros(2, 1, dtype="i4")), ValueError, "N >= 6"),
        (dict(token_bitmask=zeros(3, 2, 1, dtype="i4")), ValueError, "token_bitmask must have"),
        (dict(top_p=zeros(1, dtype="f4")), ValueError, "N >= 2"),
        (dict(stop_ids=zeros(1, 4)), ValueError, "stop_ids must have shape"),
        (dict(max_tokens=-1), ValueError, "max_tokens must not be negative"),
    ],
)
def test_bad_arguments(changes, error, message):
    arguments = dict(logits=zeros(2, 3, 5, dtype="f4"), draft_ids=zeros(2, 2)) | changes
    with pytest.raises(error, match=f"^verify: .*{message}"):
        pf.verify(**on_device(arguments))


def test_the_defaults_are_those_of_sample():
    logits, drafts = (
        to_tensor(make_rows(["peaked"] * 9, 99)[:, None]),
        to_tensor(zeros(9, 0), "int64"),
    )
    results = []
    for options in ({}, pf.sample.__kwdefaults__):
        paddle.seed(3)
        results.append(to_numpy(pf.verify(logits, drafts, **options).token_ids).tolist())
    assert results[0] == results[1]


@pytest.mark.parametrize("packed", [False, True])
@each_dtype
def test_a_large_greedy_batch_which_goes_position_by_position(place, packed, dtype):
    rng = np.random.default_rng(0)
    batch, vocab = (240, 163_840) if place == "gpu" else (24, 32_768)
    batch *= 1 if dtype == "float32" else 2  # the route is chosen by bytes
    best = rng.integers(0, 3, (batch, 3)) * (vocab // 2 - 1)
    drafts = np.where(rng.random((batch, 2)) < 0.7, best[:, :2], rng.integers(-2, 1, (batch, 2)))
    counts = np.resize([3, 3, 0, 3, 2, 3, 3, 1], batch) if packed else np.full(batch, 3)
    logits = np.zeros((batch, 3, vocab), np.float32)
    np.put_along_axis(logits, best[..., None], 1, 2)
    options = {"row_starts": np.cumsum([0, *counts])} if packed else {}
    logits = logits[np.arange(3) < counts[:, None]] if packed else logits

    lengths = np.minimum(1 + np.cumprod(drafts == best[:, :2], 1).sum(1), counts)
    result = verify(logits, drafts, dtype, temperature=0.0, **options)
    assert outputs(result) == [ids[:length] for ids, length in zip(best.tolist(), lengths)]
    assert result.valid.all() and set(lengths) >= {1, 2, 3}
