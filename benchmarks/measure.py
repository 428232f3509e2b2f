"""Checks and times one case: ours, its peers and the stream."""

from __future__ import annotations

import math
import sys
from typing import Any

import torch

from .harness import Case, Times, describe
from .timing import Clock, num_sets

SPACED_UNDER_MICROSECONDS = 30
FAR_BEHIND = 1.3  # a peer this much slower than another needs no exact time


def _race(case: Case, clock: Clock, sets: int) -> tuple[Times, dict[str, str]]:
    """The times of the peers that give a right result, and why the others have none."""
    times: Times = {}
    left_out = {}
    for name, peer in case.peers.items():
        try:
            case.restore()
            if not clock.knows(peer.call):
                torch.cuda.synchronize()
                output = peer.call(0)
                torch.cuda.synchronize()
                peer.check(output)
                del output
            rough_above = FAR_BEHIND * min(times.values(), default=math.inf)
            times[name] = clock.time(peer.call, sets, peer.in_paddle, rough_above=rough_above)
        except Exception as error:
            left_out[name] = describe(error)
            print(
                f"Left out {name} in {case.table}, {case.name}: {left_out[name]}", file=sys.stderr
            )
    return times, left_out


def measure(case: Case, clock: Clock) -> dict[str, Any]:
    torch.cuda.synchronize()
    case.check()
    sets = case.sets or num_sets(case.read_bytes)
    peers, left_out = _race(case, clock, sets)

    case.restore()
    times = {
        "ours": clock.time(case.ours, sets),
        "stream": clock.stream(case.read_bytes, case.write_bytes),
    }
    if peers:
        times["peer"] = min(peers.values())
    if case.baseline:
        times["baseline"] = clock.time(case.baseline, sets)
    if times["ours"] < SPACED_UNDER_MICROSECONDS:
        case.restore()
        times["ours_spaced"] = clock.time(case.ours, sets, spaced=True)
        if peers:
            case.restore()
            fastest = case.peers[min(peers, key=peers.__getitem__)]
            times["peer_spaced"] = clock.time(fastest.call, sets, fastest.in_paddle, spaced=True)

    known = peers | times
    limits = {target.text: target.limit(known) for target in case.targets if target.needs in known}
    result = {"table": case.table, "case": case.name, **times, "peers": peers, "limits": limits}
    return result | {"left_out": left_out} if left_out else result
