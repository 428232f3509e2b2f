"""Dispatch and combine. Where upstream's order comes from atomics, later tokens come first."""

import numpy as np

from .activation import fp8_bytes
from .arrays import column, dtype_of, make, read, softmax
from .routing import choose

__all__ = [
    "count_tokens_per_expert_func",
    "depermute_prefill_combine",
    "ep_moe_expert_combine",
    "ep_moe_expert_dispatch",
    "ep_moe_expert_dispatch_fp8",
    "moe_expert_dispatch",
    "moe_expert_reduce",
    "prefill_permute_to_masked_gemm",
    "tritonmoe_preprocess",
    "tritonmoe_preprocess_func",
]

_UNWRITTEN = -7


def _coded(input, tokens, experts, in_scale, quant_type):
    """The rows, and their ranges if those are found for each."""
    rows, ranges = read(input).reshape(-1, input.shape[-1])[tokens], None
    if quant_type not in ("w4a8", "w4afp8"):
        return make(rows, dtype_of(input)), ranges
    if in_scale is None:
        ranges = np.float32(abs(rows).max(1))
        gains = np.float32(440) / ranges
    else:
        gains = (
            np.float32(127 if quant_type == "w4a8" else 448) * np.float32(column(in_scale))[experts]
        )
    scaled = np.float64(gains[:, None] * np.float32(rows))
    if quant_type == "w4afp8":
        return make(fp8_bytes(scaled), "fp8"), ranges
    return make(np.sign(scaled) * np.floor(abs(scaled).clip(0, 127) + 0.5), "int8"), ranges


def _ranges(ranges):
    return make([np.nan] if ranges is None else ranges, "float32")


