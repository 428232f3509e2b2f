"""The ops of a speculative step. 2.4 finds a row's request by its offset in a padded batch."""

import numpy as np

from .arrays import best_first, column, dtype_of, make, overwrite, read
from .sampling import bad_words, given, penalize, penalty_table

__all__ = [
    "build_sampling_params",
    "speculate_get_token_penalty_multi_scores",
    "top_p_candidates",
    "verify_draft_tokens",
]

_MODULUS = 2**63 - 2


def _requests(num_rows, named):
    """Each row's request."""
    if "batch_id_per_token_output" in named:
        return column(named["batch_id_per_token_output"], num_rows)
    offsets = column(named["output_padding_offset"], num_rows)
    return (np.arange(num_rows) + offsets) // named["max_seq_len"]


def _first_rows(named):
    if "cu_seqlens_q_output" in named:
        return column(named["cu_seqlens_q_output"])
    offsets = column(named["output_cum_offsets"])
    return np.arange(len(offsets)) * named["max_seq_len"] - offsets


def speculate_get_token_penalty_multi_scores(
    logits, bad_tokens, cur_len, min_len, eos_token_id, seq_lens_this_time, **named
):
    rows, reals, starts = np.float32(read(logits)), penalty_table(named), _first_rows(named)
    history = read(given(named.get("token_ids_all"), named.get("pre_ids")))
    banned = bad_words(bad_tokens, named.get("bad_tokens_len"))
    steps, least, eos = map(column, (cur_len, min_len, eos_token_id))
    for r, (row, slot) in enumerate(zip(rows, _requests(len(rows), named))):
        if not 0 <= slot < len(seq_lens_this_time):
            continue
        generated = history[slot] if steps[slot] >= 0 else history[slot, :0]
        if "prompt_lens" in named:
            generated = generated[column(named["prompt_lens"])[slot] :][: steps[slot]]
        is_held = steps[slot] >= 0 and steps[slot] + r - starts[slot] < least[slot]
        penalize(row, [], generated, banned(slot), eos, is_held, *reals[slot])
    return overwrite(logits, rows)


def top_p_candidates(probs, top_p, candidates_len, **named):
    rows = read(probs)
    slots = _requests(len(rows), named)
    top_p = column(top_p)[slots]
    ids = best_first(rows)[:, :candidates_len]
    scores = np.take_along_axis(rows, ids, 1)
    reached = np.float32(scores).cumsum(1) >= top_p[:, None]
    lens = np.where(reached.any(1), reached.argmax(1) + 1, candidates_len * (top_p == 1))
    after = reached.any(1)[:, None] & (np.arange(candidates_len) >= lens[:, None])
    after[slots < 0], lens[slots < 0] = True, 0
    scores[after], ids[after] = 0, 0
    return [make(scores, dtype_of(probs)), make(ids, "int64"), make(lens, "int32")]


def build_sampling_params(
    top_p,
    top_k,
    infer_seed,
    seq_lens_this_time,
    cu_seqlens_q_output,
    token_num_output_cpu,
    increment_value,
):
    batch, seeds = len(seq_lens_this_time), column(infer_seed).astype(object)
    starts = column(cu_seqlens_q_output, batch + 1)
    slots = np.repeat(np.arange(batch), np.diff(starts))
    own_seeds = (seeds[slots] + 4 * (np.arange(len(slots)) - starts[slots])) % _MODULUS
    seeds[:batch] = (seeds[:batch] + increment_value) % _MODULUS
    overwrite(infer_seed, seeds)
    per_row = (
        (column(top_p)[slots], "float32"),
        (column(top_k)[slots], "int64"),
        (own_seeds, "int64"),
    )
    return [make(np.resize(values, (token_num_output_cpu, 1)), kind) for values, kind in per_row]


def verify_draft_tokens(
    step_output_ids,
    step_output_len,
    step_input_ids,
    target_tokens,
    candidate_ids,
    candidate_lens,
    verify_strategy,
    reject_all,
    accept_all,
    **named,
):
    """Under `topp`, upstream draws the last token. Here it is the best candidate."""
    names = """stop_flags is_block_step seq_lens_encoder seq_lens_this_time reasoning_status
        cu_seqlens_q_output end_tokens max_dec_len step_idx"""
    stopped, blocked, prefill, lengths, reasoning, starts, eos, most, steps = (
        column(named[name]) for name in names.split()
    )
    drafts, emitted = read(step_input_ids)[:, 1:], np.full(step_output_ids.shape, -1)
    if verify_strategy == 0:
        allowed = [ids[:length] for ids, length in zip(read(candidate_ids), column(candidate_lens))]
        finals = read(candidate_ids)[:, 0]
    else:
        finals = column(target_tokens)
        allowed = finals[:, None]
    for slot, length in enumerate(lengths):
        has_no_rows = starts[slot] in starts[slot + 1 : slot + 2]  # the last end may be absent
        if stopped[slot] or blocked[slot] or has_no_rows:
            continue
        refuses = reject_all or prefill[slot] or reasoning[slot] == 1
        for j in range(length):
            row = starts[slot] + j
            goes_on = j + 1 < length and not refuses
            goes_on = goes_on and (accept_all or drafts[slot, j] in allowed[row])
            token = drafts[slot, j] if goes_on else finals[row]
            if goes_on and accept_all and token in eos:
                token = 5
            at_limit = steps[slot] + j + 1 >= most[slot]
            emitted[slot, j] = eos[0] if at_limit and token not in eos else token
            if at_limit or token in eos or not goes_on:
                break
    overwrite(step_output_ids, emitted)
    overwrite(step_output_len, (emitted >= 0).sum(1))
