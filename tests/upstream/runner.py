"""A server's buffers, and the requests that come and go in them."""

from dataclasses import dataclass, field, fields
from types import SimpleNamespace

import numpy as np
import paddle

from . import library
from .fastdeploys import RELEASE
from .originals.arrays import column, make, overwrite, read, rounded

SLOTS, VOCAB, REAL_VOCAB, MAX_LEN, NUM_DRAFTS = 6, 200, 190, 96, 3
EOS = [2, 7]


class Grammars:
    """`allowed` maps a row to the only tokens that its grammar allows."""

    def __init__(self):
        self.allowed = {}

    @property
    def logits_processors(self):
        return [None, *self.allowed.values()]

    def apply_token_mask(self, logits, prefill_done_idxs):
        library.count("apply_token_mask")
        if not self.allowed:
            return logits
        assert logits.dtype == paddle.float32
        rows = read(logits)
        for row, tokens in self.allowed.items():
            rows[row : row + 1, ~np.isin(np.arange(rows.shape[1]), tokens)] = -np.inf
        return overwrite(logits, rows)


def config(speculative=(), **model):
    """As much of an `FDConfig` as the samplers read."""
    model = {"logprobs_mode": "raw_logprobs", "think_end_id": -1, "line_break_id": -1, **model}
    return SimpleNamespace(
        model_config=SimpleNamespace(**model),
        speculative_config=SimpleNamespace(**dict(speculative)),
        parallel_config=SimpleNamespace(prefill_one_step_stop=False),
        scheduler_config=None,
        early_stop_config=None,
    )


def plain_sampler(modules, **model):
    sampler = modules.sampler.Sampler(config(**model))
    sampler.guided_decoding = Grammars()
    return sampler


@dataclass
class Request:
    prompt: list
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    repetition_penalties: float = 1.0
    frequency_penalties: float = 0.0
    presence_penalties: float = 0.0
    min_dec_lens: int = 1
    max_dec_len: int = 24
    seed: int = 0
    temp_scaled_logprobs: bool = False
    top_p_normalized_logprobs: bool = False
    bad_words: list = field(default_factory=lambda: [-1])


_PER_SLOT = {
    **{each.name: each.type for each in fields(Request) if each.type is not list},
    "step_idx": int,
    "prompt_lens": int,
    "stop_flags": bool,
}
_DTYPES = {float: "float32", int: "int64", bool: "bool"}


def model(last_tokens, positions):
    """Logits that went through bfloat16, and so have ties, but never for the best token."""
    rows = np.full((len(last_tokens), VOCAB), -np.inf)
    for row, token, position in zip(rows, last_tokens, positions):
        random = np.random.default_rng([token, position])
        row[:REAL_VOCAB] = rounded(2 * random.standard_normal(REAL_VOCAB), "bfloat16")
        row[EOS] += 2.5
        best = np.argsort(row)[-8:]
        row[best] += np.arange(1, 9) / 64
    return make(rows, "float32")


