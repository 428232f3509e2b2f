"""The ops of a speculative step."""

import numpy as np
from fastdeploy.setting import best_first, column, counted, dtype_of, make, overwrite, read

from ._sampling import penalize

_MODULUS = 2**63 - 2


@counted
def speculate_get_token_penalty_multi_scores(*arguments):
    form, (*tensors, lengths, row_map, starts, max_len) = len(arguments), arguments
    prompt_lens = column(tensors.pop(1)) if form == 16 else None
    bad_lens = column(tensors.pop(7)) if form > 14 else None
    history, logits, *reals, bad, steps, least, eos = tensors
    rows, history, bad = np.float32(read(logits)), read(history), read(bad)
    row_map, starts, steps, least, eos = map(column, (row_map, starts, steps, least, eos))
    reals = np.float32([column(each) for each in reals])
    for r, row in enumerate(rows):
        slot = row_map[r] if form > 14 else (r + row_map[r]) // max_len
        if not 0 <= slot < len(lengths):
            continue
        position = r - (starts[slot] if form > 14 else slot * max_len - starts[slot])
        generated = (
            history[slot, prompt_lens[slot] :][: steps[slot]] if form == 16 else history[slot]
        )
        banned = bad[slot, : bad_lens[slot]] if form > 14 else np.atleast_2d(bad)[0]
        is_held = steps[slot] >= 0 and steps[slot] + position < least[slot]
        generated = generated if steps[slot] >= 0 else generated[:0]
        penalize(row, [], generated, banned, eos, is_held, *reals[:, slot])
    return overwrite(logits, rows)


@counted
def top_p_candidates(probs, top_p, row_map, candidates_len, max_seq_len):
    rows, top_p = read(probs), column(top_p)
    entries = column(row_map, len(rows))
    slots = np.where(entries < len(top_p), entries, (np.arange(len(rows)) + entries) // max_seq_len)
    ids = best_first(rows)[:, :candidates_len]
    scores = np.take_along_axis(rows, ids, 1)
    reached = np.float32(scores).cumsum(1) >= top_p[slots, None]
    lens = np.where(reached.any(1), reached.argmax(1) + 1, candidates_len * (top_p[slots] == 1))
    after = reached.any(1)[:, None] & (np.arange(candidates_len) >= lens[:, None])
    scores[after], ids[after] = 0, 0
    return [make(scores, dtype_of(probs)), make(ids, "int64"), make(lens, "int32")]


@counted
def build_sampling_params(top_p, top_k, seed, lengths, row_starts, num_rows, increment):
    batch, seeds = len(lengths), column(seed).astype(object)
    starts = column(row_starts, batch + 1)
    slots = np.repeat(np.arange(batch), np.diff(starts))
    own_seeds = (seeds[slots] + 4 * (np.arange(num_rows) - starts[slots])) % _MODULUS
    seeds[:batch] += increment
    overwrite(seed, seeds % _MODULUS)
    per_row = (
        (column(top_p)[slots], "float32"),
        (column(top_k)[slots], "int64"),
        (own_seeds, "int64"),
    )
    return [make(values[:, None], dtype) for values, dtype in per_row]


@counted
def verify_draft_tokens(
    accept_tokens, accept_num, draft_tokens, targets, candidates, scores, lens, top_p, *state
):
    """Under `topp` the last token is always the best candidate."""
    *tensors, _, _, strategy, reject_all, accept_all = state
    stopped, prefill, lengths, eos, blocked, starts, reasoning, most, steps = map(column, tensors)
    drafts, emitted = read(draft_tokens)[:, 1:], np.full(accept_tokens.shape, -1)
    if strategy == 0:
        allowed = [ids[:length] for ids, length in zip(read(candidates), column(lens))]
        finals = read(candidates)[:, 0]
    else:
        finals = column(targets)
        allowed = finals[:, None]
    for slot in range(len(lengths)):
        count = 0 if stopped[slot] or blocked[slot] else starts[slot + 1] - starts[slot]
        refuses = reject_all or prefill[slot] or reasoning[slot] == 1
        for j, row in enumerate(range(starts[slot], starts[slot] + count)):
            goes_on = (
                j + 1 < count and not refuses and (accept_all or drafts[slot, j] in allowed[row])
            )
            token = drafts[slot, j] if goes_on else finals[row]
            at_limit = steps[slot] + j + 1 >= most[slot]
            emitted[slot, j] = eos[0] if at_limit and token not in eos else token
            if at_limit or token in eos or not goes_on:
                break
    overwrite(accept_tokens, emitted)
    overwrite(accept_num, (emitted >= 0).sum(1))
