"""`verify` beside `sample` on the same rows, and beside vLLM's and SGLang's verifiers."""

from __future__ import annotations

from collections.abc import Iterator
from functools import lru_cache
from itertools import product
from typing import Any

import torch

import paddle_fused

from . import sampling_peers
from .harness import (
    Case,
    Contender,
    Deferred,
    Peers,
    Shared,
    Target,
    as_torch,
    defer,
    optional,
    within_peer,
)
from .logit_sets import logit_sets, size_of
from .native import Native
from .rows import XLM_ROBERTA, VOCAB
from .sampling_checks import CHECKED_ROWS, check_support
from .server import LONG_BUFFER, NEUTRAL, History, penalty_options

BATCHES, DRAFTS = [1, 8, 64, 256], [3, 7]
TOP_P = {"top_p": 0.9}
GREEDY = {"temperature": 0.0}


def within_sample(factor: float, slack: float) -> Target:
    text = f"{factor:g}x sample + {slack:g}"
    return Target(text, lambda times: factor * times["baseline"] + slack)


class Step:
    """Logits, and drafts from a drafter that sees them with standard normal noise."""

    def __init__(self, kind: str, batch: int, count: int) -> None:
        self.batch, self.count = batch, count
        self.rows = logit_sets(kind, batch * (count + 1))
        self.logits = [Shared(x.torch.view(batch, count + 1, -1)) for x in self.rows]
        self.probs = [
            Shared((x.torch[:, :-1] + torch.randn_like(x.torch[:, :-1])).softmax(2))
            for x in self.logits
        ]
        self.drafts = [
            Shared(q.torch.flatten(0, 1).multinomial(1).view(batch, count)) for q in self.probs
        ]
        self.starts = Shared(torch.arange(batch + 1, dtype=torch.int32) * (count + 1))


step_of = lru_cache(maxsize=1)(Step)


