"""The ops that keep a batch's books: packing its tokens, stopping, and waiting for blocks."""

import os
import sys

import numpy as np

from .memory import op


def trace(fact):
    """Puts in the worker's log what no response tells."""
    if os.environ.get("UPSTREAM_TRACE"):
        print(f"[on_cpu] {fact}", file=sys.stderr, flush=True)


def starts(lengths):
    return np.concatenate([[0], np.cumsum(lengths)]).astype(np.int32)


def owners(lengths, size):
    """The slot of each packed row. With overlapped steps, `size` is a guess that may be too big."""
    slots = np.repeat(np.arange(len(lengths), dtype=np.int32), lengths)
    return np.pad(slots, (0, size - len(slots)), constant_values=-1)


def ranks(lengths):
    """The place of each packed row among those of its slot."""
    return np.arange(lengths.sum()) - np.repeat(starts(lengths)[:-1], lengths)


def output_lengths(a):
    """Rows of logits for each slot: one for a prompt, and else one for each token."""
    lengths = a.seq_lens_this_time
    return np.where(a.seq_lens_encoder[: len(lengths)] > 0, np.minimum(lengths, 1), lengths)


def clear(a, slot):
    a.stop_flags[slot] = True
    a.seq_lens_this_time[slot] = a.seq_lens_encoder[slot] = a.seq_lens_decoder[slot] = 0


def note_whether_any_runs(a):
    a.not_need_stop[0] = not a.stop_flags[a.slots].all()


def lacks_block(a, slot, position):
    block = position // a.block_size
    return block < a.block_tables.shape[1] and a.block_tables[slot, block] < 0


def wait_for_block(a, slot):
    a.is_block_step[slot] = True
    a.step_seq_lens_decoder[slot] = a.seq_lens_decoder[slot]
    clear(a, slot)


def refuse_stop_sequences(a):
    if a.stop_seqs_len.any():
        raise NotImplementedError("stop sequences have no form for the CPU")


@op
def get_padding_offset(a):
    lengths, size = a.seq_lens_this_time, int(np.sum(a.token_num))
    trace(f"{np.count_nonzero(lengths)} requests in a step")
    ids, offsets = np.full(size, 2, np.int64), starts(lengths)
    for slot in a.slots:
        drafts = "draft_tokens" in a and a.seq_lens_encoder[slot] == 0
        source = a.draft_tokens if drafts else a.input_ids
        ids[offsets[slot] : offsets[slot + 1]] = source[slot, : lengths[slot]]
    return ids, owners(lengths, size), offsets, offsets


def positions(a):
    lengths = a.seq_lens_this_time
    return np.repeat(a.seq_lens_decoder[: len(lengths)], lengths) + ranks(lengths)


@op
def get_position_ids_and_slot_mapping(a):
    at = positions(a)
    blocks = a.block_tables[a.batch_id_per_token[: len(at)], at // a.block_size]
    a.position_ids[: len(at)] = at
    a.slot_mapping[: len(at)] = blocks * a.block_size + at % a.block_size


@op
def get_position_ids_and_mask_encoder_batch(a):
    at = positions(a)
    a.position_ids[: len(at)] = at
    if "mask_encoder_batch" in a:
        prompts = a.seq_lens_encoder[a.slots] > 0
        a.mask_encoder_batch[: len(at)] = np.repeat(prompts, a.seq_lens_this_time)


@op
def rebuild_padding(a):
    """The hidden states that get logits. With speculation they are packed, and else by slot."""
    counts = output_lengths(a)
    rows = np.repeat(a.cum_offsets[1 : len(counts) + 1] - counts, counts) + ranks(counts)
    if "batch_id_per_token_output" in a:
        size, places = len(a.batch_id_per_token_output), np.arange(len(rows))
    elif "output_padding_offset" in a:
        return a.tmp_out[rows]
    else:
        size, places = len(a.cum_offsets) - 1, np.flatnonzero(counts)
    out = np.zeros((size, a.tmp_out.shape[1]), a.tmp_out.dtype)
    out[places] = a.tmp_out[rows]
    return out


@op
def set_value_by_flags_and_idx(a):
    """Adds the last step's token to the history that the penalties read."""
    for slot in a.slots:
        step, prompt = a.step_idx[slot], a.seq_lens_encoder[slot]
        if not a.stop_flags[slot] and step > 0 and prompt + a.seq_lens_decoder[slot] > 0:
            token = a.input_ids[slot, max(prompt - 1, 0)]
            if "token_ids_all" in a:
                a.token_ids_all[slot, a.prompt_lens[slot] + step] = token
            else:
                a.pre_ids[slot, step] = token


@op
def set_stop_value_multi_ends(a):
    refuse_stop_sequences(a)
    for slot, token in enumerate(a.topk_ids):
        may_end = "min_tokens" not in a or a.step_idx[slot] >= a.min_tokens[slot]
        if a.stop_flags[slot] and a.seq_lens[slot] == 0:
            a.topk_ids[slot] = -1
            continue
        if a.stop_flags[slot] or (may_end and token in a.end_ids):
            a.stop_flags[slot], token = True, a.end_ids[0]
        a.topk_ids[slot] = a.next_tokens[slot] = token


@op
def update_inputs_v1(a):
    for slot in a.slots:
        seen = a.seq_lens_decoder[slot] + a.seq_lens_this_time[slot]
        if seen < a.prompt_lens[slot]:  # the scheduler sends the prompt's next chunk, if any
            a.topk_ids[slot] = -1
            clear(a, slot)
        elif a.stop_flags[slot]:
            clear(a, slot)
        else:
            a.seq_lens_decoder[slot], a.seq_lens_encoder[slot] = seen, 0
            a.seq_lens_this_time[slot] = 1
            a.input_ids[slot, 0] = a.next_tokens[slot]
            if lacks_block(a, slot, seen):
                wait_for_block(a, slot)
    note_whether_any_runs(a)


@op
def recover_decode_task(a):
    drafts = "draft_tokens" in a
    ahead = 2 * a.max_draft_tokens + 1 if drafts else 0
    for slot in a.slots:
        seen = a.step_seq_lens_decoder[slot]
        if a.is_block_step[slot] and not lacks_block(a, slot, seen + ahead):
            a.is_block_step[slot] = a.stop_flags[slot] = False
            a.seq_lens_decoder[slot], a.seq_lens_encoder[slot] = seen, 0
            a.seq_lens_this_time[slot] = a.step_seq_lens_this_time[slot] if drafts else 1
            if drafts:
                a.draft_tokens[slot] = a.step_draft_tokens[slot]


@op
def step_paddle(a):
    """Before 2.6 the profile run frees its blocks, to a list that the default scheduler ignores."""


@op
def speculate_step_paddle(a):
    """The same, with speculation."""


@op
def custom_numpy_to_tensor(a):
    a.tensor.flat[: a.numpy_array.size] = a.numpy_array.ravel()
    return a.tensor


@op
def get_stop(a):
    return a.not_need_stop


@op
def set_stop(a):
    a.not_need_stop[0] = a.flag


@op
def set_data_ipc(a):
    """Offers the KV cache to other processes. Without prefix caching there are none."""


@op
def unset_data_ipc(a):
    """Takes that offer back."""
