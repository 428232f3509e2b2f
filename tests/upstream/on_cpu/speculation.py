"""The target model's books in a speculative step: its rows, and the tokens that it accepts."""

import os

import numpy as np

from . import batch
from .memory import op


def first_rows(a):
    """Where each slot's logits begin. 2.4 gives the padding that was removed before them."""
    if "cu_seqlens_q_output" in a:
        return a.cu_seqlens_q_output
    return np.arange(len(a.output_cum_offsets)) * a.max_seq_len - a.output_cum_offsets


def count_steps(a, slot, tokens):
    """Advances a request over new tokens, up to its end or its limit. Returns how many it took."""
    for count, token in enumerate(tokens, 1):
        a.step_idx[slot] += 1
        if token in a.end_ids or a.step_idx[slot] >= a.max_dec_len[slot]:
            tokens[count - 1] = token if token in a.end_ids else a.end_ids[0]
            a.stop_flags[slot] = True
            return count
    return len(tokens)


def advance(a, slot):
    """Moves past this step's tokens. The last that was accepted begins the next step."""
    count = a.accept_num[slot]
    if a.seq_lens_encoder[slot] == 0 and not a.stop_flags[slot]:
        batch.trace(f"{count - 1} of {a.seq_lens_this_time[slot] - 1} drafts accepted")
    a.seq_lens_decoder[slot] += a.seq_lens_encoder[slot] or count
    a.seq_lens_encoder[slot] = 0
    a.draft_tokens[slot, 0] = a.accept_tokens[slot, count - 1]


def copy_accepted_logits(a, first):
    counts = a.accept_num[a.slots]
    rows = np.repeat(first[a.slots], counts) + batch.ranks(counts)
    a.target_logits[: len(rows)] = a.logits[rows]


@op
def speculate_set_stop_value_multi_seqs(a):
    batch.refuse_stop_sequences(a)


@op
def speculate_schedule_cache(a):
    for slot in a.slots:
        if a.stop_flags[slot]:
            continue
        if a.seq_lens_decoder[slot] < a.prompt_lens[slot]:
            a.accept_num[slot] = 0
            batch.clear(a, slot)
        elif batch.lacks_block(a, slot, a.seq_lens_decoder[slot] + 2 * a.max_draft_tokens + 2):
            a.step_seq_lens_this_time[slot] = a.seq_lens_this_time[slot]
            a.step_draft_tokens[slot] = a.draft_tokens[slot]
            a.accept_num[slot], a.accept_tokens[slot] = 0, -1
            batch.wait_for_block(a, slot)
    batch.note_whether_any_runs(a)


# Since 2.6


@op
def speculate_pre_process(a):
    counts = batch.output_lengths(a)
    owners = batch.owners(counts, len(counts) * a.draft_tokens.shape[1])
    offsets = batch.starts(counts)
    return *batch.get_padding_offset(a), offsets, owners, offsets[-1:]


@op
def unified_update_model_status(a):
    for slot in a.slots:
        if a.stop_flags[slot] or a.is_block_step[slot]:
            a.accept_num[slot] = 0
            batch.clear(a, slot)
            continue
        start = a.prompt_lens[slot] + a.step_idx[slot]
        count = a.accept_num[slot] = count_steps(
            a, slot, a.accept_tokens[slot, : a.accept_num[slot]]
        )
        a.token_ids_all[slot, start : start + count] = a.accept_tokens[slot, :count]
        advance(a, slot)
    batch.note_whether_any_runs(a)


@op
def speculate_get_accept_tokens_and_logits(a):
    counts = a.accept_num[a.slots]
    a.cu_batch_token_offset[: len(counts) + 1] = batch.starts(counts)
    a.token_ids[: counts.sum()] = a.accept_tokens[np.repeat(a.slots, counts), batch.ranks(counts)]
    copy_accepted_logits(a, a.cu_seqlens_q_output)


@op
def build_sampling_params_logprob(a):
    values = np.repeat(a.input_params[: len(a.token_num_per_batch)], a.token_num_per_batch)
    size, spare = a.token_num_output_cpu, values.dtype != bool
    return np.pad(values, (0, size), constant_values=spare)[:size]


# Before 2.6


@op
def speculate_get_padding_offset(a):
    return batch.get_padding_offset(a)


@op
def speculate_get_seq_lens_output(a):
    return batch.output_lengths(a)


@op
def speculate_get_output_padding_offset(a):
    removed = np.insert(a.output_cum_offsets_tmp[:-1], 0, 0)
    return np.repeat(removed, a.seq_lens_output), removed


def candidates(a, row):
    """The tokens that may come at this row, with their probabilities."""
    if os.environ.get("SPECULATE_VERIFY_USE_TARGET_SAMPLING") == "1":
        return a.sampled_token_ids[row : row + 1], [1]
    count = a.actual_candidate_len[row]  # 0 if they all fall short of top-p
    return a.verify_tokens[row, :count], a.verify_scores[row, :count]


@op
def speculate_verify(a):
    """Accepts drafts while they are candidates, and then draws a candidate, or takes the best.

    The kernel also forgives a runner-up before a window of best tokens, which is left out.
    """
    for slot in a.slots:
        if a.stop_flags[slot] or a.is_block_step[slot]:
            continue
        row, tokens = first_rows(a)[slot], []
        if a.seq_lens_encoder[slot] == 0 and not a.benchmark_mode:
            for draft in a.draft_tokens[slot, 1 : a.seq_lens_this_time[slot]]:
                if draft not in candidates(a, row)[0] and not a.accept_all_drafts:
                    break
                tokens.append(draft)
                row += 1
        ids, scores = candidates(a, row)
        reached = ids[np.cumsum(scores) >= np.random.random() * a.topp[slot]]
        tokens.append(reached[0] if len(reached) else a.verify_tokens[row, 0])
        count = a.accept_num[slot] = count_steps(a, slot, tokens)
        a.accept_tokens[slot, :count] = tokens[:count]


@op
def speculate_update(a):
    """Also asks for more drafts after all were accepted, and else for fewer."""
    for slot in a.slots:
        if a.is_block_step[slot]:
            continue
        if a.seq_lens_this_time[slot] > 1 and a.seq_lens_encoder[slot] == 0:
            wanted = a.actual_draft_token_nums[slot]
            wanted += 2 if a.accept_num[slot] == wanted + 1 else -1
            a.actual_draft_token_nums[slot] = np.clip(wanted, 1, a.draft_tokens.shape[1] - 1)
        if a.seq_lens_encoder[slot] or not a.stop_flags[slot]:
            advance(a, slot)
    batch.note_whether_any_runs(a)


@op
def speculate_set_value_by_flags_and_idx(a):
    for slot in a.slots:
        count, end = a.accept_num[slot], a.step_idx[slot] + 1
        if a.stop_flags[slot]:
            a.accept_num[slot] = a.seq_lens_decoder[slot] = 0
        else:
            a.pre_ids[slot, end - count : end] = a.accept_tokens[slot, :count]


@op
def speculate_get_target_logits(a):
    copy_accepted_logits(a, a.ori_cu_batch_token_offset)
