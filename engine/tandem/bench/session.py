"""The runs of one `tandem bench`: which loads they are, and their progress and results.

Results go to standard output, and all else to standard error. Runs that ended are reported even if a later
one is interrupted.
"""

import argparse
import contextlib
import itertools
import json
import resource
import sys
from collections.abc import Iterator, Sequence

import uvloop
from rich import progress
from rich.console import Console

from tandem.bench import client, report
from tandem.bench.figures import Figures, Slo, summarize
from tandem.bench.load import Load, poisson
from tandem.bench.prompts import read_prompts
from tandem.bench.stream import Failure
from tandem.bench.workloads import Workload, trace_requests, workload
from tandem.protocol.trace import read_trace

PROMPTS_AT_ONCE = 16
CAUSES_SHOWN = 5


def benchmark(args: argparse.Namespace) -> int:
    """Run every load. The exit code is 1 if any request failed."""
    # Each request holds a socket, and the usual soft limit of 1,024 would fail some as if the server had.
    with contextlib.suppress(OSError, ValueError):
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    endpoint = client.Endpoint(args.url, args.model, args.api_key, args.timeout)
    slo = Slo(args.slo_ttft, args.slo_tpot)
    runs: list[Figures] = []
    try:
        for load in loads(args):
            runs.append(_measure(endpoint, load, slo))
            if args.json:
                print(json.dumps(runs[-1]), flush=True)
    finally:
        if runs and not args.json:
            report.print_table(runs)
        if runs and args.plot:
            report.save_plot(runs, slo, args.plot)
    return int(any(run["failed"] for run in runs))


def loads(args: argparse.Namespace) -> Iterator[Load]:
    """Each run of a sweep draws its own tokens, so that it finds nothing of the last one in a cache."""
    levels: Sequence[float | None] = sorted(args.speed or args.rate or args.concurrency or []) or [None]
    if args.trace:
        trace = read_trace(args.trace)[: args.requests]
        for seed, level in enumerate(levels, args.seed):
            speed = level or 1
            requests = trace_requests(trace, seed, args.vocab)
            times = [arrival.at / speed for arrival in trace]
            yield Load(args.trace.name, len(trace), requests, arrivals=times, labels={"speed": speed})
    elif args.prompts:
        prompts = Workload(PROMPTS_AT_ONCE, [], read_prompts(args.prompts, args.max_tokens, bool(args.chat)))
        for level in levels:
            yield _paced(args.prompts.name, prompts, level, args, {})
    else:
        for name in args.workloads:
            for seed, level in enumerate(levels, args.seed):
                drawn = workload(name, seed, args.variant, args.vocab)
                yield _paced(name, drawn, level, args, {"variant": args.variant})


def _paced(
    name: str, work: Workload, level: float | None, args: argparse.Namespace, labels: dict[str, str | float]
) -> Load:
    timed, warm_up = work.timed[: args.requests], work.warm_up[: args.requests]
    if level and args.rate:
        return Load(
            name, len(timed), timed, None, poisson(len(timed), level), warm_up, labels | {"rate": level}
        )
    at_once = int(level or work.concurrency)
    return Load(name, len(timed), timed, at_once, (), warm_up, labels | {"concurrency": at_once})


def _measure(endpoint: client.Endpoint, load: Load, slo: Slo) -> Figures:
    heading: Figures = {"workload": load.name, **load.labels}
    title = f"{load.name}, {report.load_label(heading)}"
    span = f" over {load.arrivals[-1]:,.1f} s" if load.arrivals else ""
    print(f"{title}: {load.count:,} requests{span}", file=sys.stderr, flush=True)
    with progress.Progress(
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeElapsedColumn(),
        progress.TextColumn("{task.description}"),
        console=Console(stderr=True),
        refresh_per_second=2,  # drawing takes time from the thread that reads the streams
        transient=True,
        disable=not sys.stderr.isatty(),
    ) as bar:
        task = bar.add_task("", total=load.count)
        failures = itertools.count(1)

        def done(outcome: client.Outcome) -> None:
            note = f"{next(failures)} failed" if isinstance(outcome, Failure) else None
            bar.update(task, advance=1, description=note)

        run = uvloop.run(client.run(endpoint, load, done))
    figures = heading | summarize(run.outcomes, run.seconds, slo)
    causes = list(figures["failures"].items())
    for reason, times in causes[:CAUSES_SHOWN]:
        print(f"  {times:,} of {load.count:,} failed: {reason}", file=sys.stderr)
    if causes[CAUSES_SHOWN:]:
        print(f"  and {len(causes) - CAUSES_SHOWN} more causes, which --json lists", file=sys.stderr)
    return figures
