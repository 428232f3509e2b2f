"""The headline cases as one figure: a dot for each model and size, at our speed-up."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from matplotlib import rc_context
from matplotlib.figure import Figure

from .markdown import NOISE
from .tables import SHOWN

TICKS = [0.25, 0.5, 1, 2, 4, 8, 16, 32, 64]
AHEAD, BEHIND = "#2b6cb0", "#c53030"


def plot(results: dict[str, Any], path: Path) -> None:
    raced = [case for case in results["cases"] if case["peers"]]
    rows = {
        title.replace("`", ""): speed_ups
        for table, title in SHOWN.items()
        if (speed_ups := [case["peer"] / case["ours"] for case in raced if case["table"] == table])
    }
    with rc_context({"font.size": 9, "svg.fonttype": "none", "svg.hashsalt": "paddle_fused"}):
        figure = Figure(figsize=(10, 1.2 + 0.26 * len(rows)), layout="constrained")
        figure.suptitle(f"Speed-up over the fastest peer on an {results['card']}")
        axes = figure.subplots()
        axes.set(xscale="log", xlabel="A dot for each model and size; red ones are over 2% behind")
        axes.set_xticks(TICKS, [f"{tick:g}x" for tick in TICKS])
        axes.minorticks_off()
        axes.axvline(1, color="black", linewidth=0.8)
        for color, is_behind in (AHEAD, False), (BEHIND, True):
            dots = [
                (speed_up, row)
                for row, speed_ups in enumerate(rows.values())
                for speed_up in speed_ups
                if (NOISE * speed_up < 1) == is_behind
            ]
            if dots:
                axes.plot(
                    *zip(*dots), "o", color=color, markersize=4, alpha=0.45, markeredgewidth=0
                )
        axes.set_yticks(range(len(rows)), list(rows))
        axes.set_ylim(len(rows) - 0.4, -0.6)
        axes.grid(color="#e2e8f0", linewidth=0.6)
        axes.spines[["top", "right"]].set_visible(False)
        figure.savefig(path, metadata={"Date": None})
