"""An example call of every public op, for the tests that treat all ops alike.

Each example is seeded and writes all of its outputs, so any two runs agree bit for bit.
"""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from types import SimpleNamespace

import numpy as np
import paddle
import pytest

import paddle_fused as pf
from paddle_fused import fastdeploy as fd
from paddle_fused._paddle import opaque, run
from paddle_fused.testing import round_to

B = -1  # the axis whose length varies
VOCAB = 300


@dataclass(frozen=True)
class Input:
    """Stands for a tensor among the arguments of an example."""

    shape: tuple
    dtype: str
    draw: Callable
    differentiable: bool = False  # whether output 0 has a gradient for it

    def array(self, rng, batch):
        values = self.draw(rng, [batch if size == B else size for size in self.shape])
        if self.dtype == "bfloat16":  # Paddle reads uint16 as bfloat16
            return (np.float32(round_to(values, self.dtype)).view("u4") >> 16).astype("u2")
        return values.astype(self.dtype)


def normal(*shape, dtype="float32"):
    return Input(shape, dtype, lambda rng, shape: 2 * rng.standard_normal(shape))


def uniform(*shape, low=0.1, high=1.0):
    return Input(shape, "float32", lambda rng, shape: rng.uniform(low, high, shape))


def integers(low, high, *shape, dtype="int64"):
    return Input(shape, dtype, lambda rng, shape: rng.integers(low, high, shape))


def distinct(*shape):
    return Input(shape, "int32", lambda rng, shape: rng.permutation(np.prod(shape)).reshape(shape))


def trained(*shape, dtype="float32"):
    return replace(normal(*shape, dtype=dtype), differentiable=True)


def map_inputs(function, value):
    if isinstance(value, SimpleNamespace):
        return SimpleNamespace(**map_inputs(function, vars(value)))
    if isinstance(value, dict):
        return {name: map_inputs(function, item) for name, item in value.items()}
    if isinstance(value, tuple):
        items = [map_inputs(function, item) for item in value]
        return pf.Penalties(*items) if isinstance(value, pf.Penalties) else tuple(items)
    return function(value) if isinstance(value, Input) else value


@opaque
def flatten(outputs):
    if isinstance(outputs, (tuple, list)):
        return [tensor for part in outputs for tensor in flatten(part)]
    return [] if outputs is None else [outputs]


def read(outputs):
    return [np.array(tensor.numpy()) for tensor in flatten(outputs)]


@contextlib.contextmanager
def captured(function, mode="thread_local"):
    """Gives `replay`, which runs the graph of `function` and reads its outputs."""
    from paddle.device.cuda.graphs import CUDAGraph

    graph = CUDAGraph(mode=mode)
    paddle.device.synchronize()
    graph.capture_begin()
    try:
        outputs = function()
    finally:
        graph.capture_end()

    def replay():
        paddle.device.synchronize()
        graph.replay()
        paddle.device.synchronize()
        return read(outputs)

    yield replay
    outputs = None  # they live in the graph's memory
    graph.reset()


def assert_same(got, expected):
    assert [(a.shape, a.dtype) for a in got] == [(a.shape, a.dtype) for a in expected]
    for index, (one, other) in enumerate(zip(got, expected)):
        np.testing.assert_array_equal(one, other, f"output {index}")


def assert_all_differ(draws):
    assert len({draw.tobytes() for draw in draws}) == len(draws) > 1


class Example:
    """`op(*args, **options)`, with a tensor in the place of each `Input`."""

    def __init__(self, op, /, *args, variant="", **options):
        self.op, self.args, self.options = op, args, options
        self.name = f"{op.__name__}_{variant}".replace("<lambda>", "").strip("_")
        self.inputs = []
        map_inputs(self.inputs.append, (args, options))

    @opaque
    def bind(self, tensors):
        remaining = iter(tensors)
        return map_inputs(lambda _: next(remaining), (self.args, self.options))

    def call(self, *tensors):
        args, options = self.bind(tensors)
        return flatten(self.op(*args, **options))

    def arrays(self, batch=3, seed=0):
        rng = np.random.default_rng(seed)
        return [spec.array(rng, batch) for spec in self.inputs]

    def tensors(self, batch=3, seed=0):
        return [paddle.to_tensor(array) for array in self.arrays(batch, seed)]

    def fixed_inputs(self):
        return [replace(spec, shape=a.shape) for spec, a in zip(self.inputs, self.arrays())]

    def tracked(self):
        tensors = self.tensors()
        for tensor, spec in zip(tensors, self.inputs):
            tensor.stop_gradient = not spec.differentiable
        return tensors

    def expected(self, batch=3, seed=0):
        """The outputs of a plain eager call."""
        return read(self.call(*self.tensors(batch, seed)))


