"""Checks of the samplers: what they keep, how often they draw each token, and what they report."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import paddle_fused
from paddle_fused import fastdeploy

from . import sampling
from ._compare import EPSILON, Checks, assert_between, assert_equal, on_device, require
from .sampling import Floats, Integers
from .tensors import round_to, to_numpy, to_tensor

# The relative error of a float32 limit: a few roundings, and a sum of fast exponentials.
_LIMIT_ERROR = 2e-6

# exp(x) inherits three roundings of x, each up to 87 * 2^-24 before the result underflows.
_EXP_ERROR, _UNDERFLOW = 2e-5, 2e-38

_FALSE_ALARMS = 1e-9  # the chance that fair draws fail a test of their frequencies


class SamplingChecks(Checks):
    def check_sample(
        self,
        shape: Sequence[int],
        *,
        dtype: str = "bfloat16",
        spread: float = 3.0,
        draws: int = 1000,
        num_logprobs: int | None = None,
        logprobs_mode: str = "raw",
        **options: Any,
    ) -> None:
        """Checks `sampling_probs`, then `draws` tokens from `sample`, shared among the rows.

        `shape` is `[B, V]`, and `spread` the standard deviation of the logits.
        """
        logits = round_to(spread * self._random().standard_normal(shape), dtype)
        x, given = to_tensor(logits, dtype), on_device(options)

        # An edited score has been rounded up to four times before temperature scales it.
        heat = np.ravel(options.get("temperature", 1.0))
        error = _EXP_ERROR + 4 * EPSILON * abs(logits).max() / heat[heat > 0].min(initial=1)

        # Only a token on which these two disagree may be either kept or dropped.
        nudged = [_nudged(options, sign) for sign in (-1, 1)]
        narrow, wide = (sampling.sampling_probs(logits, **limits) for limits in nudged)
        low = np.minimum(narrow, wide) * (1 - error) - _UNDERFLOW
        high = np.maximum(narrow, wide) * (1 + error) + _UNDERFLOW * (wide > 0)
        probs = to_numpy(paddle_fused.sampling_probs(x, **given))
        assert_between("sampling_probs", probs, low, high)

        def draw(offset: int, **report: Any) -> paddle_fused.Sampled:
            return paddle_fused.sample(x, seed=self.seed, offset=offset, **given, **report)

        first = draw(0)
        ids = to_numpy(first.token_ids)
        assert_equal("the valid flags of sample", to_numpy(first.valid), wide.sum(axis=1) > 0)
        self._check_draws("sample", lambda step: to_numpy(draw(step).token_ids), wide, draws)
        if num_logprobs is None:
            return

        report: dict[str, Any] = {"num_logprobs": num_logprobs, "logprobs_mode": logprobs_mode}
        again = draw(0, **report)
        assert_equal("the tokens of sample with logprobs", to_numpy(again.token_ids), ids)
        ends = [sampling.sample_logprobs(logits, ids, **report, **limits) for limits in nudged]
        for name, tensor, *expected in zip(again._fields[2:], again[2:], *ends):
            low, high = np.minimum(*expected), np.maximum(*expected)
            if low.dtype.kind == "f":  # logprobs, which are never positive
                low, high = low * (1 + 6 * EPSILON) - error, high * (1 - 6 * EPSILON) + error
            assert_between(f"the {name} of sample", to_numpy(tensor), low, high)

    def check_top_p_sampling(
        self,
        shape: Sequence[int],
        top_p: float = 0.9,
        *,
        dtype: str = "float32",
        spread: float = 3.0,
        draws: int = 1000,
        threshold: float | None = None,
        k: int = 0,
        mode: str = "truncated",
    ) -> None:
        """As `check_sample`, on the softmax of those logits. `k` checks `return_top`."""
        weights = np.exp(spread * self._random().standard_normal(shape))
        probs = round_to(weights / weights.sum(axis=1, keepdims=True), dtype)
        x, ps = to_tensor(probs, dtype), to_tensor(np.full(shape[0], top_p))
        floors = None if threshold is None else np.full(shape[0], threshold, np.float32)
        given = on_device(floors)
        wide = sampling.top_p_sampling_probs(probs, top_p * (1 + _LIMIT_ERROR), floors, mode)

        def draw(step: int, **report: Any) -> list[Any]:
            outputs = paddle_fused.top_p_sampling(
                x, ps, given, seed=self.seed + step, mode=mode, **report
            )
            return [to_numpy(tensor) for tensor in outputs]

        self._check_draws("top_p_sampling", lambda step: draw(step)[1][:, 0], wide, draws)
        values, ids, top_values, top_ids = draw(0, k=k, return_top=True)
        best = np.argsort(-probs, kind="stable")[:, :k]
        assert_equal("the values of top_p_sampling", values, np.take_along_axis(probs, ids, 1))
        assert_equal("the top ids of top_p_sampling", top_ids, best)
        expected = np.take_along_axis(probs, best, 1)
        assert_equal("the top values of top_p_sampling", top_values, expected)

    def check_apply_token_mask(self, shape: Sequence[int], *, dtype: str = "bfloat16") -> None:
        """FastDeploy's op, whose kernel also serves its penalties. `shape` is `[B, V]`."""
        random = self._random()
        logits = round_to(random.standard_normal(shape), dtype)
        words = random.integers(-(2**31), 2**31, (shape[0], -(-shape[1] // 32))).astype("<i4")
        allowed = np.unpackbits(words.view(np.uint8), 1, shape[1], "little")
        x = to_tensor(logits, dtype)
        fastdeploy.apply_token_mask(x, to_tensor(words, "int32"))
        assert_equal("apply_token_mask", to_numpy(x), np.where(allowed, logits, -np.inf))

    def _check_draws(
        self, name: str, draw: Callable[[int], Integers], probs: Floats, count: int
    ) -> None:
        """`draw(step)` gives a token for each row of `probs`."""
        ids = np.stack([draw(step) for step in range(max(-(-count // len(probs)), 1))], axis=1)
        assert_equal(f"{name} under the same seed", draw(0), ids[:, 0])
        require(f"{name} draws ids in range", (0 <= ids) & (ids < probs.shape[1]))
        live = probs.sum(axis=1) > 0
        chances = np.take_along_axis(probs, ids, 1)
        require(f"{name} draws only kept tokens", np.where(live[:, None], chances > 0, ids == 0))
        probs, ids, chances = probs[live], ids[live], chances[live]
        if not ids.size:
            return

        # A random point of a fairly drawn token's share of [0, 1] is uniform, so rows can be pooled
        # under the Dvoretzky-Kiefer-Wolfowitz bound. The order by id shows a bias between tiles,
        # and the order by rank one towards the head.
        bound = math.sqrt(math.log(2 / _FALSE_ALARMS) / (2 * ids.size)) + 1 / ids.size
        jitter = self._random().random(ids.shape)
        by_id = np.broadcast_to(np.arange(probs.shape[1]), probs.shape)
        for order in (by_id, np.argsort(-probs, kind="stable")):
            ends = np.empty_like(probs)
            np.put_along_axis(ends, order, np.take_along_axis(probs, order, 1).cumsum(1), 1)
            points = np.sort(np.take_along_axis(ends, ids, 1) - jitter * chances, axis=None)
            gap = abs(points - np.arange(ids.size) / ids.size).max()
            if gap > bound:
                raise AssertionError(
                    f"{name} draws tokens at the wrong rates: "
                    f"their cumulative share is off by {gap:.3f}, and chance explains {bound:.3f}"
                )


def _nudged(options: dict[str, Any], sign: int) -> dict[str, Any]:
    """The options with top-p and min-p a rounding error wider (+1) or narrower (-1)."""
    top_p = np.asarray(options.get("top_p", 1), float)
    min_p = np.asarray(options.get("min_p", 0), float)
    return {
        **options,
        "top_p": np.where(top_p < 1, top_p * (1 + sign * _LIMIT_ERROR), 1),
        "min_p": np.minimum(min_p * (1 - sign * _LIMIT_ERROR), 1),
    }
