"""Which GPUs and cores each local worker gets. Together, workers never take more than one alone would."""

import math
import os
import subprocess
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib import metadata
from itertools import chain, cycle, islice
from pathlib import Path

from tandem.config.engine import EngineSettings
from tandem.config.sharding import Sharding


@dataclass(frozen=True)
class Share:
    """One worker's part of the machine."""

    engine: EngineSettings
    transport: str
    env: dict[str, str]


def share_out(engines: Sequence[EngineSettings], gpus: Sequence[str], cores: int) -> list[Share]:
    """A share for each worker, given its settings. Their ranks take the GPUs in turn."""
    on_gpu = [i for i, engine in enumerate(engines) if gpus and engine.device != "cpu"]
    turns = cycle(gpus)
    own_gpus = {worker: list(islice(turns, Sharding.of(engines[worker]).ranks)) for worker in on_gpu}
    ranks_on = Counter(chain.from_iterable(own_gpus.values()))
    on_cpu = len(engines) - len(on_gpu)
    # IPC replaces every other transport in a worker, so one CPU worker rules it out for all.
    transport = "tcp" if on_cpu else "ipc"
    shares = []
    for worker, engine in enumerate(engines):
        if own := own_gpus.get(worker):
            fraction = engine.gpu_memory_fraction / max(ranks_on[gpu] for gpu in own)
            engine = engine.model_copy(update={"gpu_memory_fraction": fraction})
            # A worker computes on the first GPUs that it sees. IPC needs it to see its peers' too.
            env = {"CUDA_VISIBLE_DEVICES": ",".join(dict.fromkeys([*own, *ranks_on]))}
        else:
            env = {"OMP_NUM_THREADS": str(max(1, cores // on_cpu))}
        shares.append(Share(engine, transport, env))
    return shares


def environment(share: Share, inherited: Mapping[str, str]) -> dict[str, str]:
    """A worker's environment. The user's own thread settings stand."""
    # By default an idle OpenMP thread spins, on a core that the router or another worker needs.
    ours = {"OMP_WAIT_POLICY": "PASSIVE"} | share.env
    theirs = {name: value for name, value in inherited.items() if name.startswith("OMP_") and value}
    return {**inherited, **ours, **theirs}


def visible_gpus(installed: int, setting: str | None) -> list[str]:
    """The GPUs that CUDA would use when CUDA_VISIBLE_DEVICES is `setting`, by names valid in it."""
    if setting is None:
        return [str(index) for index in range(installed)]
    gpus = []
    for name in map(str.strip, setting.split(",")):
        valid = int(name) < installed if name.isdecimal() else installed and name.startswith(("GPU-", "MIG-"))
        if not valid:
            break  # as CUDA does, which is how `-1` hides them all
        gpus.append(name)
    return gpus


def find_gpus() -> list[str]:
    """The GPUs that a worker can use, found without torch, whose import takes seconds."""
    try:
        listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, timeout=60).stdout
        if metadata.version("torch").endswith("+cpu"):
            return []
    except (OSError, subprocess.TimeoutExpired, metadata.PackageNotFoundError):
        return []
    installed = sum(line.startswith("GPU ") for line in listing.splitlines())
    return visible_gpus(installed, os.environ.get("CUDA_VISIBLE_DEVICES"))


def find_cores() -> int:
    """The cores that this process may use, within its container's quota."""
    cores = len(os.sched_getaffinity(0))
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):  # cgroup v2, v1
        try:
            words = " ".join(Path("/sys/fs/cgroup", file).read_text() for file in files).split()
            quota, period = map(int, words)
        except (OSError, ValueError):
            continue
        if quota > 0:
            return min(cores, math.ceil(quota / period))
    return cores
