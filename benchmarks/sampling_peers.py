"""The samplers of FlashInfer, SGLang and vLLM, each with the softmax or the copy that it needs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache, partial
from types import SimpleNamespace
from typing import Any, Union

import torch

from .harness import Contender, Peer, Peers, Shared, optional
from .sampling_checks import (
    CHECKED_ROWS,
    FAST_MATH,
    PeerSupport,
    check_peer_logprobs,
    check_renormalized,
)

Option = Union[float, torch.Tensor]  # a number if all rows agree, which FlashInfer likes best
Step = Callable[[torch.Tensor], torch.Tensor]
Route = Callable[[torch.Tensor, int], torch.Tensor]  # takes a seed too, and gives ids


def _checked_draws(
    calls: dict[str, Contender],
    probs: Callable[[], torch.Tensor],
    top_k: Option | None,
    top_p: Option | None,
) -> Peers:
    @cache
    def support() -> PeerSupport:
        return PeerSupport(probs(), _checked_rows(top_k, 0), _checked_rows(top_p, 1.0))

    def check(joint: bool, ids: torch.Tensor) -> None:
        support().check(ids, joint)

    return {name: Peer(call, partial(check, "joint" in name)) for name, call in calls.items()}


def _checked_rows(value: Option | None, default: float) -> Any:
    if isinstance(value, torch.Tensor):
        return value[:CHECKED_ROWS, None]
    return default if value is None else value


def greedy(xs: Sequence[Shared]) -> Peers:
    sglang: Any = optional("sglang.kernels.ops.sampling.argmax_jit")
    vllm: Any = optional("vllm.v1.worker.gpu.sample.greedy_argmax")
    calls: dict[str, Contender] = {}
    if sglang:
        calls["SGLang"] = lambda i: sglang.argmax(xs[i].torch)
    if vllm:
        calls["vLLM"] = lambda i: vllm.greedy_argmax(xs[i].torch)
    calls["PyTorch argmax"] = lambda i: xs[i].torch.argmax(1)
    return _checked_draws(calls, lambda: xs[0].torch[:CHECKED_ROWS].double().softmax(1), 1, None)


def _per_row(value: Option, rows: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    return torch.as_tensor(value, dtype=dtype, device="cuda").expand(rows).contiguous()


def softmaxes(rows: int, vocab: int, temperature: Option) -> dict[str, Step]:
    flashinfer: Any = optional("flashinfer.sampling")
    sglang: Any = optional("sglang.kernels.ops.sampling.softmax_jit")
    temperatures, steps = _per_row(temperature, rows), {}
    if sglang and vocab % 4 == 0:  # it takes only whole vectors
        steps["SGLang"] = lambda x: sglang.softmax(x, temperatures)
    if flashinfer:
        steps["FlashInfer"] = lambda x: flashinfer.softmax(x, temperature)
    return steps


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
        if isinstance(top_k, int) and top_k <= 1024:  # beyond that it falls back on a slow route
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

    for maker, softmax in softmaxes(rows, vocab, temperature).items():
        for name, draw in draws.items():
            routes[f"{maker} softmax, FlashInfer {name}"] = chain(softmax, draw)
    return routes


def _sglang_unfiltered(rows: int, vocab: int, temperature: Option) -> dict[str, Route]:
    sglang: Any = optional("sglang.kernels.ops.sampling.softmax_jit")
    temperatures, ks = _per_row(temperature, rows), _per_row(vocab, rows, torch.int32)

    # It asks the generator for a state that only a later PyTorch gives. A fixed one spares it work.
    state = [torch.zeros(1, dtype=torch.int64)] * 3
    fixed = [SimpleNamespace(philox_state=lambda step: state)] * torch.cuda.device_count()

    def draw(logits: torch.Tensor, i: int) -> torch.Tensor:
        generators, torch.cuda.default_generators = torch.cuda.default_generators, fixed
        try:
            return sglang.softmax_sample(logits, temperatures, top_ks=ks)[2]
        finally:
            torch.cuda.default_generators = generators

    return {"SGLang": draw} if sglang and vocab % 4 == 0 else {}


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
            logits = filters.apply_top_k_top_p_triton(logits, ks, ps)
        return gumbel.gumbel_sample(logits, requests, temperatures, seeds, positions, False, False)

    return {"vLLM": draw}


def from_logits(
    xs: Sequence[Shared],
    temperature: Option = 1.0,
    top_k: Option | None = None,
    top_p: Option | None = None,
    penalize: Step | None = None,
    penalized: torch.Tensor | None = None,
) -> Peers:
    """Every route from logits to a token.

    `penalize` goes first and returns a copy, whose first rows must then be as in `penalized`.
    """
    rows, vocab = xs[0].torch.shape
    routes = _flashinfer(rows, vocab, temperature, top_k, top_p)
    if top_k is None and top_p is None:
        routes |= _sglang_unfiltered(rows, vocab, temperature)
    if penalize:
        routes = {f"vLLM penalties, {name}": route for name, route in routes.items()}
    routes |= _vllm(rows, temperature, top_k, top_p, owns_logits=bool(penalize))

    def contender(route: Route) -> Contender:
        return lambda i: route(penalize(xs[i].torch) if penalize else xs[i].torch, i)

    def probs() -> torch.Tensor:
        logits = xs[0].torch[:CHECKED_ROWS] if penalized is None else penalized
        return (logits.double() / _checked_rows(temperature, 1.0)).softmax(1)

    calls = {name: contender(route) for name, route in routes.items()}
    return _checked_draws(calls, probs, top_k, top_p)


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

    def without_ranks(logits: torch.Tensor, count: int, drawn: torch.Tensor) -> Any:
        ids = torch.cat([drawn[:, None], flashinfer.top_k(logits, count, sorted=True)[1]], 1)
        return ids, vllm.compute_token_logprobs(logits, ids)

    def reporting(peer: Peer, report: Any) -> Peer:
        def check(outputs: Any) -> None:
            peer.check(outputs[0][:, 0])
            check_peer_logprobs(outputs[0], outputs[1], xs[0].torch)

        return Peer(lambda i: report(xs[i].torch, count, peer.call(i).long()), check)

    reports = {"FlashInfer top-k, vLLM logprobs": without_ranks} if vllm and flashinfer else {}
    if vllm:
        reports["vLLM logprobs"] = vllm.compute_topk_scores
    return {
        f"{name}, {way}": reporting(peer, report)
        for name, peer in peers.items()
        for way, report in reports.items()
    }


def top_p_from_probs(xs: Sequence[Shared], top_p: float) -> Peers:
    flashinfer: Any = optional("flashinfer.sampling")

    def call(i: int) -> torch.Tensor:
        return flashinfer.top_p_sampling_from_probs(xs[i].torch, top_p, seed=i, offset=0)

    calls: dict[str, Contender] = {"FlashInfer": call} if flashinfer else {}
    return _checked_draws(calls, lambda: xs[0].torch[:CHECKED_ROWS], None, top_p)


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

    calls = {"FlashInfer joint": in_order("joint")}
    if not only_joint:
        cake: Any = optional("flashinfer.cake_sampling")
        calls["FlashInfer cake"] = lambda i: cake.top_k_top_p_sampling_from_probs(
            xs[i].torch, top_k, top_p, philox_seed=i, philox_offset=0
        )
        calls["FlashInfer top-k first"] = in_order("top_k_first")
        calls["FlashInfer renorm, top-p"] = lambda i: flashinfer.top_p_sampling_from_probs(
            flashinfer.top_k_renorm_probs(xs[i].torch, top_k), top_p, seed=i, offset=0
        )
    return _checked_draws(calls, lambda: xs[0].torch[:CHECKED_ROWS], top_k, top_p)


def top_k_renorm(xs: Sequence[Shared], top_k: int) -> Peers:
    flashinfer: Any = optional("flashinfer.sampling")
    peer = Peer(
        lambda i: flashinfer.top_k_renorm_probs(xs[i].torch, top_k),
        lambda out: check_renormalized(out, xs[0].torch, top_k, FAST_MATH),
    )
    return {"FlashInfer": peer} if flashinfer else {}
