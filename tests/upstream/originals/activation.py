"""Activations and FP8 quantisers. What upstream leaves unwritten is NaN here."""

import numpy as np

from .arrays import column, dtype_of, make, overwrite, read, rounded

__all__ = [
    "dynamic_per_token_scaled_fp8_quant",
    "fused_mask_swiglu_fp8_quant",
    "gelu_tanh",
    "group_swiglu_with_masked",
    "masked_per_token_quant",
    "per_token_quant",
    "per_token_quant_padding",
    "swigluoai",
]

_CODES = np.arange(127)
_E4M3 = np.where(_CODES < 8, _CODES / 512, (8 + _CODES % 8) * 2.0 ** (_CODES // 8 - 10))


def fp8_bytes(x):
    """The nearest code, with ties to the even one."""
    size = np.minimum(np.nan_to_num(abs(x)), 448)
    above = np.searchsorted(_E4M3, size).clip(1, 126)
    excess = 2 * size - _E4M3[above] - _E4M3[above - 1]
    code = np.where((excess > 0) | (excess == 0) & (above % 2 == 0), above, above - 1)
    return code + 128 * np.signbit(x)


def _swiglu(x):
    g, u = np.split(x, 2, -1)
    return u * g / (1 + np.exp(-g))


def _dead_rows(x, counts):
    return (np.arange(x.shape[1]) >= column(counts)[:, None])[..., None]


def _in_blocks(x, use_ue8m0):
    assert not use_ue8m0, "only float scales are here"
    blocks = np.float32(x).reshape(*x.shape[:-1], -1, 128)
    ranges = np.maximum(abs(blocks).max(-1, keepdims=True), np.float32(1e-10))
    codes = fp8_bytes(blocks * np.float32(448) / ranges).reshape(x.shape)
    return [make(codes, "fp8"), make(ranges[..., 0] / np.float32(448), "float32")]


def group_swiglu_with_masked(fc1_out_tensor, token_nums_per_expert):
    x = read(fc1_out_tensor)
    hidden = np.where(_dead_rows(x, token_nums_per_expert), np.nan, _swiglu(x))
    return make(hidden, dtype_of(fc1_out_tensor))


def swigluoai(fc1_out_tensor, alpha, limit, type):
    assert type == "interleave", "only gpt-oss's form is here"
    x = read(fc1_out_tensor)
    gate, up = np.minimum(x[:, ::2], limit), x[:, 1::2].clip(-limit, limit)
    return make((up + 1) * gate / (1 + np.exp(-alpha * gate)), dtype_of(fc1_out_tensor))


def gelu_tanh(input):
    x = read(input)
    return make(x / 2 * (1 + np.tanh(0.7978845608028654 * (x + 0.044715 * x**3))), dtype_of(input))


def per_token_quant(input, block_size, use_ue8m0=False):
    return _in_blocks(read(input), use_ue8m0)


def per_token_quant_padding(input, block_size, use_ue8m0=False):
    q, scale = _in_blocks(read(input), use_ue8m0)
    spare = [(0, -len(scale) % 4), (0, 0)]
    return [q, make(np.pad(read(scale), spare, constant_values=np.nan), "float32")]


def masked_per_token_quant(input, recv_expert_count, block_size):
    x = read(input)
    return _in_blocks(np.where(_dead_rows(x, recv_expert_count), np.nan, x), False)


def fused_mask_swiglu_fp8_quant(input, token_nums_per_expert, block_size, use_ue8m0=False):
    x = rounded(_swiglu(read(input)), "bfloat16")
    return _in_blocks(np.where(_dead_rows(x, token_nums_per_expert), np.nan, x), use_ue8m0)


def dynamic_per_token_scaled_fp8_quant(out, input, scales, scale_ub):
    x = np.float32(read(input)).reshape(-1, input.shape[-1])
    codes = read(out).reshape(-1, x.shape[1])
    ranges = np.minimum(
        abs(x).max(1, keepdims=True), np.float32(scale_ub if scale_ub > 0 else np.inf)
    )
    scale = ranges / np.float32(448)
    with np.errstate(all="ignore"):
        codes[: len(x)] = fp8_bytes(x / scale if x.shape[1] % 8 else x * (1 / scale))
    overwrite(out, codes)
    overwrite(scales, scale)