class Runner:
    """Nothing is cleared that upstream leaves: idle slots keep their last request's options."""

    def __init__(self, modules, slots=SLOTS, release=RELEASE):
        self.metadata_class, self.release = modules.meta_data.SamplingMetadata, release
        blank = vars(Request([]))
        self.host = {
            name: np.full((slots, 1), blank.get(name, 0), _DTYPES[kind])
            for name, kind in _PER_SLOT.items()
        }
        self.host["stop_flags"][:] = True
        for name in "token_ids_all", "pre_token_ids", "prompt_ids":
            self.host[name] = np.full((slots, MAX_LEN), -1)
        self.host["bad_words_token_ids"] = np.full((slots, VOCAB), -1)
        self.host["bad_words_token_len"] = np.ones(slots, np.int64)
        self.last = np.zeros(slots, np.int64)

    def __getitem__(self, name):
        return self.host[name][:, 0]

    def admit(self, slot, request, resumed_after=0):
        """A preempted request has its old output in both its prompt and its step count."""
        for name, value in vars(request).items():
            if name in _PER_SLOT:
                self[name][slot] = value
        length, host = len(request.prompt), self.host
        self["prompt_lens"][slot], self["step_idx"][slot] = length, resumed_after
        self["stop_flags"][slot], self.last[slot] = False, request.prompt[-1]
        host["token_ids_all"][slot] = host["pre_token_ids"][slot] = -1
        host["token_ids_all"][slot, :length] = host["prompt_ids"][slot, :length] = request.prompt
        host["bad_words_token_ids"][slot, : len(request.bad_words)] = request.bad_words
        host["bad_words_token_len"][slot] = len(request.bad_words)

    def append(self, slot, token):
        step = self["step_idx"][slot]
        self.host["token_ids_all"][slot, self["prompt_lens"][slot] + step] = token
        self.host["pre_token_ids"][slot, step + 1] = self.last[slot] = token
        self["step_idx"][slot] += 1
        self["stop_flags"][slot] = token in EOS or step + 1 >= self["max_dec_len"][slot]

    def batch_size(self):
        return 1 + max(np.flatnonzero(~self["stop_flags"]), default=0)

    def metadata(self, **changes):
        values = {name: make(array, array.dtype.name) for name, array in self.host.items()}
        busy = ~self.host["stop_flags"]
        shared = {name: values[name] for name in ("step_idx", "max_dec_len", "stop_flags")}
        shared["seq_lens_this_time"] = shared["seq_lens_decoder"] = make(busy, "int32")
        shared["seq_lens_encoder"] = make(0 * busy, "int32")
        shared["bad_tokens_len"] = values["bad_words_token_len"]
        values.update(share_inputs=shared, eos_token_ids=make(np.c_[EOS], "int64"))
        values.update({f"{name}_list": self[name].tolist() for name in ("top_k", "min_p", "top_p")})
        for name in "temp_scaled_logprobs", "top_p_normalized_logprobs":
            values[f"{name}_flag"] = bool((self[name] & busy[:, 0]).any())
        if self.release.joins_history:
            values["prompt_ids"] = values["pre_token_ids"] = None
        else:
            values["token_ids_all"], values["seed"] = None, values["seed"].cpu()
        if not self.release.passes_bad_word_lengths:
            bad, longest = values["bad_words_token_ids"], self.host["bad_words_token_len"].max()
            values["bad_words_token_ids"] = paddle.as_strided(bad, [len(bad), longest], [VOCAB, 1])
            values["bad_words_token_len"] = None
        names = [each.name for each in fields(self.metadata_class)]
        return self.metadata_class(**{**{x: values[x] for x in names if x in values}, **changes})

    def step(self, sampler, **changes):
        """Returns the output, in which idle rows' ids have been overwritten, as by the stop ops."""
        batch = self.batch_size()
        logits = model(self.last[:batch], self["step_idx"][:batch])
        output = sampler(logits, self.metadata(**changes), [])
        tokens = np.where(self["stop_flags"][:batch], EOS[0], column(output.sampled_token_ids))
        overwrite(output.sampled_token_ids, tokens)
        for slot in np.flatnonzero(~self["stop_flags"]):
            self.append(slot, tokens[slot])
        self["seed"][:] += 4
        return output

    def speculative_step(self, sampler, drafts, state=(), changes=(), **named):
        """`drafts` has a list for each slot of the batch. `state` overrides shared buffers."""
        slots, batch = len(self.last), len(drafts)
        md = self.metadata(**dict(changes))
        shared, table = md.share_inputs, np.full((slots, NUM_DRAFTS + 1), 11)
        counts = [0 if self["stop_flags"][i] else 1 + len(own) for i, own in enumerate(drafts)]
        for slot, own in enumerate(drafts):
            table[slot, : 1 + len(own)] = self.last[slot], *own
        owners = np.repeat(np.arange(batch), counts)
        places = np.arange(len(owners)) - np.cumsum([0, *counts])[owners]
        shared.update(
            draft_tokens=make(table, "int64"),
            accept_tokens=make(np.full(table.shape, 13), "int64"),
            accept_num=make(np.full(slots, 13), "int32"),
            seq_lens_this_time=make(counts, "int32"),
            cu_seqlens_q_output=make(np.cumsum([0, *counts]), "int32"),
            batch_id_per_token_output=make([*owners, 10**6], "int32"),
            cu_batch_token_offset=make(np.full(slots + 1, 13), "int32"),
            is_block_step=make(np.zeros(slots), "bool"),
            reasoning_status=make(np.zeros(slots), "int32"),
        )
        for name, values in dict(state).items():
            overwrite(shared[name], values)
        logits = model(table[owners, places], self["step_idx"][owners] + places)
        named.setdefault("real_bsz", np.count_nonzero(counts))
        output = sampler(logits, md, MAX_LEN, shared, len(owners), 4 * (NUM_DRAFTS + 1), **named)
        self.output, self.shared = output, shared
        assert output.sampled_token_ids is shared["accept_tokens"]
        emitted, lengths = read(output.sampled_token_ids), column(output.token_num_per_batch)
        for slot, length in enumerate(lengths):
            for token in emitted[slot, :length]:
                self.append(slot, token)
        self["seed"][:] = column(md.seed)
        return emitted, lengths


def speculative_sampler(modules, strategy, entropy=False, method="MTP", **changes):
    speculative = {
        "method": modules.sampler.SpecMethod[method],
        "verify_strategy": modules.sampler.VerifyStrategy[strategy],
        "max_candidate_len": 5,
        "verify_window": 2,
        "num_speculative_tokens": 3,
        "benchmark_mode": False,
        "enf_gen_phase_tag": False,
        "accept_policy": "normal",
    }
    return modules.sampler.SpeculativeSampler(
        config({**speculative, **changes}, enable_entropy=entropy)
    )


def best_drafts(runner, slot, count):
    """What the model likes best before any penalty."""
    tokens = [runner.last[slot]]
    for position in runner["step_idx"][slot] + np.arange(count):
        tokens.append(read(model(tokens[-1:], [position])).argmax())
    return tokens[1:]


def topk_with_lower_ids_first(x, k, axis):
    """Paddle's `topk` leaves the order of ties open. With ours, every id can be compared."""
    rows = read(x)
    ids = np.argsort(-rows, axis, kind="stable").take(range(k), axis)
    return make(np.take_along_axis(rows, ids, axis), "float32"), make(ids, "int64")
