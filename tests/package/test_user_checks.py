"""`paddle_fused.testing`: its checks pass on this build, and fail on an op that is wrong."""

import re
import sys
import unittest

import numpy as np
import paddle
import pytest
from processes import python_path, run
from sampling_inputs import normalized

import paddle_fused
from paddle_fused import fastdeploy, testing
from paddle_fused.testing import _suite, to_numpy, to_tensor

COUNTS = [2, 0, 4]
SAMPLE = dict(shape=[8, 300], temperature=0.8, top_k=20, top_p=0.9, draws=200, num_logprobs=3)

# The arguments of a check that runs each op.
CHECKS = {
    "swiglu": dict(shape=[3, 40], limit=2.0),
    "geglu": dict(shape=[3, 40], pair=True),
    "glu": dict(shape=[4, 6], axis=0),
    "group_swiglu_with_masked": dict(shape=[3, 4, 16], counts=COUNTS, zero_padding=True),
    "quantize": dict(shape=[3, 64], format="nvfp4", scale_layout="swizzled", global_scale=2.0),
    "swiglu_quantize": dict(shape=[3, 4, 128], format="mxfp8", counts=COUNTS),
    "apply_dropout_mask": dict(shape=[3, 40], packed=True),
    "make_dropout_mask": dict(shape=[3, 40]),
    "route": dict(shape=[9, 16], top_k=2, bias=np.linspace(0, 0.125, 16)),
    "dispatch": dict(shape=[9, 8], top_k=2, num_experts=4, capacity=3, zero_padding=True),
    "route_and_dispatch": dict(shape=[9, 32], num_logits=4, top_k=2, format="mxfp8", capacity=3),
    "token_logprobs": dict(shape=[4, 300], num_top=2),
    "sort_by_expert": dict(shape=[9, 2], num_experts=4, align=2),
    "choose_replicas": dict(shape=[2000, 2], num_experts=4, num_physical=7),
    "combine": dict(shape=[9, 8], top_k=2),
    "top_p_sampling": dict(shape=[8, 300], top_p=0.8, draws=200, k=3),
    "sample": SAMPLE,
    "sampling_probs": SAMPLE,
    "verify": dict(shape=[8, 3, 300], top_p=0.9, draws=200, with_draft_probs=True, num_logprobs=2),
    "apply_token_mask": dict(shape=[3, 70]),
}


def check(op):
    name = "sample" if op == "sampling_probs" else op
    getattr(testing.OpChecks(), f"check_{name}")(**CHECKS[op])


def break_op(monkeypatch, op, fault):
    module = fastdeploy if op == "apply_token_mask" else paddle_fused
    original = getattr(module, op)
    monkeypatch.setattr(module, op, lambda *args, **options: fault(original, *args, **options))


def with_options(**changes):
    return lambda op, *args, **options: op(*args, **{**options, **changes})


def one_wrong_value(index=None, bits=2, at=0):
    """Flips bits of one stored value of the output, or of the output at `index`."""

    def spoil(tensor):
        stored = np.array(tensor.numpy(), order="C")
        stored.reshape(-1).view(f"u{stored.itemsize}")[[at]] ^= np.uint8(bits)
        return paddle.to_tensor(stored.view(np.uint8) if stored.dtype == np.int8 else stored)

    def fault(op, *args, **options):
        out = op(*args, **options)
        if index is None:
            return spoil(out)
        parts = [spoil(t) if i == index and t is not None else t for i, t in enumerate(out)]
        return out._make(parts) if hasattr(out, "_make") else parts

    return fault


def always_the_best(op, x, ps, *args, **options):
    return op(x, to_tensor(np.zeros(ps.shape)), *args, **options)


def only_first_replicas(op, ids, replicas, num_physical, **options):
    return op(ids, to_tensor(to_numpy(replicas)[:, 0], "int64"), num_physical, **options)


def wrong_mask(op, logits, bitmask):
    return op(logits, to_tensor(to_numpy(bitmask) ^ 1, "int32"))


