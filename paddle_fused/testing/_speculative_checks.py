"""The check of `verify`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import paddle
from numpy.typing import ArrayLike, NDArray

from . import _probes, sampling
from ._base import Checks
from ._calls import on_device
from ._compare import assert_equal, on_probe
from ._edit_probes import EditedRows, Options, without_each_edit
from ._frequencies import assert_rates
from ._report_asserts import take_reports
from ._sampling_asserts import nudged, score_error_of
from ._sampling_calls import draw_ids
from ._sampling_checks import RANDOM_DRAWS
from ._seeds import Seeds, calls_to_rule_out_luck, check_seeds
from ._speculative_asserts import Expected
from .sampling import Floats, Integers
from .speculative import Positions, positions
from .tensors import round_to, to_numpy, to_tensor

_FLAT_WIDTH = 1024  # at most, of the rows that probe `draft_probs`


class SpeculativeChecks(Checks):
    def check_verify(
        self,
        shape: Sequence[int],
        *,
        dtype: str = "bfloat16",
        spread: float = 6.0,
        draws: int | None = None,
        with_draft_probs: bool = False,
        draft_probs: ArrayLike | None = None,
        row_counts: Sequence[int] | None = None,
        row_starts: ArrayLike | None = None,
        **options: Any,
    ) -> None:
        """Checks where each output ends, what it reports, and the frequencies of its tokens.

        `shape` is `[B, n + 1, V]`. `draws` and the probes are as in `check_sample`. The drafts are
        drawn from `draft_probs`, or else from the logits with noise, whose distribution the op is
        given `with_draft_probs`. With `row_counts` or `row_starts`, the requests' rows are packed.
        """
        random, (batch, _, vocab) = self._random(), shape
        seeds = Seeds.take(options, self.seed)
        report = take_reports("check_verify", options)

        logits = round_to(spread * random.standard_normal(shape), dtype)
        guesses = logits[:, :-1] + random.standard_normal(logits[:, :-1].shape)
        if draft_probs is not None:
            with np.errstate(divide="ignore"):
                with_draft_probs, guesses = True, np.log(np.asarray(draft_probs, float))
        drafts = (guesses + random.gumbel(size=guesses.shape)).argmax(axis=2)
        counts = row_counts if row_starts is None else np.diff(np.ravel(row_starts))
        if counts is not None:
            options["row_starts"] = np.cumsum([0, *counts])
        weights = np.exp(guesses - guesses.max(axis=2, keepdims=True)) if with_draft_probs else None

        call = self._call(logits, drafts, weights, dtype, {**options, **report})
        num_steps = max(-(-(RANDOM_DRAWS if draws is None else draws) // batch), 1)
        results = [call(seeds.later(index * shape[1])) for index in range(num_steps)]
        for result in results[:3]:
            call.expected.assert_possible(result)
        seeded = seeds.seeded_rows(batch)
        first, again = (to_numpy(result.token_ids)[seeded] for result in (results[0], call(seeds)))
        assert_equal(again, first, "verify under the same seed")
        call.expected.assert_rates(results, seeds.independent_rows(batch))

        self._probe_seeds(shape, dtype, seeds)
        has_drafts = shape[1] > 1
        if with_draft_probs and has_drafts:
            self._probe_draft_probs(batch, min(vocab, _FLAT_WIDTH), dtype)
        for probe, width, filters in _probes.filter_probes(options, batch, vocab, dtype, draws, 3):
            with on_probe(str(_probes.as_scalars(filters))):
                row = probe.row(width, -np.inf, self._random())
                self._probe_filters(row, probe.draws, dtype, filters, has_drafts, with_draft_probs)

        for name, rows, ids, cold in _scripts(shape, dtype, options, self.seed):
            one_hot = ids[..., None] == np.arange(vocab) if with_draft_probs else None
            for given in [cold, {**options, **report}] if report else [cold]:
                with on_probe(name):
                    call = self._call(rows, ids, one_hot, dtype, given)
                    call.expected.assert_possible(call(seeds))

    def _call(
        self, logits: Floats, drafts: Integers, weights: Any, dtype: str, options: Options
    ) -> _Call:
        return _Call(self._ops.verify, logits, drafts, weights, dtype, options)

    def _probe_seeds(self, shape: Sequence[int], dtype: str, seeds: Seeds) -> None:
        flat = to_tensor(np.zeros(shape), dtype)
        drafts = to_tensor(np.zeros((shape[0], shape[1] - 1)), "int64")

        def first_tokens(changed: Seeds) -> Integers:
            result = self._ops.verify(flat, drafts, **on_device(changed._asdict()))
            return to_numpy(result.token_ids)[:, 0]

        check_seeds("verify", first_tokens, seeds, (shape[0], shape[2]))

    def _probe_draft_probs(self, batch: int, width: int, dtype: str) -> None:
        """On flat rows, a draft with q under p is always accepted, and without q hardly ever."""
        weights, drafts = np.ones((batch, 1, width)), np.zeros((batch, 1), np.int64)
        weights[..., 0] = 0.5
        call = self._call(np.zeros((batch, 2, width)), drafts, weights, dtype, {})
        with on_probe("draft_probs"):
            for index in range(calls_to_rule_out_luck(batch, width)):
                call.expected.assert_possible(call(Seeds(self.seed, 2 * index)))

    def _probe_filters(
        self, row: Floats, count: int, dtype: str, filters: Options, has_draft: bool, with_q: bool
    ) -> None:
        """The first token follows the row's distribution, also if the draft was certain."""
        draft, inputs = row.argmax(), list[paddle.Tensor]()

        def first_tokens(x: paddle.Tensor, **tensors: Any) -> tuple[None, paddle.Tensor]:
            if not inputs:  # every call has the same rows
                inputs.append(paddle.to_tensor(x.numpy()[:, None].repeat(1 + has_draft, axis=1)))
                inputs.append(to_tensor(np.full((x.shape[0], int(has_draft)), draft), "int64"))
                if has_draft and with_q:
                    q = to_tensor([[np.arange(x.shape[1]) == draft]], dtype).numpy()
                    inputs.append(paddle.to_tensor(q.repeat(x.shape[0], axis=0)))
            if len(inputs) > 2:
                tensors["draft_probs"] = inputs[2]
            ids = to_numpy(self._ops.verify(*inputs[:2], offset=0, **tensors).token_ids)
            return None, to_tensor(ids[:, 0], "int64")

        ids = draw_ids(first_tokens, row, count=count, dtype=dtype, seed=self.seed, **filters)
        expected = sampling.sampling_probs(row, **nudged(filters, 1))
        assert_rates(ids, expected, "verify", false_alarms=_probes.FALSE_ALARMS)


