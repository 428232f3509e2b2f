"""What `Sampler` means: a float64 loop over each request alone, which keeps its whole history."""

from dataclasses import dataclass, field

import numpy as np
import paddle
from sampling_inputs import MIXES, pack_bits

import paddle_fused as pf
from paddle_fused.testing import to_numpy, to_tensor
from paddle_fused.testing.sampling import sampling_probs

GOES_ON, STOP, LENGTH, NO_TOKEN = range(4)


def ends_with(text, ids):
    return len(ids) <= len(text) and text[len(text) - len(ids) :] == list(ids)


@dataclass
class Request:
    """The arguments of `Sampler.add`, but greedy by default. One that samples needs a seed."""

    prompt_ids: list = field(default_factory=list)
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int = None
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    logit_bias: dict = field(default_factory=dict)
    allowed_token_ids: list = None
    bad_words_ids: list = ()
    min_tokens: int = 0
    max_tokens: int = None
    stop_token_ids: list = ()
    stop_sequences: list = ()
    output_ids: list = field(default_factory=list)

    def allows(self, vocab, text):
        """Which tokens the lists let follow the output `text`."""
        allowed = np.full(vocab, self.allowed_token_ids is None)
        allowed[list(self.allowed_token_ids or ())] = True
        allowed[[word[-1] for word in self.bad_words_ids if ends_with(text, word[:-1])]] = False
        if len(text) < self.min_tokens:
            allowed[list(self.stop_token_ids)] = False
        return allowed

    def scores(self, logits, mask, text):
        scores = np.array(logits, np.float64)
        for token, bias in self.logit_bias.items():
            scores[token] += bias
        generated, counts = np.unique(np.array(text, np.int64), return_counts=True)
        seen = np.r_[np.array(self.prompt_ids, np.int64), generated]
        scores[seen] *= self.repetition_penalty ** np.where(scores[seen] < 0, 1.0, -1.0)
        scores[generated] -= counts * self.frequency_penalty + self.presence_penalty
        scores[~(mask & self.allows(len(scores), text)) | np.isnan(scores)] = -np.inf
        return scores

    def draw(self, logits, mask, text):
        """The token after the output `text`, or None if none is left."""
        scores = self.scores(logits, mask, text)
        if scores.max() == -np.inf:
            return None
        if self.temperature == 0:
            return int(scores.argmax())
        filters = {name: getattr(self, name) for name in ("temperature", "top_k", "top_p", "min_p")}
        seed = to_tensor([self.seed], "int64")
        drawn = pf.sample(to_tensor([scores]), seed=seed, offset=len(text), **filters)
        (token,) = drawn.token_ids.tolist()
        assert sampling_probs([scores], **filters)[0, token] > 0
        return token

    def ending(self, max_length):
        text = self.output_ids
        stops = [*self.stop_sequences, *([token] for token in self.stop_token_ids)]
        if len(text) > self.min_tokens and any(ends_with(text, stop) for stop in stops):
            return STOP
        is_full = len(text) == self.max_tokens or len(self.prompt_ids) + len(text) == max_length
        return LENGTH if is_full else GOES_ON

    def advance(self, rows, masks, drafts, max_length):
        """Appends a step's tokens. Returns them, and the code that it then has."""
        tokens = []
        for logits, mask, draft in zip(rows, masks, [*drafts, -1]):
            token = self.draw(logits, mask, self.output_ids)
            if token is None:
                return tokens, NO_TOKEN
            tokens.append(token)
            self.output_ids = [*self.output_ids, token]
            if (code := self.ending(max_length)) or token != draft:
                return tokens, code
        return tokens, GOES_ON


@dataclass
class Batch:
    """The arguments of a step in NumPy. `masks` is boolean, with a row for each of `logits`."""

    logits: np.ndarray
    slots: list
    drafts: np.ndarray = None
    masks: np.ndarray = None
    row_starts: np.ndarray = None

    def rows(self, values, index):
        if self.row_starts is not None:
            return values[self.row_starts[index] : self.row_starts[index + 1]]
        return values[index : index + 1] if self.drafts is None else values[index]

    def arrays(self, dtype="float32"):
        """By the names of `Sampler.step`. The logits must be exact in `dtype`."""
        logits = np.ascontiguousarray(self.logits, np.float32)
        if dtype == "bfloat16":  # Paddle reads uint16 as bfloat16
            logits = logits.view(np.uint16)[..., 1::2].copy()
        else:
            logits = logits.astype(dtype, copy=False)
        arrays = {"logits": logits, "slots": np.array(self.slots, np.int64)}
        if self.drafts is not None:
            arrays["draft_ids"] = np.array(self.drafts, np.int64)
        if self.masks is not None:
            words = pack_bits(self.masks.reshape(-1, self.masks.shape[-1]))
            arrays["token_bitmask"] = words.reshape(*self.masks.shape[:-1], words.shape[1])
        if self.row_starts is not None:
            arrays["row_starts"] = np.array(self.row_starts, np.int32)
        return arrays

    def tensors(self, dtype="float32"):
        return {name: paddle.to_tensor(array) for name, array in self.arrays(dtype).items()}


