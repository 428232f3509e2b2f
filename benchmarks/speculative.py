"""`verify` beside `sample` on the same rows, and beside the verifiers of three peers."""

from __future__ import annotations

from collections.abc import Callable, Iterator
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
    Peer,
    Peers,
    Shared,
    Target,
    defer,
    optional,
    over_baseline,
    within_peer,
)
from .logit_sets import logit_sets, size_of
from .native import Native
from .rows import GPT2, OTHER_VOCABS, VOCAB, XLM_ROBERTA, batch_name
from .sampling_checks import PeerSupport, check_support, check_verified
from .server import EOS_IDS, LONG_BUFFER, NEUTRAL, History, penalty_options

BATCHES, DRAFTS = [1, 8, 64, 256], [3, 7]
TOP_P = {"top_p": 0.9}
GREEDY = {"temperature": 0.0}
MAIN_FORMS = [
    "top-p",
    "top-p, packed with FastDeploy's buffers",
    "greedy",
    "top-p, with draft_probs",
    "no filter, with draft_probs",
]


def within_sample(factor: float, slack: float) -> Target:
    return over_baseline(f"{factor:g}x sample + {slack:g}", factor, slack)


class Step:
    """Logits, and drafts from a drafter that sees them with standard normal noise."""

    def __init__(self, kind: str, batch: int, count: int, vocab: int) -> None:
        self.batch, self.count = batch, count
        self.rows = logit_sets(kind, batch * (count + 1), torch.float32, vocab)
        self.logits = [Shared(x.torch.view(batch, count + 1, -1)) for x in self.rows]
        self.probs = [
            Shared((x.torch[:, :-1] + torch.randn_like(x.torch[:, :-1])).softmax(2))
            for x in self.logits
        ]
        self.drafts = [
            Shared(q.torch.flatten(0, 1).multinomial(1).view(batch, count)) for q in self.probs
        ]
        self.starts = Shared(torch.arange(batch + 1, dtype=torch.int32) * (count + 1))

    def peer(
        self, call: Contender, tokens: Callable[[Any], Any], top_p: Any, temperature: float
    ) -> Peer:
        """`tokens` makes `[batch, count + 1]` ids of the call's outputs, with -1 after the last."""

        def check(outputs: Any) -> None:
            ids, probs = check_verified(tokens(outputs), self.drafts[0].torch, self.rows[0].torch)
            PeerSupport(probs, 0 if temperature else 1, top_p or 1.0).check(ids)

        return Peer(call, check)


def _cut(ids: torch.Tensor, lengths: torch.Tensor) -> torch.Tensor:
    return ids.where(torch.arange(ids.shape[1], device=ids.device) < lengths[:, None], -1)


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

    return {"vLLM": step.peer(call, lambda outputs: _cut(*outputs), top_p, temperature)}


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

    def tokens(outputs: Any) -> torch.Tensor:
        drawn, _, accepted = outputs
        return _cut(drawn.view(shape), accepted + 1)

    def walking(draw: Contender) -> Peer:
        def call(i: int) -> Any:
            sizes = [places.numel()], shape, [step.batch]
            outputs = [places.new_empty(size, dtype=torch.int32) for size in sizes]
            tree.verify_tree_greedy(*outputs, candidates[i], *links, draw(i).long().view(shape))
            return outputs

        return step.peer(call, tokens, top_p, temperature)

    draws = (
        sampling_peers.from_logits(step.rows, temperature, top_p=top_p)
        if temperature
        else sampling_peers.greedy(step.rows)
    )
    return {name: walking(draw.call) for name, draw in draws.items() if name.startswith("SGLang")}


def flashinfer(step: Step) -> Peers:
    """Its rejection sampler, which weighs the drafts by their probabilities and has no filters."""
    sampling: Any = optional("flashinfer.sampling")
    if not sampling:
        return {}
    drafts = [each.torch.int() for each in step.drafts]
    tallies = [drafts[0].new_zeros(step.batch) for _ in range(2)]  # or each call would fill two

    def after(softmax: sampling_peers.Step) -> Peer:
        def call(i: int) -> Any:
            probs = softmax(step.rows[i].torch).view(step.logits[i].torch.shape)
            return sampling.chain_speculative_sampling(
                step.probs[i].torch, drafts[i], probs, *tallies, seed=i, offset=0
            )

        return step.peer(call, lambda outputs: outputs[0], None, 1.0)

    rows, vocab = step.rows[0].torch.shape
    softmaxes = sampling_peers.softmaxes(rows, vocab, 1.0)
    return {f"{maker} softmax, FlashInfer chain": after(each) for maker, each in softmaxes.items()}


def verify_case(
    table: str,
    name: str,
    kind: str,
    batch: int,
    count: int,
    vocab: int,
    filters: dict[str, Any],
    targets: list[Target],
    packed: bool = False,
    with_probs: bool = False,
    with_buffers: bool = False,
) -> Case:
    step = step_of(kind, batch, count, vocab)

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
        by_request["stop_ids"] = Shared(torch.tensor(EOS_IDS)).paddle
        by_request["max_tokens"] = Shared(torch.full([batch], 100)).paddle
    if with_buffers:
        history = History(NEUTRAL, 2048, LONG_BUFFER)
        token_ids = history.token_ids(batch, vocab)
        by_request |= penalty_options(vocab, history, token_ids, True, like_fastdeploy=True)

    def ours(i: int) -> Any:
        return paddle_fused.verify(
            (step.rows if packed else step.logits)[i].paddle,
            step.drafts[i].paddle,
            draft_probs=step.probs[i].paddle if with_probs else None,
            **by_request,
        )

    def check() -> None:
        given = step.drafts[0].torch, step.rows[0].torch, EOS_IDS if packed else ()
        ids, probs = check_verified(ours(0).token_ids, *given)
        check_support(ids, probs, **({"top_k": 1} if filters is GREEDY else filters))

    def sample(i: int) -> Any:
        return paddle_fused.sample(step.rows[i].paddle, **by_row)

    if with_probs:
        peers = {} if filters else flashinfer(step)
    else:
        peers = sglang(step, **filters) | vllm(step, **filters)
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

    def case(form: str, kind: str, batch: int, count: int, vocab: int) -> Deferred:
        filters, targets, layout = forms[form]
        table = f"verify: {form}" + ("" if kind == "real" else f", {kind} rows")
        name = batch_name(batch, vocab, f"{count} drafts")
        targets = targets if count == 3 and kind == "real" else []
        return defer(
            verify_case, table, name, kind, batch, count, vocab, filters, targets, **layout
        )

    for count, batch, form in product(DRAFTS, BATCHES, forms):
        yield case(form, "real", batch, count, VOCAB)
    for vocab, batch, form in product(OTHER_VOCABS, BATCHES[:-1], MAIN_FORMS):
        yield case(form, "real", batch, 3, vocab)
    for kind, batch in product((GPT2, XLM_ROBERTA, "flat"), BATCHES):
        yield case("top-p, with draft_probs", kind, batch, 3, VOCAB)
