"""Causal attention over the paged KV cache, grouped and latent, with its rotary embeddings."""

import numpy as np

from .memory import op


def attend(queries, keys, values, scale):
    """All are [tokens, heads, width]. The queries belong to the last of the keys."""
    group = queries.shape[1] // keys.shape[1]
    scores = np.einsum("qhd,khd->hqk", queries, keys.repeat(group, axis=1)) * scale
    scores = np.where(np.tri(len(queries), len(keys), len(keys) - len(queries)), scores, -np.inf)
    weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
    weights /= weights.sum(axis=-1, keepdims=True)
    return np.einsum("hqk,khd->qhd", weights, values.repeat(group, axis=1))


def rotate(x, cos, sin, neox):
    """In place. Pairs are neighbours, or in the NeoX style half of the rotated part apart."""
    half = cos.shape[-1]
    pairs = np.s_[:half, half : 2 * half] if neox else np.s_[: 2 * half : 2, 1 : 2 * half : 2]
    first, second = (x[..., part] for part in pairs)
    first[:], second[:] = first * cos - second * sin, second * cos + first * sin


def cells(cache, table, at):
    """Indexes a cache of [blocks, heads, block size, width] as [positions, heads, width]."""
    return table[at // cache.shape[2]], slice(None), at % cache.shape[2]


def requests(a, past):
    """Each slot that has tokens in this step, with their packed rows and their positions."""
    for slot, (start, end) in enumerate(zip(a.cu_seqlens_q, a.cu_seqlens_q[1:])):
        if end > start:
            yield slot, slice(start, end), past[slot] + np.arange(end - start)


@op
def get_block_shape_and_split_kv_block(a):
    """Plans the kernels' tiles. Python reads only whether there are prompts, and decodes."""
    prompt, past = a.seq_lens_encoder[a.slots].max(), a.seq_lens_decoder[a.slots].max()
    # Overlap launches one step after the last. With neither, DeepSeek would fail outside a graph.
    a.max_len_tensor_cpu[1:3] = prompt, past if prompt else max(past, 1)


@op
def append_attention(a):
    if any(name in a for name in ("qkv_bias", "q_norm_weight", "sinks")) or a.sliding_window:
        raise NotImplementedError("the CPU has only plain attention")
    _, kv_heads, _, width = a.key_cache.shape
    heads = a.qkv.reshape(len(a.qkv), a.qkv.shape[1] // width, width).copy()
    q, k, v = np.split(heads, [-2 * kv_heads, -kv_heads], axis=1)
    angles = a.rotary_embs[:, 0, ..., : width // 2]  # a full NeoX table repeats itself
    out = np.zeros_like(q)
    for slot, rows, at in requests(a, a.seq_lens_decoder):
        for x in q[rows], k[rows]:
            rotate(x, *angles[:, at], a.use_neox_rotary_style)
        new = cells(a.key_cache, a.block_tables[slot], at)
        seen = cells(a.key_cache, a.block_tables[slot], np.arange(at[-1] + 1))
        a.key_cache[new], a.value_cache[new] = k[rows], v[rows]
        out[rows] = attend(q[rows], a.key_cache[seen], a.value_cache[seen], width**-0.5)
    return out.reshape(len(out), q.shape[1] * width)


@op
def fused_rotary_position_encoding(a):
    cos, sin = np.split(a.cos_sin_cache[a.position_ids[: len(a.query)], None], 2, axis=-1)
    for x in a.query, a.key:
        rotate(x, cos, sin, a.is_neox)


def write_latents(a, past, wanted):
    latents = np.concatenate([a.kv_nope[:, None], a.kv_pe.reshape(len(a.kv_pe), 1, -1)], axis=-1)
    for slot, rows, at in requests(a, past):
        if wanted[slot]:
            a.kv_cache[cells(a.kv_cache, a.block_tables[slot], at)] = latents[rows]


@op
def prefill_mla_write_cache(a):
    write_latents(a, a.seq_lens_decoder, wanted=a.seq_lens > 0)


@op
def decode_mla_write_cache(a):
    write_latents(a, a.seq_lens, wanted=a.seq_lens_encoder == 0)


@op
def multi_head_latent_attention(a):
    width = a.key_cache.shape[-1]
    q = a.query.reshape(len(a.query), -1, width)
    out = np.zeros_like(q[..., : a.nope_size])
    for slot, rows, at in requests(a, a.seq_lens_decoder):
        if at[0] == 0:  # a prompt, which FlashAttention serves
            continue
        seen = a.key_cache[cells(a.key_cache, a.block_tables[slot], np.arange(at[-1] + 1))]
        out[rows] = attend(q[rows], seen, seen[..., : a.nope_size], a.softmax_scale)
    return out.reshape(len(out), -1)


@op
def merge_prefill_decode_output(a):
    for slot in a.slots:
        if a.seq_lens_encoder[slot] == 0:
            rows = slice(*a.cu_seq_q[slot : slot + 2])
            a.encoder_res[rows] = a.decoder_res[rows]
