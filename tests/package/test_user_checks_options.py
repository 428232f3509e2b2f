"""`OpChecks` fails for an op that ignores any one option. The ops' signatures say which exist."""

import inspect

import numpy as np
import pytest

import paddle_fused
from paddle_fused import Penalties
from paddle_fused.testing import OpChecks, to_numpy, to_tensor

pytestmark = pytest.mark.host

VOCAB = 32_000  # random logits of this width put no given token near the top
OPS = [name for name in paddle_fused.__all__ if name.islower()]


def ids(*rows):
    return np.array(rows)


def all_but(token, rows):
    words = np.full((rows, VOCAB // 32), -1, np.int32)
    words[:, token // 32] ^= 1 << token % 32
    return words


def edits(mask_rows):
    """Slight ones, each on tokens of its own."""
    history = ids([10, 11, 12, 13, 13, 14], [20, 21, 22, 22, 23, 24])
    return dict(
        penalties=Penalties(history, 2, 1.05, 0.05, 0.05, 9, ids(2, 3), token_lens=ids(5, 4)),
        logit_bias=(ids([30, -1], [31, 32]), np.array([[0.125, 0], [-0.125, 0.25]])),
        banned_ids=ids([40, 41], [42, 43]),
        banned_lens=ids(1, 1),
        token_bitmask=all_but(50, mask_rows),
        vocab_size=VOCAB - 1,
    )


SERVER = Penalties(
    ids([12, 13], [22, -1]),
    ids(2, 1),
    repetition=1.05,
    min_new_tokens=5,
    eos_ids=ids(2, 3),
    prompt_ids=ids([10, 11], [20, 21]),
    steps=ids(1, 7),
    held_eos_logit=-1e10,
)

# Calls in which every option can change the result, though few would on random logits.
FILTERS = [
    dict(temperature=0.8, top_k=50, top_p=0.95, top_p_mode="truncated"),
    dict(top_p=0.9, min_p=0.001, absolute_top_p=True),
    dict(top_k=5000, top_p=0.5),
    dict(top_k=50, top_p=0.9, min_p=0.001),
    dict(temperature=0.0),
    dict(top_p=0.5, min_p=0.0002, absolute_top_p=True),
]
LOGPROBS = dict(num_logprobs=2, logprobs_mode="processed", banned_ids=ids(7), draws=2)
KEPT = dict(max_kept=4, return_entropy=True, logprobs_mode="filtered", top_p=0.5, draws=2)
SEEDS = [dict(seed=3, offset=5, draws=2), dict(seed=ids(8, 9), offset=ids(0, 4), draws=2)]


def sampler_calls(shape, mask_rows):
    quick = [edits(mask_rows), dict(penalties=SERVER)]
    calls = [*(dict(call, draws=2) for call in quick), LOGPROBS, KEPT, *SEEDS, *FILTERS]
    return [dict(shape=shape, **call) for call in calls]


SAMPLE = sampler_calls([2, VOCAB], 2)
DRAFTED = dict(shape=[2, 3, VOCAB], draws=2)
SEEN = Penalties(ids([10, 11], [20, 21]), 1, repetition=1.05)
HOLDS_STOPS = Penalties(ids([10, 11], [20, 21]), 0, min_new_tokens=3, eos_ids=ids(2))
GPT_OSS = dict(beta=1.702, limit=7.0, up_bias=1.0, interleaved=True)
MASKED = dict(shape=[3, 4, 256], counts=[2, 0, 4], zero_padding=True)
NVFP4 = dict(MASKED, format="nvfp4", scale_layout="swizzled", global_scale=2.0)
OTHER_GATES = [dict(limit=3.0, limit_mode="after"), dict(gate_cap=4.0, up_cap=25.0)]
CONTIGUOUS = dict(shape=[9, 256], counts=[2, 0, 3], offsets=[0, 4, 4], zero_padding=True)
FUSED = dict(shape=[9, 32], num_logits=8, top_k=2)
DEEPSEEK = dict(scoring="sigmoid", n_group=8, topk_group=7, group_score="max", routed_scale=2.5)
FP8_ROWS = dict(shape=[9, 256], top_k=2, num_experts=4, dtype="float8_e4m3fn")

CALLS = {
    "swiglu": [
        dict(MASKED, **GPT_OSS),
        dict(shape=[3, 8], pair=True),
        *(dict(CONTIGUOUS, **gate) for gate in OTHER_GATES),
    ],
    "geglu": [dict(MASKED, approximate=True), dict(shape=[3, 8], pair=True), CONTIGUOUS],
    "glu": [MASKED, dict(shape=[4, 6], axis=0), CONTIGUOUS],
    "group_swiglu_with_masked": [dict(MASKED, **gate) for gate in (GPT_OSS, *OTHER_GATES)],
    "quantize": [NVFP4, dict(CONTIGUOUS, format="fp8_block", scale_layout="column_major")],
    "swiglu_quantize": [
        dict(NVFP4, **GPT_OSS),
        *(dict(CONTIGUOUS, format="fp8_block", **gate) for gate in OTHER_GATES),
    ],
    "apply_dropout_mask": [
        dict(shape=[2, 9], packed=True, full_shape=[4, 11], start=[1, 2], mask_offset=3)
    ],
    "make_dropout_mask": [dict(shape=[3, 40], seed=5, offset=2)],
    "route": [
        dict(shape=[1, 64], top_k=8, bias=np.arange(64) / 2**16, renormalize=False, **DEEPSEEK),
        dict(shape=[2, 8], top_k=1, expert_ids=ids([7], [3]), token_mask=ids(True, False)),
        dict(shape=[2, 8], top_k=2, num_routers=2),
        dict(shape=[2, 4], top_k=2, expert_scale=np.arange(4.0)),
    ],
    "route_and_dispatch": [dict(FUSED, format="fp8_block")],
    "choose_replicas": [dict(shape=[1, 2], num_experts=4, num_physical=7, offset=3)],
    "dispatch": [
        dict(shape=[9, 8], top_k=2, num_experts=4, capacity=8, first_expert=4, zero_padding=True),
        dict(
            shape=[9, 8], top_k=2, num_experts=4, align=4, return_row_experts=True, return_ends=True
        ),
        dict(FP8_ROWS, x_scale=np.arange(18.0).reshape(9, 2), scale_layout="column_major"),
    ],
    "sort_by_expert": [
        dict(shape=[9, 2], num_experts=4, align=2, first_expert=1, return_slots=True)
    ],
    "combine": [
        dict(shape=[9, 8], top_k=2, zero_padding=True),
        dict(shape=[9, 8], top_k=2, addends=2),
    ],
    "sample": SAMPLE,
    "sampling_probs": [call for call in SAMPLE if "seed" not in call],
    "token_logprobs": [
        dict(shape=[4, VOCAB], temperature=0.95, vocab_size=VOCAB - 1, num_top=1),
        dict(shape=[4, VOCAB], kept_ids=np.arange(400).reshape(4, 100)),
    ],
    "top_p_sampling": [
        dict(shape=[2, VOCAB], top_p=0.99, threshold=1e-7, mode="non-truncated", seed=3),
        dict(shape=[2, VOCAB], topp_seed=ids(8, 9), k=2, return_top=True, draws=2),
        dict(shape=[3, 500], top_p=[0.5, 0.9, 1], threshold=[0, 0.01, 0.1], topp_seed=[1, 1, -1]),
    ],
    "verify": [
        *sampler_calls([2, 3, VOCAB], 6),
        dict(DRAFTED, stop_ids=ids(5, 6), max_tokens=ids(2, 2), row_starts=ids(0, 3, 5)),
        dict(DRAFTED, draft_probs=np.full((2, 2, VOCAB), 1 / VOCAB)),
        dict(DRAFTED, penalties=SEEN, penalize_prompt=False, penalize_drafts=False),
        dict(DRAFTED, penalties=HOLDS_STOPS, stop_ids=ids(5, 6)),
        dict(DRAFTED, with_draft_probs=True, **edits(6)),
        dict(shape=[2, 3, VOCAB], with_draft_probs=True, **FILTERS[0]),
    ],
}

# The check's name for an option, where it has another.
ALIASES = {"y": "pair", "add": "addends"}

# Options that change no result. The tests of sharding show that of `group`.
UNUSED = {("top_p_sampling", "name"), ("sample", "group"), ("verify", "group")}


def as_entries(mask):
    return to_tensor(np.resize(to_numpy(mask), 8 * mask.shape[0]), "uint8")


# What stands for an ignored option whose default the op would refuse beside the others.
IGNORED = {
    "offset": lambda given: dict(offset=0),
    "global_scale": lambda given: dict(global_scale=1.0),
    "zero_padding": lambda given: dict(zero_padding=False),
    "num_logprobs": lambda given: dict(num_logprobs=0),
    "return_entropy": lambda given: dict(return_entropy=False, logprobs_mode="raw"),
    "banned_ids": lambda given: dict(banned_ids=None, banned_lens=None),
    "packed": lambda given: dict(packed=False, mask=as_entries(given["mask"])),
    "full_shape": lambda given: dict(full_shape=None, start=None),
    "n_group": lambda given: dict(n_group=1, topk_group=1),
    "x_scale": lambda given: dict(x_scale=None, scale_layout=None),
    "row_starts": lambda given: dict(row_starts=to_tensor([0, 2, 5], "int64")),
    "counts": lambda given: dict(counts=None, offsets=None),
    "offsets": lambda given: dict(counts=None, offsets=None),
    "y": lambda given: dict(y=given["x"]),
}


def defaults_of(function):
    parameters = inspect.signature(function).parameters.values()
    return {p.name: p.default for p in parameters if p.default is not p.empty}


def options_of(op):
    """Each option with its default. An op of SwiGLU's takes further keywords, which are its own."""
    function = getattr(paddle_fused, op)
    options = defaults_of(function)
    if "swiglu_options" in inspect.signature(function).parameters:
        inner = defaults_of(paddle_fused.swiglu)
        options.update({name: inner[name] for name in inner.keys() - {"y", "counts", "offsets"}})
    if "penalties" in options:
        options.update({f"penalties.{name}": None for name in Penalties._fields})
    return {name: default for name, default in options.items() if (op, name) not in UNUSED}


def gives(call, option):
    owner, _, field = option.partition(".")
    if not field:
        return ALIASES.get(option, option) in call
    default = Penalties._field_defaults.get(field, 0)
    return owner in call and not np.array_equal(getattr(call[owner], field), default)


def ignoring_field(penalties, field):
    if field in ("token_ids", "eos_ids"):
        value = to_tensor(np.full(getattr(penalties, field).shape, -1), "int64")
    else:
        value = Penalties._field_defaults.get(field, 0)
    return penalties._replace(**{field: value})


def ignoring(op, option):
    function, default = getattr(paddle_fused, op), options_of(op)[option]
    names = inspect.signature(function).parameters

    def faulty(*arguments, **options):
        given = {**dict(zip(names, arguments)), **options}
        owner, _, field = option.partition(".")
        if given.get(owner) is not None:
            if field:
                given[owner] = ignoring_field(given[owner], field)
            else:
                given.update(IGNORED[option](given) if option in IGNORED else {option: default})
        return function(**given)

    return faulty


def check(op, call, **implementations):
    checks = type("Checks", (OpChecks,), {"implementations": implementations})()
    getattr(checks, "check_sample" if op == "sampling_probs" else f"check_{op}")(**call)


def cases(op, options, calls):
    return [
        pytest.param(op, option, call, id=f"{op}-{option}-{index}")
        for option in sorted(options)
        for index, call in enumerate(calls)
        if gives(call, option)
    ]


@pytest.mark.parametrize("op", OPS)
def test_every_option_is_planted(op):
    missing = [name for name in options_of(op) if not any(gives(c, name) for c in CALLS[op])]
    assert missing == []


@pytest.mark.parametrize(
    "op, call",
    [
        pytest.param(op, call, id=f"{op}-{index}")
        for op in sorted(CALLS.keys() - {"sampling_probs"})
        for index, call in enumerate(CALLS[op])
    ],
)
def test_a_right_op_passes(op, call):
    check(op, call)


@pytest.mark.parametrize(
    "op, option, call", [case for op in CALLS for case in cases(op, options_of(op), CALLS[op])]
)
def test_an_op_that_ignores_one_option_fails(op, option, call):
    with pytest.raises(AssertionError):
        check(op, call, **{op: ignoring(op, option)})


@pytest.mark.parametrize("op, shape", [("sample", [2, VOCAB]), ("verify", [2, 3, VOCAB])])
def test_a_sampler_with_a_seed_of_its_own_fails(op, shape):
    def faulty(*arguments, **options):
        return getattr(paddle_fused, op)(*arguments, **{**options, "seed": 1})

    with pytest.raises(AssertionError, match="follows its seed"):
        check(op, dict(shape=shape, draws=2), **{op: faulty})


@pytest.mark.parametrize("op, shape", [("sample", [64, 500]), ("verify", [64, 2, 500])])
@pytest.mark.parametrize(
    "seed", [3, None, -1, np.full(64, 7), np.arange(64) % 3 - 1, [*range(64)]], ids=lambda _: ""
)
def test_any_kind_of_seed_passes(op, shape, seed):
    check(op, dict(shape=shape, seed=seed, spread=0.5))


def test_a_logprobs_mode_that_nothing_reads_is_refused():
    with pytest.raises(ValueError, match="logprobs_mode needs num_logprobs"):
        OpChecks().check_sample([2, 9], logprobs_mode="filtered")
