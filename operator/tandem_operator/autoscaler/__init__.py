"""How many workers and routers a service needs: `decide(goal, replicas, pods, memory, now)`, over plain data.

`readings` turns metrics into rates, `capacity` learns what a step costs, `demand` turns both into workers,
`outlook` looks one pod start ahead, `sharing` divides the GPUs among the pools, and `decision` joins them.
"""

from tandem_operator.autoscaler.decision import Decision, Memory, decide
from tandem_operator.autoscaler.goal import Goal, Limits, PoolName, goal_of
from tandem_operator.autoscaler.readings import METRICS, Pod, Sample, parse_sample, sample_of
from tandem_operator.autoscaler.sharing import Flip

INTERVAL_SECONDS = 5.0  # how often `decide` is meant to be called

__all__ = [
    "INTERVAL_SECONDS",
    "METRICS",
    "Decision",
    "Flip",
    "Goal",
    "Limits",
    "Memory",
    "Pod",
    "PoolName",
    "Sample",
    "decide",
    "goal_of",
    "parse_sample",
    "sample_of",
]