FAULTS = [
    ("swiglu", one_wrong_value(), "swiglu: 1 of 60 values are wrong"),
    ("swiglu", with_options(limit=None), "swiglu"),
    ("geglu", with_options(approximate=True), "geglu"),
    ("glu", with_options(axis=1), "has shape"),
    ("group_swiglu_with_masked", with_options(beta=1.01), "values are wrong"),
    ("group_swiglu_with_masked", one_wrong_value(at=16), "zero past the counts"),
    ("quantize", one_wrong_value(0, bits=1), "the bytes"),
    ("quantize", one_wrong_value(1, bits=1), "the scales"),
    ("quantize", with_options(global_scale=0.5), "the bytes|the scales"),
    ("quantize", with_options(scale_layout="row_major"), "the scales"),
    ("swiglu_quantize", with_options(beta=1.1), "the bytes"),
    ("swiglu_quantize", one_wrong_value(1, bits=1), "the scales"),
    ("apply_dropout_mask", one_wrong_value(bits=1), "1 of 120"),
    ("make_dropout_mask", with_options(offset=1), "make_dropout_mask"),
    ("route", with_options(bias=None), "the ids"),
    ("route", with_options(routed_scale=1.0001), "the weights"),
    ("dispatch", one_wrong_value(0, bits=1), "the rows"),
    ("dispatch", one_wrong_value(2), "the slots"),
    ("dispatch", one_wrong_value(5), "the dropped"),
    ("route_and_dispatch", with_options(routed_scale=1.0001), "the weights"),
    ("route_and_dispatch", with_options(capacity=1), "the slots"),
    ("token_logprobs", with_options(temperature=1.01), "the logprobs"),
    ("sort_by_expert", one_wrong_value(0), "the choices"),
    ("sort_by_expert", one_wrong_value(1), "the block experts"),
    ("choose_replicas", one_wrong_value(0, bits=8), "names a replica"),
    ("choose_replicas", one_wrong_value(2), "the loads"),
    ("choose_replicas", only_first_replicas, "share its load"),
    ("combine", one_wrong_value(), "1 of 72"),
    ("top_p_sampling", always_the_best, "wrong rates"),
    ("top_p_sampling", one_wrong_value(0, bits=1), "the values"),
    ("top_p_sampling", one_wrong_value(3), "the top ids"),
    ("sample", with_options(top_p=1.0), "only kept tokens"),
    ("sample", with_options(temperature=0.0), "follows its seed"),
    ("sample", with_options(temperature=0.4), "wrong rates"),
    ("sample", with_options(seed=None), "the same seed"),
    ("sample", with_options(num_logprobs=3, logprobs_mode="processed"), "the logprobs"),
    ("sample", one_wrong_value(3), "the ranks"),
    ("sampling_probs", with_options(top_p_mode="truncated"), "sampling_probs"),
    ("verify", with_options(top_p=1.0), "only kept tokens"),
    ("verify", with_options(draft_probs=None), "only kept tokens|wrong rates"),
    ("verify", with_options(max_tokens=2), "the lengths"),
    ("verify", with_options(seed=None), "the same seed"),
    ("verify", with_options(num_logprobs=2, logprobs_mode="filtered"), "the logprobs"),
    ("verify", one_wrong_value(2, bits=1), "the valid flags"),
    ("verify", one_wrong_value(5), "the top_ids"),
    ("apply_token_mask", wrong_mask, "9 of 210"),
]


@pytest.mark.parametrize("name", unittest.TestLoader().getTestCaseNames(_suite.OnCpu))
def test_the_checks_of_an_installed_build_pass(name, place):
    result = (_suite.OnGpu if place == "gpu" else _suite.OnCpu)(name).run(unittest.TestResult())
    problems = [f"{test}\n{trace}" for test, trace in result.failures + result.errors]
    assert not problems, "\n".join(problems)


@pytest.mark.parametrize("op", CHECKS)
def test_a_right_op_passes(op):
    check(op)


@pytest.mark.host
@pytest.mark.parametrize("op, fault, message", FAULTS, ids=[row[0] for row in FAULTS])
def test_a_wrong_op_fails(op, fault, message, monkeypatch):
    break_op(monkeypatch, op, fault)
    with pytest.raises(AssertionError, match=message):
        check(op)


