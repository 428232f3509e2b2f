"""The samplers of FlashInfer, SGLang and vLLM, each with the softmax or the copy that it needs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from .harness import Contender, Shared, optional

Peers = dict[str, Contender]


def greedy(xs: Sequence[Shared]) -> Peers:
    peers: Peers = {"PyTorch argmax": lambda i: xs[i].torch.argmax(1)}
    sglang: Any = optional("sglang.kernels.ops.sampling.argmax_jit")
    vllm: Any = optional("vllm.v1.worker.gpu.sample.greedy_argmax")
    if sglang:
        peers["SGLang"] = lambda i: sglang.argmax(xs[i].torch)
    if vllm:
        peers["vLLM"] = lambda i: vllm.greedy_argmax(xs[i].torch)
    return peers


def flashinfer_from_logits(
    xs: Sequence[Shared], temperature: float = 1.0, top_k: int = 0, top_p: float = 1.0
) -> Peers:
    flashinfer: Any = optional("flashinfer.sampling")
    if not flashinfer:
        return {}

    def probs(i: int) -> torch.Tensor:
        return flashinfer.softmax(xs[i].torch, temperature)

    if top_k:
        cake: Any = optional("flashinfer.cake_sampling")
        return {
            "FlashInfer from logits": lambda i: flashinfer.top_k_top_p_sampling_from_logits(
                xs[i].torch, top_k, top_p, seed=i, offset=0
            ),
            "FlashInfer softmax, cake": lambda i: cake.top_k_top_p_sampling_from_probs(
                probs(i), top_k, top_p, philox_seed=i, philox_offset=0
            ),
        }
    if top_p < 1:
        return {
            "FlashInfer softmax, top-p": lambda i: flashinfer.top_p_sampling_from_probs(
                probs(i), top_p, seed=i, offset=0
            )
        }
    return {
        "FlashInfer from logits": lambda i: flashinfer.sampling_from_logits(
            xs[i].torch, seed=i, offset=0
        )
    }


def _vllm(xs: Sequence[Shared], top_p: float) -> Peers:
    gumbel: Any = optional("vllm.v1.worker.gpu.sample.gumbel")
    filters: Any = optional("vllm.v1.sample.ops.topk_topp_triton")
    if not gumbel:
        return {}
    batch = len(xs[0].torch)
    seeds = positions = torch.arange(batch, device="cuda")
    requests, temperatures = seeds.int(), torch.ones(batch, device="cuda")
    ps = torch.full([batch], top_p, device="cuda")

    def draw(i: int) -> torch.Tensor:
        logits = xs[i].torch
        if top_p < 1:  # its filter works in place, so vLLM too makes this copy
            logits = filters.apply_top_k_top_p_triton(logits.to(torch.float32, copy=True), None, ps)
        return gumbel.gumbel_sample(logits, requests, temperatures, seeds, positions, False, False)

    return {"vLLM": draw}


def _sglang(xs: Sequence[Shared], top_p: float) -> Peers:
    sglang: Any = optional("sglang.kernels.ops.sampling.softmax_jit")
    flashinfer: Any = optional("flashinfer.sampling")
    batch, vocab = xs[0].torch.shape
    if not (sglang and flashinfer) or vocab % 4:  # its softmax takes only whole vectors
        return {}
    temperatures = torch.ones(batch, device="cuda")
    return {
        "SGLang softmax, FlashInfer": lambda i: flashinfer.top_p_sampling_from_probs(
            sglang.softmax(xs[i].torch, temperatures), top_p, seed=i, offset=0
        )
    }


def every_engine(xs: Sequence[Shared], top_p: float = 1.0) -> Peers:
    peers = flashinfer_from_logits(xs, top_p=top_p) | _vllm(xs, top_p)
    return peers | _sglang(xs, top_p) if top_p < 1 else peers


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
