"""The samplers, from NumPy to NumPy."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import paddle
from numpy.typing import ArrayLike

from .._library import library
from ._calls import OURS, Ops, map_arrays, on_device
from .sampling import Floats, Integers
from .tensors import to_numpy, to_tensor

# The emulator, which runs GPU kernels on the CPU, takes milliseconds for each row.
DRAWS = 200 if library.kernels.startswith("emulator") else 4000

_VALUES_A_CALL = 2**24


def _as_arrays(result: Any) -> Any:
    return result._make(None if part is None else to_numpy(part) for part in result)


def _at_first_step(options: dict[str, Any]) -> dict[str, Any]:
    """A seed needs an offset."""
    return options if options.get("seed") is None else {"offset": 0, **options}


def sample(logits: ArrayLike, dtype: str = "float32", *, ops: Ops = OURS, **options: Any) -> Any:
    return _as_arrays(ops.sample(to_tensor(logits, dtype), **on_device(_at_first_step(options))))


def verify(logits: ArrayLike, draft_ids: ArrayLike, dtype: str = "float32", **options: Any) -> Any:
    tensors = to_tensor(logits, dtype), to_tensor(draft_ids, "int64")
    return _as_arrays(OURS.verify(*tensors, **on_device(_at_first_step(options))))


def sampling_probs(
    logits: ArrayLike, dtype: str = "float32", *, ops: Ops = OURS, **options: Any
) -> Floats:
    return to_numpy(ops.sampling_probs(to_tensor(logits, dtype), **on_device(options)))


def repeated_tensor(rows: ArrayLike, count: int, dtype: str = "float32") -> paddle.Tensor:
    return paddle.to_tensor(np.repeat(to_tensor(rows, dtype).numpy(), count, axis=0))


def draw_ids(
    function: Callable[..., Any],
    rows: ArrayLike,
    *arguments: Any,
    count: int = DRAWS,
    dtype: str = "float32",
    seed: int = 1,
    **options: Any,
) -> Integers:
    """`[B, count]` independent ids from a sampler that returns `(values, ids)`.

    Rows and per-row options are repeated. Calls after the first take the seeds after `seed`.
    """
    batch, width = np.shape(rows)
    num_calls = min(-(-count * batch * width // _VALUES_A_CALL), count)
    repeats = -(-count // num_calls)
    x = repeated_tensor(rows, repeats, dtype)
    arguments, options = on_device(
        map_arrays(lambda array: np.repeat(array, repeats, axis=0), (arguments, options))
    )
    calls = (function(x, *arguments, seed=seed + step, **options) for step in range(num_calls))
    return np.hstack([to_numpy(call[1]).reshape(batch, repeats) for call in calls])[:, :count]


def draw(
    logits: ArrayLike,
    count: int = DRAWS,
    dtype: str = "float32",
    *,
    ops: Ops = OURS,
    **options: Any,
) -> Integers:
    """`[B, count]` independent tokens from `sample`."""

    def sampler(x: paddle.Tensor, **tensors: Any) -> tuple[None, paddle.Tensor]:
        return None, ops.sample(x, **_at_first_step(tensors)).token_ids

    return draw_ids(sampler, logits, count=count, dtype=dtype, **options)