class _Call:
    """`verify` on `[B, n + 1, V]` logits, which are packed if the options have `row_starts`.

    `weights` are in proportion to the `draft_probs`, or None.
    """

    def __init__(
        self, op: Any, logits: Floats, drafts: Integers, weights: Any, dtype: str, options: Options
    ) -> None:
        logits, tensors = _packed(logits, options), on_device(options)
        if weights is not None:
            q = round_to(weights / weights.sum(axis=2, keepdims=True), dtype)
            options, tensors["draft_probs"] = {**options, "draft_probs": q}, to_tensor(q, dtype)
        error = score_error_of(logits, options)
        self.expected = Expected(logits, drafts, score_error=error, **options)
        self._op, self._tensors = op, tensors
        self._inputs = to_tensor(logits, dtype), on_device(drafts)

    def __call__(self, seeds: Seeds) -> Any:
        return self._op(*self._inputs, **on_device(seeds._asdict()), **self._tensors)


def _packed(logits: Floats, options: Options) -> Floats:
    if "row_starts" not in options:
        return logits
    return logits[np.arange(logits.shape[1]) < np.diff(options["row_starts"])[:, None]]


def _scripts(
    shape: Sequence[int], dtype: str, options: Options, seed: int
) -> Iterator[tuple[str, Floats, Integers, Options]]:
    """The subject, logits, drafts and options of calls whose every token is certain.

    A position allows only its draft, so that the output reaches the position under test. There
    stands a probe of an edit, or a stop id. With neither, `max_tokens` ends the output.
    """
    faults, budgets = list(without_each_edit(options)), options.get("max_tokens")
    if not faults and budgets is None:
        return
    batch, length, vocab = shape
    rows, zeros = (batch * length, vocab), _packed(np.zeros(shape), options)

    def layout(tokens: Integers, given: Options) -> Positions:
        edits = {name: value for name, value in given.items() if name != "max_tokens"}
        return positions(zeros, tokens[:, :-1], **edits)

    def forcing(tokens: Integers) -> Floats:
        return np.where(tokens[..., None] == np.arange(vocab), 0.0, -np.inf)

    # The masks do not depend on the drafts. A draft with no edit of its own shows a penalty best.
    before = layout(np.zeros((batch, length), np.int64), options)
    edited = EditedRows(rows, before.options, seed)
    is_stop = _stop_table(options.get("stop_ids"), batch, vocab)
    chosen = (edited.least_edited(row, ~is_stop[row // length]) for row in range(rows[0]))
    tokens = np.reshape([token or 0 for token in chosen], (batch, length))
    reached = before.present
    if budgets is not None:
        reached = reached & (np.arange(length) < np.resize(budgets, (batch, 1)))
        yield "max_tokens", forcing(tokens), tokens[:, :-1], options

    stops = edited.allowed.reshape(shape) & is_stop[:, None] & reached[..., None]
    if stops.any():
        stopping = np.where(stops.any(axis=2), stops.argmax(axis=2), tokens)
        yield "stop_ids", forcing(stopping), stopping[:, :-1], options

    edited = EditedRows(rows, layout(tokens, options).options, seed)
    for name, wrong in faults:
        pairs = edited.probe(layout(tokens, wrong).options, dtype)
        if pairs is None:
            continue
        for here in _first_and_last(pairs.rows.reshape(batch, length) & reached):
            logits = np.where(here[..., None], pairs.logits.reshape(shape), forcing(tokens))
            yield name, logits, tokens[:, :-1], pairs.cold(options)


def _stop_table(stop_ids: ArrayLike | None, batch: int, vocab: int) -> NDArray[np.bool_]:
    lists = np.atleast_2d([] if stop_ids is None else stop_ids)
    return np.array([np.isin(np.arange(vocab), lists[row % len(lists)]) for row in range(batch)])


def _first_and_last(flags: NDArray[np.bool_]) -> list[NDArray[np.bool_]]:
    """Only the first flag of each row, and then only the last, unless that repeats it."""
    counts = flags.cumsum(axis=1)
    first, last = flags & (counts == 1), flags & (counts == counts[:, -1:])
    return [first, last][: min(counts.max(), 2)]
