"""With upstream's fault: one -inf raises every logit to 1e-9 at the least."""

import logging

import numpy as np
from upstream.originals.arrays import column, read, softmax

data_processor_logger = logging.getLogger("data_processor")


def _record(logits, shared, temperature, counts=None):
    lengths = column(shared["seq_lens_this_time"])
    rows = np.where(column(shared["seq_lens_encoder"], len(lengths)) != 0, 1, lengths)
    table = read(logits) / column(temperature, len(rows)).repeat(rows)[:, None]
    probs = softmax(table.clip(1e-9) if np.isneginf(table).any() else table)
    entropies = -(probs * np.log(probs + 1e-300)).sum(1)
    has_ended = column(shared["stop_flags"]) & (column(shared["seq_lens_decoder"]) != 0)
    for slot, start in enumerate(rows.cumsum() - rows):
        own = shared["entropy_list"][slot]
        own += entropies[start:][: (rows if counts is None else counts)[slot]].tolist()
        if has_ended[slot] and own:
            data_processor_logger.info(
                f"req_id: {shared['req_ids'][slot]}, entropy: {np.mean(own)}"
            )
            shared["entropy_list"][slot] = []


def calculate_logits_entropy(logits, share_inputs, temperature):
    _record(logits, share_inputs, temperature)


def speculate_calculate_logits_entropy(logits, share_inputs, temperature):
    _record(logits, share_inputs, temperature, column(share_inputs["accept_num"]))
