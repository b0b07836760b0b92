"""How many replicas the load of this moment needs, as a fraction.

Invariant: demand follows from the work that arrives, never from the number of replicas. So pods that do not
come up cannot make it grow.
"""

import math
from dataclasses import dataclass

from tandem_operator.autoscaler.capacity import Cost
from tandem_operator.autoscaler.goal import Goal, Limits
from tandem_operator.autoscaler.readings import Reading, computed

MISSES = 0.01  # the share of prompts that may wait too long
FULL = 0.9  # of a worker's pages or rows; beyond it, requests wait or are preempted
ROUTER_CORES = 0.6  # a router is one event loop, whose delay grows fast above this
DEFAULT_TTFT = 1.0
DEFAULT_SHARE = 0.75  # with no `tpot`: of a step that is work
LEAST_SHARE = 0.2  # more workers hardly shorten a step that is nearly all fixed time
STALLS = 0.7  # how much slower than the average stream an unlucky one is, if all work is prompts
ROOTS = 2.0  # of the square-root rule: about one prompt in forty then finds no free worker
MOST_OVERLOAD = 8.0
FEW_REQUESTS = 1.0  # a second; a queue that grows by less than this may do so by chance


@dataclass(frozen=True)
class Demand:
    replicas: float
    spare: float = 0.0  # idle ones on top, because prompts arrive at random
    backlog: float = 0.0  # seconds of work in the queues
    words: str = ""


def of_routers(load: Reading) -> Demand:
    cores = load.rate["busy"]
    return Demand(
        cores / ROUTER_CORES, words=f"the routers use {cores:.2f} cores, and each may use {ROUTER_CORES}"
    )


def of_prefill(load: Reading, cost: Cost, goal: Goal, spilled: float, offered: float) -> Demand:
    """`spilled`: prompt tokens a second that went elsewhere. `offered`: requests for each that got in."""
    tokens = max(computed(load) + load.rate["waiting_tokens"] + spilled, 0.0) * offered
    work = tokens * cost.prompt_token
    prompt = computed(load) * cost.prompt_token / load.rate["started"] if load.rate["started"] else 0.0
    words = f"{tokens:,.0f} prompt tokens/s arrive and {load.level['waiting_tokens']:,.0f} wait"
    if cost.prompt_token:
        words += f"; a worker computes {1 / cost.prompt_token:,.0f}/s"
    return Demand(work, _spare(work, prompt, goal), load.level["waiting_tokens"] * cost.prompt_token, words)


def of_streams(
    load: Reading, cost: Cost, goal: Goal, limits: Limits, workers: int, spilled: float, offered: float
) -> Demand:
    """For decode and mixed workers. `spilled` prompt tokens a second belong to the prefill pool."""
    rate, level = load.rate, load.level
    if not rate["steps"] or not rate["busy"]:
        return Demand(float(min(level["running"], workers)), words=f"{level['running']:.0f} streams run")
    step = rate["busy"] / rate["steps"]
    fixed = min(cost.fixed, step)
    done = (step - fixed) * rate["steps"]
    growth = 1 + rate["waiting"] / max(rate["started"], FEW_REQUESTS)
    factor = min(max(growth, 0.5) * offered, MOST_OVERLOAD)
    work = max(done - spilled * cost.prompt_token, 0.0) * factor
    prompts = min((computed(load) - spilled) * cost.prompt_token * factor, work)

    # With n workers a step takes fixed / (1 - work / n). Steps with prompts in them are long, and a stream
    # may meet more of those than the average one does.
    share = DEFAULT_SHARE
    if goal.tpot is not None:
        allowed = goal.tpot / (1 + STALLS * prompts / work) if work else goal.tpot
        share = max(1 - fixed / allowed, LEAST_SHARE)
    for_speed = work / share
    # Streams stay, and hold their pages, for longer as steps get slower. So n - work has to hold them.
    pages = workers * level["pages_in_use"] / max(level["pages"], 1)
    held = max(pages, level["running"] / limits.max_running)
    for_room = work + held * factor * fixed / step / FULL

    words = (
        f"{level['running']:,.0f} streams run and {level['waiting']:,.0f} wait, "
        f"{pages / workers:.0%} of pages are in use, a step takes {step * 1000:.1f} ms"
    )
    if goal.tpot is not None:
        words += f" of {goal.tpot * 1000:g} allowed"
        if fixed >= goal.tpot:
            words += f", which no number of workers can meet: {fixed * 1000:.1f} ms of it are fixed"
    backlog = level["waiting_tokens"] * cost.prompt_token
    if held > FULL * workers:
        backlog = max(backlog, level["waiting"] * done / max(rate["started"], FEW_REQUESTS))
    spare = _spare(prompts, prompts / factor / max(rate["started"], 1e-9), goal)
    return Demand(max(for_speed, for_room), spare, backlog, words)


def _spare(work: float, prompt_seconds: float, goal: Goal) -> float:
    """The idle workers that keep prompts, which arrive at random, from queueing past half the TTFT.

    In a shared queue the chance to wait longer than t falls as exp(-spare * t / prompt_seconds). Long prompts
    cannot wait at all, and need a free worker, which the square-root rule of call centres provides.
    """
    patience = (goal.ttft or DEFAULT_TTFT) / 2
    return min(-math.log(MISSES) * prompt_seconds / patience, ROOTS * math.sqrt(work))