@pytest.mark.host
@pytest.mark.parametrize(
    "op, index",
    [("swiglu", 0), ("geglu", 1), ("group_swiglu_with_masked", 0), ("apply_dropout_mask", 0)]
    + [("route", 0), ("dispatch", 0), ("combine", 0), ("combine", 1)],
)
def test_a_wrong_gradient_fails(op, index, monkeypatch):
    def too_large(*args, grad=paddle.grad):
        grads = grad(*args)
        dtype = "float32" if grads[index].dtype == paddle.float32 else "bfloat16"
        grads[index] = to_tensor(1.02 * to_numpy(grads[index]), dtype)
        return grads

    monkeypatch.setattr(paddle, "grad", too_large)
    with pytest.raises(AssertionError, match=f"the gradient of {op}"):
        check(op)


SMALL_FAULTS = {
    "hotter": ("temperature", lambda heat: heat * 1.1),
    "colder": ("temperature", lambda heat: heat * 0.9),
    "larger_k": ("top_k", lambda k: k + 1),
    "smaller_k": ("top_k", lambda k: k - 1),
    "larger_p": ("top_p", lambda p: p + 0.05),
    "smaller_p": ("top_p", lambda p: p - 0.05),
}

# A call of `check_sample`, and the seeds to try it with.
CALLS = [
    (dict(shape=[4, 32000], temperature=1.0, top_k=50, top_p=0.9), [0]),
    (dict(shape=[4, 151936], temperature=0.8, top_k=20, top_p=0.8), [1]),
    (dict(shape=[4, 1100], temperature=1.0, top_k=1000), [2]),
    (dict(shape=[4, 1100], temperature=1.0, top_k=1000, top_p=0.9), [3]),
    (dict(shape=[4, 300], temperature=0.6, top_k=50, top_p=0.9, top_p_mode="truncated"), range(3)),
    (dict(shape=[4, 300], temperature=1.0, top_p=0.9), range(3)),
    (dict(shape=[4, 300], temperature=1.0, top_k=50), range(3)),
    (dict(shape=[8, 8], temperature=1.0, top_k=3, top_p=0.7), range(3)),
    (dict(shape=[8, 5], temperature=1.5, top_k=2), range(3)),
]


def checks_with(seeds):
    return [type("Checks", (testing.OpChecks,), {"seed": seed})() for seed in seeds]


@pytest.mark.host
@pytest.mark.parametrize("ops", [["sample"], ["sample", "sampling_probs"]], ids=["sample", "both"])
@pytest.mark.parametrize(
    "call, seeds, fault",
    [
        pytest.param(call, seeds, fault, id="-".join(map(str, [*call.values(), fault])))
        for call, seeds in CALLS
        for fault, (option, _) in SMALL_FAULTS.items()
        if option in call
    ],
)
def test_a_slightly_wrong_sampler_fails(call, seeds, fault, ops, monkeypatch):
    option, change = SMALL_FAULTS[fault]
    for op in ops:
        break_op(monkeypatch, op, with_options(**{option: change(call[option])}))
    for checks in checks_with(seeds):
        # A top-k of 1 draws the same token under every seed.
        with pytest.raises(AssertionError, match="wrong rates|only kept|sampling_probs|its seed"):
            checks.check_sample(**call)


@pytest.mark.host
@pytest.mark.parametrize("call, seeds", CALLS, ids=[str(list(call.values())) for call, _ in CALLS])
def test_a_right_sampler_passes_at_full_power(call, seeds):
    for checks in checks_with(seeds):
        checks.check_sample(**call)


@pytest.mark.host
def test_a_fault_in_one_setting_of_a_per_row_option_fails(monkeypatch):
    def fault(op, logits, top_k=None, **options):
        ks = np.zeros(logits.shape[0]) if top_k is None else to_numpy(top_k)
        return op(logits, top_k=to_tensor(ks - (ks == 60), "int64"), **options)

    call = dict(shape=[3, 300], top_k=np.array([5, 0, 60]), top_p=0.9)
    testing.OpChecks().check_sample(**call)
    break_op(monkeypatch, "sample", fault)
    with pytest.raises(AssertionError, match="on a probe of {'top_k': 60"):
        testing.OpChecks().check_sample(**call)