def as_arrays(result):
    return result._make(None if part is None else to_numpy(part) for part in result)


class Checked:
    """A `Sampler` whose every call is compared with the model."""

    def __init__(self, max_requests=4, vocab=10, max_length=2**20, dtype="float32"):
        self.sampler = pf.Sampler(max_requests, vocab, max_length)
        self.max_requests, self.vocab, self.max_length = max_requests, vocab, max_length
        self.dtype = dtype
        self.requests, self.codes = {}, {}

    def admit(self, request):
        slot = self.sampler.add(**vars(request))
        assert slot == min(set(range(self.max_requests)) - set(self.requests))
        self.requests[slot], self.codes[slot] = request, GOES_ON
        assert self.sampler.num_free == self.max_requests - len(self.requests)
        return slot

    def add(self, prompt_ids=(), **options):
        return self.admit(Request(prompt_ids, **options))

    def remove(self, slot):
        """Returns the request, which `admit` resumes."""
        self.sampler.remove(slot)
        del self.codes[slot]
        return self.requests.pop(slot)

    def rows_and_masks(self, batch, index):
        rows = batch.rows(np.asarray(batch.logits), index)[:, : self.vocab]
        if batch.masks is None:
            return rows, [True] * len(rows)
        return rows, batch.rows(batch.masks, index)[:, : self.vocab]

    def compare(self, batch, token_ids, lengths, valid, finished):
        """Steps the model. Returns each row's tokens and code."""
        width = 1 if batch.drafts is None else np.shape(batch.drafts)[1] + 1
        assert token_ids.shape == (len(batch.slots), width) and valid.dtype == bool
        assert lengths.shape == valid.shape == finished.shape == (len(batch.slots),)
        assert token_ids.dtype == lengths.dtype == finished.dtype == np.int64
        outputs = []
        for index, slot in enumerate(batch.slots):
            request = None if slot in batch.slots[:index] else self.requests.get(slot)
            tokens, code, is_valid = [], self.codes[slot] if request else GOES_ON, True
            if request and not code:
                drafts = [] if batch.drafts is None else batch.drafts[index]
                rows, masks = self.rows_and_masks(batch, index)
                tokens, code = request.advance(rows, masks, drafts, self.max_length)
                self.codes[slot], is_valid = code, code != NO_TOKEN
            got = token_ids[index].tolist(), lengths[index], valid[index], finished[index]
            expected = tokens + [-1] * (width - len(tokens)), len(tokens), is_valid, code
            assert got == expected, f"row {index}: {got}, not {expected}, for {request!r:.900}"
            outputs.append((tokens, code))
        return outputs

    def run(self, batch, **replaced):
        result = self.sampler.step(**{**batch.tensors(self.dtype), **replaced})
        return self.compare(batch, *as_arrays(result)[:4])

    def step(self, logits, slots, drafts=None, **others):
        return self.run(Batch(logits, slots, drafts, **others))

    def decode(self, slot, row, steps):
        """The tokens of so many steps on the same logits."""
        return [token for _ in range(steps) for token in self.step([row], [slot])[0][0]]

    def offer(self, slot, tokens):
        """One step in which `tokens` are the best and are drafted. Where one is banned, 0 wins."""
        return self.step([one_hot(tokens, self.vocab)], [slot], [tokens[:-1]])[0]


def one_hot(best, vocab=10):
    return 9.0 * (np.array(best)[..., None] == np.arange(vocab))