def vllm(step: Step, top_p: float = 1.0, temperature: float = 1.0) -> Peers:
    sampler: Any = optional("vllm.v1.worker.gpu.spec_decode.rejection_sampler_utils")
    filters: Any = optional("vllm.v1.sample.ops.topk_topp_triton")
    if not sampler:
        return {}
    each, rows = step.count + 1, torch.arange(step.batch * (step.count + 1), device="cuda")
    inputs = [torch.nn.functional.pad(d.torch, (1, 0)).flatten().int() for d in step.drafts]
    seeds, ps = rows[: step.batch], torch.full([len(rows)], top_p, device="cuda")
    layout = step.starts.torch, rows, seeds.int(), (rows // each).int(), (rows % each).int()
    temperatures = torch.full([step.batch], temperature, device="cuda")

    def call(i: int) -> Any:
        logits = step.rows[i].torch
        if top_p < 1:  # its filter works in place, so vLLM too makes this copy
            logits = filters.apply_top_k_top_p_triton(logits.clone(), None, ps)
        return sampler.rejection_sample(
            logits, None, inputs[i], *layout, temperatures, seeds, step.count
        )

    return {"vLLM": call}


def sglang(step: Step, top_p: float | None = None, temperature: float = 1.0) -> Peers:
    """The fastest ways to a token for every row, and then SGLang's walk along the drafts."""
    tree: Any = optional("sglang.kernels.ops.speculative.tree")
    if not tree:
        return {}
    shape = step.batch, step.count + 1
    places = torch.arange(shape[0] * shape[1], device="cuda").view(shape)
    children = (places % shape[1] + 1).where(places % shape[1] < step.count, -1)
    links = places, children, torch.full_like(places, -1)
    candidates = [torch.nn.functional.pad(drafts.torch, (1, 0)) for drafts in step.drafts]

    def walking(draw: Contender) -> Contender:
        def call(i: int) -> Any:
            sizes = [places.numel()], shape, [step.batch]
            outputs = [places.new_empty(size, dtype=torch.int32) for size in sizes]
            tree.verify_tree_greedy(*outputs, candidates[i], *links, draw(i).long().view(shape))
            return outputs

        return call

    draws = (
        sampling_peers.from_logits(step.rows, temperature, top_p=top_p)
        if temperature
        else sampling_peers.greedy(step.rows)
    )
    return {name: walking(draw) for name, draw in draws.items() if name.startswith("SGLang")}


def verify_case(
    table: str,
    name: str,
    kind: str,
    batch: int,
    count: int,
    filters: dict[str, Any],
    targets: list[Target],
    packed: bool = False,
    with_probs: bool = False,
    with_buffers: bool = False,
) -> Case:
    step = step_of(kind, batch, count)

    def options(size: int) -> dict[str, Any]:
        """A server packs its rows, and passes each option as a tensor."""
        if not packed:
            return {**filters, "seed": 1, "offset": 0}
        columns = {"temperature": 1.0, **filters, "offset": 0}
        tensors = {key: torch.full([size, 1], value) for key, value in columns.items()}
        tensors["seed"] = torch.arange(size)
        return {key: Shared(values).paddle for key, values in tensors.items()}

    by_request, by_row = options(batch), options(batch * (count + 1))
    if packed:
        by_request["row_starts"] = step.starts.paddle
        by_request["stop_ids"] = Shared(torch.tensor([2, 7])).paddle
        by_request["max_tokens"] = Shared(torch.full([batch], 100)).paddle
    if with_buffers:
        history = History(NEUTRAL, 2048, LONG_BUFFER)
        token_ids = history.token_ids(batch, VOCAB)
        by_request |= penalty_options(VOCAB, history, token_ids, True, like_fastdeploy=True)

    def ours(i: int) -> Any:
        return paddle_fused.verify(
            (step.rows if packed else step.logits)[i].paddle,
            step.drafts[i].paddle,
            draft_probs=step.probs[i].paddle if with_probs else None,
            **by_request,
        )

    def check() -> None:
        ids, drafts = as_torch(ours(0).token_ids), step.drafts[0].torch
        goes_on = (ids[:, :-1] == drafts) & ~(packed & ((drafts == 2) | (drafts == 7)))
        assert (ids[:, 0] >= 0).all() and (goes_on == (ids[:, 1:] >= 0)).all(), "a wrong length"
        emitted = (ids.flatten() >= 0).nonzero()[:CHECKED_ROWS, 0]
        probs = step.rows[0].torch[emitted].double().softmax(1)
        limits = {"top_k": 1} if filters is GREEDY else filters
        check_support(Shared(ids.flatten()[emitted]).paddle, probs, **limits)

    def sample(i: int) -> Any:
        return paddle_fused.sample(step.rows[i].paddle, **by_row)

    peers = {} if with_probs else vllm(step, **filters) | sglang(step, **filters)
    return Case(table, name, size_of(step.rows), 0, ours, check, peers, targets, sample)


def cases(native: Native) -> Iterator[Deferred]:
    matched, weighed = within_sample(1.1, 3), within_sample(1.5, 8)
    beats_vllm, packed, with_probs = (
        within_peer("vLLM", 0.2),
        {"packed": True},
        {"with_probs": True},
    )
    forms: dict[str, tuple[dict[str, Any], list[Target], dict[str, bool]]] = {
        "top-p": (TOP_P, [matched, beats_vllm], {}),
        "top-p, packed with per-request tensors": (TOP_P, [matched, beats_vllm], packed),
        "top-p, packed with FastDeploy's buffers": (TOP_P, [], {**packed, "with_buffers": True}),
        "greedy": (GREEDY, [matched, within_peer("vLLM", 1.03)], {}),
        "top-p, with draft_probs": (TOP_P, [weighed], with_probs),
        "no filter, with draft_probs": ({}, [weighed], with_probs),
        "top-k and top-p, with draft_probs": ({**TOP_P, "top_k": 50}, [weighed], with_probs),
    }
    for count, batch, form in product(DRAFTS, BATCHES, forms):
        filters, targets, layout = forms[form]
        name, targets = f"{count} drafts, batch {batch}", targets if count == 3 else []
        yield defer(
            verify_case, f"verify: {form}", name, "real", batch, count, filters, targets, **layout
        )
    for kind, batch in product((XLM_ROBERTA, "flat"), BATCHES):
        table, name = f"verify: top-p, with draft_probs, {kind} rows", f"3 drafts, batch {batch}"
        yield defer(verify_case, table, name, kind, batch, 3, TOP_P, [], with_probs=True)