def each(examples):
    """Runs a test once for each example."""
    return pytest.mark.parametrize("example", examples, ids=[e.name for e in examples])


@opaque
def per_token_fp8(x, scales):
    """The op behind `fd.dynamic_per_token_scaled_fp8_quant`, which itself returns nothing."""
    arguments = {"out": pf.quantize(x, "mxfp8")[0], "input": x, "scales": scales, "scale_ub": 3.0}
    return run("dynamic_per_token_scaled_fp8_quant", arguments)[0]


@opaque
def unscaled_permute(x, ids):
    """As FastDeploy's NVFP4 layer calls it, which is the one form that a graph can hold."""
    return fd.prefill_permute_to_masked_gemm(x, paddle.empty([0]), ids, 1, 2)


BF16, FP16 = {"dtype": "bfloat16"}, {"dtype": "float16"}
LOGITS = normal(B, VOCAB)
PROBS = Input((B, VOCAB), "float32", lambda rng, shape: rng.dirichlet([0.3] * VOCAB, shape[0]))
REAL, LENGTH = uniform(B, 1), integers(0, 6, B, 1)
TOP_K, SEEDS = integers(0, 50, B, dtype="int32"), integers(0, 2**62, B)
BITMASK = integers(-(2**31), 2**31, B, 10, dtype="int32")
IDS, EOS = integers(-1, VOCAB, B, 12), integers(0, VOCAB, 2)
COUNTS = integers(0, 5, B, dtype="int32")
FULL_COUNTS = integers(4, 9, B, dtype="int32")  # for ops that cannot zero their padding
METADATA = SimpleNamespace(temperature=REAL, temp_scaled_logprobs=integers(0, 2, B, dtype="bool"))

