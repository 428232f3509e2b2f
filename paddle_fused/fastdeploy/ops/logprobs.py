"""FastDeploy's logprob helpers."""

from __future__ import annotations

from typing import Any, NamedTuple

import paddle
from paddle import Tensor

from ..._paddle import run

REQUEST_LENGTHS = ("seq_lens_this_time", "seq_lens_encoder", "seq_lens_decoder")


def compute_logprobs(logits: Tensor, sampling_metadata: Any = None) -> Tensor:
    """A float32 log-softmax, with the options of FastDeploy's `SamplingMetadata`:
    `temp_scaled_logprobs` and `top_p_normalized_logprobs`.

    Under speculative decoding, request i has the next `share_inputs["accept_num"][i]` rows.
    """
    scaled = getattr(sampling_metadata, "temp_scaled_logprobs", None)
    normalized = getattr(sampling_metadata, "top_p_normalized_logprobs", None)
    shared = getattr(sampling_metadata, "share_inputs", None)

    arguments = {"logits": logits}
    if scaled is not None:
        arguments.update(temp_scaled_logprobs=scaled, temperature=sampling_metadata.temperature)
    if shared is not None and normalized is not None:
        arguments.update(top_p_normalized_logprobs=normalized, top_p=sampling_metadata.top_p)
        arguments.update((name, shared[name]) for name in REQUEST_LENGTHS)
    if shared is not None and "accept_num" in shared:
        arguments["accept_num"] = shared["accept_num"]
        arguments["seq_lens_this_time"] = shared.get("seq_lens_this_time")
    return run("compute_logprobs", arguments)[0]


class LogprobsLists(NamedTuple):
    """`LogprobsTensors` as nested lists."""

    logprob_token_ids: list[list[int]]
    logprobs: list[list[float]]
    sampled_token_ranks: list[int]

    def slice_rows(self, start: int, end: int) -> LogprobsLists:
        return LogprobsLists(*(part[start:end] for part in self))  # type: ignore[arg-type]

    def slice_columns(self, start: int, end: int) -> LogprobsLists:
        ids, logprobs, ranks = self
        return LogprobsLists(
            [row[start:end] for row in ids], [row[start:end] for row in logprobs], ranks
        )


class LogprobsTensors(NamedTuple):
    """Column 0 is the given token, and the best tokens follow it."""

    logprob_token_ids: Tensor
    logprobs: Tensor
    selected_token_ranks: Tensor

    def tolists(self) -> LogprobsLists:
        return LogprobsLists(*(part.tolist() for part in self))

    def slice_rows(self, start: int, end: int) -> LogprobsTensors:
        """Copies of these rows, on the host."""
        host = paddle.CPUPlace()
        rows = (part[start:end].numpy() for part in self)
        return LogprobsTensors(*(paddle.to_tensor(array, place=host) for array in rows))

    @staticmethod
    def empty(num_positions: int, num_tokens_per_position: int) -> LogprobsTensors:
        table = [num_positions, num_tokens_per_position]
        return LogprobsTensors(
            paddle.empty(table, "int64"),
            paddle.empty(table, "float32"),
            paddle.empty([num_positions], "int64"),
        )

    @staticmethod
    def empty_cpu(num_positions: int, num_tokens_per_position: int) -> LogprobsTensors:
        return LogprobsTensors(
            *(part.cpu() for part in LogprobsTensors.empty(num_positions, num_tokens_per_position))
        )


def gather_logprobs(logprobs: Tensor, num_logprobs: int, token_ids: Tensor) -> LogprobsTensors:
    """The given tokens' logprobs and ranks, and the `num_logprobs` best, left on the device.

    As upstream does, it first raises -inf in `logprobs` to the lowest finite value, in place.
    A token outside the vocabulary gets a logprob of NaN and a rank of 0.
    """
    arguments = {"logprobs": logprobs, "token_ids": token_ids, "num_logprobs": num_logprobs}
    return LogprobsTensors(*run("gather_logprobs", arguments)[1:])
