"""FastDeploy's ops that edit logits in place, and its logprob helpers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import paddle
from paddle import Tensor

from .._paddle import in_dynamic_mode, is_tensor, run
from ._sampling import beside

_PENALTIES = "penalty_scores frequency_scores presence_scores temperatures bad_tokens"
_LENGTHS = "cur_dec_lens min_dec_lens eos_token_id"

# The op's inputs, and the order in which each upstream revision passes them.
_INPUTS = f"logits token_ids prompt_ids prompt_lens {_PENALTIES} bad_tokens_lens {_LENGTHS}".split()
_NEWEST = f"token_ids logits {_PENALTIES} bad_tokens_lens prompt_lens {_LENGTHS}".split()
_BY_COUNT = {
    13: f"token_ids prompt_ids prompt_lens logits {_PENALTIES} bad_tokens_lens {_LENGTHS}".split(),
    12: f"token_ids prompt_ids prompt_lens logits {_PENALTIES} {_LENGTHS}".split(),
    10: f"token_ids logits {_PENALTIES} {_LENGTHS}".split(),
}


def _update(op: str, target: Tensor, *arguments: Any) -> Tensor:
    # Paddle 2 takes an updated tensor with no rows for an output that the op failed to write.
    if in_dynamic_mode() and is_tensor(target) and target.shape[:1] == [0]:
        return target
    return run(op, target, *arguments)[0]


def get_token_penalty_multi_scores(*tensors: Tensor) -> Tensor:
    """Applies penalties, temperature and bad tokens to the logits in place, and returns them.

    Takes the positional arguments of any upstream revision: 10, 12 or 13 tensors.
    """
    name = "get_token_penalty_multi_scores"
    if len(tensors) not in _BY_COUNT:
        raise TypeError(f"{name}: takes 10, 12 or 13 tensors, got {len(tensors)}")
    for position, tensor in enumerate(tensors, 1):
        if not is_tensor(tensor):
            kind = type(tensor).__name__
            raise TypeError(f"{name}: argument {position} must be a paddle.Tensor, got {kind}")
    newest = len(tensors) == 12 and "int" not in str(tensors[1].dtype).lower()
    given = dict(zip(_NEWEST if newest else _BY_COUNT[len(tensors)], tensors))
    return _update("token_penalties", *map(given.get, _INPUTS))


def apply_penalty_multi_scores(*tensors: Tensor) -> Tensor:
    """Upstream's Python wrapper of `get_token_penalty_multi_scores`, with the same arguments."""
    return get_token_penalty_multi_scores(*tensors)


def apply_token_mask(
    logits: Tensor,
    token_bitmask: Any,
    indices: Sequence[int] | Tensor | None = None,
    is_cuda_platform: bool = True,
) -> Tensor:
    """Sets to -inf, in place, the tokens that xgrammar's bitmask forbids.

    Only the rows in `indices` change, if it is given. Columns past the mask are forbidden.
    The mask may also be a PyTorch tensor or a NumPy array on the host, as xgrammar makes it.
    """
    if token_bitmask is None:
        return logits
    if not is_tensor(token_bitmask):
        on_host = token_bitmask.cpu().numpy() if hasattr(token_bitmask, "cpu") else token_bitmask
        token_bitmask = paddle.to_tensor(on_host, place=paddle.CPUPlace())
    if indices is not None and not is_tensor(indices):
        rows = np.array(indices) if len(indices) else np.zeros(0, np.int64)
        indices = paddle.to_tensor(rows, place=paddle.CPUPlace())
    token_bitmask, indices = (beside(logits, tensor) for tensor in (token_bitmask, indices))
    return _update("apply_token_mask", logits, token_bitmask, indices)


def compute_logprobs(logits: Tensor, sampling_metadata: Any = None) -> Tensor:
    """A float32 log-softmax, with the per-row options of FastDeploy's `SamplingMetadata`:
    `temp_scaled_logprobs` and `top_p_normalized_logprobs`."""
    scaled = getattr(sampling_metadata, "temp_scaled_logprobs", None)
    normalized = getattr(sampling_metadata, "top_p_normalized_logprobs", None)
    shared = getattr(sampling_metadata, "share_inputs", None)

    temperature = (None, None) if scaled is None else (sampling_metadata.temperature, scaled)
    top_p: tuple[Any, ...] = (None,) * 5
    if normalized is not None and shared is not None:
        lengths = (shared[f"seq_lens_{part}"] for part in ("this_time", "encoder", "decoder"))
        top_p = (sampling_metadata.top_p, normalized, *lengths)
    return run("compute_logprobs", logits, *temperature, *top_p)[0]


class LogprobsTensors(NamedTuple):
    """Column 0 is the given token, and the best tokens follow it."""

    logprob_token_ids: Tensor
    logprobs: Tensor
    selected_token_ranks: Tensor


def gather_logprobs(logprobs: Tensor, num_logprobs: int, token_ids: Tensor) -> LogprobsTensors:
    """The given tokens' logprobs and ranks, and the `num_logprobs` best, left on the device.

    As upstream does, it first raises -inf in `logprobs` to the lowest finite value, in place.
    A token outside the vocabulary gets a logprob of NaN and a rank of 0.
    """
    clipped = _update("clip_logprobs", logprobs, token_ids, num_logprobs)
    return LogprobsTensors(*run("gather_logprobs", clipped, token_ids, num_logprobs))
