"""Runs each op that we would swap beside the installed one, and prints whether they agree."""

from __future__ import annotations

import argparse
import os
import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from importlib import import_module
from typing import Any, NamedTuple

import paddle

import paddle_fused

from ..._timing import back_end, is_on_gpu, microseconds
from ...testing import OpChecks
from .._replacement import make_replacement
from .._revisions import CUTLASS_MODULE, OP_MODULE
from .._swaps import SWAPS, Kind, Swap, find_original
from . import activation, moe, sampling
from .case import Case, Inputs, Part, Sizes, have_one_form

CASES = {**activation.CASES, **moe.CASES, **sampling.CASES}

# A decode step of Qwen3-30B-A3B.
_GPU_SIZES = Sizes(tokens=64, width=2048, experts=128, top_k=8, vocab=151_936)
_CPU_SIZES = Sizes(tokens=8, width=512, experts=32, top_k=4, vocab=2000)
_AGREES, _DISAGREES = "agrees", "DISAGREES"
_SECONDS = 0.1


class Row(NamedTuple):
    op: str
    result: str
    theirs: float | None = None
    ours: float | None = None


class _Declined(Exception):
    pass


def _decline(reason: str) -> None:
    raise _Declined(reason.partition(": ")[2])


def _summary(error: BaseException) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line[:90]}"


def label_of(module_name: str, swap: Swap) -> str:
    if module_name == OP_MODULE:
        return swap.name
    return f"{'paddle' if module_name.startswith('paddle') else 'layers'} {swap.name}"


def _time(case: Case, function: Any, sizes: Sizes) -> float | None:
    try:
        call = case.build(Inputs(sizes))
        return microseconds(lambda: call.on(function), _SECONDS)
    except Exception:  # such as a lack of memory at these sizes; the verdict stands
        return None


def _compare(label: str, case: Case, theirs: Any, ours: Any, sizes: Sizes) -> Row:
    try:
        their_call, our_call = (case.build(Inputs(case.sizes or sizes)) for _ in range(2))
        expected = their_call.on(theirs)
    except Exception as error:
        return Row(label, f"not compared: theirs raised {_summary(error)}")
    try:
        actual = our_call.on(ours)
        if case.result_is_read and not have_one_form(actual, expected):
            return Row(label, f"{_DISAGREES} in the number or the types of its outputs")
        parts = case.view(actual, our_call), case.view(expected, their_call)
    except _Declined as reason:
        return Row(label, f"stays theirs: {reason}")
    except Exception as error:
        return Row(label, f"{_DISAGREES}: {_summary(error)}")
    agrees = len(parts[0]) == len(parts[1]) and all(map(Part.matches, *parts))
    times = (_time(case, function, sizes) for function in (theirs, ours))
    return Row(label, _AGREES if agrees else _DISAGREES, *times)


def _compare_all(module_names: list[str], only: re.Pattern[str], sizes: Sizes) -> Iterator[Row]:
    seen = set()
    for module_name in module_names:
        try:
            module = import_module(module_name)
        except Exception as error:
            yield Row(module_name, f"not compared: {_summary(error)}")
            continue
        for swap in SWAPS[module_name]:
            label, theirs = label_of(module_name, swap), find_original(module, swap.name)
            if swap.kind is Kind.OBSERVES or label in seen or not only.search(label):
                continue
            seen.add(label)
            if theirs is None:
                yield Row(label, "not in this build")
            else:
                ours = make_replacement(module_name, swap, theirs, lambda: True, _decline)
                yield _compare(label, CASES[label], theirs, ours, sizes)


def _check_against_numpy(only: re.Pattern[str], sizes: Sizes) -> Iterator[Row]:
    """What can be said of our ops where there are none to compare them with."""
    checks, (tokens, width, experts, top_k, vocab) = OpChecks(), sizes
    calls: dict[str, Callable[[], None]] = {
        "sample": lambda: checks.check_sample([4, vocab], top_k=50, top_p=0.9, draws=64),
        "verify": lambda: checks.check_verify([4, 4, vocab], top_p=0.9, draws=16),
        "route": lambda: checks.check_route([tokens, experts], top_k),
        "dispatch": lambda: checks.check_dispatch([tokens, width], top_k, experts),
        "combine": lambda: checks.check_combine([tokens, width], top_k),
        "swiglu_fp8": lambda: checks.check_swiglu_fp8([experts, 4, 2 * width], [3] * experts),
    }
    for name in filter(only.search, calls):
        try:
            calls[name]()
            yield Row(name, f"{_AGREES} with NumPy")
        except AssertionError as error:
            yield Row(name, f"{_DISAGREES} with NumPy: {_summary(error)}")


def _print_table(rows: list[Row]) -> None:
    width = max((len(row.op) for row in rows), default=0)
    print(f"\n{'Op':{width}}  {'Theirs, us':>10}  {'Ours, us':>10}  Result")
    for row in rows:
        times = (f"{'' if time is None else format(time, ',.1f'):>10}" for time in row[2:])
        print(f"{row.op:{width}}  {'  '.join(times)}  {row.result}")


def main() -> int:
    parser = argparse.ArgumentParser("python -m paddle_fused.fastdeploy", description=__doc__)
    parser.add_argument("--only", type=re.compile, default="", metavar="REGEX", help="of the ops")
    only, sizes = parser.parse_args().only, _GPU_SIZES if is_on_gpu() else _CPU_SIZES
    warnings.simplefilter("ignore")
    print(f"paddle_fused {paddle_fused.__version__}, Paddle {paddle.__version__}, {back_end()}")

    os.environ.pop("PADDLE_FUSED_INSTALL", None)  # or we would be compared with ourselves
    try:
        import_module(OP_MODULE)
    except Exception as error:
        print(f"FastDeploy's ops are not available ({_summary(error)}).")
        print("So ours are compared only with Paddle's functions and with NumPy.")
        paddles = [name for name in SWAPS if name.startswith("paddle")]
        rows = [*_compare_all(paddles, only, sizes), *_check_against_numpy(only, sizes)]
    else:
        print(f"FastDeploy {getattr(import_module('fastdeploy'), '__version__', None)}")
        with suppress(Exception):  # a worker has it, and it tells the form of the dispatch ops
            import_module(CUTLASS_MODULE)
        rows = list(_compare_all(list(SWAPS), only, sizes))

    _print_table(rows)
    good, bad = (sum(row.result.startswith(word) for row in rows) for word in (_AGREES, _DISAGREES))
    print(f"\n{good} agree, {bad} disagree, and {len(rows) - good - bad} were not compared.")
    print(f"Times are of eager calls with {sizes.tokens} tokens, the host's part included.")
    return 1 if bad else 0
