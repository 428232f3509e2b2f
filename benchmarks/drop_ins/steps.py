"""The swapped samplers' whole steps and their reports for RL, beside those of unswapped.py."""

from __future__ import annotations

from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import torch

import paddle_fused
from paddle_fused._paddle import run
from paddle_fused.fastdeploy.releases import RELEASES
from paddle_fused.fastdeploy.swap.head_logits import HeadLogits, logits_arguments
from paddle_fused.fastdeploy.swap.sampler_step import step_arguments

from .. import stand_in
from ..harness import LEVEL, Case, Contender, Deferred, Peer, Shared, as_torch, defer
from ..logit_sets import logit_sets, size_of
from ..models import VOCABS
from ..rows import VOCAB, batch_name
from ..sampling_checks import CHECKED_ROWS, FAST_MATH, PeerSupport, check_support, check_verified
from ..scoring import KEPT_WIDTH, drawn_ids
from ..server import BATCHES, EOS_IDS, LONG_BUFFER, SHORT_BUFFER, step_of, within_plain
from ..stand_in import TEMPERATURE, TOP_P
from . import unswapped
from .race import Check

PADDING = 267  # of Qwen3's vocabulary
PROMPT_ROWS = [256, 2048]


@lru_cache(maxsize=1)
def _metadata(width: int, max_length: int, temperature: float) -> Any:
    return stand_in.sampling_metadata(max(BATCHES), width, max_length, temperature)


def _probs(logits: torch.Tensor, temperature: float = TEMPERATURE) -> torch.Tensor:
    return (logits[:CHECKED_ROWS].double() / temperature).softmax(1)


def _check_close(actual: Any, expected: torch.Tensor) -> None:
    values = as_torch(actual)[: len(expected)].double().reshape(expected.shape)
    torch.testing.assert_close(values, expected, rtol=0, atol=FAST_MATH)


def long_buffer_case(table: str, name: str, batch: int, from_head: bool) -> Case:
    """Beside the plain call of `sample`, and beside the other engines."""
    step = step_of("real", batch, torch.bfloat16 if from_head else torch.float32)
    sampler, md = stand_in.swapped_sampler(), _metadata(VOCAB, LONG_BUFFER, TEMPERATURE)
    vocab = VOCAB - PADDING * from_head

    def ours(i: int) -> Any:
        logits = step.xs[i].paddle
        return sampler(HeadLogits(logits, vocab) if from_head else logits, md, []).sampled_token_ids

    def check() -> None:
        check_support(ours(0), _probs(step.xs[0].torch[:, :vocab]), top_p=TOP_P)

    peers = {} if from_head else step.plain_routes
    targets = within_plain(1, 5) if from_head else within_plain(1.15, 4)
    return Case(table, name, size_of(step.xs), 0, ours, check, peers, targets, step.plain)


class Head:
    """The LM head's output, whose last columns are padding."""

    def __init__(self, rows: int, width: int) -> None:
        self.xs, self.vocab = logit_sets("real", rows, torch.bfloat16, width), width - PADDING
        self.real = self.xs[0].torch[:, : self.vocab]

    def ours(self, i: int) -> HeadLogits:
        return HeadLogits(self.xs[i].paddle, self.vocab)

    def theirs(self, i: int) -> Any:
        return unswapped.widened(self.xs[i].torch, self.vocab)

    def race(self, table: str, name: str, ours: Contender, theirs: Contender, check: Check) -> Case:
        peers = {"FastDeploy": Peer(theirs, check, True)} if stand_in.installed_ops() else {}
        return Case(table, name, size_of(self.xs), 0, ours, lambda: check(ours(0)), peers, [LEVEL])

    def check_logprobs(self, outputs: Any) -> None:
        ids, logprobs = outputs
        ids = as_torch(ids).reshape(-1, 1)[:CHECKED_ROWS]
        _check_close(logprobs, _probs(self.real, 1).gather(1, ids).log())


def _server(rows: int, width: int, temperature: float = TEMPERATURE) -> tuple[Head, Any, Any]:
    """The logits, the sampling metadata and FastDeploy's own ops."""
    return Head(rows, width), _metadata(width, SHORT_BUFFER, temperature), stand_in.installed_ops()


def sampler_case(
    table: str, name: str, batch: int, width: int, temperature: float = TEMPERATURE
) -> Case:
    head, md, ops = _server(batch, width, temperature)
    sampler = stand_in.swapped_sampler()
    return head.race(
        table,
        name,
        lambda i: sampler(head.ours(i), md, []).sampled_token_ids,
        lambda i: unswapped.sampler_step(ops, head.theirs(i), md)[0],
        PeerSupport(_probs(head.real, temperature), top_p=TOP_P).check,
    )


