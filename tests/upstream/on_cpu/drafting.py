"""The proposers' ops: n-gram lookup, and the books of the MTP model."""

import numpy as np

from . import batch
from .memory import op
from .speculation import first_rows


def continuation(tokens, longest):
    """What followed the first earlier occurrence of the longest ending that has one."""
    for size in range(longest, 0, -1):
        for start in range(len(tokens) - size):
            if tokens[start : start + size] == tokens[-size:]:
                return tokens[start + size :]
    return []


@op
def ngram_match(a):
    """Looks up the last tokens. 2.6's kernel reads one past them, and so would never draft."""
    for slot in a.slots:
        step = a.step_idx[slot]
        if a.seq_lens_encoder[slot] > 0:
            continue
        if a.seq_lens_decoder[slot] == 0:
            a.seq_lens_this_time[slot] = 0
            continue
        if "token_ids_all" in a:
            known = a.token_ids_all[slot, : a.prompt_lens[slot] + step]
        else:
            known = a.pre_ids[slot, 1 : step + 1]
        most = max(min(a.draft_token_num[slot], a.max_dec_len[slot] - step - 1), 0)
        drafts = continuation(known.tolist(), a.max_ngram_size)[:most]
        a.draft_tokens[slot, 1 : 1 + len(drafts)] = drafts
        a.seq_lens_this_time[slot] = 1 + len(drafts)


@op
def draft_model_preprocess(a):
    """Gives the MTP model the tokens just accepted, and winds it back to where they begin.

    Before 2.6 the kernel gets there by counting the drafts that it made.
    """

    def target(name):
        return getattr(a, f"{'target' if 'max_dec_len' in a else 'base'}_model_{name}")

    for slot in a.slots:
        target("draft_tokens")[slot, 1:] = -1
        step, count = target("step_idx")[slot], a.accept_num[slot]
        near_the_end = "max_dec_len" in a and step + a.num_model_step >= a.max_dec_len[slot]
        if target("stop_flags")[slot] or near_the_end:
            batch.clear(a, slot)
            continue
        a.stop_flags[slot], a.step_idx[slot] = False, step - count
        accepted = a.pre_ids[slot, step - count : step] = a.accept_tokens[slot, :count]
        if prompt := a.seq_lens_encoder[slot]:
            a.input_ids[slot, prompt - 1] = accepted[0]
        else:
            a.seq_lens_decoder[slot] = target("seq_lens_decoder")[slot] - count
            a.draft_tokens[slot, :count] = accepted
        a.seq_lens_this_time[slot] = prompt or count
    batch.note_whether_any_runs(a)


@op
def eagle_get_hidden_states(a):
    """The target's hidden states for those tokens."""
    given = a.base_model_seq_lens_this_time
    counts = a.seq_lens_this_time[: len(given)]
    rows = np.repeat(batch.starts(given)[:-1], counts) + batch.ranks(counts)
    if not gathers_last_rows():
        return a.input[rows]
    padded = np.pad(a.input[rows], [(0, len(a.input) - len(rows)), (0, 0)])
    return padded, np.int32([len(rows)])


def gathers_last_rows():
    """Since 2.6, the MTP model computes logits for each request's last token alone."""
    from fastdeploy.model_executor.ops import gpu

    return hasattr(gpu, "eagle_gather_hidden_states")


@op
def eagle_gather_hidden_states(a):
    counts = a.seq_lens_this_time
    last = a.input[np.cumsum(counts)[counts > 0] - 1]
    return np.pad(last, [(0, len(counts) - len(last)), (0, 0)]), np.int32([len(last)])


@op
def eagle_get_self_hidden_states(a):
    counts = a.last_seq_lens_this_time[a.slots]
    counts = np.where(a.step_idx[a.slots] == 1, np.minimum(counts, 1), counts)
    return a.input[np.cumsum(counts)[a.seq_lens_this_time > 0] - 1]


@op
def draft_model_update(a):
    """Hands each request's new draft to the target, and makes it the next input."""
    if gathers_last_rows():
        last = np.cumsum(a.seq_lens_this_time > 0) - 1
    else:
        last = first_rows(a)[a.slots] + batch.output_lengths(a) - 1
    counts = batch.output_lengths(a)
    for slot in a.slots:
        if a.stop_flags[slot]:
            continue
        token = a.inter_next_tokens[last[slot]]
        a.draft_tokens[slot, 0] = a.base_model_draft_tokens[slot, a.substep + 1] = token
        a.step_idx[slot] += counts[slot]
        a.pre_ids[slot, a.step_idx[slot]] = token
        a.seq_lens_decoder[slot] += a.seq_lens_this_time[slot]
        a.seq_lens_encoder[slot], a.seq_lens_this_time[slot] = 0, 1
        ended = token in a.end_ids or a.step_idx[slot] >= a.max_dec_len[slot]
        if ended and not gathers_last_rows():
            batch.clear(a, slot)
    batch.note_whether_any_runs(a)


@op
def draft_model_postprocess(a):
    for slot in range(len(a.base_model_seq_lens_this_time)):
        if a.base_model_stop_flags[slot]:
            a.base_model_seq_lens_this_time[slot] = 0
        elif a.base_model_seq_lens_encoder[slot] == 0:
            a.base_model_seq_lens_this_time[slot] = np.sum(a.base_model_draft_tokens[slot] != -1)