def moe_expert_dispatch(
    input,
    gating_output,
    gating_correction_bias,
    w4a8_in_scale,
    moe_topk,
    moe_quant_type,
    topk_only_mode,
):
    """Gives the eight outputs of 2.5 and later. 2.4 has the first seven."""
    gating = read(gating_output).reshape(-1, gating_output.shape[-1])
    scores = gating if topk_only_mode else softmax(gating)
    weights, ids = choose(scores, gating_correction_bias, moe_topk)
    order = np.argsort(ids, axis=None, kind="stable")
    experts, counts = ids.ravel()[order], np.bincount(ids.ravel(), minlength=gating.shape[1])
    quant_type = None if moe_quant_type == "w4a8" and w4a8_in_scale is None else moe_quant_type
    rows, ranges = _coded(input, order // moe_topk, experts, w4a8_in_scale, quant_type)
    return [
        rows,
        make(counts.cumsum(), "int64"),
        make(np.argsort(order).reshape(ids.shape).T, "int32"),
        make(weights, "float32"),
        make(ids, "int32"),
        make(experts, "int32"),
        _ranges(ranges),
        make([counts.max() if moe_quant_type == "w4afp8" else _UNWRITTEN], "int64"),
    ]


def moe_expert_reduce(
    ffn_out,
    top_k_weight,
    permute_indices_per_token,
    top_k_indices,
    down_proj_bias,
    norm_topk_prob,
    routed_scaling_factor,
):
    weights, terms = read(top_k_weight), read(ffn_out)[read(permute_indices_per_token).T]
    if down_proj_bias is not None:
        terms += read(down_proj_bias).reshape(-1, terms.shape[-1])[read(top_k_indices)]
    out = (weights[..., None] * terms).sum(1) / (weights.sum(1)[:, None] if norm_topk_prob else 1)
    return make(out * routed_scaling_factor, dtype_of(ffn_out))


def _place(ids, weights, rooms, num_rows):
    """The [E, T] map, and each row's token, expert and weight."""
    row_map = np.full((len(rooms), len(ids)), -1)
    tokens, experts, row_weights = (
        np.zeros(num_rows, int),
        np.full(num_rows, -1),
        np.full(num_rows, np.nan),
    )
    for expert, first in enumerate(np.cumsum(rooms) - rooms):
        for row, (token, k) in enumerate(np.argwhere(ids == expert)[::-1], first):
            row_map[expert, token], tokens[row], experts[row] = row, token, expert
            row_weights[row] = weights[token, k]
    return row_map, tokens, experts, row_weights


def _ep_tables(row_map, row_weights):
    chosen = np.where(row_map.T < 0, _UNWRITTEN, np.arange(len(row_map)))
    return make(row_weights, "float32"), make(chosen, "int32"), make((row_map >= 0).sum(1), "int32")


def ep_moe_expert_dispatch(
    input,
    topk_ids,
    topk_weights,
    up_gate_proj_in_scale,
    token_nums_per_expert,
    token_nums_this_rank,
    moe_quant_type,
):
    rooms = np.array(token_nums_per_expert)
    row_map, tokens, experts, weights = _place(
        read(topk_ids), read(topk_weights), rooms, token_nums_this_rank
    )
    rows, ranges = _coded(input, tokens, experts, up_gate_proj_in_scale, moe_quant_type)
    return [
        rows,
        make(row_map, "int32"),
        make(rooms.cumsum(), "int64"),
        *_ep_tables(row_map, weights),
        make(experts, "int64"),
        _ranges(ranges),
    ]


def _as_kernel_reads(scale, tokens, use_in_ep):
    """Outside expert parallelism, packed exponents are taken for column-major, as padded."""
    values = read(scale)
    if use_in_ep or values.dtype.kind == "f" or not scale.is_contiguous():
        return values
    return np.resize(values, (values.shape[1], -(-tokens // 4) * 4)).T


def ep_moe_expert_dispatch_fp8(
    input,
    scale,
    topk_ids,
    topk_weights,
    token_nums_per_expert,
    token_nums_per_expert_padded,
    use_in_ep,
    token_nums_this_rank_padded,
):
    ids, rooms = read(topk_ids), column(token_nums_per_expert_padded)
    num_rows = token_nums_this_rank_padded if use_in_ep else ids.size + 127 * len(rooms)
    row_map, tokens, experts, weights = _place(ids, read(topk_weights), rooms, num_rows)
    return [
        make(read(input)[tokens], dtype_of(input)),
        make(_as_kernel_reads(scale, len(ids), use_in_ep)[tokens], dtype_of(scale)),
        make(row_map, "int32"),
        make(column(token_nums_per_expert).cumsum(), "int64"),
        make(rooms.cumsum(), "int64"),
        *_ep_tables(row_map, weights),
        make(experts, "int32"),
    ]


def ep_moe_expert_combine(ffn_out, expert_scales_float, permute_indices_per_token, down_proj_bias):
    rows, weights = read(ffn_out), column(expert_scales_float)
    row_map = read(permute_indices_per_token)
    biases = np.zeros(len(row_map)) if down_proj_bias is None else read(down_proj_bias)
    out = np.zeros((row_map.shape[1], rows.shape[1]))
    for expert, token in np.argwhere(row_map >= 0):
        row = row_map[expert, token]
        out[token] += weights[row] * rows[row] + biases[expert]
    return make(out, dtype_of(ffn_out))


def count_tokens_per_expert_func(topk_ids, num_experts, compute_padded_cumsum=False):
    ids = column(topk_ids)
    counts = np.bincount(ids[ids >= 0], minlength=num_experts)
    padded = (counts + 127) // 128 * 128
    return make([counts, padded, padded.cumsum()][: 2 + compute_padded_cumsum], "int32")


def tritonmoe_preprocess(topk_ids, num_experts, GEMM_BLOCK_SIZE_M):
    ids, block, slots, experts = column(topk_ids), GEMM_BLOCK_SIZE_M, [], []
    for expert in range(-1, num_experts):
        own = list(np.flatnonzero(ids == expert)[::-1])
        slots += own + [len(ids)] * (-len(own) % block)
        experts += [expert] * (len(slots) // block - len(experts))
    size = (
        len(ids) * block if len(ids) <= num_experts else len(ids) + (num_experts + 1) * (block - 1)
    )
    return [
        make(slots + [len(ids)] * (size - len(slots)), "int32"),
        make(experts + [_UNWRITTEN] * (-(-size // block) - len(experts)), "int32"),
        make([len(slots)], "int32"),
    ]


tritonmoe_preprocess_func = tritonmoe_preprocess


def prefill_permute_to_masked_gemm(x, scale, topk_ids, num_local_experts, max_token_num):
    ids, shape = read(topk_ids), (num_local_experts, max_token_num)
    rooms = np.full(num_local_experts, max_token_num)
    row_map, tokens, _, _ = _place(ids, ids, rooms, rooms.sum())
    return [
        make(read(x)[tokens.reshape(shape)], dtype_of(x)),
        make(read(scale)[tokens.reshape(shape)], dtype_of(scale)),
        make(np.where(ids < 0, -1, row_map[ids, np.arange(len(ids))[:, None]]), "int32"),
        make((row_map >= 0).sum(1, keepdims=True), "int32"),
    ]


def depermute_prefill_combine(x, indice_map, topk_weights, num_worst_tokens):
    slots = read(indice_map)
    terms = read(topk_weights)[..., None] * read(x).reshape(-1, x.shape[-1])[slots]
    sums = np.where(slots[..., None] < 0, 0, terms).sum(1)
    return make(np.where((slots < 0).all(1, keepdims=True), np.nan, sums), dtype_of(x))
