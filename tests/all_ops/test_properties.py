"""On random shapes, dtypes, views and device values, the ops agree with their references."""

import numpy as np
from backend import EMULATED
from property_cases import EXTREME_FLOATS, FLOATS, INTEGERS, for_random_cases

import paddle_fused as pf
from paddle_fused.testing import activation, dropout, formats, moe, round_to, sampling, to_numpy
from paddle_fused.testing._activation_asserts import assert_activation, assert_quantized
from paddle_fused.testing._compare import assert_equal, assert_rounded
from paddle_fused.testing._frequencies import assert_kept
from paddle_fused.testing._moe_asserts import assert_combined, assert_dispatched, assert_routed
from paddle_fused.testing._sampling_asserts import (
    assert_logprobs_close,
    assert_probs,
    assert_sampled,
    narrow_and_wide,
    nudged_top_p,
)
from paddle_fused.testing._speculative_asserts import Expected

MAX_VOCAB = 3000 if EMULATED else 20000


def random_rows(case, width):
    """A shape, and options that may mask its rows."""
    if case.chance():
        return [*(case.size(9) for _ in range(case.pick(0, 1, 1, 2))), width], {}
    experts, capacity = case.size(40), case.size(9)
    counts = case.integers(case.pick([experts], [experts, 1]), capacity + 1, case.pick(*INTEGERS))
    return [experts, capacity, width], {"counts": counts, "zero_padding": True}


def swiglu_options(case):
    options = {"beta": 1.702, "limit": 3.0, "up_bias": 1.0, "interleaved": True}
    return {name: value for name, value in options.items() if case.chance(0.3)}


@for_random_cases(150)
def test_gated_activations(case):
    name, dtype = case.pick("swiglu", "swiglu", "geglu", "glu"), case.pick(*FLOATS)
    shape, options = random_rows(case, 2 * case.size(300))
    if name == "glu" and not options:
        options["axis"] = axis = int(case.rng.integers(-len(shape), len(shape)))
        shape[axis], shape[-1] = shape[-1], shape[axis]
    if name != "glu":
        options |= swiglu_options(case) if name == "swiglu" else {"approximate": case.chance()}
    pair = name != "glu" and "interleaved" not in options and case.chance(0.3)
    inputs = [case.floats(shape, dtype) for _ in range(1 + pair)]

    out = getattr(pf, name)(*(case.tensor(x, dtype) for x in inputs), **case.on_device(options))
    expected = getattr(activation, name)(*inputs, **options)

    # An infinity times a tail that float32 rounds to 0 may be either infinite or NaN.
    got = to_numpy(out)
    got = np.where(np.isinf(expected) & np.isnan(got), expected, got)
    assert_activation(got, expected, dtype)


BLOCK_FORMATS = "fp8_block", "fp8_block_ue8m0"


@for_random_cases(80)
def test_fp8_blocks(case):
    dtype, (shape, options) = case.pick(*FLOATS), random_rows(case, case.size(700))
    x, format = case.floats(shape, dtype, EXTREME_FLOATS), case.pick(*BLOCK_FORMATS)
    outputs = pf.quantize(
        case.tensor(x, dtype), format, scale_layout="column_major", **case.on_device(options)
    )
    assert_quantized(outputs, formats.quantize(x, format, **options))


@for_random_cases(60)
def test_fused_fp8_blocks_equal_the_two_ops(case):
    dtype, (shape, rows) = case.pick(*FLOATS), random_rows(case, 2 * case.size(700))
    x = case.tensor(case.floats(shape, dtype, EXTREME_FLOATS), dtype)
    options, format = swiglu_options(case) | case.on_device(rows), case.pick(*BLOCK_FORMATS)
    expected = formats.quantize(to_numpy(pf.swiglu(x, **options)), format, **rows)
    assert_quantized(pf.swiglu_quantize(x, format, **options), expected)


@for_random_cases(100)
def test_dropout(case):
    dtype, packed, keep_prob = case.pick(*FLOATS), case.chance(), case.pick(0, 0.3, 0.5, 1)
    shape = [*(case.size(5) for _ in range(case.pick(0, 1, 2, 4))), case.size(70)]
    start = [case.size(3) for _ in shape]
    full = [first + size + case.size(3) for first, size in zip(start, shape)]
    offset = case.size(40)
    entries, seed = int(np.prod(full)) + offset, int(case.rng.integers(2**63))

    mask = dropout.make_dropout_mask([entries], 0.6, seed=seed, offset=offset)
    assert_equal(pf.make_dropout_mask([entries], 0.6, seed=seed, offset=offset), mask)
    if not packed:
        mask = case.rng.integers(0, 3, entries).astype(case.pick("bool", "uint8"))
    x = case.floats(shape, dtype, EXTREME_FLOATS)
    options = {"packed": packed, "full_shape": full, "start": start, "mask_offset": offset}
    out = pf.apply_dropout_mask(case.tensor(x, dtype), case.tensor(mask), keep_prob, **options)
    expected = dropout.apply_dropout_mask(x, mask, keep_prob, **options)
    assert_rounded(out, expected, dtype)


