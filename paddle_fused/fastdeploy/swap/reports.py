"""What both samplers' steps return besides their tokens, in the forms that the server expects."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from ..releases import Release
from . import entropy, server
from .head_logits import widened

_USUAL_WIDTH = 512  # of the kept sets; a step with a wider one runs again
_LEAST_LOG_MASS = math.log(1e-10)  # upstream's

Reader = Callable[..., Any]  # of entropy.py


def ask(sampler: Any, fields: dict[str, Any], reader: Reader, arguments: dict[str, Any]) -> None:
    """Adds to an op's arguments what the server is set to report."""
    if fields.get("keep_sampling_mask"):
        arguments["max_kept"] = _USUAL_WIDTH
    if server.wants_entropy(sampler):
        if not entropy.is_swapped(reader):
            raise ValueError(f"entropy is on, and {reader.__name__} is not ours")
        arguments["return_entropy"] = True


def to_host(tensor: Tensor, release: Release) -> Tensor:
    if release.pins_logprobs and tensor.place.is_gpu_place() and not server.is_on_dcu():
        return tensor._copy_to(paddle.CUDAPinnedPlace(), False)
    return tensor.cpu()


def logprobs_table(parts: Sequence[Tensor], release: Release) -> Any:
    return server.outputs().LogprobsTensors(*(to_host(part, release) for part in parts))


def add_to_output(
    output: Any,
    release: Release,
    arguments: dict[str, Any],
    results: Sequence[Tensor],
    run_again: Callable[[], Sequence[Tensor]],
    lengths: Tensor | None = None,
) -> None:
    """`results` are an op's, and end in the kept sets and the entropy, if it was asked for those.
    A speculative step has them for each position, of which a request emitted its `lengths`."""
    end = len(results) - ("return_entropy" in arguments)
    if "return_entropy" in arguments:
        output.logits = results[end].reshape([-1])
    if "max_kept" not in arguments:
        return

    # Upstream too waits for the device here, to learn the width.
    counts, log_masses = (tensor.numpy() for tensor in results[end - 2 : end])
    width = int(counts.max(initial=0))
    if width > arguments["max_kept"]:
        arguments["max_kept"] = width
        results = run_again()
    ids = results[end - 3].numpy()[..., :width]
    if lengths is not None:
        emitted = np.arange(ids.shape[1]) < lengths.numpy().reshape(-1, 1)[: len(ids)]
        ids, log_masses = ids[emitted], log_masses[emitted]

    output.logz_per_batch = log_masses.clip(_LEAST_LOG_MASS)
    if release.defers_mask:
        output.sampling_mask = server.on_host(ids), server.on_host(ids >= 0), len(ids)
    else:
        output.sampling_mask = [row[row >= 0] for row in ids]


def around_original(reader: Reader | None = None) -> Callable[[Reader], Reader]:
    """A step that falls back gets float32 logits. It leaves them divided by the temperature, which
    upstream's `reader` would do again, so their entropies are taken here."""

    def wrap(original: Reader) -> Reader:
        @functools.wraps(original)
        def step(sampler: Any, logits: Any, *arguments: Any, **named: Any) -> Any:
            output = original(sampler, widened(logits), *arguments, **named)
            if reader and server.wants_entropy(sampler) and entropy.is_swapped(reader):
                output.logits = entropy.of_rows(output.logits)
            return output

        return step

    return wrap