# fmt: off
FUNCTIONAL = [
    Example(pf.swiglu, trained(B, B, 8)),
    Example(pf.swiglu, trained(B, 9, **BF16), trained(B, 9, **BF16), beta=1.702, limit=3,
            up_bias=1.0, variant="pair"),
    Example(pf.swiglu, trained(B, 16), gate_cap=4, up_cap=2.5, zero_padding=True,
            counts=integers(1, 3, 2), offsets=integers(0, 2, 3, dtype="int32"), variant="situ"),
    Example(pf.swiglu, trained(B, 16), limit=1, limit_mode="after", variant="limited_after"),
    Example(pf.geglu, trained(B, 16, **FP16), approximate=True),
    Example(pf.geglu, trained(B, 5), trained(B, 5), variant="pair"),
    Example(pf.glu, trained(B, 6, 5), axis=1),
    Example(pf.group_swiglu_with_masked, trained(B, 4, 32, **BF16), COUNTS, zero_padding=True,
            interleaved=True),
    Example(pf.quantize, normal(B, 200), "fp8_block"),
    Example(pf.quantize, normal(B, 2, 20, **FP16), "int8_token", variant="int8"),
    Example(pf.quantize, normal(B, 40, 32, **BF16), "mxfp4", scale_layout="swizzled", variant="mx"),
    Example(pf.swiglu_quantize, normal(B, 4, 96, **BF16), "nvfp4", counts=COUNTS, limit=3,
            global_scale=uniform(B), zero_padding=True),
    Example(pf.apply_dropout_mask, trained(B, 10), integers(0, 2, B, 10, dtype="bool"), 0.75),
    Example(pf.apply_dropout_mask, trained(B, 10), integers(0, 256, 505, dtype="uint8"), 0.5,
            packed=True, full_shape=[310, 13], start=[1, 2], mask_offset=3, variant="tile"),
    Example(pf.make_dropout_mask, [7, 13], 0.5, seed=2**40 + 1, offset=7),
    Example(pf.route, trained(B, 16), 3, scoring="sigmoid", bias=normal(16), n_group=4,
            topk_group=2),
    Example(pf.route, trained(B, 16, **BF16), 2, renormalize=False, routed_scale=2.5,
            expert_ids=integers(-1, 16, B, 2), variant="replayed"),
    Example(pf.route, trained(B, 16), 3, scoring="sqrt_softplus", n_group=4, topk_group=2,
            group_score="max", token_mask=integers(0, 4, B, dtype="bool"), variant="padded"),
    Example(pf.route, trained(B, 16), 3, num_routers=2, variant="summed"),
    Example(pf.route_and_dispatch, logits=trained(B, 4), x=normal(B, 32, **BF16), top_k=2,
            format="mxfp4", align=2, zero_padding=True, return_ends=True),
    Example(pf.dispatch, trained(B, 8), integers(-1, 4, B, 2), 4, align=4, zero_padding=True,
            return_ends=True, variant="with_ends"),
    Example(pf.dispatch, trained(B, 8), integers(-1, 4, B, 2), 4, 2, zero_padding=True),
    Example(pf.dispatch, trained(B, 8, **FP16), integers(1, 5, B, 2, dtype="int32"), 4,
            first_expert=1, variant="dropless"),
    Example(pf.dispatch, trained(B, 8), integers(-1, 4, B, 2), 4, align=4, zero_padding=True,
            return_row_experts=True, variant="aligned"),
    Example(pf.dispatch, integers(0, 256, B, 16, dtype="uint8"), integers(0, 4, B, 40), 4, align=2,
            x_scale=integers(0, 256, B, 5, dtype="uint8"), scale_layout="swizzled",
            zero_padding=True, variant="swizzled"),
    Example(pf.sort_by_expert, integers(-1, 6, B, 2), 4, 4, first_expert=1),
    Example(pf.sort_by_expert, integers(-1, 6, B, 2), 4, 4, return_slots=True,
            variant="with_slots"),
    Example(pf.choose_replicas, integers(-1, 4, B, 2), integers(-1, 6, 4, 2), 6,
            offset=integers(0, 9, 1)),
    Example(pf.combine, trained(B, 2, 8), distinct(B, 2), trained(B, 2)),
    Example(pf.combine, trained(B, 2, 8), integers(0, 2, B, 2, dtype="int32"), trained(B, 2),
            zero_padding=False, variant="without_zeros"),
    Example(pf.combine, trained(B, 2, 8), distinct(B, 2), trained(B, 2), add=trained(B, 8),
            variant="with_addend"),
    Example(pf.combine, trained(B, 2, 8), distinct(B, 2), trained(B, 2),
            add=(trained(B, 8), trained(B, 8)), variant="with_addends"),
    Example(pf.sample, LOGITS, temperature=0.7, top_k=40, top_p=0.9, min_p=0.001, seed=2**40 + 1,
            offset=3, top_p_mode="truncated", vocab_size=290),
    Example(pf.sample, normal(B, VOCAB, **BF16), top_p=REAL, seed=SEEDS, offset=LENGTH,
            penalties=pf.Penalties(IDS, LENGTH, 1.5, REAL, 0.25, 9, EOS),
            logit_bias=(IDS, normal(B, 12)), token_bitmask=BITMASK, num_logprobs=3,
            logprobs_mode="processed", variant="with_logprobs"),
    Example(pf.sample, LOGITS, top_p=REAL, min_p=0.01, absolute_top_p=True, seed=SEEDS, offset=0,
            penalties=pf.Penalties(IDS, LENGTH, REAL, 0.5, 0.25, 3, EOS, token_lens=LENGTH,
                                   prompt_ids=IDS, steps=LENGTH, held_eos_logit=-1e10),
            banned_ids=IDS, banned_lens=LENGTH, variant="server"),
    Example(pf.verify, normal(B, 3, 4), integers(-1, 4, B, 2), top_p=0.9, seed=SEEDS, offset=1,
            stop_ids=integers(-9, 9, B, 2), max_tokens=LENGTH,
            penalties=pf.Penalties(IDS, LENGTH, min_new_tokens=LENGTH, eos_ids=integers(0, 4, 1))),
    Example(pf.verify, normal(B, 3, 4, **BF16), integers(0, 4, B, 2, dtype="int32"),
            draft_probs=uniform(B, 2, 4, low=0, high=0.3), temperature=REAL, seed=3, offset=LENGTH,
            penalties=pf.Penalties(integers(-1, 4, B, 5), LENGTH, 1.5, REAL), penalize_prompt=False,
            token_bitmask=integers(1, 16, B, 3, 1, dtype="int32"), num_logprobs=2,
            variant="with_draft_probs"),
    Example(pf.verify, normal(B, 2), integers(0, 2, 3, 2), row_starts=integers(0, 5, 4), seed=5,
            offset=integers(0, 9), top_p=uniform(), variant="packed"),
    Example(pf.sample, LOGITS, top_p=REAL, seed=SEEDS, offset=0, max_kept=7, return_entropy=True,
            variant="with_reports"),
    Example(pf.verify, normal(B, 3, 4), integers(0, 4, B, 2), top_p=0.9, seed=SEEDS, offset=1,
            num_logprobs=1, max_kept=3, return_entropy=True, logprobs_mode="filtered",
            variant="with_reports"),
    Example(pf.token_logprobs, trained(B, 2, VOCAB, **BF16), integers(-1, 290, B, 2),
            temperature=REAL, vocab_size=290, num_top=2),
    Example(pf.token_logprobs, trained(B, 4), integers(-1, 4, B, 2, dtype="int32"),
            kept_ids=integers(-1, 4, B, 40), temperature=0.7, variant="kept"),
    Example(pf.sampling_probs, LOGITS, temperature=REAL, top_k=TOP_K, min_p=0.01, banned_ids=IDS),
    Example(pf.top_p_sampling, PROBS, REAL, topp_seed=SEEDS, k=2, return_top=True),
    Example(pf.top_p_sampling, PROBS, REAL, uniform(B, low=0, high=0.01), seed=3,
            mode="non-truncated", variant="threshold"),
    Example(fd.swigluoai, trained(B, 16, **BF16), 1.702, 7.0, "halves"),
    Example(fd.group_swiglu_with_masked, trained(B, 4, 16), FULL_COUNTS, variant="upstream"),
    Example(fd.gelu_tanh, trained(B, 7, **FP16)),
    Example(fd.per_token_quant, normal(B, 200, **BF16), 128),
    Example(fd.per_token_quant, normal(B, 640, **FP16), 128, True, variant="ue8m0"),
    Example(fd.moe_topk_select, normal(B, 16), None, 3, True, False),
    Example(fd.get_moe_scores, normal(B, 16), 4, 2, 3, 2.5, normal(1, 16), True),
    Example(fd.depermute_prefill_combine, normal(B, 4, 8, **BF16),
            integers(0, 4, 5, 2, dtype="int32"), uniform(5, 2), 5),
    Example(fd.grouped_topk, normal(B, 16, **BF16), normal(16), 4, 2, 3, True, 2.5),
    Example(fd.moe_expert_dispatch, normal(B, 16, **BF16), normal(B, 8), normal(8), None, 2, False,
            "w16a16", False),
    Example(fd.moe_expert_dispatch, normal(B, 16, **FP16), uniform(B, 8), None, None, 2, False,
            "w4afp8", True, variant="by_token"),
    Example(fd.moe_expert_reduce, normal(7, 8, **BF16), uniform(B, 2),
            integers(0, 7, 2, B, dtype="int32"), integers(0, 3, B, 2), normal(3, 8, **BF16), True,
            2.5),
    Example(fd.ep_moe_expert_dispatch, normal(B, 8, **BF16), integers(1, 2, B, 2), uniform(B, 2),
            None, [0, 2], 2, "w16a16"),
    Example(fd.ep_moe_expert_dispatch_fp8, integers(0, 256, B, 16, dtype="uint8"), uniform(B, 3),
            integers(0, 1, B, 2), uniform(B, 2), *[integers(2, 3, 1, dtype="int32")] * 2, True, 2),
    Example(fd.ep_moe_expert_combine, normal(7, 8, **BF16), uniform(7),
            integers(-3, 7, 4, B, dtype="int32"), integers(0, 4, B, 4), None, False, 1.0),
    Example(fd.count_tokens_per_expert_func, integers(-1, 4, B, 2), 4, True),
    Example(fd.tritonmoe_preprocess, integers(-1, 4, B, 20), 4, 8),
    Example(fd.fused_bias_act, normal(B, 16, **BF16), normal(16, **BF16), act_method="swiglu"),
    Example(fd.fp8_quant_blockwise, normal(B, 200, **BF16)),
    Example(fd.top_p_candidates, PROBS, uniform(4, high=0.2), integers(0, 4, B), 5, 100),
    Example(fd.rejection_top_p_sampling, PROBS, REAL, TOP_K, 5),
    Example(fd.top_k_renorm_probs, PROBS, TOP_K),
    Example(fd.min_p_sampling, PROBS, uniform(B, 1, high=0.3), [0.1]),
    Example(fd.top_k_top_p_sampling, PROBS, REAL, TOP_K, [1], topp_seed=SEEDS),
    Example(fd.compute_logprobs, LOGITS, METADATA),
]

