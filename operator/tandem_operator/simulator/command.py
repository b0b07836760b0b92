"""Replay a trace against the autoscaler, on simulated GPUs."""

import argparse
import json
import sys
from pathlib import Path

from tandem.config.errors import SetupError

POLICIES = ("tandem", "hpa", "forecast", "oracle")
PLOT_TYPES = ("", ".png", ".svg", ".pdf")
MOST_REQUESTS = 20_000_000  # each takes some 300 bytes
MOST_DAYS = 31


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="tandem simulate", description=__doc__)
    add = parser.add_argument
    add("--trace", type=Path, required=True, metavar="FILE", help="Azure's CSV or Mooncake's JSON Lines.")
    add(
        "-f",
        "--file",
        type=Path,
        metavar="FILE",
        help="An InferenceService. Default: 1 to 64 prefill and decode workers, 500 ms and 30 ms.",
    )
    add("--scale", type=_copies, default=1, metavar="N", help="Overlay N jittered copies of the trace.")
    add("--policy", choices=POLICIES, default="tandem", help="What sizes the pools. Default: %(default)s.")
    add("--json", action="store_true", help="Print JSON.")
    add("--plot", type=Path, metavar="FILE", help="Draw GPUs and misses over time, as PNG, SVG or PDF.")
    args = parser.parse_args(argv)
    if args.plot:
        _check_plot(args.plot)

    from tandem.protocol.trace import read_trace
    from tandem_operator.local.service_file import read_service
    from tandem_operator.simulator import report, timing
    from tandem_operator.simulator.contest import Contest
    from tandem_operator.simulator.scenario import DEFAULT_SPEC, Requests, Scenario

    spec = read_service(args.file).spec if args.file else DEFAULT_SPEC
    if sharded := [role for role in spec.pools() if spec.spread_of(role) != (1, 1)]:
        raise SetupError(
            f"only workers of one GPU are simulated: leave out the {sharded[0]} pool's tp, pp and dp"
        )
    requests = Requests.of(read_trace(args.trace))
    if (count := len(requests) * args.scale) > MOST_REQUESTS:
        raise SetupError(f"that makes {count:,} requests, and at most {MOST_REQUESTS:,} fit: lower --scale")
    if (days := requests.at[-1] / 86_400) > MOST_DAYS:
        raise SetupError(f"{args.trace} spans {days:,.0f} days, over {MOST_DAYS}: is one of its times wrong?")
    if spec.model != timing.MODEL:
        print(f"tandem: step times are those of {timing.MODEL} on an H100, not {spec.model}", file=sys.stderr)

    run = getattr(Contest(Scenario(requests.scaled(args.scale), spec)), args.policy)
    result = report.figures(args.policy, run)
    if args.policy == "oracle":
        result["explanation"] = report.explain(result)
    print(json.dumps(result, indent=2, allow_nan=False) if args.json else report.describe(result), flush=True)
    if args.plot:
        try:
            report.plot(args.plot, f"{args.trace.name} x {args.scale}", {args.policy: run})
        except OSError as error:
            raise SetupError(f"cannot write {args.plot}: {error.strerror}") from None
    return 0


def _copies(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number of copies, 1 or more, not {text!r}")
    return int(text)


def _check_plot(path: Path) -> None:
    """Before the run, which may take a minute."""
    from importlib.util import find_spec

    if path.suffix.lower() not in PLOT_TYPES:
        raise SetupError(f"cannot draw {path}: name a .png, .svg or .pdf file")
    if not path.parent.is_dir():
        raise SetupError(f"cannot write {path}: there is no folder {path.parent}")
    if not find_spec("matplotlib"):
        raise SetupError("--plot needs matplotlib: pip install 'tandem-serve[plot]'")
