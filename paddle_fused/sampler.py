"""A sampler for continuous batching, which keeps each request's state on the device."""

from __future__ import annotations

import heapq
import math
import numbers
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import paddle
from paddle import Tensor

from ._paddle import keep_untranslated, require_eager_mode, run
from ._vocab_shards import all_gather, is_on_host, is_split, run_sharded
from .sampling import LogprobsMode, _fill_reports

__all__ = ["Sampler", "Stepped"]

Ids = Iterable[int]

_LARGEST_FLOAT = float(np.finfo(np.float32).max)


class Stepped(NamedTuple):
    """The result of `Sampler.step`. Its other fields are those of `Verified`.

    Attributes:
        finished: `[B]` int64: 0 while the request goes on, 1 after a stop, 2 at its length, and 3
            if its masks left no token, in which step `valid` is False.
    """

    token_ids: Tensor
    lengths: Tensor
    valid: Tensor
    finished: Tensor
    logprobs: Tensor | None = None
    ranks: Tensor | None = None
    top_ids: Tensor | None = None
    top_logprobs: Tensor | None = None
    kept_ids: Tensor | None = None
    kept_counts: Tensor | None = None
    kept_log_mass: Tensor | None = None
    entropy: Tensor | None = None


def _listed(name: str, values: Any, wanted: str = "token ids") -> list[Any]:
    """The op checks each id."""
    if isinstance(values, (np.ndarray, Tensor)):
        values = values.tolist()
    if isinstance(values, (str, bytes)) or not isinstance(values, Iterable):
        raise TypeError(f"Sampler.add: {name} must hold {wanted}, got {values!r:.60}")
    return list(values)


def _ids(name: str, values: Any) -> list[Any]:
    return [] if values is None else _listed(name, values)


def _joined(name: str, values: Any) -> tuple[list[Any], list[int]]:
    """The ids of some sequences, and their lengths."""
    wanted = "lists of token ids"
    given = [] if values is None else _listed(name, values, wanted)
    sequences = [_listed(name, each, wanted) for each in given]
    if not all(sequences):
        raise ValueError(f"Sampler.add: {name} cannot hold an empty list")
    return [token for each in sequences for token in each], list(map(len, sequences))


def _biases(logit_bias: Any) -> tuple[list[Any], list[int]]:
    """The ids, and the bits of their values."""
    given = {} if logit_bias is None else logit_bias
    if not isinstance(given, Mapping):
        raise TypeError(f"Sampler.add: logit_bias must be a dict, got {type(given).__name__}")
    if any(isinstance(x, bool) or not isinstance(x, numbers.Real) for x in given.values()):
        raise TypeError("Sampler.add: logit_bias must map each token id to a number")
    values = [x.item() if isinstance(x, np.generic) else x for x in given.values()]
    if not all(x == -math.inf or abs(x) <= _LARGEST_FLOAT for x in values):
        raise ValueError("Sampler.add: a logit_bias must be finite in float32, or -inf")

    # OpenAI's ids are the keys of a JSON object, and so are text.
    ids = [int(key) if isinstance(key, str) and key.isdecimal() else key for key in given]
    bits = dict(zip(ids, np.array(values, np.float32).view(np.int32).tolist()))
    return list(bits), list(bits.values())


def _shared_seed(group: Any) -> int:
    """From Paddle's generator, on the group's first rank."""
    seed = paddle.base.core.default_cpu_generator().random() >> 1
    if group is None:
        return seed
    place = paddle.CPUPlace() if is_on_host(group) else None
    seeds = paddle.to_tensor([0] * group.nranks, "int64", place)
    all_gather(seeds, paddle.to_tensor([seed], "int64", place), group)
    return seeds.tolist()[0]