IN_PLACE = [
    Example(fd.noaux_tc, uniform(B, 16), uniform(B, 16), 4, 2, 3, True, 2.5),
    Example(fd.get_token_penalty_multi_scores, IDS, LOGITS, *[REAL] * 4, IDS, *[LENGTH] * 4, EOS),
    Example(fd.apply_penalty_multi_scores, IDS, IDS, LENGTH, LOGITS, *[REAL] * 4, EOS, LENGTH,
            LENGTH, EOS),
    Example(fd.speculate_get_token_penalty_multi_scores, IDS, LENGTH, LOGITS, *[REAL] * 4, IDS,
            *[LENGTH] * 3, EOS, LENGTH, integers(-1, 2, B), LENGTH, 100),
    Example(fd.apply_token_mask, LOGITS, BITMASK),
    Example(fd.apply_token_mask, LOGITS, BITMASK, integers(0, 1, 1), variant="indices"),
    Example(fd.gather_logprobs, LOGITS, 3, integers(0, VOCAB, B)),
]

# These run two ops, and update tensors other than their first.
INTO_BUFFERS = [
    Example(fd.moe_redundant_topk_select, normal(B, 4), integers(0, 6, 4, 2, dtype="int32"),
            integers(1, 3, 4, dtype="int32"), integers(0, 9, 4, dtype="int32"), None, 2, True,
            False, 2),
    Example(per_token_fp8, normal(B, 32, **BF16), uniform(B, 1)),
]

