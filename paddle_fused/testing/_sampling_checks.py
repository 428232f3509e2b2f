"""Checks of the samplers: what they keep, how often they draw each token, and what they report."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from . import _probes, sampling
from ._base import Checks
from ._calls import on_device
from ._compare import assert_equal, on_probe
from ._edit_probes import EditedRows, without_each_edit
from ._frequencies import assert_kept, assert_rates
from ._report_asserts import check_kept_and_entropy, take_reports
from ._sampling_asserts import (
    assert_sampled,
    assert_top_reported,
    check_logprobs,
    check_probs,
    nudged_top_p,
    score_error_of,
)
from ._sampling_calls import draw, draw_ids, sample
from ._seeds import Seeds, TopPSeeds, check_seeds
from .sampling import Floats, Integers
from .tensors import round_to, to_numpy, to_tensor

RANDOM_DRAWS = 1000


class SamplingChecks(Checks):
    def check_sample(
        self,
        shape: Sequence[int],
        *,
        dtype: str = "bfloat16",
        spread: float = 3.0,
        draws: int | None = None,
        **options: Any,
    ) -> None:
        """Checks `sampling_probs`, and the tokens and the reports from `sample`.

        `shape` is `[B, V]`, and `spread` the standard deviation of the logits. 1,000 tokens are
        drawn at that shape. More come from probes: rows built to show a fault in one option. So a
        sampler fails if it ignores any option that can change its result.

        A right sampler fails with a chance under 1e-8. One whose temperature is off by 10%, whose
        top-k is off by one or whose top-p is off by 0.05 passes with a chance under 1e-6. That
        holds for a top-k up to 2,000, for the first 8 distinct settings of per-row options, and
        unless the other filters all but hide the fault, as `top_k=1` hides the temperature.

        `draws` gives up the power against wrong filters for time. It replaces the 1,000, and caps
        the draws from the filters' probes too.
        """
        ops, (batch, vocab), seeds = self._ops, shape, Seeds.take(options, self.seed)
        asked = take_reports("check_sample", options)

        def on_flat_rows(changed: Seeds) -> Integers:
            return sample(np.zeros(shape), dtype, ops=ops, **changed._asdict()).token_ids

        check_seeds("sample", on_flat_rows, seeds, (batch, vocab))

        def check_rows(rows: Floats, options: dict[str, Any]) -> tuple[Floats, Floats]:
            given = {"ops": ops, "score_error": score_error_of(rows, options), **options}
            ends = check_probs(rows, dtype, **given)
            if "num_logprobs" in asked:
                count = min(asked["num_logprobs"], rows.shape[1])
                check_logprobs(rows, asked.get("logprobs_mode", "raw"), count, dtype, **given)
            if asked.keys() & {"max_kept", "return_entropy"}:
                check_kept_and_entropy(rows, asked, dtype, **given)
            return ends

        logits = round_to(spread * self._random().standard_normal(shape), dtype)
        narrow, wide = check_rows(logits, options)
        x, tensors = to_tensor(logits, dtype), on_device(options)

        def step(index: int) -> Integers:
            result = ops.sample(x, **on_device(seeds.later(index)._asdict()), **tensors)
            return to_numpy(result.token_ids)

        _check_steps("sample", step, seeds, narrow, wide, draws)

        for probe, width, filters in _probes.filter_probes(options, batch, vocab, dtype, draws):
            with on_probe(str(_probes.as_scalars(filters))):
                row = probe.row(width, -np.inf, self._random())
                _, expected = check_rows(row, filters)
                ids = draw(row, probe.draws, dtype, ops=ops, seed=self.seed, **filters)
                assert_rates(ids, expected, "sample", false_alarms=_probes.FALSE_ALARMS)

        faults = list(without_each_edit(options))
        if not faults:
            return
        edited = EditedRows((batch, vocab), options, self.seed)
        for name, wrong in faults:
            pairs = edited.probe(wrong, dtype)
            if pairs is not None:
                with on_probe(name):
                    check_rows(pairs.logits, options)
                    cold = pairs.cold(options)
                    result = sample(pairs.logits, dtype, ops=ops, **seeds._asdict(), **cold)
                    assert_sampled(result, sampling.sampling_probs(pairs.logits, **cold))

    def check_top_p_sampling(
        self,
        shape: Sequence[int],
        top_p: ArrayLike = 0.9,
        *,
        dtype: str = "float32",
        spread: float = 3.0,
        draws: int | None = None,
        threshold: ArrayLike | None = None,
        topp_seed: ArrayLike | None = None,
        seed: int | None = None,
        k: int = 0,
        mode: str = "truncated",
        return_top: bool = True,
    ) -> None:
        """As `check_sample`, on the softmax of those logits. `top_p` gives the op's `ps`.

        It has the same power against a `top_p` that is off by 0.05, and against probabilities that
        are skewed as by a temperature that is off by 10%.
        """
        op, (batch, vocab) = self._ops.top_p_sampling, shape
        weights = np.exp(spread * self._random().standard_normal(shape))
        probs = round_to(weights / weights.sum(axis=1, keepdims=True), dtype)
        limits = {"ps": np.resize(np.asarray(top_p, float), batch)}
        if threshold is not None:
            limits["threshold"] = np.resize(round_to(threshold, "float32"), batch)
        seed = self.seed if seed is None else seed
        seeds = Seeds(seed) if topp_seed is None else TopPSeeds(np.asarray(topp_seed))

        def reference(rows: Floats, limits: dict[str, Any], sign: int) -> Floats:
            ps = nudged_top_p(limits["ps"], sign)
            return sampling.top_p_sampling_probs(rows, ps, limits.get("threshold"), mode)

        def call(x: Any, limits: dict[str, Any], changed: Seeds, **more: Any) -> Any:
            given = {"seed": seed, "seed" if topp_seed is None else "topp_seed": changed.seed}
            return op(x, **on_device({**limits, **given}), mode=mode, **more)

        x, flat = to_tensor(probs, dtype), to_tensor(np.full(shape, 1 / vocab), dtype)

        def step(index: int) -> Integers:
            return to_numpy(call(x, limits, seeds.other(index))[1])[:, 0]

        def on_flat_rows(changed: Seeds) -> Integers:
            return to_numpy(call(flat, {"ps": np.ones(batch)}, changed)[1])[:, 0]

        narrow, wide = (reference(probs, limits, sign) for sign in (-1, 1))
        _check_steps("top_p_sampling", step, seeds, narrow, wide, draws)
        check_seeds("top_p_sampling", on_flat_rows, seeds, (batch, vocab), has_offset=False)
        if return_top:
            assert_top_reported(call(x, limits, seeds, k=k, return_top=True), probs, k)
        if draws is not None and draws < _probes.LEAST_DRAWS:
            return

        found = [
            (probe, setting)
            for setting in _probes.distinct_settings(limits, batch)
            for probe in _probes.top_p_sampling_probes(
                vocab, dtype, mode, *_probes.as_scalars(setting).values()
            )
        ]
        for index, width in _probes.affordable([probe for probe, _ in found], vocab, draws):
            probe, setting = found[index]
            with on_probe(str(_probes.as_scalars(setting))):
                row = probe.row(width, 0.0, self._random())
                given = {"dtype": dtype, "seed": self.seed, "mode": mode, **setting}
                ids = draw_ids(op, row, count=probe.draws, **given)
                expected = reference(row, setting, 1)
                assert_rates(ids, expected, "top_p_sampling", false_alarms=_probes.FALSE_ALARMS)

    def check_apply_token_mask(self, shape: Sequence[int], *, dtype: str = "bfloat16") -> None:
        """FastDeploy's op, whose kernel also serves its penalties. `shape` is `[B, V]`."""
        random = self._random()
        logits = round_to(random.standard_normal(shape), dtype)
        words = random.integers(-(2**31), 2**31, (shape[0], -(-shape[1] // 32))).astype("<i4")
        allowed = np.unpackbits(words.view(np.uint8), 1, shape[1], "little")
        x = to_tensor(logits, dtype)
        self._ops.apply_token_mask(x, to_tensor(words, "int32"))
        assert_equal(x, np.where(allowed, logits, -np.inf), "apply_token_mask")


def _check_steps(
    name: str,
    step: Callable[[int], Integers],
    seeds: Seeds,
    narrow: Floats,
    wide: Floats,
    draws: int | None,
) -> None:
    """`step(index)` gives a token for each row. The rows share `draws`."""
    num_steps = max(-(-(RANDOM_DRAWS if draws is None else draws) // len(wide)), 1)
    ids = np.stack([step(index) for index in range(num_steps)], axis=1)
    seeded = seeds.seeded_rows(len(ids))
    assert_equal(step(0)[seeded], ids[seeded, 0], f"{name} under the same seed")
    rows = seeds.independent_rows(len(ids))
    assert_kept(ids, wide, name)
    assert_rates(ids[rows], wide[rows], name, doubt=abs(wide - narrow).sum(axis=1)[rows] / 2)
