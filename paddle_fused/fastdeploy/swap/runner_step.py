"""While a runner or MTP's proposer takes a step, its model hands the sampler `HeadLogits`.

The model's class stays as it is, so a call from anywhere else gets float32 logits.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from ..._paddle import in_dynamic_mode
from ...scoring import token_logprobs
from . import server
from .bodies import Head, plain_head, uses_of_logits
from .head_logits import HeadLogits, widened
from .head_shards import run_head

# Each goes through us, or else is switched off when `_require_known_readers` passes.
_KNOWN_USES = frozenset(
    [
        "self.sampler",
        "self.sampler.compute_logprobs",
        "raw_logprobs = logits",
        "self.deterministic_logger.log_tensor_md5s",
        "speculate_get_logits",
    ]
)

# Each names an object, one of its methods, and what stands in for that during the step.
Overrides = list[tuple[Any, str, Callable[..., Any]]]


def _require_known_readers(runner: Any) -> None:
    runner_type: type = type(runner)
    if others := uses_of_logits(runner_type) - _KNOWN_USES:
        raise ValueError(f"the logits also go to {min(others)}")
    if getattr(runner, "deterministic_logger", None) is not None:
        raise ValueError("the logits are logged")
    if getattr(runner, "enable_draft_logprob", False) and runner.enable_logprob:
        raise ValueError("the drafts have logprobs")
    if not getattr(runner.sampler.forward, "takes_head_logits", False):
        raise ValueError("the sampler's step is not ours")


def _compute_logits(
    model: Any, head: Head, may_shard: bool, hidden_states: Tensor, *_: Any, **__: Any
) -> Any:
    layer = head.find(model)
    if may_shard and in_dynamic_mode():
        values, group = run_head(layer, hidden_states)
    else:
        values, group = layer(hidden_states), None
    width = values.shape[-1] * (group.nranks if group else 1)
    logits = HeadLogits(values, min(getattr(model, head.vocab_size or "", width), width), group)
    return logits if in_dynamic_mode() else widened(logits)


def _compute_logprobs(sampler: Any, logits: Any, *more: Any, **named: Any) -> Any:
    if isinstance(logits, HeadLogits) and not more and not named:
        return dataclasses.replace(logits, awaits_log_softmax=True)
    return type(sampler).compute_logprobs(sampler, widened(logits), *more, **named)


def _gather_logprobs(sampler: Any, logprobs: Any, num_logprobs: int, token_ids: Tensor) -> Any:
    """A prompt's, in upstream's table on the host. Its caller waits for the device anyway."""
    if not isinstance(logprobs, HeadLogits) or not logprobs.awaits_log_softmax:
        return type(sampler).gather_logprobs(sampler, widened(logprobs), num_logprobs, token_ids)
    if num_logprobs > logprobs.vocab_size:  # the padding's -inf are then among the best
        rows = paddle.nn.functional.log_softmax(widened(logprobs))
        return type(sampler).gather_logprobs(sampler, rows, num_logprobs, token_ids)

    with paddle.no_grad():
        options = {"vocab_size": logprobs.vocab_size, "num_top": num_logprobs}
        scored = token_logprobs(logprobs.values, token_ids, **options)
    ids = np.c_[token_ids.numpy(), scored.top_ids.numpy()]
    values = np.c_[scored.logprobs.numpy(), scored.top_logprobs.numpy()]
    parts = ids, values.clip(np.finfo(np.float32).min), scored.ranks.numpy()
    return server.outputs().LogprobsTensors(*map(server.on_host, parts))


def plan_overrides(runner: Any, *_: Any, **__: Any) -> Overrides:
    """Raises if the logits must be float32."""
    _require_known_readers(runner)
    model, sampler = runner.model, runner.sampler
    head = None if "compute_logits" in vars(model) else plain_head(type(model).compute_logits)
    if head is None:
        raise ValueError(f"{type(model).__name__}.compute_logits is not one that we know")
    scores_prompts = bool(getattr(runner, "prompt_logprobs_reqs", None))  # on every rank in full
    compute_logits = functools.partial(_compute_logits, model, head, not scores_prompts)
    overrides: Overrides = [(model, "compute_logits", compute_logits)]
    if scores_prompts:
        overrides += [
            (sampler, "compute_logprobs", functools.partial(_compute_logprobs, sampler)),
            (sampler, "gather_logprobs", functools.partial(_gather_logprobs, sampler)),
        ]
    return overrides
