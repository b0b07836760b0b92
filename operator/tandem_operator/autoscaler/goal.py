"""The part of a service's spec that the autoscaler reads."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from tandem.config.engine import Role
from tandem.config.service import ServiceSpec, Slo

PoolName = Role | Literal["router"]
MOST_REPLICAS = 1024  # what the schema allows


@dataclass(frozen=True)
class Limits:
    least: int
    most: int
    gpus: int = 1  # of one replica
    max_running: int = 512
    build: str = ""  # a worker can flip between pools in which this is equal


@dataclass(frozen=True)
class Goal:
    pools: Mapping[PoolName, Limits]
    ttft: float | None = None  # seconds
    tpot: float | None = None
    gpu_budget: int | None = None
    spills: bool = True  # routers leave prompts to the decode workers when the prefill pool is behind


def goal_of(spec: ServiceSpec) -> Goal:
    pools: dict[PoolName, Limits] = {}
    for role, pool in spec.pools().items():
        engine = spec.engine_of(role)
        nodes, ranks = spec.spread_of(role)
        build = f"{nodes} {engine.model_dump_json()} {pool.pod_template.model_dump_json()}"
        # With no bound at all, a pool does not grow: GPUs cost too much for that to be a default.
        afforded = (spec.gpu_budget or 0) // (nodes * ranks)
        most = pool.max_replicas or min(max(pool.min_replicas, afforded, 1), MOST_REPLICAS)
        pools[role] = Limits(pool.min_replicas, most, nodes * ranks, engine.max_running, build)
    pools["router"] = Limits(spec.router.fewest(), spec.router.max_replicas or spec.router.fewest(), gpus=0)
    slo = spec.slo or Slo()
    return Goal(pools, _seconds(slo.ttft), _seconds(slo.tpot), spec.gpu_budget, spec.router.split == "auto")


def _seconds(duration: str | None) -> float | None:
    if duration is None:
        return None
    return float(duration[:-2]) / 1000 if duration.endswith("ms") else float(duration[:-1])
