"""The two packages named `fastdeploy`: the tests' stand-in, and a real one if it is installed.

The stand-in lends its samplers, and owns the name. Of the real one only the ops are kept.
"""

from __future__ import annotations

import os
import sys
from functools import cache
from importlib import import_module
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from paddle_fused import fastdeploy
from paddle_fused.testing import to_tensor

TEMPERATURE = TOP_P = 0.8
_TESTS = Path(__file__).parent.parent / "tests"


@cache
def installed_ops() -> ModuleType | None:
    """FastDeploy's own GPU ops. The package leaves `sys.modules`, so no swap reaches them."""
    os.environ.setdefault("DO_NOT_TRACK", "1")  # it reports its use otherwise
    try:
        return import_module("fastdeploy.model_executor.ops.gpu")
    except Exception as error:
        print(f"Left out FastDeploy's ops: {type(error).__name__}: {error}", file=sys.stderr)
        return None
    finally:
        for name in [name for name in sys.modules if name.partition(".")[0] == "fastdeploy"]:
            del sys.modules[name]


@cache
def _swap_stand_in() -> None:
    installed_ops()  # while the name is still free
    sys.path[:] = [str(_TESTS / "upstream/stand_in"), *sys.path, str(_TESTS)]
    fastdeploy.install(["sampler", "speculative"])


def _swapped_module(name: str) -> ModuleType:
    _swap_stand_in()
    return import_module(f"fastdeploy.model_executor.layers.sample.{name}")


def swapped_sampler() -> Any:
    return _swapped_module("sampler").Sampler()


def swapped_speculative_sampler() -> Any:
    module = _swapped_module("sampler")
    runner = import_module("upstream.runner")
    return runner.speculative_sampler(SimpleNamespace(sampler=module), "TARGET_MATCH")


def sampling_metadata(
    slots: int, vocab: int, max_length: int, temperature: float = TEMPERATURE
) -> Any:
    """Penalties are neutral, over up to 2,048 ids."""

    def each(value: float) -> Any:
        return to_tensor(np.full((slots, 1), value), "int64" if type(value) is int else "float32")

    half, history = min(1024, max_length // 4), np.full((slots, max_length), -1)
    history[:, : 2 * half] = vocab ** np.random.default_rng(0).random((slots, 2 * half)) - 1
    return _swapped_module("meta_data").SamplingMetadata(
        temperature=each(temperature),
        top_p=each(TOP_P),
        top_k=each(0),
        min_p=each(0.0),
        seed=to_tensor(1000 + np.arange(slots)[:, None], "int64"),
        token_ids_all=to_tensor(history, "int64"),
        prompt_lens=each(half),
        step_idx=each(half),
        min_dec_lens=each(1),
        repetition_penalties=each(1.0),
        frequency_penalties=each(0.0),
        presence_penalties=each(0.0),
        eos_token_ids=to_tensor([[2], [7]], "int64"),
        bad_words_token_ids=to_tensor(np.full((slots, vocab), -1), "int64"),
        bad_words_token_len=to_tensor(np.ones(slots), "int64"),
    )
