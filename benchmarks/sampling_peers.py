"""The samplers of FlashInfer, SGLang and vLLM, each with the softmax or the copy that it needs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Union

import torch

from .harness import Contender, Peers, Shared, optional

Option = Union[float, torch.Tensor]  # a number if all rows agree, which FlashInfer likes best
Step = Callable[[torch.Tensor], torch.Tensor]
Route = Callable[[torch.Tensor, int], torch.Tensor]  # takes a seed too, and gives ids


def greedy(xs: Sequence[Shared]) -> Peers:
    peers: Peers = {"PyTorch argmax": lambda i: xs[i].torch.argmax(1)}
    sglang: Any = optional("sglang.kernels.ops.sampling.argmax_jit")
    vllm: Any = optional("vllm.v1.worker.gpu.sample.greedy_argmax")
    if sglang:
        peers["SGLang"] = lambda i: sglang.argmax(xs[i].torch)
    if vllm:
        peers["vLLM"] = lambda i: vllm.greedy_argmax(xs[i].torch)
    return peers


def _per_row(value: Option, rows: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    return torch.as_tensor(value, dtype=dtype, device="cuda").expand(rows).contiguous()


def _softmaxes(rows: int, vocab: int, temperature: Option) -> dict[str, Step]:
    flashinfer: Any = optional("flashinfer.sampling")
    sglang: Any = optional("sglang.kernels.ops.sampling.softmax_jit")
    temperatures = _per_row(temperature, rows)
    softmaxes: dict[str, Step] = {"FlashInfer": lambda x: flashinfer.softmax(x, temperature)}
    if sglang and vocab % 4 == 0:  # it takes only whole vectors
        softmaxes["SGLang"] = lambda x: sglang.softmax(x, temperatures)
    return softmaxes


def _flashinfer(
    rows: int, vocab: int, temperature: Option, top_k: Option | None, top_p: Option | None
) -> dict[str, Route]:
    """Each of its draws from probabilities after each softmax, and its draws from logits."""
    flashinfer: Any = optional("flashinfer.sampling")
    cake: Any = optional("flashinfer.cake_sampling")
    if not flashinfer:
        return {}
    is_unscaled = isinstance(temperature, float) and temperature == 1

    routes: dict[str, Route] = {}
    draws: dict[str, Route] = {}
    if top_k is not None:
        draws["joint"] = lambda probs, i: flashinfer.top_k_top_p_sampling_from_probs(
            probs, top_k, top_p, filter_apply_order="joint", seed=i, offset=0
        )
        if isinstance(top_k, int):
            draws["cake"] = lambda probs, i: cake.top_k_top_p_sampling_from_probs(
                probs, top_k, top_p, philox_seed=i, philox_offset=0
            )
        if is_unscaled:
            routes["FlashInfer from logits"] = lambda x, i: (
                flashinfer.top_k_top_p_sampling_from_logits(x, top_k, top_p, seed=i, offset=0)
            )
    elif top_p is not None:
        draws["top-p"] = lambda probs, i: flashinfer.top_p_sampling_from_probs(
            probs, top_p, seed=i, offset=0
        )
    else:
        draws["draw"] = lambda probs, i: flashinfer.sampling_from_probs(probs, seed=i, offset=0)
        if is_unscaled:
            routes["FlashInfer from logits"] = lambda x, i: flashinfer.sampling_from_logits(
                x, seed=i, offset=0
            )

    def chain(softmax: Step, draw: Route) -> Route:
        return lambda x, i: draw(softmax(x), i)

    for maker, softmax in _softmaxes(rows, vocab, temperature).items():
        for name, draw in draws.items():
            routes[f"{maker} softmax, FlashInfer {name}"] = chain(softmax, draw)
    return routes


def _sglang_unfiltered(rows: int, vocab: int, temperature: Option) -> dict[str, Route]:
    sglang: Any = optional("sglang.kernels.ops.sampling.softmax_jit")
    temperatures, ks = _per_row(temperature, rows), _per_row(vocab, rows, torch.int32)
    if not sglang:
        return {}
    return {"SGLang": lambda x, i: sglang.softmax_sample(x, temperatures, top_ks=ks)[2]}


def _vllm(
    rows: int, temperature: Option, top_k: Option | None, top_p: Option | None, owns_logits: bool
) -> dict[str, Route]:
    gumbel: Any = optional("vllm.v1.worker.gpu.sample.gumbel")
    filters: Any = optional("vllm.v1.sample.ops.topk_topp_triton")
    if not gumbel:
        return {}
    seeds = positions = torch.arange(rows, device="cuda")
    requests, temperatures = seeds.int(), _per_row(temperature, rows)
    ks = None if top_k is None else _per_row(top_k, rows, torch.int32)
    ps = None if top_p is None else _per_row(top_p, rows)
    scales, is_filtered = bool((temperatures != 1).any()), ks is not None or ps is not None

    def draw(logits: torch.Tensor, i: int) -> torch.Tensor:
        if (scales or is_filtered) and not owns_logits:  # these work in place, so vLLM too copies
            logits = logits.to(torch.float32, copy=True)
        if scales:
            gumbel.apply_temperature(logits, requests, temperatures)
        if is_filtered:
            logits = filters.apply_top_k_top_p_triton(
                logits, ks, ps, has_topp_only_rows=not isinstance(top_k, int)
            )
        return gumbel.gumbel_sample(logits, requests, temperatures, seeds, positions, False, False)

    return {"vLLM": draw}


def from_logits(
    xs: Sequence[Shared],
    temperature: Option = 1.0,
    top_k: Option | None = None,
    top_p: Option | None = None,
    penalize: Step | None = None,
) -> Peers:
    """Every route from logits to a token. `penalize` goes first, and returns a copy."""
    rows, vocab = xs[0].torch.shape
    routes = _flashinfer(rows, vocab, temperature, top_k, top_p)
    if top_k is None and top_p is None:
        routes |= _sglang_unfiltered(rows, vocab, temperature)
    if penalize:
        routes = {f"vLLM penalties, {name}": route for name, route in routes.items()}
    routes |= _vllm(rows, temperature, top_k, top_p, owns_logits=bool(penalize))

    def contender(route: Route) -> Contender:
        return lambda i: route(penalize(xs[i].torch) if penalize else xs[i].torch, i)

    return {name: contender(route) for name, route in routes.items()}


def vllm_penalties(
    history: torch.Tensor, prompt_len: int, vocab: int, values: Sequence[float]
) -> Step | None:
    """vLLM keeps a histogram of each request, whose upkeep is not timed."""
    vllm: Any = optional("vllm.v1.worker.gpu.sample.penalties")
    if not vllm:
        return None

    def counts(ids: torch.Tensor) -> torch.Tensor:
        return ids.new_zeros(len(ids), vocab).scatter_add_(1, ids, torch.ones_like(ids)).int()

    in_prompt, generated = as_bitmask(counts(history[:, :prompt_len]) > 0), history[:, prompt_len:]
    rows = torch.arange(len(history), device="cuda", dtype=torch.int32)
    numbers = [_per_row(value, len(history)) for value in values]
    state = rows, rows, torch.zeros_like(rows), *numbers, in_prompt, counts(generated)

    def penalize(logits: torch.Tensor) -> torch.Tensor:
        copy = logits.to(torch.float32, copy=True)
        vllm.apply_penalties(copy, *state)
        return copy

    return penalize


def as_bitmask(flags: torch.Tensor) -> torch.Tensor:
    bits = flags.view(len(flags), -1, 32).long() << torch.arange(32, device="cuda")
    return bits.sum(2).int()


def with_logprobs(peers: Peers, xs: Sequence[Shared], count: int) -> Peers:
    vllm: Any = optional("vllm.v1.worker.gpu.sample.logprob")
    flashinfer: Any = optional("flashinfer.topk")

    def without_ranks(logits: torch.Tensor, count: int, drawn: torch.Tensor) -> torch.Tensor:
        best = flashinfer.top_k(logits, count, sorted=True)[1]
        return vllm.compute_token_logprobs(logits, torch.cat([drawn[:, None], best], 1))

    def reporting(peer: Contender, report: Any) -> Contender:
        return lambda i: report(xs[i].torch, count, peer(i).long())

    reports = {"vLLM logprobs": vllm.compute_topk_scores} if vllm else {}
    if vllm and flashinfer:
        reports["FlashInfer top-k, vLLM logprobs"] = without_ranks
    return {
        f"{name}, {way}": reporting(peer, report)
        for name, peer in peers.items()
        for way, report in reports.items()
    }


def top_p_from_probs(xs: Sequence[Shared], top_p: float) -> Peers:
    flashinfer: Any = optional("flashinfer.sampling")
    peers: Peers = {
        "FlashInfer": lambda i: flashinfer.top_p_sampling_from_probs(
            xs[i].torch, top_p, seed=i, offset=0
        )
    }
    return peers if flashinfer else {}


def top_k_top_p_from_probs(
    xs: Sequence[Shared], top_k: int, top_p: float, only_joint: bool = False
) -> Peers:
    flashinfer: Any = optional("flashinfer.sampling")
    if not flashinfer:
        return {}

    def in_order(order: str) -> Contender:
        return lambda i: flashinfer.top_k_top_p_sampling_from_probs(
            xs[i].torch, top_k, top_p, filter_apply_order=order, seed=i, offset=0
        )

    joint = {"FlashInfer joint": in_order("joint")}
    if only_joint:
        return joint
    cake: Any = optional("flashinfer.cake_sampling")
    return {
        **joint,
        "FlashInfer top-k first": in_order("top_k_first"),
        "FlashInfer renorm, top-p": lambda i: flashinfer.top_p_sampling_from_probs(
            flashinfer.top_k_renorm_probs(xs[i].torch, top_k), top_p, seed=i, offset=0
        ),
        "FlashInfer cake": lambda i: cake.top_k_top_p_sampling_from_probs(
            xs[i].torch, top_k, top_p, philox_seed=i, philox_offset=0
        ),
    }


def top_k_renorm(xs: Sequence[Shared], top_k: int) -> Peers:
    flashinfer: Any = optional("flashinfer.sampling")
    peers: Peers = {"FlashInfer": lambda i: flashinfer.top_k_renorm_probs(xs[i].torch, top_k)}
    return peers if flashinfer else {}
