"""Checks of the samplers: what they keep, how often they draw each token, and what they report."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import paddle_fused
from paddle_fused import fastdeploy

from . import _probes, sampling
from ._calls import map_arrays, on_device
from ._compare import EPSILON, assert_equal
from ._frequencies import assert_rates
from ._sampling_asserts import assert_top_reported, check_logprobs, check_probs, nudged_top_p
from ._sampling_calls import draw, draw_ids
from ._seeded import Seeded
from .sampling import Floats, Integers
from .tensors import round_to, to_numpy, to_tensor

_RANDOM_DRAWS = 1000
_LEAST_DRAWS_FOR_PROBES = 100  # fewer would not repay the search for them
_MOST_SETTINGS = 8
_FILTERS = ("temperature", "top_k", "top_p", "min_p", "top_p_mode", "absolute_top_p")


class SamplingChecks(Seeded):
    def check_sample(
        self,
        shape: Sequence[int],
        *,
        dtype: str = "bfloat16",
        spread: float = 3.0,
        draws: int | None = None,
        num_logprobs: int | None = None,
        logprobs_mode: str = "raw",
        **options: Any,
    ) -> None:
        """Checks `sampling_probs`, and the frequencies of the tokens from `sample`.

        `shape` is `[B, V]`, and `spread` the standard deviation of the logits. 1,000 tokens are
        drawn at that shape. More come from probes: rows built to show a small fault in one option,
        which take the same filters but no edits, and are shorter than V if they need many draws.

        A right sampler fails with a chance under 1e-8. One whose temperature is off by 10%, whose
        top-k is off by one or whose top-p is off by 0.05 passes with a chance under 1e-6. That
        holds for a top-k up to 2,000, for the first 8 distinct settings of per-row options, and
        unless the other filters all but hide the fault, as `top_k=1` hides the temperature.

        `draws` gives up that power for time. It replaces the 1,000, and caps the probes' draws too.
        """
        logits = round_to(spread * self._random().standard_normal(shape), dtype)
        score_error = _score_error(logits, options)
        narrow, wide = check_probs(logits, dtype, score_error=score_error, **options)
        x, given = to_tensor(logits, dtype), on_device(options)

        def step(offset: int) -> Integers:
            result = paddle_fused.sample(x, seed=self.seed, offset=offset, **given)
            return to_numpy(result.token_ids)

        _check_steps("sample", step, narrow, wide, draws)
        if num_logprobs is not None:
            check_logprobs(
                logits, logprobs_mode, num_logprobs, dtype, score_error=score_error, **options
            )
        if draws is None or draws >= _LEAST_DRAWS_FOR_PROBES:
            vocab = options.get("vocab_size") or shape[1]
            self._probe_sample(_settings(options, shape[0]), vocab, dtype, draws)

    def _probe_sample(
        self, settings: Sequence[dict[str, Any]], vocab: int, dtype: str, draws: int | None
    ) -> None:
        probes, filters = [], []
        for setting in settings:
            for probe in _probes.sample_probes(vocab, dtype, **_as_scalars(setting)):
                probes.append(probe)
                filters.append(setting)
        for index, width in _probes.affordable(probes, vocab, draws):
            probe, setting = probes[index], filters[index]
            row = probe.row(width, -np.inf, self._random())
            _, expected = check_probs(row, dtype, **setting)
            ids = draw(row, probe.draws, dtype, seed=self.seed, **setting)
            name = f"sample, on a probe of {_as_scalars(setting)},"
            assert_rates(ids, expected, name, false_alarms=_probes.FALSE_ALARMS)

    def check_top_p_sampling(
        self,
        shape: Sequence[int],
        top_p: float = 0.9,
        *,
        dtype: str = "float32",
        spread: float = 3.0,
        draws: int | None = None,
        threshold: float | None = None,
        k: int = 0,
        mode: str = "truncated",
    ) -> None:
        """As `check_sample`, on the softmax of those logits. `k` checks `return_top`.

        It has the same power against a `top_p` that is off by 0.05, and against probabilities that
        are skewed as by a temperature that is off by 10%.
        """
        weights = np.exp(spread * self._random().standard_normal(shape))
        probs = round_to(weights / weights.sum(axis=1, keepdims=True), dtype)
        floor = None if threshold is None else float(np.float32(threshold))

        def limits(rows: int) -> tuple[Any, ...]:
            return np.full(rows, float(top_p)), None if floor is None else np.full(rows, floor)

        def reference(rows: Floats, sign: int) -> Floats:
            return sampling.top_p_sampling_probs(rows, nudged_top_p(top_p, sign), floor, mode)

        op: Callable[..., Any] = paddle_fused.top_p_sampling
        inputs = to_tensor(probs, dtype), *on_device(limits(len(probs)))

        def step(index: int) -> Integers:
            return to_numpy(op(*inputs, seed=self.seed + index, mode=mode)[1])[:, 0]

        _check_steps("top_p_sampling", step, reference(probs, -1), reference(probs, 1), draws)
        assert_top_reported(op(*inputs, seed=self.seed, k=k, mode=mode, return_top=True), probs, k)
        if draws is not None and draws < _LEAST_DRAWS_FOR_PROBES:
            return

        probes = _probes.top_p_sampling_probes(shape[1], dtype, top_p, floor, mode)
        for index, width in _probes.affordable(probes, shape[1], draws):
            row, count = probes[index].row(width, 0.0, self._random()), probes[index].draws
            ids = draw_ids(op, row, *limits(1), count=count, dtype=dtype, seed=self.seed, mode=mode)
            name = "top_p_sampling, on a probe,"
            assert_rates(ids, reference(row, 1), name, false_alarms=_probes.FALSE_ALARMS)

    def check_apply_token_mask(self, shape: Sequence[int], *, dtype: str = "bfloat16") -> None:
        """FastDeploy's op, whose kernel also serves its penalties. `shape` is `[B, V]`."""
        random = self._random()
        logits = round_to(random.standard_normal(shape), dtype)
        words = random.integers(-(2**31), 2**31, (shape[0], -(-shape[1] // 32))).astype("<i4")
        allowed = np.unpackbits(words.view(np.uint8), 1, shape[1], "little")
        x = to_tensor(logits, dtype)
        fastdeploy.apply_token_mask(x, to_tensor(words, "int32"))
        assert_equal(x, np.where(allowed, logits, -np.inf), "apply_token_mask")


def _check_steps(
    name: str, step: Callable[[int], Integers], narrow: Floats, wide: Floats, draws: int | None
) -> None:
    """`step(index)` gives a token for each row. The rows share `draws`."""
    num_steps = max(-(-(_RANDOM_DRAWS if draws is None else draws) // len(wide)), 1)
    ids = np.stack([step(index) for index in range(num_steps)], axis=1)
    assert_equal(step(0), ids[:, 0], f"{name} under the same seed")
    assert_rates(ids, wide, name, doubt=abs(wide - narrow).sum(axis=1) / 2)


def _score_error(logits: Floats, options: dict[str, Any]) -> float:
    """An edited score has been rounded up to four times before temperature scales it."""
    if options.get("penalties") is None and options.get("logit_bias") is None:
        return 0.0
    heat = np.ravel(options.get("temperature", 1.0))
    return 4 * EPSILON * abs(logits).max() / heat[heat > 0].min(initial=1)


def _as_scalars(setting: dict[str, Any]) -> dict[str, Any]:
    return {name: np.asarray(value).item() for name, value in setting.items()}


def _settings(options: dict[str, Any], batch: int) -> list[dict[str, Any]]:
    """The first distinct filters among the rows. A per-row option stays an array, of one value."""
    filters = {name: options[name] for name in _FILTERS if name in options}

    def of_row(row: int) -> dict[str, Any]:
        return map_arrays(lambda values: values.ravel()[[row]], filters)

    distinct = {tuple(_as_scalars(s).values()): s for s in map(of_row, range(batch))}
    return list(distinct.values())[:_MOST_SETTINGS]
