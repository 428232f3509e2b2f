"""Holds the swap to the record of each release's signatures, and the record to a real tree."""

import ast
import inspect
import sys
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest
from processes import python_path, run
from upstream import layers
from upstream.fastdeploys import RELEASE, STAND_IN, TREE, calls, imported, stand_in, stand_in_only
from upstream.library import make_library
from upstream.record import PLACES, read_places

from paddle_fused import fastdeploy
from paddle_fused.fastdeploy.releases import OP_MODULE, RELEASES, numbered
from paddle_fused.fastdeploy.swap.table import SWAPS
from paddle_fused.testing import to_numpy, to_tensor

pytestmark = pytest.mark.host

each_release = pytest.mark.parametrize("release", RELEASES, ids=lambda release: release.name)


def swapped_ops(installation):
    names = {swap.name for swap in SWAPS[OP_MODULE]}
    return {name for name in names if f"{OP_MODULE}.{name}" in installation.replaced}


def declared_ops(release):
    return {swap.name for swap in SWAPS[OP_MODULE] if release.declaration(OP_MODULE, swap.name)}


@pytest.mark.parametrize(
    "version, name",
    [
        *[("2.4.0", "2.4"), ("2.5.1.post1", "2.5"), ("2.6.0", "2.6"), ("2.6.0-dev", "develop")],
        *[("2.6.0.dev20260501", "develop"), ("2.7.0-dev", None), ("2.40.0", None)],
        *[("2.3.0", None), ("Unknown", None), ("", None)],
    ],
)
def test_a_version_names_its_release(version, name):
    assert getattr(numbered(version), "name", None) == name


def test_the_record_has_all_that_we_replace_or_absorb():
    assert all(any(release.declaration(*place) for release in RELEASES) for place in PLACES)


@each_release
def test_ours_takes_every_call_that_the_release_declares(release):
    for module, swaps in SWAPS.items():
        for swap in swaps:
            declaration = release.declaration(module, swap.name)
            if not declaration or ("Speculative" in swap.name and not release.verifies_by_strategy):
                continue
            names = declaration.get("bound", "").replace("?", "").split()
            names = names or release.parameters(module, swap.name)
            signature = inspect.signature(swap.ours)
            fitted = [release] * ("release" in signature.parameters)
            ahead = fitted + [None] * ("." in swap.name)
            signature.bind(*fitted, *names)
            if declaration.get("keywords") or "parameters" in declaration:
                signature.bind(*ahead, **dict.fromkeys(name for name in names if name != "self"))


@stand_in_only
@each_release
@pytest.mark.parametrize("version", [None, "Unknown", "9.9.0"])
def test_every_op_of_a_release_is_swapped_whatever_its_number(release, version, log):
    with stand_in(release.name, version=version) as modules, fastdeploy.install() as installation:
        originals = {name for name in declared_ops(release) if name in vars(modules.ops)}
        replaced = {
            x for x in swapped_ops(installation) if installation.replaced[f"{OP_MODULE}.{x}"]
        }
    assert replaced == originals == declared_ops(release) and "stays theirs" not in log.text
    assert ("is no release that we know" in log.text) == bool(version)


@stand_in_only
@each_release
@pytest.mark.parametrize("version", [None, "9.9.0"])
def test_callers_unpack_as_many_outputs_as_the_release_declares(release, version):
    x, gating = to_tensor(np.ones((3, 8)), "bfloat16"), to_tensor(np.eye(3, 4))
    ids, weights = to_tensor([[0, 1]] * 3, "int64"), to_tensor(np.full((3, 2), 0.5))
    with stand_in(release.name, version=version) as modules, fastdeploy.install():
        outputs = modules.ops.moe_expert_dispatch(x, gating, None, None, 2, False, "w16a16", False)
        combined = layers.cutlass_ep(modules.ops, x, ids, weights, [3, 3])
        assert not calls()
    assert len(outputs) == (7 if release.name == "2.4" else 8)
    assert (to_numpy(combined[0] if release.name == "2.4" else combined) == 1).all()
    assert isinstance(combined, list) == (release.name == "2.4")


def redeclare(ops, name, **changes):
    """As a later release might."""
    declaration = {**RELEASES[0].declaration(OP_MODULE, name), **changes}
    members = vars(make_library({name: declaration}, {}))
    setattr(ops, name, members.get(name) or members[f"static_op_{name}"])


