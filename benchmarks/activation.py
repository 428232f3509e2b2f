"""Gated activations and FP8 quantisation, in bfloat16."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch.nn import functional

import paddle_fused
from paddle_fused._paddle import run
from paddle_fused.quant import Format

from . import moe_peers
from .harness import (
    Case,
    Contender,
    Shared,
    as_torch,
    faster_than_peer,
    normal_sets,
    optional,
    within_stream,
)
from .native import Native

BLOCK_FORMATS: list[Format] = ["fp8_block", "fp8_block_ue8m0"]
NEAR_STREAM = within_stream(1.1, 1)
ONE_ROUNDING = {"rtol": 2**-8 + 1e-5, "atol": 1e-6}

# Experts, capacity, width, live rows.
MASKED = {
    "DeepSeek-V3, 32 ranks, decode": (8, 4096, 2048, 256),
    "DeepSeek-V3, 8 ranks, decode": (32, 1024, 2048, 1024),
    "DeepSeek-V3, 8 ranks, skewed": (32, 1024, 2048, 4096),
    "DeepSeek-V3, all experts": (256, 128, 2048, 512),
    "Qwen3-30B, decode": (128, 256, 768, 1024),
    "Qwen3-30B, prefill": (128, 256, 768, 16384),
    "ERNIE-21B, decode": (64, 256, 1536, 768),
    "ERNIE-300B, prefill": (8, 4096, 3584, 16384),
    "DeepSeek-V3, prefill": (32, 2048, 2048, 32768),
}
OFF_GRID = {
    "ERNIE-300B TP8, width 448": (64, 256, 448, 4096),
    "gpt-oss, width 2880": (128, 128, 2880, 4096),
}
DENSE = [(1, 14336), (32, 14336), (256, 3584), (8192, 768), (8192, 14336)]
GLU = {
    "first axis": ((512, 256, 512), 0),
    "middle axis": ((256, 512, 512), 1),
    "last axis": ((256, 512, 512), 2),
    "one element wide": ((32 << 20, 2), 1),
    "odd inner size, 1001": ((32768, 2, 1001), 1),
    "odd inner size, 7": ((4 << 20, 2, 7), 1),
}


def swiglu_reference(x: torch.Tensor) -> torch.Tensor:
    g, u = x.float().chunk(2, -1)
    return functional.silu(g) * u


def check_fp8(outputs: Any, expected: torch.Tensor, rows: Any) -> None:
    q, scale = map(as_torch, outputs)
    q, scale = q[rows].view(torch.float8_e4m3fn).float(), scale[rows].contiguous()
    if scale.dtype == torch.int32:
        scale = torch.exp2(scale.view(torch.uint8).float() - 127)
    scale = scale.repeat_interleave(128, -1)[:, : q.shape[-1]]
    # Half a step of FP8, normal or subnormal, after a rounding to bfloat16.
    assert ((q * scale - expected).abs() <= expected.abs() * (2**-4 + 2**-7) + scale * 2**-9).all()


def expert_counts(name: str, experts: int, capacity: int, num_live: int) -> Shared:
    odds = 1 / torch.arange(1.0, experts + 1) if "skewed" in name else torch.ones(experts)
    choices = torch.multinomial(odds, num_live, True)
    return Shared(choices.bincount(minlength=experts).clamp(max=capacity).int())


def sglang_masked_fp8(xs: Sequence[Shared], counts: Shared) -> dict[str, Contender]:
    """Its general kernel in both roundings and under several guesses of the count, and the one
    for DeepSeek-V4."""
    experts, capacity, both_halves = xs[0].torch.shape
    width = both_halves // 2
    sglang: Any = optional("sglang.kernels.ops.quantization.per_token_group_quant")
    if not sglang or width % 128:
        return {}
    mean = max(1, math.ceil(counts.torch.float().mean()))

    def call(mode: str, guess: int, i: int) -> Any:
        q = torch.empty(experts, capacity, width, device="cuda", dtype=torch.float8_e4m3fn)
        scale = torch.empty(experts, width // 128, capacity, device="cuda").mT
        return sglang.per_token_group_quant(
            xs[i].torch, q, scale, 128, False, True, counts.torch, guess, silu_and_mul_mode=mode
        )

    def for_deepseek(i: int) -> Any:
        q = torch.empty(experts, capacity, width, device="cuda", dtype=torch.float8_e4m3fn)
        scale = torch.empty(experts, capacity, width // 128, device="cuda")
        dsv4.silu_and_mul_masked_post_quant(xs[i].torch, q, scale, 128, counts.torch, topk=top_k)
        return q, scale

    guesses = {"mean": mean, "2x mean": 2 * mean, "largest count": int(counts.torch.max())}
    peers: dict[str, Contender] = {
        f"SGLang {mode}, {name}": partial(call, mode, min(guess, capacity))
        for mode in ("legacy", "dense")
        for name, guess in guesses.items()
    }
    dsv4: Any = optional("sglang.kernels.ops.moe.dsv4")
    top_k = math.ceil(int(counts.torch.sum()) / capacity)  # it launches top_k * capacity blocks
    if dsv4 and width // 8 >= experts:
        peers["SGLang dsv4"] = for_deepseek
    return peers


def masked_cases(native: Native, name: str, shape: tuple[int, int, int, int]) -> Iterator[Case]:
    experts, capacity, width, num_live = shape
    counts = expert_counts(name, experts, capacity, num_live)
    live = torch.arange(capacity, device="cuda") < counts.torch[:, None]
    values = int(live.sum()) * width
    xs = normal_sets(4 * values, experts, capacity, 2 * width)
    expected = swiglu_reference(xs[0].torch[live])
    suffix = ", off the grid" if name in OFF_GRID else ""

    def ours(i: int) -> Any:
        return paddle_fused.group_swiglu_with_masked(xs[i].paddle, counts.paddle)

    def fastdeploy(i: int) -> torch.Tensor:
        out = torch.empty(experts, capacity, width, device="cuda", dtype=torch.bfloat16)
        native.call("fastdeploy_swiglu", out, xs[i].torch, counts.torch, experts, capacity, width)
        return out

    def check() -> None:
        out = as_torch(ours(0))[live]
        torch.testing.assert_close(out.float(), expected, **ONE_ROUNDING)
        assert not native.has_fastdeploy or torch.equal(out, fastdeploy(0)[live])

    peers: dict[str, Any] = {"FastDeploy": fastdeploy} if native.has_fastdeploy else {}
    peers |= moe_peers.masked_swiglu(xs, counts.torch)
    yield Case(
        "Masked SwiGLU" + suffix,
        name,
        4 * values,
        2 * values,
        ours,
        check,
        peers,
        [NEAR_STREAM, faster_than_peer(1)],
    )

    def ours_fp8(ue8m0: bool, i: int) -> Any:
        return paddle_fused.swiglu_quantize(
            xs[i].paddle, BLOCK_FORMATS[ue8m0], counts=counts.paddle, scale_layout="column_major"
        )

    def check_fused(ue8m0: bool) -> None:
        check_fp8(ours_fp8(ue8m0, 0), expected, live)

    for ue8m0, scales in enumerate(["float", "UE8M0"]):
        peers = {} if ue8m0 else sglang_masked_fp8(xs, counts)
        table = f"Masked SwiGLU with FP8, {scales} scales{suffix}"
        yield Case(
            table,
            name,
            4 * values,
            values + values // 32,
            partial(ours_fp8, bool(ue8m0)),
            partial(check_fused, bool(ue8m0)),
            peers,
            [within_stream(1.15, 1.5) if ue8m0 or suffix else faster_than_peer(0.98)],
        )


def dense_case(tokens: int, width: int) -> Case:
    values = tokens * width
    xs = normal_sets(4 * values, tokens, 2 * width)
    flashinfer: Any = optional("flashinfer.activation")

    def ours(i: int) -> Any:
        return paddle_fused.swiglu(xs[i].paddle)

    def check() -> None:
        torch.testing.assert_close(
            as_torch(ours(0)).float(), swiglu_reference(xs[0].torch), **ONE_ROUNDING
        )

    peers: dict[str, Any] = (
        {"FlashInfer": lambda i: flashinfer.silu_and_mul(xs[i].torch)} if flashinfer else {}
    )
    return Case(
        "Dense SwiGLU",
        f"{tokens} x {width}",
        4 * values,
        2 * values,
        ours,
        check,
        peers,
        [faster_than_peer(0.98)],
    )


def glu_case(name: str, shape: tuple[int, ...], axis: int) -> Case:
    size = 2 * torch.Size(shape).numel()
    xs = normal_sets(size, *shape)

    def ours(i: int) -> Any:
        return paddle_fused.glu(xs[i].paddle, axis)

    def check() -> None:
        torch.testing.assert_close(
            as_torch(ours(0)).float(), functional.glu(xs[0].torch.float(), axis), **ONE_ROUNDING
        )

    return Case(
        "glu",
        name,
        size,
        size // 2,
        ours,
        check,
        {"PyTorch": lambda i: functional.glu(xs[i].torch, axis)},
        [NEAR_STREAM],
    )


def quantize_case(tokens: int, width: int, ue8m0: bool) -> Case:
    values = tokens * width
    xs = normal_sets(2 * values, tokens, width)

    def ours(i: int) -> Any:
        return paddle_fused.quantize(
            xs[i].paddle, BLOCK_FORMATS[ue8m0], scale_layout="column_major"
        )

    def check() -> None:
        check_fp8(ours(0), xs[0].torch.float(), slice(tokens))

    name = f"{tokens} x {width}, {'UE8M0' if ue8m0 else 'float'}"
    return Case(
        "quantize, FP8 blocks",
        name,
        2 * values,
        values + values // (128 if ue8m0 else 32),
        ours,
        check,
        {},
        [NEAR_STREAM],
    )


def backward_case(
    activation: str,
    forward: Callable[[torch.Tensor], torch.Tensor],
    tokens: int,
    width: int,
    masked: bool = False,
) -> Case:
    leading, live = ((32, tokens // 32), tokens // 64) if masked else ((tokens,), tokens)
    counts = Shared(torch.full([32], live, dtype=torch.int32)).paddle if masked else None
    read_bytes = (3 if masked else 6) * tokens * width
    xs, d_outs = (
        normal_sets(read_bytes, *leading, 2 * width),
        normal_sets(read_bytes, *leading, width),
    )

    # The gradient op itself, without the graph walk around it.
    def ours(i: int) -> Any:
        arguments = {"x": xs[i].paddle, "counts": counts, "out@GRAD": d_outs[i].paddle}
        return run(f"{activation}_grad", arguments)[0]

    def check() -> None:
        x = xs[0].torch.float().requires_grad_()
        (expected,) = torch.autograd.grad(forward(x), x, d_outs[0].torch.float())
        if masked:
            expected[:, live:] = 0
        torch.testing.assert_close(
            as_torch(ours(0)).float(), expected, rtol=ONE_ROUNDING["rtol"], atol=1e-5
        )

    name = f"{activation}, {tokens} x {width}" + (", masked, half live" if masked else "")
    return Case("Backward", name, read_bytes, 4 * tokens * width, ours, check, {}, [NEAR_STREAM])


def geglu_reference(x: torch.Tensor) -> torch.Tensor:
    g, u = x.chunk(2, -1)
    return functional.gelu(g) * u


def cases(native: Native) -> Iterator[Case]:
    for name, shape in {**MASKED, **OFF_GRID}.items():
        yield from masked_cases(native, name, shape)
    yield from (dense_case(*shape) for shape in DENSE)
    yield from (glu_case(name, *layout) for name, layout in GLU.items())
    for tokens, width in [(128, 7168), (8192, 7168), (8192, 2880)]:
        yield from (quantize_case(tokens, width, ue8m0) for ue8m0 in (False, True))
    yield backward_case("swiglu", swiglu_reference, 256, 3584)
    yield backward_case("swiglu", swiglu_reference, 8192, 3584)
    yield backward_case("swiglu", swiglu_reference, 8192, 3584, masked=True)
    yield backward_case("geglu", geglu_reference, 8192, 3584)
    yield backward_case("glu", functional.glu, 8192, 3584)