class Sampler:
    """Draws the tokens of requests that come and go, by the rules of `sample` and `verify`.

    It keeps their options, token counts, offsets and stops on the current device. Use it from one
    thread and one stream at a time. It has no form for static graphs.

    Args:
        max_requests: the number of slots.
        vocab_size: columns of the logits from here on are padding.
        max_length: the most tokens of a request, prompt and output together.
        group: the ranks over which the vocabulary is sharded. Each must make every call, with the
            same arguments but for `logits`.

    >>> sampler = Sampler(max_requests=4, vocab_size=3, max_length=16)
    >>> slot = sampler.add([1], temperature=0.0, presence_penalty=2.0, stop_token_ids=[2])
    >>> steps = [sampler.step(paddle.to_tensor([[3.0, 2.5, 2.0]]), [slot]) for _ in range(3)]
    >>> [(step.token_ids.item(), step.finished.item()) for step in steps]
    [(0, 0), (1, 0), (2, 1)]
    >>> sampler.remove(slot)
    """

    def __init__(
        self, max_requests: int, vocab_size: int, max_length: int, group: Any = None
    ) -> None:
        require_eager_mode("Sampler", "it has a state")
        self._group = group if is_split("Sampler", group) else None
        sizes = {"max_requests": max_requests, "vocab_size": vocab_size, "max_length": max_length}
        (self._states,) = run(
            "new_requests", {"caller": "Sampler", "beside": paddle.empty([1]), **sizes}
        )
        self._vocab_size, self._max_length = vocab_size, max_length
        self._free = list(range(max_requests))
        self._taken: set[int] = set()

        # An unseeded request gets the next seed, so ranks agree and a graph's replays differ.
        self._next_seed = _shared_seed(self._group)

    @property
    def num_free(self) -> int:
        """How many more requests it can take."""
        return len(self._free)

    @property
    def bytes_per_request(self) -> int:
        """The memory of one slot."""
        return self._states.shape[1]

    def _arguments(self, method: str) -> dict[str, Any]:
        require_eager_mode(method, "it has a state")
        return {"caller": method, "states": self._states, "vocab_size": self._vocab_size}

    def add(
        self,
        prompt_ids: Ids,
        *,
        temperature: float = 1.0,
        top_p: float = 1.0,
        top_k: int = 0,
        min_p: float = 0.0,
        seed: int | None = None,
        child: int = 0,
        repetition_penalty: float = 1.0,
        frequency_penalty: float = 0.0,
        presence_penalty: float = 0.0,
        logit_bias: Mapping[int, float] | None = None,
        allowed_token_ids: Ids | None = None,
        bad_words_ids: Iterable[Ids] | None = None,
        min_tokens: int = 0,
        max_tokens: int | None = None,
        stop_token_ids: Ids | None = None,
        stop_sequences: Iterable[Ids] | None = None,
        output_ids: Ids | None = None,
    ) -> int:
        """Takes the lowest free slot for a request, and returns it. If it raises, nothing changes.

        Args:
            prompt_ids: a list, an array or a tensor, as are all ids. Only `repetition_penalty` sees
                them. They must leave room under `max_length`.
            seed: the request draws what `sample` does for this seed in a tensor, with its number of
                tokens so far as the offset. None or -1 takes a new one, which follows from
                `paddle.seed` at the time when the sampler was built.
            child: which of several answers to one prompt and seed this is. Each draws on its own.
            logit_bias: a dict of what to add to the logits of these tokens.
            allowed_token_ids: the only tokens that may be drawn.
            bad_words_ids: the output never holds one of these lists of ids.
            min_tokens: before the output has this many tokens, no stop ends it and no stop id is
                drawn.
            max_tokens: the longest output. None leaves only `max_length`. A stop wins over it.
            stop_token_ids, stop_sequences: the output ends with the first of these that it holds.
                The model's EOS is not special, so name it here.
            output_ids: what the request emitted before it was removed. It goes on from there.

        The other options are those of `sample` and `Penalties`. Bad words and stop sequences see
        the output, and not the prompt. Together they may hold 4,096 ids, besides bad words of one
        id. The other lists have no limit.

        Raises:
            RuntimeError: if no slot is free.
        """
        if not self._free:
            raise RuntimeError(f"Sampler.add: all {len(self._taken)} slots are taken")
        allowed = _ids("allowed_token_ids", allowed_token_ids)
        if allowed_token_ids is not None and not allowed:
            raise ValueError("Sampler.add: allowed_token_ids cannot be empty")
        is_unseeded = seed is None or (isinstance(seed, (int, np.integer)) and seed == -1)
        arguments = {
            **self._arguments("Sampler.add"),
            "slot": self._free[0],
            "max_length": self._max_length,
            "prompt_ids": _ids("prompt_ids", prompt_ids),
            "temperature": temperature,
            "top_p": top_p,
            "top_k": top_k,
            "min_p": min_p,
            "seed": self._next_seed if is_unseeded else seed,
            "child": child,
            "repetition_penalty": repetition_penalty,
            "frequency_penalty": frequency_penalty,
            "presence_penalty": presence_penalty,
            "allowed_token_ids": allowed,
            "min_tokens": min_tokens,
            "max_tokens": max_tokens,
            "stop_token_ids": _ids("stop_token_ids", stop_token_ids),
            "output_ids": _ids("output_ids", output_ids),
        }
        arguments["logit_bias"], arguments["bias_bits"] = _biases(logit_bias)
        arguments["bad_words_ids"], arguments["word_lengths"] = _joined(
            "bad_words_ids", bad_words_ids
        )
        arguments["stop_sequences"], arguments["stop_lengths"] = _joined(
            "stop_sequences", stop_sequences
        )
        run("add_request", arguments)
        self._next_seed += is_unseeded
        self._taken.add(self._free[0])
        return heapq.heappop(self._free)

    def remove(self, slot: int) -> None:
        """Frees the slot of a request, whether or not it has finished."""
        if not isinstance(slot, (int, np.integer)):
            raise TypeError(f"Sampler.remove: slot must be an integer, got {type(slot).__name__}")
        if slot not in self._taken:
            raise ValueError(f"Sampler.remove: no request has the slot {slot!r}")
        run("remove_request", {**self._arguments("Sampler.remove"), "slot": slot})
        self._taken.remove(slot)
        heapq.heappush(self._free, int(slot))

    def step(
        self,
        logits: Tensor,
        slots: Tensor | Sequence[int],
        draft_ids: Tensor | None = None,
        token_bitmask: Tensor | None = None,
        *,
        row_starts: Tensor | None = None,
        draft_probs: Tensor | None = None,
        num_logprobs: int | None = None,
        logprobs_mode: LogprobsMode = "raw",
        max_kept: int | None = None,
        return_entropy: bool = False,
    ) -> Stepped:
        """Draws each request's next tokens, appends them and finds its stops, without a wait.

        Args:
            logits: `[B, V]`, or with `draft_ids` as for `verify`.
            slots: `[B]`: each request's slot, or -1 for padding. A CUDA graph needs a tensor. A
                slot that is free, finished, out of range or given earlier in the batch has length
                0.

        The other arguments are those of `verify`. `token_ids` is `[B, 1]` without drafts.
        """
        arguments = self._arguments("Sampler.step")
        if type(slots) is not Tensor and isinstance(slots, (tuple, range, deque, np.ndarray)):
            slots = slots.tolist() if isinstance(slots, np.ndarray) else list(slots)
        arguments["logits"], arguments["slots"] = logits, slots
        arguments["draft_ids"], arguments["token_bitmask"] = draft_ids, token_bitmask
        arguments["row_starts"], arguments["draft_probs"] = row_starts, draft_probs
        arguments["num_logprobs"], arguments["logprobs_mode"] = num_logprobs, logprobs_mode
        arguments["max_kept"], arguments["return_entropy"] = max_kept, return_entropy
        if self._group is None:
            outputs = run("step_requests", arguments)
        else:
            outputs = run_sharded("Sampler.step", self._group, "step_requests", arguments)
        return Stepped(*_fill_reports(outputs[1:], 4, arguments))


keep_untranslated(vars(Sampler).values())
