"""`python -m paddle_fused.fastdeploy`: on every release's ops, on wrong ones, and on none."""

import re
import sys

import numpy as np
import paddle
import pytest
from processes import python_path, run
from upstream.fastdeploys import RELEASE, imported, stand_in, stand_in_only

from paddle_fused.fastdeploy import doctor
from paddle_fused.fastdeploy.doctor import compare
from paddle_fused.fastdeploy.releases import OP_MODULE, RELEASES
from paddle_fused.fastdeploy.swap.table import SWAPS, Kind

AGREES, CORRECTS = "agrees", "ours is right"
BAD_WORDS = "bad words that differ by request"
FAULTS = {
    "moe_topk_select: 256 experts with a bias",
    "moe_redundant_topk_select: two copies of each expert",
    "ep_moe_expert_dispatch_fp8: row-major UE8M0 scales",
    "layers get_moe_scores: two copies of each expert",
    "layers Sampler.forward_cuda: min-p with top-p",
    "layers calculate_logits_entropy: a padded vocabulary",
    "layers speculate_calculate_logits_entropy: a padded vocabulary",
}


@pytest.fixture
def consult(monkeypatch, capsys):
    """Runs it in this process, and gives its exit status and each row's result."""
    monkeypatch.setattr(compare, "SECONDS", 1e-4)
    monkeypatch.setattr(doctor, "_GPU_SIZES", doctor._CPU_SIZES)
    monkeypatch.setenv("PADDLE_FUSED_INSTALL", "")  # which it overwrites

    def consult(only):
        monkeypatch.setattr(sys, "argv", ["doctor", "--only", only])
        status = doctor.main()
        table = capsys.readouterr().out.partition("  Result\n")[2].partition("\n\n")[0]
        return status, dict(re.findall(r"^(.+?)  +(?:[\d,.]+  +)*(\D.*)", table, re.M))

    return consult


def verdicts(results):
    return {name: result.partition(":")[0] for name, result in results.items()}


def expected_verdict(row, release):
    if re.search("SpeculativeSampler|MTP", row) and not release.verifies_by_strategy:
        return "stays theirs"
    return CORRECTS if row in FAULTS or (BAD_WORDS in row and release.name == "2.4") else AGREES


def test_every_swap_has_a_case():
    swaps = [(name, x) for name in SWAPS for x in SWAPS[name] if x.kind is not Kind.OBSERVES]
    assert {doctor.label_of(*each) for each in swaps} == set(doctor.CASES)


@stand_in_only
@pytest.mark.parametrize("release", RELEASES, ids=lambda release: release.name)
@pytest.mark.large
def test_every_op_of_every_release_is_compared(consult, release):
    with stand_in(release.name):
        status, results = consult("^(?!paddle |layers )")
    declared = {x.name for x in SWAPS[OP_MODULE] if release.declaration(OP_MODULE, x.name)}
    assert status == 0 and {row.partition(":")[0] for row in results} == declared
    assert verdicts(results) == {row: expected_verdict(row, release) for row in results}
    assert (
        sum("padded" in row for row in results) >= 6 and sum("256" in row for row in results) >= 4
    )


@pytest.mark.fastdeploy
@pytest.mark.large
@pytest.mark.paddle_kernels  # their side casts the head's logits
def test_all_of_fastdeploy_agrees_but_for_its_known_faults(consult):
    with imported():
        status, results = consult("^(?!paddle )")
    assert status == 0 and FAULTS <= results.keys()
    assert {name for name in doctor.CASES if name.startswith("layers")} <= results.keys()
    assert verdicts(results) == {row: expected_verdict(row, RELEASE) for row in results}


def spoiled(op, index):
    """One output has its rows in the wrong order."""

    def wrong(*arguments, **named):
        outputs = op(*arguments, **named)
        tensor = outputs if index is None else outputs[index]
        tensor.copy_(paddle.to_tensor(np.roll(tensor.numpy(), 1, 0)), True)
        return outputs

    return wrong


