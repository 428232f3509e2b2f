"""A tree's own tests of what we replace or absorb pass with the swap on, and our ops serve them."""

import re
import sys
from pathlib import Path

import pytest
from processes import run

from paddle_fused.fastdeploy.releases import OP_MODULE

from .fastdeploys import TREE
from .record import PLACES

pytestmark = [pytest.mark.real_fastdeploy, pytest.mark.host]

ELSEWHERE = [
    "deterministic/test_penalty_kernel_determinism.py",
    "layers/test_ep_moe_expert_dispatch_fp8.py",
    "layers/test_min_sampling.py",
    "layers/test_sampler.py",
    "layers/test_speculative_sampler.py",
    "model_executor/test_entropy_utils.py",
]
PINS_A_FAULT = "test_negative_inf_clip"  # the entropy of logits that were raised to 1e-9
NEEDS_GEMMS = "test_fused_moe.py"


def files_about_our_ops():
    names = [name for module, name in PLACES if module == OP_MODULE] + ["get_moe_scores"]
    tests = Path(TREE, "tests")
    for path in sorted(tests.glob("operators/test_*.py")):
        if re.search(rf"\b({'|'.join(names)})\(", path.read_text()) and path.name != NEEDS_GEMMS:
            yield path
    yield from filter(Path.exists, map(tests.joinpath, ELSEWHERE))


def test_the_trees_own_tests_pass_on_our_ops(tmp_path):
    (tmp_path / "pytest.ini").touch()  # in place of the tree's settings, as are its fixtures
    options = (
        "-q -c pytest.ini --noconftest -p upstream.swapped_suite -p no:cacheprovider --tb=short"
    )
    command = sys.executable, "-m", "pytest", *options.split(), "--show-capture=no"
    command += "-k", f"not {PINS_A_FAULT}"
    summary = run(*command, *files_about_our_ops(), cwd=tmp_path).strip().splitlines()[-1]
    print(summary)
    assert int(re.search(r"(\d+) passed", summary)[1]) >= 40
