"""Figures for people: a table with a column for each run, and a plot of latency against throughput."""

from pathlib import Path

from rich.console import Console
from rich.table import Table
from rich.text import Text

from tandem.bench.figures import Figures, Slo

ROWS = {
    "requests": ("Requests", ",d"),
    "failed": ("Failed", ",d"),
    "seconds": ("Seconds", ",.2f"),
    "request_s": ("Requests/s", ",.2f"),
    "input_tok_s": ("Input tokens/s", ",d"),
    "output_tok_s": ("Output tokens/s", ",d"),
    "cached_share": ("Input from cache", ".1%"),
    "ttft_ms_p50": ("First token, median ms", ",.1f"),
    "ttft_ms_p99": ("First token, p99 ms", ",.1f"),
    "ttft_ms_max": ("First token, slowest ms", ",.1f"),
    "tpot_ms_p50": ("Later tokens, median ms", ",.3f"),
    "tpot_ms_p99": ("Later tokens, p99 ms", ",.3f"),
    "stall_ms_max": ("Longest stall, ms", ",.1f"),
    "slo_met": ("Within the SLO", ".1%"),
    "goodput_request_s": ("Goodput, requests/s", ",.2f"),
}
LOADS = {"concurrency": "{:g} at once", "rate": "{:g}/s", "speed": "{:g}x speed"}
COLUMNS_A_TABLE = 4  # what 80 characters hold


def load_label(run: Figures) -> str:
    return next(form.format(run[key]) for key, form in LOADS.items() if key in run)


def print_table(runs: list[Figures]) -> None:
    console = Console(highlight=False)
    for first in range(0, len(runs), COLUMNS_A_TABLE):
        shown = runs[first : first + COLUMNS_A_TABLE]
        table = Table("", box=None, pad_edge=False)
        table.columns[0].no_wrap = True
        for run in shown:
            table.add_column(Text(f"{run['workload']}\n{load_label(run)}"), justify="right", overflow="fold")
        for key, (title, form) in ROWS.items():
            values = [run.get(key) for run in shown]
            if any(value is not None for value in values):
                table.add_row(title, *("-" if value is None else format(value, form) for value in values))
        console.print(table, "")


def save_plot(runs: list[Figures], slo: Slo, path: Path) -> None:
    """A line for each workload, with a point for each load."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 4.5), layout="constrained")
    panels = [("ttft", "Time to first token", slo.ttft), ("tpot", "Time for each later token", slo.tpot)]
    for axes, (latency, title, limit) in zip(figure.subplots(1, 2), panels, strict=True):
        for name in dict.fromkeys(run["workload"] for run in runs):
            points = [run for run in runs if run["workload"] == name and "output_tok_s" in run]
            speeds = [run["output_tok_s"] for run in points]
            median, p99 = ([run[f"{latency}_ms_{part}"] for run in points] for part in ("p50", "p99"))
            label = name.replace("$", r"\$")  # two of them would start a formula
            (line,) = axes.plot(speeds, median, "o-", label=f"{label}, median")
            axes.plot(speeds, p99, ".--", color=line.get_color(), alpha=0.6, label=f"{label}, p99")
            for run, speed, height in zip(points, speeds, median, strict=True):
                note = load_label(run) + (f"\n{run['failed']} failed" if run["failed"] else "")
                axes.annotate(note, (speed, height), (6, -3), textcoords="offset points", size=8, va="top")
        if limit is not None:
            axes.axhline(1e3 * limit, color="firebrick", linestyle=":", label="SLO")
        axes.set(title=title, xlabel="Output tokens a second", ylabel="Milliseconds")
        axes.set_xlim(0, axes.get_xlim()[1] * 1.18)  # room for the last point's note
        axes.set_ylim(-0.04 * axes.get_ylim()[1], axes.get_ylim()[1] * 1.05)
        axes.grid(alpha=0.25)
        axes.legend(fontsize=8)
    figure.savefig(path, dpi=130)
