"""`python -m paddle_fused.fastdeploy`, against the stand-in, a wrong op, and no FastDeploy."""

import re
import sys

import numpy as np
import paddle
import pytest
from processes import python_path, run
from stand_ins import STAND_IN, imported

from paddle_fused.fastdeploy import _doctor
from paddle_fused.fastdeploy._swaps import SWAPS, Kind

THEIRS = "^(?!paddle )"
SMALL = _doctor._CPU_SIZES


@pytest.fixture
def doctor(monkeypatch, capsys):
    """Runs it in this process, and gives its exit status and each op's result."""
    monkeypatch.setattr(_doctor, "_SECONDS", 1e-4)
    monkeypatch.setattr(_doctor, "_GPU_SIZES", SMALL)

    def consult(only):
        monkeypatch.setattr(sys, "argv", ["doctor", "--only", only])
        status = _doctor.main()
        lines = re.findall(
            r"^(\S+(?: \S+)?)  +(?:[\d,.]+  +)*(\D.*)", capsys.readouterr().out, re.M
        )
        return status, dict(lines[1:])

    return consult


def test_every_swap_has_a_case():
    swaps = [
        (name, swap) for name in SWAPS for swap in SWAPS[name] if swap.kind is not Kind.OBSERVES
    ]
    assert {_doctor.label_of(*each) for each in swaps} == set(_doctor.CASES)


@pytest.mark.large
@pytest.mark.parametrize(
    "revision, others",
    [
        (5, {}),
        (4, {"layers SpeculativeSampler.forward_cuda": "not compared: theirs raised"}),
        (
            3,
            {
                "layers SpeculativeSampler.forward_cuda": "not compared",
                "ep_moe_expert_dispatch": "stays theirs: this revision has no dequant_scale",
            },
        ),
    ],
)
def test_the_stand_ins_ops_agree(doctor, revision, others):
    with imported(revision):
        status, results = doctor(THEIRS)
    expected = {name: "agrees" for name in _doctor.CASES if re.search(THEIRS, name)}
    expected.update(others, swigluoai="not in this build")
    assert status == 0
    assert {name: result[: len(expected[name])] for name, result in results.items()} == expected


def spoiled(op, index):
    """One output has its rows in the wrong order."""

    def wrong(*arguments, **named):
        outputs = op(*arguments, **named)
        tensor = outputs if index is None else outputs[index]
        tensor.copy_(paddle.to_tensor(np.roll(tensor.numpy(), 1, 0)), True)
        return outputs

    return wrong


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
def test_a_planted_fault_is_reported(doctor, monkeypatch, name, index):
    with imported() as modules:
        monkeypatch.setattr(modules.ops, name, spoiled(getattr(modules.ops, name), index))
        assert doctor(f"^({name}|gelu_tanh)$") == (1, {"gelu_tanh": "agrees", name: "DISAGREES"})


@pytest.mark.parametrize(
    "name, change",
    [
        ("moe_expert_dispatch", lambda outputs: outputs[:5]),
        ("moe_expert_reduce", lambda out: [out]),
        ("count_tokens_per_expert_func", lambda out: paddle.to_tensor(np.int64(out.numpy()))),
    ],
)
def test_outputs_of_another_form_are_reported(doctor, monkeypatch, name, change):
    with imported() as modules:
        op = getattr(modules.ops, name)
        monkeypatch.setattr(
            modules.ops, name, lambda *tensors, **named: change(op(*tensors, **named))
        )
        status, results = doctor(f"^{name}$")
    assert status == 1 and results[name].startswith("DISAGREES in the number or the types")


def test_a_failure_while_timing_keeps_the_verdict(doctor, monkeypatch):
    with imported() as modules:
        once = [modules.ops.gelu_tanh]
        monkeypatch.setattr(modules.ops, "gelu_tanh", lambda x: once.pop()(x))
        assert doctor("gelu_tanh") == (0, {"gelu_tanh": "agrees"})


@pytest.mark.large
def test_another_nucleus_is_reported(doctor, monkeypatch):
    with imported() as modules:
        wrappers = sys.modules[modules.sampler.draw.__module__]
        monkeypatch.setitem(
            wrappers._PADDLES_MODES, "base", wrappers._PADDLES_MODES["base_non_truncated"]
        )
        assert doctor("top_k_top_p") == (1, {"layers top_k_top_p_sampling": "DISAGREES"})


@pytest.mark.host
@pytest.mark.paddle_kernels
def test_the_command_compares_with_the_originals_even_where_the_plugin_is_on(tmp_path):
    environment = {
        "PYTHONPATH": python_path(STAND_IN),
        "PADDLE_FUSED_INSTALL": 1,
        "STAND_IN_HOOK_IN_SAMPLER": 1,
    }
    command = sys.executable, "-m", "paddle_fused.fastdeploy", "--only", "Sampler"
    output = run(*command, cwd=tmp_path, **environment)
    assert "2 agree, 0 disagree" in output and "swapped in" not in output


@pytest.mark.host
@pytest.mark.paddle_kernels
def test_without_fastdeploy_it_says_so_and_checks_what_it_can(tmp_path):
    output = run(
        sys.executable, "-m", "paddle_fused.fastdeploy", cwd=tmp_path, PYTHONPATH=python_path()
    )
    assert "FastDeploy's ops are not available" in output
    assert output.count("agrees with NumPy") == 6 and " 0 disagree" in output
