"""How far the simulator is from one real worker, at a light, a medium and a heavy load.

    tandem serve Qwen/Qwen3-8B &
    python benchmarks/simulator_error.py http://127.0.0.1:8000 --save measured.json
    python benchmarks/simulator_error.py measured.json     # the same comparison again, with no GPU

The simulator's step times are those of qwen3-8b on an H100, so only there does the error mean something.
"""

import argparse
import asyncio
import json
from pathlib import Path

import numpy as np
import uvloop

from tandem.bench.client import Endpoint, run
from tandem.bench.load import Load, exact
from tandem.bench.stream import Failure
from tandem.config.service import ServiceSpec
from tandem_operator.simulator import timing
from tandem_operator.simulator.replay import fixed, replay
from tandem_operator.simulator.report import percentiles
from tandem_operator.simulator.scenario import Requests, Scenario

LOADS = {"light": 5.0, "medium": 15.0, "heavy": 25.0}  # requests a second; one worker can take about 30


def measure(url: str, rate: float, args: argparse.Namespace, seed: int) -> dict[str, list[float]]:
    rng = np.random.default_rng(seed)
    count = max(round(rate * args.seconds), 2)
    at = np.sort(rng.uniform(0, args.seconds, count))
    prompt = rng.integers(args.prompt // 4, args.prompt * 7 // 4, count).tolist()
    output = rng.integers(max(args.output // 4, 2), args.output * 7 // 4, count).tolist()
    fresh = np.random.default_rng()  # no prompt may be in the cache from an earlier run

    def request(prompt: int, output: int) -> dict[str, object]:
        return exact(fresh.integers(10, 500, prompt).tolist(), output)

    warm_up = [request(length, 4) for length in prompt[:8]]
    load = Load("poisson", count, list(map(request, prompt, output)), arrivals=at.tolist(), warm_up=warm_up)
    endpoint = Endpoint(url.rstrip("/").removesuffix("/v1") + "/v1", None, None, timeout=120)
    with asyncio.Runner(loop_factory=uvloop.new_event_loop) as runner:
        answers = runner.run(run(endpoint, load, lambda _: None)).outcomes
    if failures := [answer.reason for answer in answers if isinstance(answer, Failure)]:
        raise SystemExit(f"{len(failures)} of {count} requests failed, the first with: {failures[0]}")
    times = {"ttft": [answer.ttft for answer in answers], "tpot": [answer.tpot for answer in answers]}
    return {"at": at.tolist(), "prompt": prompt, "output": output} | times


def compare(measured: dict[str, list[float]]) -> dict[str, object]:
    requests = Requests(*(np.array(measured[column]) for column in ("at", "prompt", "output")))
    simulated = replay(Scenario(requests, ServiceSpec(model=timing.MODEL)), {"mixed": 1}, fixed)
    result: dict[str, object] = {"requests": len(requests)}
    for name, seconds in (("ttft", simulated.ttft), ("tpot", simulated.tpot)):
        real, ours = percentiles(np.array(measured[name]) * 1000), percentiles(seconds * 1000)
        result[f"{name}_ms"] = {
            "measured": {rank: round(value, 2) for rank, value in real.items()},
            "simulated": {rank: round(value, 2) for rank, value in ours.items()},
            "error": {rank: round(ours[rank] / real[rank] - 1, 3) for rank in real},
        }
    return result


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("source", help="The URL of a service with one worker, or a file that --save wrote.")
    parser.add_argument("--save", type=Path, default=Path("measured.json"), help="Default: %(default)s.")
    parser.add_argument("--seconds", type=float, default=12, help="Of each load.")
    parser.add_argument(
        "--rates", type=float, nargs=3, default=list(LOADS.values()), help="Requests a second."
    )
    parser.add_argument("--prompt", type=int, default=1000, help="Mean tokens.")
    parser.add_argument("--output", type=int, default=200, help="Mean tokens.")
    args = parser.parse_args()
    if "://" in args.source:
        measured = {}
        for seed, (name, rate) in enumerate(zip(LOADS, args.rates, strict=True)):
            measured[name] = measure(args.source, rate, args, seed)
            args.save.write_text(json.dumps(measured))
    else:
        measured = json.loads(Path(args.source).read_text())
    print(json.dumps({name: compare(load) for name, load in measured.items()}, indent=2))


if __name__ == "__main__":
    main()
