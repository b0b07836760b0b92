"""The table of docs/autoscaling.md: each policy on public traces and on made-up traffic, all simulated.

    python benchmarks/autoscaling.py --azure AzureLLMInferenceTrace_conv.csv \\
        --mooncake synthetic_trace.jsonl --plot docs/autoscaling.png
"""

import argparse
from collections.abc import Iterator
from pathlib import Path

from traffic import FAMILIES, SHAPES, traffic

from tandem.config.service import PoolSpec, ServiceSpec
from tandem.protocol.trace import read_trace
from tandem_operator.simulator import report, timing
from tandem_operator.simulator.contest import Contest
from tandem_operator.simulator.scenario import Requests, Scenario

PLOTTED = "Azure x20"
COLUMNS = ("Traffic", "Lower bound", "`oracle`", "`tandem`", "`hpa`", "`forecast`")


def scenarios(args: argparse.Namespace) -> Iterator[tuple[str, Scenario]]:
    azure = Requests.of(read_trace(args.azure))
    yield PLOTTED, Scenario(azure.scaled(20))
    yield "Mooncake x5", Scenario(Requests.of(read_trace(args.mooncake)).scaled(5))
    for name in SHAPES:
        yield name.capitalize(), Scenario(traffic(name, seed=1))
    # The autoscaler's constants were chosen on those above, and on FAMILIES with the seeds 101 and 102.
    yield "Held out: Azure x10, starts of 120 s", Scenario(azure.scaled(10), start_seconds=120.0)
    mixed = ServiceSpec(model=timing.MODEL, mixed=PoolSpec())
    yield "Held out: Azure x10, one mixed pool", Scenario(azure.scaled(10), mixed)
    for name in FAMILIES:
        for seed in args.seeds:
            yield f"Held out: {name}, seed {seed}", Scenario(traffic(name, seed))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--azure", type=Path, required=True)
    parser.add_argument("--mooncake", type=Path, required=True)
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2], help="Of the held-out traffic.")
    parser.add_argument("--plot", type=Path, help=f"Draw the policies on {PLOTTED}.")
    args = parser.parse_args()

    print(f"| {' | '.join(COLUMNS)} |\n{'|---' * len(COLUMNS)}|")
    for name, scenario in scenarios(args):
        contest = Contest(scenario)
        oracle = contest.oracle
        cells = [name, f"{scenario.lower_bound:.2f} h", f"{oracle.attainment:.1%}, {oracle.gpu_hours:.2f} h"]
        for run in (contest.tandem, contest.hpa, contest.forecast):
            cells.append(f"{run.attainment:.1%}, {run.gpu_hours / oracle.gpu_hours:.2f}x")
        print(f"| {' | '.join(cells)} |", flush=True)
        if args.plot and name == PLOTTED:
            policies = ("hpa", "forecast", "tandem")
            report.plot(args.plot, name, {policy: getattr(contest, policy) for policy in policies})


if __name__ == "__main__":
    main()
