"""Runs each op that we would swap beside the installed one, and prints whether they agree."""

from __future__ import annotations

import argparse
import os
import re
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from importlib import import_module

import paddle

import paddle_fused

from ..._timing import back_end, is_on_gpu
from ...testing import OpChecks
from ..releases import OP_MODULE, describe_version
from ..swap.signatures import find_original, is_in_release
from ..swap.table import SWAPS, Kind, Swap
from . import activation, entropy, permutation, routing, runners, sampling, steps, switch
from .case import Sizes
from .compare import Row, Verdict, compare_op, summary

CASES = {
    label: cases
    for family in (activation, routing, permutation, sampling, steps, entropy, runners)
    for label, cases in family.CASES.items()
}

# A decode step of Qwen3-30B-A3B.
_GPU_SIZES = Sizes(tokens=64, width=2048, experts=128, top_k=8, vocab=151_936)
_CPU_SIZES = Sizes(tokens=8, width=512, experts=32, top_k=4, vocab=2000)


def label_of(module_name: str, swap: Swap) -> str:
    if module_name == OP_MODULE:
        return swap.name
    return f"{'paddle' if module_name.startswith('paddle') else 'layers'} {swap.name}"


def _compare_all(module_names: list[str], only: re.Pattern[str], sizes: Sizes) -> Iterator[Row]:
    seen = set()
    for module_name in module_names:
        swaps = [swap for swap in SWAPS[module_name] if swap.kind is not Kind.OBSERVES]
        if not swaps:
            continue
        try:
            module = import_module(module_name)
        except Exception as error:
            yield Row(module_name, Verdict.NOT_COMPARED, summary(error))
            continue
        for swap in swaps:
            label, theirs = label_of(module_name, swap), find_original(module, swap.name)
            if label in seen or not only.search(label):
                continue
            seen.add(label)
            if theirs is not None:
                theirs = runners.STAND_INS.get(label, theirs)
                yield from compare_op(label, module_name, swap, theirs, CASES[label], sizes)
            elif module_name != OP_MODULE or is_in_release((module_name, swap.name)):
                yield Row(label, Verdict.NOT_COMPARED, "not in this build")


def _check_against_numpy(only: re.Pattern[str], sizes: Sizes) -> Iterator[Row]:
    """What can be said of our ops where there are none to compare them with."""
    checks, (tokens, width, experts, top_k, vocab) = OpChecks(), sizes
    calls: dict[str, Callable[[], None]] = {
        "sample": lambda: checks.check_sample([4, vocab], top_k=50, top_p=0.9, draws=64),
        "verify": lambda: checks.check_verify([4, 4, vocab], top_p=0.9, draws=16),
        "route": lambda: checks.check_route([tokens, experts], top_k),
        "dispatch": lambda: checks.check_dispatch([tokens, width], top_k, experts),
        "combine": lambda: checks.check_combine([tokens, width], top_k),
        "swiglu_quantize": lambda: checks.check_swiglu_quantize(
            [experts, 4, 2 * width], "fp8_block", counts=[3] * experts
        ),
    }
    for name in filter(only.search, calls):
        try:
            calls[name]()
            yield Row(name, Verdict.AGREES, "with NumPy")
        except AssertionError as error:
            yield Row(name, Verdict.DISAGREES, f"with NumPy, {summary(error)}")


def _print_table(rows: list[Row]) -> None:
    width = max((len(row.op) for row in rows), default=0)
    print(f"\n{'Op':{width}}  {'Theirs, us':>10}  {'Ours, us':>10}  Result")
    for row in rows:
        times = (f"{'' if time is None else format(time, ',.1f'):>10}" for time in row.times)
        result = ": ".join(filter(None, (row.verdict.value, row.detail)))
        print(f"{row.op:{width}}  {'  '.join(times)}  {result}")


def main() -> int:
    parser = argparse.ArgumentParser("python -m paddle_fused.fastdeploy", description=__doc__)
    parser.add_argument("--only", type=re.compile, default="", metavar="REGEX", help="of the ops")
    only, sizes = parser.parse_args().only, _GPU_SIZES if is_on_gpu() else _CPU_SIZES
    warnings.simplefilter("ignore")
    print(f"paddle_fused {paddle_fused.__version__}, Paddle {paddle.__version__}, {back_end()}")

    state = switch.describe()
    os.environ["PADDLE_FUSED_INSTALL"] = "0"  # or we would be compared with ourselves
    try:
        import_module(OP_MODULE)
    except Exception as error:
        print(f"FastDeploy's ops are not available ({summary(error)}).")
        print("So ours are compared only with Paddle's functions and with NumPy.")
        paddles = [name for name in SWAPS if name.startswith("paddle")]
        rows = [*_compare_all(paddles, only, sizes), *_check_against_numpy(only, sizes)]
    else:
        print(f"{describe_version()}.")
        rows = list(_compare_all(list(SWAPS), only, sizes))

    _print_table(rows)
    count = Counter(row.verdict for row in rows)
    print(
        f"\n{count[Verdict.AGREES]} agree, {count[Verdict.CORRECTS]} correct a fault of theirs, "
        f"{count[Verdict.DISAGREES]} disagree, {count[Verdict.STAYS_THEIRS]} stay theirs, and "
        f"{count[Verdict.NOT_COMPARED]} were not compared."
    )
    print(f"Times are of eager calls with {sizes.tokens} tokens, the host's part included.")
    print(f"\n{state}")
    return 1 if count[Verdict.DISAGREES] else 0
