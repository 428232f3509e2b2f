"""The doctor's calls of a runner's step, with the LM head's logits in bfloat16.

A real step needs a whole server. So its part from the head to the sampler stands in for it, with
the installed classes of the runner, the model and the sampler. Both sides draw with our step.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from importlib import import_module
from types import MethodType
from typing import Any

import numpy as np
import paddle

from ...testing import to_tensor
from ..swap import server
from ..swap.replacement import make_replacement
from ..swap.signatures import StaysTheirs
from ..swap.table import MTP_MODULE, RUNNER_MODULE, SWAPS
from . import requests, steps
from .case import Call, Case, Inputs
from .compare import Strict

_PADDING, _NUM_LOGPROBS = 3, 5


def _bare(module: str, name: str, **attributes: Any) -> Any:
    """Without its constructor. Where it is abstract, the class for CUDA has a module of its own."""
    kind = getattr(import_module(module), name)
    if inspect.isabstract(kind):
        kind = getattr(import_module(f"{module}_cuda"), f"{name}CUDA")
    instance = object.__new__(kind)
    if isinstance(instance, paddle.nn.Layer):
        paddle.nn.Layer.__init__(instance)
    vars(instance).update(attributes)
    return instance


def _call(inputs: Inputs, module: str, name: str, step: Call) -> Call:
    sampler, _, *rest = step.arguments
    method = f"{type(sampler).__name__}.forward_cuda"
    swap = next(swap for swap in SWAPS[server.SAMPLER_MODULE] if swap.name == method)
    try:
        forward = make_replacement(
            server.SAMPLER_MODULE, swap, type(sampler).forward_cuda, lambda: True, Strict()
        )
    except StaysTheirs:
        forward = lambda *_: ()  # noqa: E731
    vars(sampler)["forward"] = MethodType(forward, sampler)
    model = _bare(
        "fastdeploy.model_executor.models.qwen3moe",
        "Qwen3MoeForCausalLM",
        lm_head=lambda hidden_states: hidden_states,
        ori_vocab_size=inputs.vocab - _PADDING,
    )

    # The best logits differ, since ties may be listed in any order. The padding would win.
    values = inputs.random.standard_normal((inputs.tokens, inputs.vocab))
    values[:, : requests.LIKELY] = 8 + inputs.random.permutation(requests.LIKELY) / 4
    values[:, -_PADDING:] = 50
    runner = _bare(module, name, model=model, sampler=sampler)
    return Call(runner, to_tensor(values, "bfloat16"), *rest)


def _step(inputs: Inputs) -> Call:
    step = steps.plain_step(inputs, requests.buffers(inputs))
    return _call(inputs, RUNNER_MODULE, "GPUModelRunner", step)


def _prompt(inputs: Inputs) -> Call:
    runner, hidden_states, *_ = _step(inputs).arguments
    runner.prompt_logprobs_reqs = {"": None}
    return Call(
        runner, hidden_states, to_tensor(np.arange(inputs.tokens) % requests.LIKELY, "int64")
    )


def _execute(runner: Any, hidden_states: paddle.Tensor, *rest: Any) -> list[paddle.Tensor]:
    logits, sampler = runner.model.compute_logits(hidden_states), runner.sampler
    if not hasattr(runner, "prompt_logprobs_reqs"):
        return [sampler(logits, *rest).sampled_token_ids]
    table = sampler.gather_logprobs(sampler.compute_logprobs(logits), _NUM_LOGPROBS, *rest)
    to_tensor(0).numpy()  # waits for the table's copy to the host
    return list(table)


def _propose(proposer: Any, hidden_states: paddle.Tensor, *rest: Any) -> list[paddle.Tensor]:
    return list(proposer.sampler(proposer.model.compute_logits(hidden_states), *rest)[:1])


STAND_INS: dict[str, Callable[..., Any]] = {
    "layers GPUModelRunner.execute_model": _execute,
    "layers MTPProposer._run_impl": _propose,
}
CASES = {
    "layers GPUModelRunner.execute_model": [Case(_step), Case(_prompt, title="prompt logprobs")],
    "layers MTPProposer._run_impl": [
        Case(lambda inputs: _call(inputs, MTP_MODULE, "MTPProposer", steps.draft_step(inputs)))
    ],
}
