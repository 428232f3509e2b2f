"""The headline cases as one figure: our time and the stream's, as shares of the fastest peer's."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from matplotlib import rc_context
from matplotlib.figure import Figure

from .tables import SHOWN

# A table of the results, and how the names of the cases to draw begin.
PANELS = {
    "FastDeploy's swapped Sampler": "",
    "verify: top-p, packed with FastDeploy's buffers": "3 drafts",
    "dispatch, masked": "DeepSeek-V3",
    "combine": "DeepSeek-V3",
    "Masked SwiGLU": "DeepSeek-V3",
    "Masked SwiGLU with FP8, float scales": "DeepSeek-V3",
}
BARS = {
    "peer": ("fastest peer", "#a0aec0"),
    "ours": ("paddle_fused", "#2b6cb0"),
    "stream": ("stream: only reads and writes the bytes", "#c6e2c0"),
}


def _draw(axes: Any, cases: list[dict[str, Any]]) -> None:
    for place, (key, (label, color)) in enumerate(BARS.items()):
        rows = [row + (place - 1) * 0.29 for row in range(len(cases))]
        shares = [case[key] / case["peer"] for case in cases]
        bars = axes.barh(rows, shares, height=0.27, color=color, label=label)
        axes.bar_label(bars, [f"{case[key]:.1f} µs" for case in cases], padding=3, fontsize=7)
    axes.set(xlim=(0, 1.3), xticks=[], ylim=(len(cases) - 0.5, -0.6))
    axes.set_yticks(range(len(cases)), [case["case"] for case in cases])
    axes.spines[["top", "right", "bottom"]].set_visible(False)


def plot(results: dict[str, Any], path: Path) -> None:
    with rc_context({"font.size": 9, "svg.fonttype": "none", "svg.hashsalt": "paddle_fused"}):
        figure = Figure(figsize=(11, 8), layout="constrained")
        figure.suptitle(f"Time of a call on an {results['card']}; shorter is better")
        for axes, (table, start) in zip(figure.subplots(3, 2).flat, PANELS.items()):
            cases = [case for case in results["cases"] if case["table"] == table and case["peers"]]
            drawn = [
                c for c in cases if c["case"].startswith(start) and ", skewed" not in c["case"]
            ]
            axes.set_title(SHOWN[table].replace("`", ""))
            _draw(axes, drawn)
        figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=3)
        figure.savefig(path, metadata={"Date": None})
