"""The headline cases as one figure."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from matplotlib import rc_context
from matplotlib.figure import Figure

# A table of the results, and its peer.
PANELS = {
    "Masked SwiGLU": "FastDeploy",
    "sample: top-p, real rows, fp32": "the fastest peer",
    "sample: top-k and top-p, real rows, fp32": "FlashInfer",
    "top_p_sampling, truncated, real rows": "FlashInfer",
}


def _draw(axes: Any, title: str, cases: list[dict[str, Any]]) -> None:
    bars = axes.barh(
        [case["case"] for case in cases],
        [case["peer"] / case["ours"] for case in cases],
        color="#2b6cb0",
    )
    axes.bar_label(
        bars, [f"{case['ours']:.1f} vs {case['peer']:.1f} µs" for case in cases], padding=3
    )
    axes.axvline(1, color="#c53030", linewidth=1)
    axes.set(title=title, xlabel=f"times faster than {PANELS[title]}")
    axes.margins(x=0.4)
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)


def plot(results: dict[str, Any], path: Path) -> None:
    with rc_context({"font.size": 9, "svg.fonttype": "none", "svg.hashsalt": "paddle_fused"}):
        figure = Figure(figsize=(11, 6), layout="constrained")
        figure.suptitle(results["card"])
        for axes, title in zip(figure.subplots(2, 2, height_ratios=[9, 5]).flat, PANELS):
            _draw(
                axes,
                title,
                [case for case in results["cases"] if case["table"] == title and case["peers"]],
            )
        figure.savefig(path, metadata={"Date": None})
