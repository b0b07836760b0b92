"""benchmarks/cache_replay.py, on a trace whose outcome is known: the real one is not in the repository."""

import json
import random
import subprocess
import sys
from pathlib import Path

SCRIPT = Path(__file__).parents[2] / "benchmarks" / "cache_replay.py"


def test_four_caches_hold_what_one_pooled_cache_does_and_round_robin_does_not(tmp_path):
    """Forty documents, read ten times each, which fit in the four caches only if each is kept once."""
    documents = list(range(40)) * 10
    random.Random(0).shuffle(documents)
    requests = [
        {
            "timestamp": 40 * n,
            "input_length": 4097,
            "output_length": 9,
            "hash_ids": [*range(8 * d, 8 * d + 8)],
        }
        for n, d in enumerate(documents)
    ]
    trace = tmp_path / "trace.jsonl"
    trace.write_text("\n".join(map(json.dumps, requests)))
    table = subprocess.check_output([sys.executable, SCRIPT, trace, "--kv-tokens=55000"], text=True)
    pooled, tcp, rdma, round_robin = (
        [float(cell.strip(" %s")) for cell in line.split("|")[2:-1]] for line in table.splitlines()[2:]
    )
    assert pooled[0] == 90
    for _, _, share, imbalance, _ in (tcp, rdma):
        assert share >= 90 and imbalance <= 1.25
    assert tcp[1] == 0, "that link is slower than computing"
    assert round_robin[2] < 50
