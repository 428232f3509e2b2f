"""Runs one of our replacements beside its original, and judges their results."""

from __future__ import annotations

import enum
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from ..._timing import microseconds
from ..releases import RELEASES, numbered, running_version
from ..swap.log import Log
from ..swap.replacement import make_replacement
from ..swap.signatures import StaysTheirs, release_of
from ..swap.table import Swap
from .case import Call, Case, Fault, Inputs, Part, Sizes, have_one_form

SECONDS = 0.1  # for each timing


class Verdict(enum.Enum):
    AGREES = "agrees"
    CORRECTS = "ours is right"
    DISAGREES = "DISAGREES"
    STAYS_THEIRS = "stays theirs"
    NOT_COMPARED = "not compared"


class Row(NamedTuple):
    op: str
    verdict: Verdict
    detail: str = ""
    times: tuple[float | None, float | None] = None, None  # theirs and ours


class Strict(Log):
    """A call that falls back would compare the original with itself."""

    def serves(self, name: str, only_logits: bool = False) -> None:
        pass

    def falls_back(self, name: str, reason: object) -> None:
        raise StaysTheirs(reason)


def summary(error: BaseException) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line[:90]}"


def _arbitrate(
    fault: Fault, call: Call, ours: Sequence[Part], theirs: Sequence[Part]
) -> tuple[Verdict, str]:
    exact = fault.reference(call)
    we_are_right, they_are_right = (all(map(Part.is_near, each, exact)) for each in (ours, theirs))
    if we_are_right and they_are_right:
        return Verdict.AGREES, ""
    if we_are_right:
        return Verdict.CORRECTS, f"by the float64 reference; theirs {fault.description}"
    right = "theirs is" if they_are_right else "neither is"
    return Verdict.DISAGREES, f"{right} right by the float64 reference"


def _judge(case: Case, theirs: Any, ours: Any, inputs: Inputs) -> tuple[Verdict, str]:
    try:
        their_call, our_call, untouched = (case.build(inputs.afresh(case.sizes)) for _ in range(3))
        expected = their_call.on(theirs)
    except Exception as error:
        return Verdict.NOT_COMPARED, f"theirs raised {summary(error)}"
    try:
        actual = our_call.on(ours)
        if case.result_is_read and not have_one_form(actual, expected):
            return Verdict.DISAGREES, "in the number or the types of its outputs"
        parts = case.view(actual, our_call), case.view(expected, their_call)
        if len(parts[0]) == len(parts[1]) and all(map(Part.matches, *parts)):
            return Verdict.AGREES, ""
        return _arbitrate(case.fault, untouched, *parts) if case.fault else (Verdict.DISAGREES, "")
    except StaysTheirs as reason:
        return Verdict.STAYS_THEIRS, str(reason)
    except Exception as error:
        return Verdict.DISAGREES, summary(error)


def _time(case: Case, function: Any, inputs: Inputs) -> float | None:
    try:
        call = case.build(inputs.afresh())
        return microseconds(lambda: call.on(function), SECONDS)
    except Exception:  # such as a lack of memory at these sizes; the verdict stands
        return None


def compare_op(
    label: str, module_name: str, swap: Swap, theirs: Any, cases: Sequence[Case], sizes: Sizes
) -> Iterator[Row]:
    """A row for each case. The first is a decode step's usual call, and is timed."""
    try:
        ours = make_replacement(module_name, swap, theirs, lambda: True, Strict())
    except StaysTheirs as reason:
        yield Row(label, Verdict.STAYS_THEIRS, str(reason))
        return
    if module_name.startswith("paddle."):
        inputs = Inputs(sizes, RELEASES[0])
    elif not swap.has_signature():
        inputs = Inputs(sizes, numbered(running_version()) or RELEASES[0])
    else:
        release = release_of((module_name, swap.name), *swap.absorbs)
        inputs = Inputs(sizes, release, release.parameters(module_name, swap.name))

    for case in filter(lambda case: case.applies(inputs), cases):
        row = Row(
            f"{label}: {case.title}" if case.title else label, *_judge(case, theirs, ours, inputs)
        )
        if case is cases[0] and row.verdict not in (Verdict.STAYS_THEIRS, Verdict.NOT_COMPARED):
            row = row._replace(times=(_time(case, theirs, inputs), _time(case, ours, inputs)))
        yield row