@for_random_cases(120)
def test_route(case):
    groups, dtype = case.pick(1, 1, 2, 3, 8), case.pick(*FLOATS)
    experts, kept = groups * case.size(130, 2 if groups > 1 else 1), case.size(groups, 1)
    top_k = case.size(min(experts // groups * kept, 40), 1)
    logits = case.floats([case.size(20, 1), experts], dtype)
    options = {"scoring": case.pick("softmax", "sigmoid"), "n_group": groups, "topk_group": kept}
    options |= {"renormalize": case.chance(), "routed_scale": case.pick(1.0, 2.5)}
    if case.chance():
        options["bias"] = round_to(case.rng.uniform(-1, 1, experts), "float32")
    if case.chance(0.3):
        options["expert_ids"] = case.integers([len(logits), top_k], experts, case.pick(*INTEGERS))

    outputs = pf.route(case.tensor(logits, dtype), top_k, **case.on_device(options))
    assert_routed(*outputs, logits, top_k, least_firm_share=0, **options)


@for_random_cases(100)
def test_dispatch(case):
    tokens, experts, dtype = case.size(300), case.size(70, 1), case.pick(*FLOATS)
    first, capacity = case.pick(0, 0, 5, 2**32), case.pick(None, case.size(20))
    x = case.floats([tokens, case.size(40)], dtype)
    ids = case.integers([tokens, case.size(9, 1)], experts + first % 7, case.pick(*INTEGERS))
    options = {"first_expert": first}
    if case.chance(0.4):
        options["x_scale"] = case.integers([tokens, case.size(6)], 99, "int32")

    arguments = case.tensor(x, dtype), case.tensor(ids), experts, capacity
    sent = pf.dispatch(*arguments, zero_padding=True, **case.on_device(options))
    assert_dispatched(sent, moe.dispatch(x, ids, experts, capacity, **options), zero_padding=True)


@for_random_cases(100)
def test_combine(case):
    dtype, weight_dtype = case.pick(*FLOATS), case.pick(*FLOATS)
    x = case.floats([*(case.size(9) for _ in range(case.pick(1, 2))), case.size(300)], dtype)
    shape = [case.size(20), case.size(12)]
    slots = case.integers(shape, int(np.prod(x.shape[:-1])), case.pick(*INTEGERS))
    weights = case.floats(shape, weight_dtype)
    out = pf.combine(case.tensor(x, dtype), case.tensor(slots), case.tensor(weights, weight_dtype))
    assert_combined(out, x, slots, weights, dtype)


def random_filters(case, rows, vocab):
    def option(*choices, dtype="float32"):
        if case.chance():
            return case.pick(*choices)
        return case.rng.choice(np.array(choices, dtype), case.pick([rows], [rows + 2, 1]))

    def ids(width):
        return case.integers([rows + 1, width], vocab, case.pick(*INTEGERS))

    # Dyadic numbers keep float32 sums exact, and with them the ties and order of the reference.
    bias_ids, prompt_lens = ids(case.size(9)), case.integers([rows], 30, "int64")
    options = {
        "temperature": option(0.0, 0.5, 1.0, 2.0),
        "top_k": option(-1, 0, 1, 2, 50, vocab, 2**32 + 1, dtype="int64"),
        "top_p": option(0.0, 0.3, 0.9, 1.0),
        "min_p": option(0.0, 0.05, 1.0),
        "top_p_mode": "truncated",
        "penalties": pf.Penalties(
            ids(case.size(60)), prompt_lens, option(0.5, 2.0), option(0.0, 0.25), 0.5, 9, ids(2)
        ),
        "logit_bias": (bias_ids, case.rng.integers(-8, 8, bias_ids.shape) / 4),
        "banned_ids": ids(case.size(9)),
        "token_bitmask": case.integers([rows, vocab // 32 + 1], 2**31, "int32"),
        "vocab_size": case.size(vocab, 1),
    }
    return {name: value for name, value in options.items() if case.chance(0.4)}


@for_random_cases(150)
def test_sample_and_its_distribution(case):
    rows, vocab, dtype = case.size(5), case.size(MAX_VOCAB, 1), case.pick(*FLOATS)
    logits = round_to(np.round(case.floats([rows, vocab]) * 256) / 256, dtype)
    options = random_filters(case, rows, vocab)
    narrow, wide = narrow_and_wide(logits, **options)
    x, tensors = case.tensor(logits, dtype), case.on_device(options)
    assert_probs(pf.sampling_probs(x, **tensors), narrow, wide)

    seeds = case.tensor(case.integers([rows], 99, "int64"))
    count = case.size(min(options.get("vocab_size", vocab), 20))
    drawn = pf.sample(x, seed=seeds, offset=seeds, num_logprobs=count, **tensors)
    ids, valid, logprobs, ranks, top_ids, top_logprobs = map(to_numpy, drawn[:6])
    assert_sampled(drawn, wide)

    expected = sampling.sample_logprobs(logits, ids, num_logprobs=count, **options)
    for got, want in zip((logprobs, ranks, top_ids, top_logprobs), expected):
        # Beside a logit of +inf, a logprob of -3.4e38 may overflow to -inf.
        got, want = (np.maximum(part[valid], -1e38) for part in (got, want))
        assert_logprobs_close(got, want, roundings=4)


@for_random_cases(150)
def test_verify(case):
    batch, count, vocab = case.size(5), case.size(17), case.size(MAX_VOCAB // 4, 1)
    dtype, shape = case.pick(*FLOATS), [batch, count + 1, vocab]
    logits = round_to(np.round(case.floats(shape, odd=[np.nan, -np.inf]) * 256) / 256, dtype)
    best = np.nan_to_num(logits[:, :-1], nan=-np.inf).argmax(axis=2)
    others = case.integers(best.shape, vocab, case.pick(*INTEGERS))
    drafts = np.where(case.rng.random(best.shape) < 0.9, best, others).astype(others.dtype)

    options = random_filters(case, batch, vocab)
    if case.chance():
        kept = np.arange(count + 1) < case.rng.integers(0, count + 2, (batch, 1))
        logits = np.concatenate([logits[kept], np.zeros((case.size(2), vocab))])
        options["row_starts"] = np.r_[0, kept.sum(axis=1).cumsum()].astype(case.pick(*INTEGERS))
    if "token_bitmask" in options:
        words = [*logits.shape[:-1], vocab // 32 + 1]
        options["token_bitmask"] = case.integers(words, 2**31, "int32")
    more = {
        "draft_probs": round_to(case.floats([batch, count, vocab], bound=2 / vocab), "float32"),
        "stop_ids": case.integers(case.pick([3], [batch, 2]), vocab, "int64"),
        "max_tokens": case.pick(case.size(9), case.integers([batch], count + 2, "int64")),
        "penalize_prompt": False,
        "penalize_drafts": False,
        "num_logprobs": case.size(min(options.get("vocab_size", vocab), 5)),
    }
    options |= {name: value for name, value in more.items() if case.chance(0.4)}

    tensors = case.tensor(logits, dtype), case.tensor(drafts)
    result = pf.verify(*tensors, seed=case.size(99), offset=0, **case.on_device(options))
    Expected(logits, drafts, **options).assert_possible(result)


@for_random_cases(80)
def test_top_p_sampling(case):
    rows, vocab, dtype = case.size(5), case.size(MAX_VOCAB, 1), case.pick(*FLOATS)
    probs = case.rng.dirichlet(np.full(vocab, case.pick(0.05, 1)), rows)
    probs = round_to(case.sprinkle(probs, [np.nan, -np.inf, -1, 0]), dtype)
    ps = round_to(case.sprinkle(case.rng.random(rows), [0, 1, 2, -1, np.inf]), "float32")
    mode, count = case.pick("truncated", "non-truncated"), case.size(min(vocab, 20))

    tensors = case.tensor(probs, dtype), case.tensor(ps)
    outputs = pf.top_p_sampling(*tensors, seed=1, k=count, mode=mode, return_top=True)
    values, ids, _, top_ids = map(to_numpy, outputs)
    wide = sampling.top_p_sampling_probs(probs, nudged_top_p(ps, 1), mode=mode)
    assert_kept(ids, wide)

    mass = np.fmax(probs, 0)
    assert_equal(np.fmax(values, 0), np.take_along_axis(mass, ids, 1))
    assert_equal(np.take_along_axis(mass, top_ids, 1), -np.sort(-mass)[:, :count])
