#!/usr/bin/env python3
"""Draw docs/performance.png from the table in docs/performance.md, so that the figures stand in one place."""

import re
from pathlib import Path

from matplotlib.figure import Figure

DOCS = Path(__file__).parent.parent / "docs"
ROW = re.compile(r"^\| (qwen3-\S+) \| `(\w+)`.*\| (\d+\.\d+)x \|$", re.MULTILINE)


def main() -> None:
    rows = ROW.findall((DOCS / "performance.md").read_text())[::-1]
    figure = Figure(figsize=(7, 4.2), layout="constrained")
    axes = figure.subplots()
    bars = axes.barh([f"{model} {workload}" for model, workload, _ in rows], [float(x) for *_, x in rows])
    axes.bar_label(bars, fmt="%.2fx", padding=3)
    axes.axvline(1, color="black", linewidth=1)
    axes.set_xlabel("Speed on an H100, where the better of vLLM and SGLang is 1")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(DOCS / "performance.png", dpi=100)


if __name__ == "__main__":
    main()