@stand_in_only
@pytest.mark.parametrize("version", ["2.6.0", "2.7.0"])
@pytest.mark.parametrize(
    "name, changes, staying",
    [
        ("moe_expert_dispatch", {"outputs": 9}, []),
        ("moe_expert_reduce", {"registered": "ffn_out top_k_weight one_more"}, []),
        ("tritonmoe_preprocess_func", {"bound": "topk_ids num_experts block pad"}, []),
        (
            "noaux_tc",
            {"registered": "gating_output bias n_group topk_group topk renormalize factor"},
            ["get_moe_scores"],
        ),
        ("verify_draft_tokens", {"outputs": 3}, ["SpeculativeSampler.forward_cuda"]),
    ],
)
def test_an_op_with_another_signature_stays_theirs_with_all_that_absorbs_it(
    log, version, name, changes, staying
):
    with stand_in(version=version) as modules:
        redeclare(modules.ops, name, **changes)
        theirs = getattr(modules.ops, name)
        with fastdeploy.install() as installation:
            assert modules.moe and modules.sampler and getattr(modules.ops, name) is theirs
            assert swapped_ops(installation) >= declared_ops(RELEASES[0]) - {name}
    said = [line.split()[0] for line in log.messages if " stays theirs: " in line]
    assert said == [name] * (name in declared_ops(RELEASES[0])) + staying


@stand_in_only
@pytest.mark.parametrize("name", ["apply_penalty_multi_scores", "top_k_top_p_sampling"])
def test_so_does_a_step_whose_python_has_changed(log, name):
    with stand_in(version="2.7.0") as modules:
        module = sys.modules[f"{modules.wrappers.__name__}.{name}"]
        setattr(module, name, lambda logits, a_new_option: None)
        with fastdeploy.install():
            assert modules.sampler.Sampler.forward_cuda.__code__.co_filename.startswith(
                str(STAND_IN)
            )
    assert f"Sampler.forward_cuda stays theirs: the signature of {name} is of no" in log.text


@pytest.mark.fastdeploy
def test_all_that_this_fastdeploy_has_is_swapped(log):
    with imported() as modules, fastdeploy.install() as installation:
        assert modules.ops and modules.moe and modules.sampler
        assert swapped_ops(installation) == declared_ops(RELEASE)
    assert f"is release {RELEASE.name}" in log.text and "did not find" not in log.text
    staying = [line.split()[0] for line in log.messages if "stays theirs" in line]
    assert staying == [
        *["SpeculativeSampler.forward_cuda"] * (not RELEASE.verifies_by_strategy),
        *["MTPSampler.forward_cuda"] * (not RELEASE.drafts_by_argmax),
    ]


@pytest.mark.real_fastdeploy
def test_the_record_is_that_of_the_tree():
    assert read_places(TREE) == {place: RELEASE.declaration(*place) for place in PLACES}


def public_names(path):
    """What a module of the stand-in defines, as paths of attributes."""
    for node in ast.parse(path.read_text()).body:
        if isinstance(node, ast.Assign):
            yield from ([target.id] for target in node.targets if isinstance(target, ast.Name))
        elif isinstance(node, (ast.FunctionDef, ast.ClassDef)):
            yield [node.name]
            methods = (x for x in node.body if isinstance(x, ast.FunctionDef))
            yield from ([node.name, x.name] for x in methods if isinstance(node, ast.ClassDef))


def describe_stand_ins_names():
    """Each one's parameters, fields or members, in whichever FastDeploy is importable."""
    described = {}
    for path in sorted(STAND_IN.rglob("*.py")):
        module = ".".join(path.relative_to(STAND_IN).with_suffix("").parts).removesuffix(
            ".__init__"
        )
        for names in public_names(path):
            if not names[-1].startswith("_"):
                member = import_module(module)
                for name in names:
                    member = getattr(member, name)
                if hasattr(member, "__members__"):
                    shape = {x.name: x.value for x in member if x.name != "SUFFIX"}
                else:
                    shape = list(inspect.signature(member).parameters) if callable(member) else None
                described[".".join([module, *names])] = shape
    return described


@pytest.mark.real_fastdeploy
@pytest.mark.skipif(RELEASE.name != "2.6", reason="the stand-in is of 2.6")
def test_the_stand_in_has_nothing_that_the_tree_lacks(tmp_path):
    script = f"import {Path(__file__).stem} as test; print(test.describe_stand_ins_names())"
    path = python_path(STAND_IN, Path(__file__).parent)
    # With FASTDEPLOY set, the hooks that put a tree on the CPU would patch the stand-in.
    output = run(sys.executable, "-c", script, cwd=tmp_path, PYTHONPATH=path, FASTDEPLOY=None)
    stand_ins = ast.literal_eval(output.splitlines()[-1])
    assert len(stand_ins) > 15 and stand_ins == describe_stand_ins_names()
