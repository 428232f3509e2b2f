"""SwiGLU and quantisation in SGLang, FlashInfer and vLLM."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from .activation_checks import (
    FAST_MATH,
    check_fp8,
    check_per_token,
    check_swiglu,
    some_rows,
    swiglu_reference,
)
from .harness import Contender, Peer, Peers, Shared, checked, optional
from .moe_peers import KERNELS


def dense_swiglu(xs: Sequence[Shared]) -> Peers:
    flashinfer: Any = optional("flashinfer.activation")
    peer = Peer(
        lambda i: flashinfer.silu_and_mul(xs[i].torch),
        lambda out: check_swiglu(out, xs[0].torch, some_rows(xs[0].torch), FAST_MATH),
    )
    return {"FlashInfer": peer} if flashinfer else {}


def masked_swiglu(xs: Sequence[Shared], counts: torch.Tensor) -> Peers:
    sglang: Any = optional(KERNELS)
    experts, capacity, both_halves = xs[0].torch.shape

    def call(i: int) -> Any:
        out = xs[i].torch.new_empty(experts, capacity, both_halves // 2)
        return sglang.silu_and_mul_masked_fwd(xs[i].torch, out, counts)

    def check(out: torch.Tensor) -> None:
        check_swiglu(out, xs[0].torch, some_rows(xs[0].torch, counts), FAST_MATH)

    return {"SGLang": Peer(call, check)} if sglang else {}


def masked_swiglu_fp8(xs: Sequence[Shared], counts: torch.Tensor) -> Peers:
    """SGLang's kernel for DeepSeek-V4, and its general one in both roundings and under several
    guesses of the count."""
    experts, capacity, both_halves = xs[0].torch.shape
    width = both_halves // 2
    sglang: Any = optional("sglang.kernels.ops.quantization.per_token_group_quant")
    dsv4: Any = optional("sglang.kernels.ops.moe.dsv4")
    if not sglang or width % 128:
        return {}
    total, rows = int(counts.sum()), some_rows(xs[0].torch, counts)
    mean, expected = math.ceil(total / experts), swiglu_reference(xs[0].torch[rows])

    def general(mode: str, guess: int, i: int) -> Any:
        q = torch.empty(experts, capacity, width, device="cuda", dtype=torch.float8_e4m3fn)
        scale = torch.empty(experts, width // 128, capacity, device="cuda").mT
        return sglang.per_token_group_quant(
            xs[i].torch, q, scale, 128, False, True, counts, guess, silu_and_mul_mode=mode
        )

    def for_deepseek(i: int) -> Any:
        q = torch.empty(experts, capacity, width, device="cuda", dtype=torch.float8_e4m3fn)
        scale = torch.empty(experts, capacity, width // 128, device="cuda")
        top_k = math.ceil(total / capacity)  # it launches top_k * capacity blocks
        dsv4.silu_and_mul_masked_post_quant(xs[i].torch, q, scale, 128, counts, topk=top_k)
        return q, scale

    calls: dict[str, Contender] = {}
    threads = width // 8  # one block of whole warps takes a row, and also scans the counts
    if dsv4 and threads % 32 == 0 and experts <= min(threads, 256) and threads <= 1024:
        calls["SGLang dsv4"] = for_deepseek
    guesses = {"2x mean": 2 * mean, "mean": mean, "largest count": int(counts.max())}
    for mode in "dense", "legacy":
        for name, guess in guesses.items():
            calls[f"SGLang {mode}, {name}"] = partial(general, mode, min(guess, capacity))
    return checked(calls, partial(check_fp8, expected=expected, rows=rows, is_peer=True))


def per_token(xs: Sequence[Shared], format: str) -> Peers:
    is_int8 = format == "int8_token"

    def filling(kernel: Any) -> Contender:
        def call(i: int) -> Any:
            x = xs[i].torch
            q = torch.empty_like(x, dtype=torch.int8 if is_int8 else torch.float8_e4m3fn)
            scale = x.new_empty(len(x), 1, dtype=torch.float32)
            kernel(x, q, scale)
            return q, scale

        return call

    calls: dict[str, Contender] = {}
    module = "int8_kernel" if is_int8 else "per_token_quant_fp8"
    sglang: Any = optional(f"sglang.kernels.ops.quantization.{module}")
    if sglang and is_int8:
        calls["SGLang"] = lambda i: sglang.per_token_quant_int8(xs[i].torch)
    elif sglang:
        calls["SGLang"] = filling(sglang.per_token_quant_fp8)
    if optional("vllm._C"):
        name = "dynamic_scaled_int8_quant" if is_int8 else "dynamic_per_token_scaled_fp8_quant"
        vllm = getattr(torch.ops._C, name)
        calls["vLLM"] = filling(lambda x, q, scale: vllm(q, x, scale, None))
    return checked(calls, lambda outputs: check_per_token(outputs, xs[0].torch))
