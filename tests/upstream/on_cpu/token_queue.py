"""The queue that takes each step's tokens from the worker to the engine.

A datagram socket stands for the System V queue. A message holds the start of each of the engine's
buffers. The first number of the first is unread, unless it is -2 for "no message".
"""

import functools
import os
import pickle
import socket

import numpy as np

from .memory import op

SLOTS, SPECULATIVE_SLOTS, TOKENS_A_STEP, LOGPROBS = 512, 256, 6, 21
PREEMPTED = -9


def address():
    return f"\0fastdeploy tokens {os.environ['INFERENCE_MSG_QUEUE_ID']}"


@functools.cache
def inbox():
    end = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
    end.bind(address())
    return end


def send(a, header, tokens, *more):
    if a.rank_id > 0:  # all ranks have the same tokens
        return
    buffers = [np.concatenate([[1, *header], tokens.ravel()]), *more]
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as end:
        end.sendto(pickle.dumps(buffers), address())


def receive(*buffers):
    for buffer, values in zip(buffers, pickle.loads(inbox().recv(1 << 18))):
        buffer[: values.size] = values.ravel()


def packs_the_width():
    """Only 2.6 tells the engine how many logprobs a token has. The others always send 21."""
    from fastdeploy.utils import current_package_version

    return current_package_version() == "2.6.0"


def table(columns, width):
    """Rows of logprobs or their ids, padded or cut to the width."""
    columns = columns.reshape(len(columns), -1)[:, :width]
    return np.pad(columns, [(0, 0), (0, width - columns.shape[1])], constant_values=-1)


def unless_preempted(a, values):
    if "preempted_idx" not in a:
        return values
    return np.where(a.preempted_idx[: len(values)] == 1, PREEMPTED, values)


def finished_counts(a, counts, size):
    """A chunk that does not end its prompt yields nothing."""
    counts = np.where(a.seq_lens_decoder < a.prompt_lens, 0, counts)
    return np.pad(unless_preempted(a, counts), (0, size - len(counts)))


@op
def save_output(a):
    send(a, [len(a.x)], unless_preempted(a, a.x))


@op
def get_output(a):
    receive(a.x)


@op
def save_output_topk(a):
    count = min(len(a.x), len(a.topk_ids))
    width = a.topk_ids[0].size if packs_the_width() else LOGPROBS
    ids = table(a.topk_ids[:count], width)
    ids[:, 0] = unless_preempted(a, a.x[:count])
    header = count | width << 16 if packs_the_width() else count
    send(a, [header], ids, table(a.logprob_scores[:count], width), a.ranks)


@op
def get_output_topk(a):
    receive(a.x, a.scores, a.ranks)


@op
def speculate_save_output(a):
    counts = finished_counts(a, a.accept_num, SPECULATIVE_SLOTS)
    send(a, [len(a.accept_tokens), *counts], table(a.accept_tokens, TOKENS_A_STEP))


@op
def speculate_get_output(a):
    receive(a.x)


@op
def speculate_save_output_topk(a):
    batch, counts = len(a.token_num_per_batch), finished_counts(a, a.token_num_per_batch, SLOTS)
    ids = np.zeros((batch, TOKENS_A_STEP, LOGPROBS), np.int64)
    scores, ranks = np.zeros(ids.shape, np.float32), np.zeros(ids.shape[:2], np.int64)
    for slot in np.flatnonzero(counts > 0):
        count = counts[slot]
        rows = a.cu_batch_token_offset[slot] + np.arange(count)
        ids[slot, :count] = table(a.logprob_token_ids[rows], LOGPROBS)
        ids[slot, :count, 0] = a.sampled_token_ids[slot, :count]
        scores[slot, :count] = table(a.logprob_scores[rows], LOGPROBS)
        ranks[slot, :count] = a.logprob_ranks[rows]
    width = a.logprob_token_ids[0].size if packs_the_width() else 0
    send(a, [a.message_flag | width << 8, batch, *counts], ids, scores, ranks)


@op
def speculate_get_output_topk(a):
    receive(a.output_tokens, a.output_scores, a.output_ranks)