def speculative_case(table: str, name: str, batch: int, width: int) -> Case:
    """With one draft, as by default. It is the best token."""
    head, md, ops = _server(2 * batch, width)
    sampler, drafts = stand_in.swapped_speculative_sampler(), head.real[::2].argmax(1, keepdim=True)
    zeros = torch.zeros(batch, dtype=torch.int32)
    buffers = {
        "draft_tokens": drafts.expand(batch, 2),
        "accept_tokens": drafts.expand(batch, 2),
        "seq_lens_this_time": zeros + 2,
        "cu_seqlens_q_output": 2 * torch.arange(batch + 1, dtype=torch.int32),
        "batch_id_per_token_output": torch.arange(2 * batch, dtype=torch.int32) // 2,
        "max_dec_len": zeros.long() + SHORT_BUFFER,
        **dict.fromkeys(["accept_num", "seq_lens_encoder", "reasoning_status"], zeros),
        **dict.fromkeys(["stop_flags", "is_block_step"], zeros.bool()),
    }
    shared = {key: Shared(values).paddle for key, values in buffers.items()}

    def check(_: Any) -> None:
        ids, lengths = as_torch(shared["accept_tokens"]), as_torch(shared["accept_num"])
        emitted = ids.where(torch.arange(2, device="cuda") < lengths[:, None], -1)
        tokens, probs = check_verified(emitted, drafts, head.real.float() / TEMPERATURE, EOS_IDS)
        PeerSupport(probs, top_p=TOP_P).check(tokens)
        lengths.zero_()  # so that the other side's check cannot pass on this result

    return head.race(
        table,
        name,
        lambda i: sampler(head.ours(i), md, SHORT_BUFFER, shared, 2 * batch, 0).sampled_token_ids,
        lambda i: unswapped.speculative_step(ops, head.theirs(i), md, shared),
        check,
    )


def _step_op(head: Head, md: Any, **report: Any) -> Contender:
    """What the swapped step launches. Neither side copies its report to the host."""
    release, fields = RELEASES[0], vars(md)
    return lambda i: run("sampler_step", step_arguments(release, head.ours(i), fields) | report)


def logprob_case(table: str, name: str, batch: int, width: int) -> Case:
    head, md, ops = _server(batch, width)
    step = _step_op(head, md, num_logprobs=0)

    def theirs(i: int) -> Any:
        logits = head.theirs(i)
        logprobs = unswapped.log_softmax(logits)
        ids, _ = unswapped.sampler_step(ops, logits, md)
        return ids, unswapped.own_logprobs(logprobs, ids)

    return head.race(table, name, lambda i: step(i)[1:3], theirs, head.check_logprobs)


def mask_case(table: str, name: str, batch: int, width: int) -> Case:
    head, md, ops = _server(batch, width)
    step = _step_op(head, md, max_kept=KEPT_WIDTH)

    def theirs(i: int) -> Any:
        return unswapped.kept_counts(unswapped.sampler_step(ops, head.theirs(i), md)[1], md.top_p)

    def check(counts: Any) -> None:
        ranked = _probs(head.real).sort(descending=True).values
        ahead, counts = ranked.cumsum(1) - ranked, as_torch(counts)[:CHECKED_ROWS]
        least, most = ((ahead < TOP_P + error).sum(1) for error in (-FAST_MATH, FAST_MATH))
        assert ((least <= counts) & (counts <= most)).all(), "a wrong count"

    return head.race(table, name, lambda i: step(i)[2], theirs, check)


def entropy_case(table: str, name: str, batch: int, width: int) -> Case:
    head, md, ops = _server(batch, width)
    step = _step_op(head, md, return_entropy=True)

    def theirs(i: int) -> Any:
        logits = head.theirs(i)
        unswapped.sampler_step(ops, logits, md)
        return unswapped.entropy(logits)

    def check(entropy: Any) -> None:
        _check_close(entropy, torch.special.entr(_probs(head.real)).sum(1))

    return head.race(table, name, lambda i: step(i)[1], theirs, check)


def prompt_case(table: str, name: str, rows: int, width: int) -> Case:
    head = Head(rows, width)
    ids = Shared(drawn_ids(head.real)).paddle

    def ours(i: int) -> Any:
        scored = paddle_fused.token_logprobs(token_ids=ids, **logits_arguments(head.ours(i)))
        return ids, scored.logprobs

    def theirs(i: int) -> Any:
        return ids, unswapped.own_logprobs(unswapped.log_softmax(head.theirs(i)), ids)

    return head.race(table, name, ours, theirs, head.check_logprobs)


def cases() -> Iterator[Deferred]:
    for from_head in False, True:
        table = "FastDeploy's swapped Sampler" + ", bf16" * from_head
        for batch in BATCHES:
            yield defer(long_buffer_case, table, f"batch {batch}", batch, from_head)

    forms = {
        "FastDeploy's sampler step": sampler_case,
        "FastDeploy's sampler step, with logprobs": logprob_case,
        "FastDeploy's sampler step, with the sampling mask": mask_case,
        "FastDeploy's sampler step, with entropy": entropy_case,
        "FastDeploy's speculative step": speculative_case,
    }
    for width in VOCABS:
        for batch in BATCHES:
            for table, build in forms.items():
                yield defer(build, table, batch_name(batch, width), batch, width)
        for batch in BATCHES:  # FastDeploy then skips its pass over the penalties
            table, name = "FastDeploy's sampler step, at temperature 1", batch_name(batch, width)
            yield defer(sampler_case, table, name, batch, width, 1.0)
        for rows in PROMPT_ROWS:
            name = batch_name(rows, width)
            yield defer(prompt_case, "FastDeploy's prompt logprobs", name, rows, width)