class Traffic:
    """Random requests and batches. All values are dyadic, so float32 keeps their order and ties.

    A few tokens are far likelier than the rest, so that sequences match and counts grow.
    """

    def __init__(self, checked, seed, width=None, sampled_share=0.5):
        self.checked, self.rng, self.sampled_share = (
            checked,
            np.random.default_rng(seed),
            sampled_share,
        )
        rng, vocab = self.rng, checked.vocab
        self.common = np.r_[0, vocab - 1, rng.integers(0, vocab, 4)]
        self.table = np.full((61, width or vocab), 30, np.float32)  # the padding would win
        for row in self.table:
            row[:vocab] = rng.integers(-96, 8, vocab) / 8
            row[rng.integers(0, vocab, 2)] = np.nan, -np.inf
            row[self.common] = rng.integers(-4, 40, len(self.common)) / 4
        self.grammar = rng.integers(0, 8, (61, vocab), np.uint8) > 0
        self.grammar[0] = False

    def ids(self, least, most):
        rng, count = self.rng, self.rng.integers(least, most + 1)
        rare = rng.integers(0, self.checked.vocab, count)
        return np.where(rng.random(count) < 0.8, rng.choice(self.common, count), rare).tolist()

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def request(self, **fixed):
        rng, pick, ids = self.rng, self.pick, self.ids
        min_tokens = pick(1, 3, 9)
        options = dict(
            repetition_penalty=pick(0.5, 2.0, 4.0),
            frequency_penalty=pick(-0.25, 0.125, 0.5),
            presence_penalty=pick(-1.0, 0.75, 2.0),
            logit_bias={token: pick(-np.inf, -2.5, 0.0, 1.25, 6.0) for token in ids(1, 5)},
            allowed_token_ids=ids(1, 12),
            bad_words_ids=[ids(1, 4) for _ in range(pick(1, 3, 40))],
            min_tokens=min_tokens,
            max_tokens=min_tokens + pick(0, 1, 7, 30),
            stop_token_ids=ids(1, 2),
            stop_sequences=[ids(pick(1, 2, 3), 4) for _ in range(pick(1, 3, 40))],
        )
        share = pick(0.1, 0.4, 0.8)
        options = {name: value for name, value in options.items() if rng.random() < share}
        if rng.random() < self.sampled_share:
            options.update(zip(("temperature", "top_k", "top_p", "min_p"), pick(*MIXES)))
            options["seed"] = pick(0, 7, -(2**63), int(rng.integers(2**63)))
        return Request(**{"prompt_ids": ids(0, 12), **options, **fixed})

    def slots(self, size):
        """As many requests as fit, or a few less, shuffled among slots that must emit nothing."""
        taken = self.rng.permutation(list(self.checked.requests)).tolist()
        slots = [slot for slot in taken if self.rng.random() < 0.95][:size]
        last = self.checked.max_requests - 1
        while len(slots) < size:
            slots.append(self.pick(-1, -1, -2, last, last + 1, 2**32, *slots[:1]))
        return self.rng.permutation(slots).tolist()

    def batch(self, size, num_drafts=None, packed=False, masked=False, slots=None):
        rng, positions = self.rng, 1 + (num_drafts or 0)
        shape, starts = [size] if num_drafts is None else [size, positions], None
        if packed:
            counts = np.where(rng.random(size) < 0.6, positions, rng.integers(0, positions, size))
            starts = np.cumsum([0, *counts])
            shape = [size * positions]  # the last rows are spare
        logits = self.table[rng.integers(0, 61, shape)]
        batch = Batch(logits, slots or self.slots(size), row_starts=starts)
        if masked:
            batch.masks = self.grammar[rng.integers(0, 61, shape)]
        if num_drafts is not None:
            batch.drafts = rng.choice(self.common, (size, num_drafts))
            for index in range(size):
                self.draft(batch, index)
        return batch

    def draft(self, batch, index):
        """Makes the first drafts right, and the next one wrong, missing or no token at all."""
        request, drafts = self.checked.requests.get(batch.slots[index]), batch.drafts[index]
        rows, masks = self.checked.rows_and_masks(batch, index)
        for position, (row, mask) in enumerate(zip(rows[: len(drafts)], masks) if request else []):
            token = request.draw(row, mask, [*request.output_ids, *drafts[:position].tolist()])
            if token is None or self.rng.random() < 0.3:
                wrong = -1, -5, self.checked.vocab, 2**32 + (token or 0), *self.common[:3]
                drafts[position] = self.pick(*wrong)
                return
            drafts[position] = token

    def turn_over(self, waiting, preempted_share=0.04):
        """Removes and admits requests. `waiting` holds the preempted. Returns how many resume."""
        checked, rng, resumed = self.checked, self.rng, 0
        for slot, code in list(checked.codes.items()):
            if rng.random() < (0.6 if code else preempted_share):
                request = checked.remove(slot)
                waiting += [] if code else [request]
        while checked.sampler.num_free and rng.random() < 0.6:
            resumes = bool(waiting) and rng.random() < 0.5
            checked.admit(waiting.pop(0) if resumes else self.request())
            resumed += resumes
        return resumed
