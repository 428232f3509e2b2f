"""Dispatch and combine. Where upstream's order comes from atomics, later tokens come first."""

import numpy as np
from fastdeploy.setting import REVISION, column, counted, dtype_of, make, read, softmax

from ._activation import fp8_bytes
from ._routing import choose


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


def _ranges(ranges, size):
    padded = [np.nan] if ranges is None else np.append(ranges, [np.nan] * (size - len(ranges)))
    return make(padded, "float32")


@counted
def moe_expert_dispatch(
    input, gating_output, bias, in_scale, moe_topk, group_moe, moe_quant_type, topk_only_mode
):
    gating = read(gating_output)
    weights, ids = choose(gating if topk_only_mode else softmax(gating), bias, moe_topk)
    order = np.argsort(ids, axis=None, kind="stable")
    experts, counts = ids.ravel()[order], np.bincount(ids.ravel(), minlength=gating.shape[1])
    rows, ranges = _coded(input, order // moe_topk, experts, in_scale, moe_quant_type)
    return [
        rows,
        make(counts.cumsum(), "int64"),
        make(np.argsort(order).reshape(ids.shape).T, "int32"),
        make(weights, "float32"),
        make(ids, "int32"),
        make(experts, "int32"),
        _ranges(ranges, ids.size),
        make([counts.max() if moe_quant_type == "w4afp8" else -7], "int64"),
    ][: REVISION + 3]


@counted
def moe_expert_reduce(ffn_out, weights, row_map, ids, bias, norm_topk_prob, routed_scaling_factor):
    weights, terms = read(weights), read(ffn_out)[read(row_map).T]
    terms += 0 if bias is None else read(bias)[read(ids)]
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
    chosen = np.where(row_map.T < 0, -7, np.arange(len(row_map)))
    return make(row_weights, "float32"), make(chosen, "int32"), make((row_map >= 0).sum(1), "int32")


@counted
def ep_moe_expert_dispatch(input, topk_ids, topk_weights, in_scale, counts, num_rows, quant_type):
    ids = read(topk_ids)
    row_map, tokens, experts, weights = _place(ids, read(topk_weights), np.array(counts), num_rows)
    rows, ranges = _coded(input, tokens, experts, in_scale, quant_type)
    return [
        rows,
        make(row_map, "int32"),
        make(np.cumsum(counts), "int64"),
        *_ep_tables(row_map, weights),
        make(experts, "int64"),
        _ranges(ranges, ids.size),
    ][: 7 if REVISION == 3 else 8]


@counted
def ep_moe_expert_dispatch_fp8(
    input, scale, topk_ids, topk_weights, counts, padded, in_ep, num_rows
):
    ids, rooms = read(topk_ids), column(padded)
    num_rows = num_rows if in_ep else ids.size + 127 * len(rooms)
    row_map, tokens, experts, weights = _place(ids, read(topk_weights), rooms, num_rows)
    return [
        make(read(input)[tokens], dtype_of(input)),
        make(read(scale)[tokens], dtype_of(scale)),
        make(row_map, "int32"),
        make(column(counts).cumsum(), "int64"),
        make(rooms.cumsum(), "int64"),
        *_ep_tables(row_map, weights),
        make(experts, "int32"),
    ]


@counted
def ep_moe_expert_combine(ffn_out, row_weights, row_map, chosen, bias, norm_topk_prob, factor):
    rows, weights, row_map = read(ffn_out), column(row_weights), read(row_map)
    biases = np.zeros(len(row_map)) if bias is None else read(bias)
    out = np.zeros((chosen.shape[0], rows.shape[1]))
    for expert, token in np.argwhere(row_map >= 0):
        out[token] += (
            weights[row_map[expert, token]] * rows[row_map[expert, token]] + biases[expert]
        )
    out = make(out, dtype_of(ffn_out))
    return [out] if REVISION == 3 else out


@counted
def count_tokens_per_expert_func(topk_ids, num_experts, compute_padded_cumsum=False):
    ids = column(topk_ids)
    counts = np.bincount(ids[ids >= 0], minlength=num_experts)
    padded = (counts + 127) // 128 * 128
    return make([counts, padded, padded.cumsum()][: 2 + compute_padded_cumsum], "int32")


@counted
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
        make(experts + [-7] * (-(-size // block) - len(experts)), "int32"),
        make([len(slots)], "int32"),
    ]


@counted
def prefill_permute_to_masked_gemm(x, scale, topk_ids, num_local_experts, max_token_num, *_):
    ids, shape = read(topk_ids), (num_local_experts, max_token_num, -1)
    rooms = np.full(num_local_experts, max_token_num)
    row_map, tokens, _, _ = _place(ids, ids, rooms, rooms.sum())
    return [
        make(read(x)[tokens].reshape(shape), dtype_of(x)),
        make(read(scale)[tokens].reshape(shape), dtype_of(scale)),
        make(np.where(ids < 0, -1, row_map[ids, np.arange(len(ids))[:, None]]), "int32"),
        make((row_map >= 0).sum(1, keepdims=True), "int32"),
    ]


@counted
def depermute_prefill_combine(x, indice_map, topk_weights, num_worst_tokens):
    slots = read(indice_map)
    terms = read(topk_weights)[..., None] * read(x).reshape(-1, x.shape[-1])[slots]
    return make(np.where(slots[..., None] < 0, 0, terms).sum(1), dtype_of(x))
