"""A run's result as JSON, as words and as a plot."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from tandem_operator.autoscaler import INTERVAL_SECONDS
from tandem_operator.simulator.replay import TARGET, Run

FAR_FROM_BOUND = 1.25  # an oracle that costs more than this times the lower bound has to say why
PLOT_POINTS = 120


def figures(policy: str, run: Run) -> dict[str, Any]:
    scenario = run.scenario
    work = float(sum(part.sum() for part in scenario.work)) / 3600
    return {
        "policy": policy,
        "slo_attainment": run.attainment,
        "gpu_hours": run.gpu_hours,
        "lower_bound_gpu_hours": scenario.lower_bound,
        "requests": len(scenario.requests),
        "unservable_requests": int((~scenario.servable).sum()),
        "missed_requests": int(run.missed.sum()),
        "refused_requests": run.refused,
        "duration_seconds": float(scenario.requests.at[-1]),
        "slo": {"ttft_seconds": scenario.ttft, "tpot_seconds": scenario.tpot},
        "ttft_seconds": percentiles(run.ttft),
        "tpot_seconds": percentiles(run.tpot[scenario.requests.output > 1]),
        "first_workers": run.first,
        "most_workers": {role: int(paid.max()) for role, paid in run.paid.items()},
        "pods_started": run.started,
        "role_flips": run.flips,
        "gpu_hours_by_use": {
            "work": min(work, run.busy_hours),
            "small_steps": max(run.busy_hours - work, 0.0),
            "idle": max(run.gpu_hours - run.busy_hours - run.starting_hours, 0.0),
            "starting": run.starting_hours,
        },
    }


def percentiles(seconds: np.ndarray) -> dict[str, float | None]:
    """Of the requests that were answered."""
    answered = seconds[np.isfinite(seconds)]
    return {
        f"p{rank}": float(np.percentile(answered, rank)) if len(answered) else None for rank in (50, 90, 99)
    }


def explain(result: Mapping[str, Any]) -> str | None:
    """Why an oracle falls short of its target, or costs much more than the lower bound."""
    notes = []
    if result["slo_attainment"] < TARGET:
        notes.append(
            f"No schedule was found that attains {TARGET:.0%}: the pools' bounds are too tight, or requests "
            "that are too long for the SLO delay the others."
        )
    if result["gpu_hours"] > FAR_FROM_BOUND * result["lower_bound_gpu_hours"]:
        use = result["gpu_hours_by_use"]
        notes.append(
            f"The oracle costs over {FAR_FROM_BOUND}x the lower bound, which takes every step to be full. Of "
            f"its GPU-hours, {use['work']:.2f} are that work, {use['small_steps']:.2f} go to steps that the "
            f"TPOT or a light load keeps small, {use['idle']:.2f} are idle (workers come whole, and the TTFT "
            f"needs spare ones), and {use['starting']:.2f} go to pods that start."
        )
    return " ".join(notes) or None


def describe(result: Mapping[str, Any]) -> str:
    def milliseconds(times: Mapping[str, float | None]) -> str:
        return ", ".join(f"{rank} {'-' if at is None else f'{at * 1000:,.1f}'}" for rank, at in times.items())

    slo, servable = result["slo"], result["requests"] - result["unservable_requests"]
    most = result["most_workers"]
    rows = {
        "Policy": f"{result['policy']} (simulated qwen3-8b on H100s)",
        "Trace": f"{result['requests']:,} requests in {result['duration_seconds']:,.0f} s",
        "SLO": f"TTFT {slo['ttft_seconds'] * 1000:g} ms, TPOT {slo['tpot_seconds'] * 1000:g} ms",
        "Within the SLO": f"{result['slo_attainment']:.2%} of {servable:,}" if servable else "none could be",
        "Counted apart": f"{result['unservable_requests']:,} that an idle fleet would miss too",
        "Refused": f"{result['refused_requests']:,}",
        "GPU-hours": f"{result['gpu_hours']:.2f} (lower bound {result['lower_bound_gpu_hours']:.2f})",
        "TTFT, ms": milliseconds(result["ttft_seconds"]),
        "TPOT, ms": milliseconds(result["tpot_seconds"]),
        "Workers": ", ".join(
            f"{role} {n} at first, {most[role]} at most" for role, n in result["first_workers"].items()
        ),
        "Changes": f"{result['pods_started']} pods started, {result['role_flips']} roles flipped",
    }
    lines = [f"{name:16}{text}" for name, text in rows.items()]
    return "\n".join([*lines, "", result["explanation"]] if result.get("explanation") else lines)


def plot(path: Path, title: str, runs: Mapping[str, Run]) -> None:
    """Runs of one scenario: its work and their GPUs over time, and below, their misses."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 5), dpi=90, layout="constrained")
    gpus, misses = figure.subplots(2, sharex=True, height_ratios=[2, 1])
    scenario = next(iter(runs.values())).scenario
    at = scenario.requests.at
    edges = np.linspace(0, max(at[-1], 1.0), int(np.clip(at[-1] / INTERVAL_SECONDS, 1, PLOT_POINTS)) + 1)
    work = np.histogram(at, edges, weights=sum(scenario.work))[0] / edges[1]
    gpus.stairs(work, edges / 60, fill=True, color="0.85", label="work that arrives")
    servable = np.maximum(np.histogram(at[scenario.servable], edges)[0], 1)
    for name, run in runs.items():
        paid = np.sum(list(run.paid.values()), axis=0)
        label = f"{name}: {run.attainment:.1%}, {run.gpu_hours:.2f} GPU-hours"
        (line,) = gpus.step(np.arange(len(paid)) * INTERVAL_SECONDS / 60, paid, where="post", label=label)
        missed = 100 * np.histogram(at[run.missed], edges)[0] / servable
        misses.stairs(missed, edges / 60, color=line.get_color())
    gpus.set_title(f"{title} (simulated)", parse_math=False)
    gpus.set(ylabel="GPUs paid for", ylim=(0, None))
    misses.set(xlabel="minutes", ylabel="missed, %", ylim=(0, None))
    figure.legend(loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(path, format=path.suffix[1:].lower() or "png")