@pytest.mark.host
@pytest.mark.parametrize("shift, heat", [(0.05, 1), (-0.05, 1), (0, 1.1), (0, 0.9)])
@pytest.mark.parametrize(
    "call",
    [
        dict(shape=[4, 1000]),
        dict(shape=[4, 300], top_p=0.7, mode="non-truncated", threshold=0.01),
        dict(shape=[8, 5], top_p=0.5, mode="non-truncated"),
    ],
    ids=str,
)
def test_a_slightly_wrong_top_p_sampling_fails(call, shift, heat, monkeypatch):
    def fault(op, x, ps, *args, **options):
        if heat != 1:
            x = to_tensor(normalized(to_numpy(x) ** (1 / heat)))
        return op(x, to_tensor(to_numpy(ps) + shift), *args, **options)

    # The values that it returns would give a skewed row away before its frequencies do.
    def only_in_draws(op, *args, **options):
        return op(*args, **options) if options.get("return_top") else fault(op, *args, **options)

    break_op(monkeypatch, "top_p_sampling", only_in_draws)
    for checks in checks_with(range(3)):
        with pytest.raises(AssertionError, match="wrong rates|only kept tokens"):
            checks.check_top_p_sampling(**call)


@pytest.mark.host
@pytest.mark.parametrize("draws, most_rows", [(64, 100), (200, 450)])
def test_few_draws_stay_cheap(draws, most_rows, monkeypatch):
    rows = []

    def counted(op, x, *args, **options):
        rows.append(x.shape[0])
        return op(x, *args, **options)

    for op in ("sample", "top_p_sampling"):
        break_op(monkeypatch, op, counted)
    for name, options in [("sample", dict(top_k=20)), ("top_p_sampling", {})]:
        rows.clear()
        getattr(testing.OpChecks(), f"check_{name}")([8, 300], top_p=0.8, draws=draws, **options)
        assert draws <= sum(rows) <= most_rows + 4 * 8  # four calls probe the seeds


@pytest.mark.host
def test_200_draws_find_twice_the_temperature(monkeypatch):
    break_op(monkeypatch, "sample", with_options(temperature=2.0))
    for checks in checks_with(range(3)):
        with pytest.raises(AssertionError, match="wrong rates|only kept tokens"):
            checks.check_sample([4, 32000], top_k=20, top_p=0.8, draws=200)


@pytest.mark.host
def test_every_op_has_a_check_and_a_fault():
    ops = {name for name in paddle_fused.__all__ if name.islower()} | {"apply_token_mask"}
    assert ops == set(CHECKS) == {row[0] for row in FAULTS}


@pytest.mark.host
def test_unittest_finds_a_case_for_each_place(tmp_path):
    command = sys.executable, "-m", "unittest", "-v", "-k", "token_mask", "paddle_fused.testing"
    output = run(*command, cwd=tmp_path, PYTHONPATH=python_path())
    assert re.search(r"OnCpu.* ok", output)
    assert re.search(r"OnGpu|skipped '.*GPU", output)  # Python 3.9 does not name a skipped class


def checks_of(**attributes):
    return type("Checks", (testing.OpChecks,), attributes)()


@pytest.mark.host
@pytest.mark.parametrize("op", CHECKS)
def test_an_implementation_is_checked_in_place_of_ours(op, monkeypatch):
    ours, calls = getattr(fastdeploy if op == "apply_token_mask" else paddle_fused, op), []

    def own(*args, **options):
        calls.append(args)
        return ours(*args, **options)

    break_op(monkeypatch, op, lambda *_, **__: pytest.fail("ours was called"))
    name = "sample" if op == "sampling_probs" else op
    getattr(checks_of(implementations={op: own}), f"check_{name}")(**CHECKS[op])
    assert calls


@pytest.mark.host
def test_a_misspelt_implementation_is_refused():
    with pytest.raises(ValueError, match="got 'swigul'"):
        checks_of(implementations={"swigul": print}).check_swiglu([3, 8])


@pytest.mark.host
@pytest.mark.parametrize("op", ["swiglu", "apply_dropout_mask", "route", "dispatch", "combine"])
def test_an_implementation_without_a_gradient_is_checked_forward(op):
    calls = []

    def own(x, *args, **options):
        calls.append(x.stop_gradient)
        with paddle.no_grad():
            return getattr(paddle_fused, op)(x, *args, **options)

    getattr(checks_of(implementations={op: own}, gradients=False), f"check_{op}")(**CHECKS[op])
    assert calls and all(calls)
