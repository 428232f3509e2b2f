"""FastDeploy's ops that edit logits in place."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from ..._paddle import dtype_name, in_dynamic_mode, is_tensor, run
from .sampling import beside

PENALTIES = "penalty_scores frequency_scores presence_scores temperatures bad_tokens"
_LENGTHS = "cur_dec_lens min_dec_lens eos_token_id"

# The order of the op's tensors in each release.
_AS_2_4 = f"token_ids prompt_ids prompt_lens logits {PENALTIES} {_LENGTHS}".split()
_AS_2_5 = f"token_ids prompt_ids prompt_lens logits {PENALTIES} bad_tokens_lens {_LENGTHS}".split()
_AS_2_6 = f"token_ids logits {PENALTIES} bad_tokens_lens prompt_lens {_LENGTHS}".split()


def _is_as_2_6(tensors: Sequence[Any]) -> bool:
    """It has the logits second, where the others have ids."""
    return len(tensors) > 1 and "float" in (dtype_name(tensors[1]) or "")


def name_tensors(function: str, names: Sequence[str], tensors: Sequence[Any]) -> dict[str, Any]:
    for name, tensor in zip(names, tensors):
        if not is_tensor(tensor):
            kind = type(tensor).__name__
            raise TypeError(f"{function}: {name} must be a paddle.Tensor, got {kind}")
    return dict(zip(names, tensors), caller=function)


def _apply_penalties(function: str, tensors: Sequence[Tensor]) -> Tensor:
    if len(tensors) not in (12, 13):
        raise TypeError(f"{function}: takes 12 or 13 tensors, got {len(tensors)}")
    names = _AS_2_5 if len(tensors) == 13 else _AS_2_6 if _is_as_2_6(tensors) else _AS_2_4
    return run("get_token_penalty_multi_scores", name_tensors(function, names, tensors))[0]


def get_token_penalty_multi_scores(*tensors: Tensor) -> Tensor:
    """Applies penalties, temperature and bad tokens to the logits in place, and returns them.

    Takes the positional arguments of FastDeploy 2.4, 2.5 or 2.6: 12, 13 or 12 tensors.
    """
    return _apply_penalties("get_token_penalty_multi_scores", tensors)


def apply_penalty_multi_scores(*tensors: Tensor) -> Tensor:
    """Upstream's Python wrapper of `get_token_penalty_multi_scores`, with the same arguments.

    FastDeploy 2.6 adds `pre_token_ids`, which only other kinds of device use.
    """
    if len(tensors) == 13 and _is_as_2_6(tensors):
        tensors = tensors[:12]
    return _apply_penalties("apply_penalty_multi_scores", tensors)


def _from_host(name: str, values: Any) -> Tensor:
    array = np.asarray(values.cpu() if hasattr(values, "cpu") else values)
    if array.size and array.dtype.kind != "i":
        raise TypeError(f"apply_token_mask: {name} must hold signed integers, got {array.dtype}")
    return paddle.to_tensor(
        array if array.size else array.astype(np.int64), place=paddle.CPUPlace()
    )


def _check_indices(indices: Tensor, *tables: Tensor) -> None:
    """Only those on the host: to read others would wait for the device."""
    if not in_dynamic_mode() or indices.place.is_gpu_place() or not all(map(is_tensor, tables)):
        return
    rows, values = min(table.shape[0] if table.ndim else 0 for table in tables), indices.numpy()
    if values.dtype.kind == "i" and (wrong := values[(values < 0) | (values >= rows)]).size:
        raise ValueError(f"apply_token_mask: indices must be in [0, {rows}), got {wrong[0]}")


def apply_token_mask(
    logits: Tensor,
    token_bitmask: Any,
    indices: Sequence[int] | Tensor | None = None,
    is_cuda_platform: bool = True,
) -> Tensor:
    """Sets to -inf, in place, the tokens that xgrammar's bitmask forbids.

    Only the rows in `indices` change, if it is given, and the mask may then end after the last of
    them. Columns past the mask are forbidden.
    The mask may also be a PyTorch tensor or a NumPy array on the host, as xgrammar makes it.
    """
    if token_bitmask is None:
        return logits
    if not is_tensor(token_bitmask):
        token_bitmask = _from_host("token_bitmask", token_bitmask)
    if indices is not None:
        indices = indices if is_tensor(indices) else _from_host("indices", indices)
        _check_indices(indices, logits, token_bitmask)
    arguments = {
        "logits": logits,
        "token_bitmask": beside(logits, token_bitmask),
        "indices": beside(logits, indices),
    }
    return run("apply_token_mask", arguments)[0]
