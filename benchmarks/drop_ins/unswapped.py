"""The device work of FastDeploy 2.6's sampling steps, from the LM head's output on.

Its own kernel draws, by the class `rejection`; the default class calls one of Paddle's. PyTorch
stands in for Paddle's arithmetic, and leaves out what each function says that it is spared.
"""

from __future__ import annotations

from typing import Any

import paddle
import torch

from ..harness import on_paddles_stream, torch_view

SEED = 1000
TARGET_MATCH, VERIFY_WINDOW = 2, 2


def widened(head: torch.Tensor, vocab: int) -> paddle.Tensor:
    logits = paddle.empty(list(head.shape), "float32")
    with on_paddles_stream():
        torch_view(logits).copy_(head)[:, vocab:].fill_(-torch.inf)
    return logits


def _softmax(logits: paddle.Tensor) -> paddle.Tensor:
    probs = paddle.empty(logits.shape, "float32")
    with on_paddles_stream():
        torch.softmax(torch_view(logits), 1, out=torch_view(probs))
    return probs


def _edits(md: Any) -> tuple[Any, ...]:
    penalties = md.repetition_penalties, md.frequency_penalties, md.presence_penalties
    return *penalties, md.temperature, md.bad_words_token_ids, md.bad_words_token_len


def _eos_hold(md: Any) -> tuple[Any, ...]:
    return md.step_idx, md.min_dec_lens, md.eos_token_ids


def sampler_step(ops: Any, logits: paddle.Tensor, md: Any) -> tuple[paddle.Tensor, paddle.Tensor]:
    """The tokens and the probabilities. It divides `logits` by the temperature."""
    ops.get_token_penalty_multi_scores(
        md.token_ids_all, logits, *_edits(md), md.prompt_lens, *_eos_hold(md)
    )
    probs = _softmax(logits)
    return ops.rejection_top_p_sampling(probs, md.top_p, None, SEED), probs


def speculative_step(ops: Any, logits: paddle.Tensor, md: Any, shared: dict[str, Any]) -> None:
    """Fills `accept_tokens` and `accept_num`."""
    lengths, starts = shared["seq_lens_this_time"], shared["cu_seqlens_q_output"]
    max_length = md.token_ids_all.shape[1]
    ops.speculate_get_token_penalty_multi_scores(
        *(md.token_ids_all, md.prompt_lens, logits, *_edits(md), *_eos_hold(md)),
        *(lengths, shared["batch_id_per_token_output"], starts, max_length),
    )
    probs = _softmax(logits)
    top_p, *_ = ops.build_sampling_params(
        md.top_p, md.top_k, md.seed, lengths, starts, logits.shape[0], 0
    )
    targets = ops.rejection_top_p_sampling(probs, top_p, None, SEED)
    ops.verify_draft_tokens(
        *(shared["accept_tokens"], shared["accept_num"], shared["draft_tokens"], targets),
        *(None, None, None, md.top_p, shared["stop_flags"], shared["seq_lens_encoder"], lengths),
        *(md.eos_token_ids, shared["is_block_step"], starts, shared["reasoning_status"]),
        *(shared["max_dec_len"], md.step_idx, max_length, VERIFY_WINDOW, TARGET_MATCH),
        *(False, False),
    )


def log_softmax(logits: paddle.Tensor) -> torch.Tensor:
    with on_paddles_stream():
        return torch_view(logits).log_softmax(1)


def own_logprobs(logprobs: torch.Tensor, token_ids: paddle.Tensor) -> torch.Tensor:
    """It is spared the clip and the ranks."""
    with on_paddles_stream():
        return logprobs.gather(1, torch_view(token_ids).view(-1, 1))


def kept_counts(probs: paddle.Tensor, top_p: paddle.Tensor) -> torch.Tensor:
    """The sort of the sampling mask. It is spared the ties and the kept mass."""
    with on_paddles_stream():
        ranked = torch_view(probs).sort(descending=True).values
        return (ranked.cumsum(1) - ranked <= torch_view(top_p)[: len(ranked)]).sum(1)


def entropy(logits: paddle.Tensor) -> torch.Tensor:
    """It is spared the loop over the rows, and the test for -inf."""
    with on_paddles_stream():
        return torch.special.entr(torch_view(logits).softmax(1)).sum(1)