# These return column-major scales, which only eager mode keeps.
STRIDED = [
    Example(pf.quantize, normal(B, 200), "fp8_block", scale_layout="column_major", variant="fp8"),
    Example(pf.quantize, normal(B, 160), "mxfp4", scale_layout="column_major", variant="columns"),
    Example(pf.swiglu_quantize, normal(B, 4, 512, **BF16), "fp8_block_ue8m0", counts=COUNTS,
            scale_layout="column_major", zero_padding=True, variant="columns"),
    Example(pf.dispatch, integers(0, 256, B, 16, dtype="uint8"), integers(0, 4, B, 2), 4, 4,
            x_scale=uniform(B, 2), scale_layout="column_major", zero_padding=True,
            variant="scaled"),
    Example(fd.per_token_quant_padding, normal(B, 256, **BF16), 128),
    Example(fd.masked_per_token_quant, normal(B, 4, 256, **FP16), FULL_COUNTS, 128),
    Example(fd.fused_mask_swiglu_fp8_quant, normal(B, 4, 512, **BF16), FULL_COUNTS, 128, True),
    Example(fd.prefill_permute_to_masked_gemm, normal(B, 8, **BF16), uniform(B, 2),
            integers(0, 1, B, 2), 1, 2),
]

# Not among EXAMPLES: the last output of each is a new draw at every call.
FLAT = uniform(B, VOCAB, low=1 / VOCAB, high=1 / VOCAB)
UNSEEDED = [
    Example(lambda logits: pf.sample(logits, top_p=0.9).token_ids, FLAT, variant="sample"),
    Example(lambda logits, seeds: pf.sample(logits, seed=seeds, offset=0).token_ids, FLAT,
            integers(-1, 0, B), variant="sample_with_seeds_of_minus_one"),
    Example(lambda logits, drafts: pf.verify(logits, drafts).token_ids, normal(B, 2, VOCAB),
            integers(0, VOCAB, B, 1), variant="verify"),
    Example(lambda logits, drafts, probs: pf.verify(logits, drafts, draft_probs=probs).token_ids,
            normal(B, 2, VOCAB), integers(0, VOCAB, B, 1), uniform(B, 1, VOCAB, low=0.1, high=0.2),
            variant="verify_with_draft_probs"),
    Example(pf.top_p_sampling, FLAT, REAL),
    Example(fd.rejection_top_p_sampling, FLAT, REAL),
    Example(fd.top_k_top_p_sampling, FLAT, REAL),
    Example(pf.make_dropout_mask, [512], 0.5),
]
# fmt: on

SAVABLE = FUNCTIONAL + IN_PLACE + INTO_BUFFERS
SAVABLE.append(Example(unscaled_permute, normal(B, 8), integers(0, 1, B, 2)))
EXAMPLES = FUNCTIONAL + IN_PLACE + STRIDED
DIFFERENTIABLE = [e for e in EXAMPLES if any(spec.differentiable for spec in e.inputs)]
