#!/usr/bin/env python3
"""Start `tandem serve`, time it with the yardstick, and print each workload's median run as a JSON line.

    measure.py /dev/shm/qwen3-8b single chat chat:sampled --runs 3 -- --prefill 1 --decode 1 --split always

A workload may be followed by a variant, and that by its own number of runs, as in chat:json:1.
Flags after `--` go to `tandem serve`. `counted` shows what the workers did in all of a workload's runs,
such as whether drafts were tried and missed.
"""

import argparse
import json
import socket
import subprocess
import sys
import time
import urllib.request
from collections import Counter
from pathlib import Path
from typing import Any

YARDSTICK = Path(__file__).with_name("yardstick.py")
START_SECONDS = 400
COUNTERS = ("steps", "preemptions", "draft_tokens", "accepted_draft_tokens", "adapter_copies")


def get(url: str) -> bytes:
    with urllib.request.urlopen(url, timeout=10) as reply:
        return bytes(reply.read())


def seconds_to_healthy(server: "subprocess.Popen[bytes]", url: str, launched: float) -> float:
    while server.poll() is None and time.monotonic() - launched < START_SECONDS:
        try:
            get(f"{url}/health")
            return time.monotonic() - launched
        except OSError:
            time.sleep(0.05)
    raise SystemExit("the server did not become healthy")


def counters(url: str) -> Counter[str]:
    """Summed over the workers, for those of `COUNTERS` that they have."""
    names, found = {f"tandem_worker_{name}_total": name for name in COUNTERS}, Counter[str]()
    for worker in json.loads(get(f"{url}/admin/workers")):
        for line in get(f"http://{worker['address']}/metrics").decode().splitlines():
            metric, _, value = line.partition(" ")
            if metric in names:
                found[names[metric]] += round(float(value))
    return found


def median_run(url: str, workload: str, runs: int) -> dict[str, Any]:
    name, variant, own_runs = [*workload.split(":"), "", ""][:3]
    runs = int(own_runs or runs)
    command = [sys.executable, str(YARDSTICK), "run", url, name, "--variant", variant or "greedy"]
    before = counters(url)
    results = [
        json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout) for _ in range(runs)
    ]
    figure = {"single": "tpot_ms_p50", "prefill": "input_tok_s", "revisit": "input_tok_s"}.get(
        name, "output_tok_s"
    )
    median: dict[str, Any] = sorted(results, key=lambda result: result[figure])[runs // 2]
    counted = {name: count - before[name] for name, count in counters(url).items()}
    return median | {"runs": [result[figure] for result in results], "counted": counted}


def main() -> None:
    ours, flags = sys.argv[1:], []
    if "--" in ours:
        ours, flags = ours[: ours.index("--")], ours[ours.index("--") + 1 :]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("workloads", nargs="*")
    parser.add_argument("--runs", type=int, default=3)
    args = parser.parse_intermixed_args(ours)
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    url, launched = f"http://127.0.0.1:{port}", time.monotonic()
    command = [sys.executable, "-m", "tandem", "serve", args.model, "--port", str(port), *flags]
    with subprocess.Popen(command, stdout=sys.stderr) as server:
        try:
            ready = round(seconds_to_healthy(server, url, launched), 1)
            print(
                json.dumps({"model": Path(args.model).name, "flags": flags, "seconds_to_healthy": ready}),
                flush=True,
            )
            for workload in args.workloads:
                print(json.dumps(median_run(url, workload, args.runs)), flush=True)
            print(json.dumps({"workers": json.loads(get(f"{url}/admin/workers"))}), flush=True)
        finally:
            server.terminate()


if __name__ == "__main__":
    main()