@pytest.mark.fastdeploy
@pytest.mark.parametrize(
    "name, index",
    [
        ("moe_expert_dispatch", 0),
        ("moe_expert_dispatch", 3),
        ("moe_expert_reduce", None),
        ("ep_moe_expert_dispatch_fp8", 1),
        ("group_swiglu_with_masked", None),
        ("get_token_penalty_multi_scores", None),
        ("tritonmoe_preprocess", 1),
        ("top_p_candidates", 1),
    ],
)
def test_a_planted_fault_is_reported(consult, name, index):
    with imported() as modules, pytest.MonkeyPatch.context() as patch:
        patch.setattr(modules.ops, name, spoiled(getattr(modules.ops, name), index))
        status, results = consult(f"^({name}|gelu_tanh)$")
    assert (status, results["gelu_tanh"], results[name]) == (1, AGREES, "DISAGREES")


@pytest.mark.fastdeploy
@pytest.mark.parametrize("theirs_is_mended", [False, True])
def test_the_reference_also_tells_when_ours_is_wrong(consult, theirs_is_mended):
    (swap,) = (swap for swap in SWAPS[OP_MODULE] if swap.name == "moe_topk_select")
    with imported() as modules, pytest.MonkeyPatch.context() as patch:
        patch.setitem(SWAPS, OP_MODULE, [swap._replace(ours=spoiled(swap.ours, 0))])
        if theirs_is_mended:
            patch.setattr(modules.ops, swap.name, swap.ours)
        status, results = consult(swap.name)
    right = "theirs" if theirs_is_mended else "neither"
    assert status == 1
    assert results["moe_topk_select: 256 experts with a bias"].startswith(f"DISAGREES: {right} is")


@pytest.mark.fastdeploy
@pytest.mark.parametrize(
    "name, change",
    [
        ("moe_expert_dispatch", lambda outputs: outputs[:5]),
        ("moe_expert_reduce", lambda out: [out]),
        ("gelu_tanh", lambda out: paddle.to_tensor(np.float32(out.numpy()))),
    ],
)
def test_outputs_of_another_form_are_reported(consult, name, change):
    with imported() as modules, pytest.MonkeyPatch.context() as patch:
        op = getattr(modules.ops, name)
        patch.setattr(modules.ops, name, lambda *tensors, **named: change(op(*tensors, **named)))
        status, results = consult(f"^{name}$")
    assert status == 1 and results[name].startswith("DISAGREES: in the number or the types")


@pytest.mark.fastdeploy
def test_a_failure_while_timing_keeps_the_verdict(consult):
    with imported() as modules, pytest.MonkeyPatch.context() as patch:
        once = [modules.ops.gelu_tanh]
        patch.setattr(modules.ops, "gelu_tanh", lambda x: once.pop()(x))
        assert consult("gelu_tanh") == (0, {"gelu_tanh": AGREES})


@pytest.mark.fastdeploy
@pytest.mark.large
def test_another_nucleus_is_reported(consult, monkeypatch):
    from upstream.originals import sampling

    monkeypatch.setattr(sampling, "_truncated", sampling._whole)
    with imported():
        status, results = consult("top_k_top_p")
    assert (status, results["layers top_k_top_p_sampling"]) == (1, "DISAGREES")


@stand_in_only
@pytest.mark.host
@pytest.mark.paddle_kernels
def test_without_fastdeploy_it_says_so_and_checks_what_it_can(tmp_path):
    command = sys.executable, "-m", "paddle_fused.fastdeploy"
    output = run(*command, cwd=tmp_path, PYTHONPATH=python_path(), PADDLE_FUSED_INSTALL="moe,x")
    assert "FastDeploy's ops are not available" in output
    assert output.count("agrees: with NumPy") == 6 and " 0 disagree" in output
    assert "PADDLE_FUSED_INSTALL names 'x', but the parts are" in output
