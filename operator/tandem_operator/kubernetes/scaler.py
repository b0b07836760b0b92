"""Runs the autoscaler for every service, and keeps each worker's role and adapters as the cluster has them.

It writes nothing to the cluster: it leaves advice, and wakes the reconcile. Each service has a task of its
own, so pods that hang delay no other. Sizes, roles and start times all come from the cluster. What is only
here is recent load, and a new operator that lacks it merely waits before it shrinks a pool.
"""

import asyncio
import logging
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import cast

import aiohttp
from pydantic import ValidationError

from tandem.config.service import ServiceSpec
from tandem_operator.autoscaler import INTERVAL_SECONDS, Goal, Memory, Pod, PoolName, Sample, decide, goal_of
from tandem_operator.autoscaler.readings import OUTDATED, level_of
from tandem_operator.kubernetes import adapters, ranks, samples
from tandem_operator.kubernetes.cache import Cache
from tandem_operator.kubernetes.groups import is_outdated, pods_of
from tandem_operator.kubernetes.keys import Keys
from tandem_operator.kubernetes.objects import (
    MODEL,
    ROLE,
    WEIGHTS,
    Event,
    Key,
    Object,
    annotation,
    created,
    is_deleting,
    key_of,
    label,
)
from tandem_operator.kubernetes.observed import Observed, is_ready, ready_since, state_of
from tandem_operator.kubernetes.pods import Images, gpus_of, has_replicas
from tandem_operator.kubernetes.ranks import Rank
from tandem_operator.kubernetes.rollout import Target, target_of
from tandem_operator.kubernetes.sizes import Advice

log = logging.getLogger(__name__)

ROUNDS_BEFORE_WARNING = 3


@dataclass
class Findings:
    """What the reconcile acts on."""

    advice: Advice | None = None
    events: list[Event] = field(default_factory=list)
    drain_cost: dict[str, float] = field(default_factory=dict)
    weights: dict[str, str] = field(default_factory=dict)  # by a pod's uid: a new value for its annotation


@dataclass
class _State:
    uid: str
    task: asyncio.Task[None] | None = None
    loading: asyncio.Task[None] | None = None  # of adapters, which may take many rounds
    memory: Memory = field(default_factory=Memory)
    revisions: dict[str, str] = field(default_factory=dict)  # of the workers that `memory` was learned from
    ranks: dict[str, list[Rank]] = field(default_factory=dict)  # by worker, as this round found them
    troubles: dict[str, int] = field(default_factory=dict)  # by an Event's reason: rounds that it has lasted
    found: Findings = field(default_factory=Findings)


class Scaler:
    def __init__(
        self, cache: Cache, images: Images, keys: Keys, prometheus: str | None, wake: Callable[[Key], None]
    ) -> None:
        self._cache, self._images, self._keys, self._prometheus = cache, images, keys, prometheus
        self._wake = wake
        self._lock = threading.Lock()  # guards what the reconcile takes
        self._states: dict[Key, _State] = {}

    def take(self, key: Key) -> Findings:
        """What has been found since the last call, and the cost of draining each worker."""
        with self._lock:
            state = self._states.get(key) or _State("")
            taken, state.found = state.found, Findings(drain_cost=state.found.drain_cost)
        return taken

    def run(self, is_active: Callable[[], bool]) -> None:
        asyncio.run(self._run(is_active))

    async def _run(self, is_active: Callable[[], bool]) -> None:
        # No limit on connections, or pods that hang would use them up.
        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as self._session:
            while True:
                keys = self._cache.services() if is_active() else []
                for key in self._states.keys() - set(keys):
                    del self._states[key]
                for key in keys:  # spread over the interval
                    self._start_round(key)
                    await asyncio.sleep(INTERVAL_SECONDS / len(keys))
                if not keys:
                    await asyncio.sleep(1)

    def _start_round(self, key: Key) -> None:
        if (observed := self._cache.look(key)) is None or is_deleting(observed.service):
            return
        uid = observed.service["metadata"]["uid"]
        if key not in self._states or self._states[key].uid != uid:
            self._states[key] = _State(uid)
        state = self._states[key]
        if any(map(is_ready, observed.of_kind("Pod"))) and (state.task is None or state.task.done()):
            state.task = asyncio.create_task(self._round(state, observed))

    async def _round(self, state: _State, observed: Observed) -> None:
        key = key_of(observed.service)
        try:
            spec = ServiceSpec.model_validate(observed.service["spec"])
            # A look from before the last loading ended would have it done again.
            may_load = state.loading is None or state.loading.done()
            await self._hold_roles(state, observed)
            if may_load:
                state.loading = asyncio.create_task(self._hold_adapters(state, key, spec))
            await self._decide(state, observed, target_of(spec, observed, self._images))
        except ValidationError:  # the reconcile reports it
            pass
        except Exception:
            log.exception("%s/%s: the autoscaler failed", *key)
        if state.found.advice or state.found.events or state.found.weights:
            self._wake(key)

    async def _decide(self, state: _State, observed: Observed, target: Target) -> None:
        found, source = await self._read(state, observed, target)
        if state.revisions != target.revisions:
            state.revisions, state.memory = target.revisions, Memory(start_seconds=state.memory.start_seconds)
        pods = {pod["metadata"]["name"]: pod for pod in observed.workers() + observed.routers()}
        seen = [_pod(pod, observed, found.get(name)) for name, pod in pods.items()]
        decision = decide(_goal(target, observed), target.sizes, seen, state.memory, time.time())
        state.memory = decision.memory
        with self._lock:
            state.found.drain_cost = decision.drain_cost
            state.found.weights = _new_marks(observed, state.ranks, found)
        if target.spec.scaling == "external":  # which still has a use for the costs of draining
            return
        unread = ", ".join(decision.unread)
        self._note(state, "MetricsMissing", unread and f"no metrics of {unread}: nothing shrinks on a guess")

        key = key_of(observed.service)
        flips = [
            flip for flip in decision.flips if not await self._tell(state, key, pods[flip.worker], flip.role)
        ]
        flipped = {name for flip in flips for name in (flip.role, label(pods[flip.worker], ROLE))}
        changed = [
            name for name, size in decision.replicas.items() if size != target.sizes[name] or name in flipped
        ]
        if any(map(has_replicas, observed.workers())):
            source += "; a worker's are the mean of its data-parallel ranks"
        reasons = [f"{decision.reasons[name]} (metrics from {source})" for name in changed]
        generation = observed.service["metadata"]["generation"]
        with self._lock:
            state.found.advice = (
                Advice(generation, target.sizes, decision.replicas, reasons, flips) if changed else None
            )

    async def _read(self, state: _State, observed: Observed, target: Target) -> tuple[dict[str, Sample], str]:
        """The samples by pod, and in words where they came from."""
        pods = {
            pod["metadata"]["name"]: pod
            for pod in observed.workers() + observed.routers()
            if state_of(pod, observed.now) in ("ready", "stopping") and ranks.address_of(pod)
        }
        found: dict[str, Sample] = {}
        # A request that finds the service asleep should not have to wait for a scrape as well.
        if self._prometheus and target.workers:
            born, trouble = {name: created(pod).timestamp() for name, pod in pods.items()}, ""
            try:
                namespace = observed.service["metadata"]["namespace"]
                found = await samples.from_prometheus(self._session, self._prometheus, namespace, born)
            except samples.Unreadable as error:
                trouble = f"Prometheus cannot be read: {error}"
            found = {
                name: each
                for name, each in found.items()
                if level_of(_pod(pods[name], observed, each), time.time()) and not has_replicas(pods[name])
            }
            if not found and not trouble:
                trouble = (
                    f"Prometheus has no usable sample of the last {samples.FRESH_S} s: check the PodMonitor"
                )
            self._note(state, "PrometheusUnusable", trouble and f"{trouble}; the pods are read instead")
        rest = [name for name in pods if name not in found]
        source = "the pods" if not found else "Prometheus and the pods" if rest else "Prometheus"

        def urls(name: str) -> list[str]:
            if has_replicas(pods[name]):  # Prometheus knows the first rank's port only
                return [rank.url for rank in state.ranks.get(name, [])]
            return [ranks.url_of(pods[name])]

        read = await asyncio.gather(*(ranks.measure(self._session, urls(name)) for name in rest))
        return found | {name: sample for name, sample in zip(rest, read, strict=True) if sample}, source

    async def _hold_roles(self, state: _State, observed: Observed) -> None:
        """A flip may have been cut short between the worker and its label, and `/admin` can change a role."""
        key, state.ranks = key_of(observed.service), {}

        async def hold(worker: Object) -> str:
            role, name = label(worker, ROLE), worker["metadata"]["name"]
            try:
                state.ranks[name] = await ranks.find(self._session, worker, self._keys.of(key))
            except samples.Unreadable as error:
                return f"cannot ask {name} for its role: {error}"
            if wrong := {rank.role for rank in state.ranks[name]} - {role}:
                if trouble := await self._tell(state, key, worker, role):
                    return trouble
                with self._lock:
                    state.found.events.append(
                        Event("EditUndone", f"{name} was {min(wrong)}, and is {role} again", True)
                    )
            return ""

        running = [each for each in observed.workers() if is_ready(each) or is_outdated(each)]
        troubles = await asyncio.gather(*(hold(each) for each in running if ranks.address_of(each)))
        self._note(state, "WorkerUnreachable", max(troubles, default=""))

    async def _hold_adapters(self, state: _State, key: Key, spec: ServiceSpec) -> None:
        wanted = {adapter.name: adapter.path for adapter in spec.adapters}
        found = [rank for own in state.ranks.values() for rank in own]
        self._note(state, "AdapterRefused", await adapters.hold(wanted, found, self._keys.of(key)))

    async def _tell(self, state: _State, key: Key, worker: Object, role: str) -> str:
        """Gives a worker a role. Returns what went wrong, if anything."""
        name = worker["metadata"]["name"]
        cause = await ranks.give_role(state.ranks.get(name, []), role, self._keys.of(key))
        if trouble := cause and f"cannot make {name} a {role} worker: {cause}":
            log.warning("%s/%s: %s", *key, trouble)
        return trouble

    def _note(self, state: _State, reason: str, trouble: str) -> None:
        """One Event for each spell of a trouble that lasts."""
        state.troubles[reason] = state.troubles.get(reason, 0) + 1 if trouble else 0
        if state.troubles[reason] == ROUNDS_BEFORE_WARNING:
            with self._lock:
                state.found.events.append(Event(reason, trouble, warning=True))


def _goal(target: Target, observed: Observed) -> Goal:
    goal = goal_of(target.spec)
    limits = dict(goal.pools)
    for role, template in target.templates.items():
        # A weight update lives in the workers, and would be lost with the last of them.
        updated = any(annotation(each, WEIGHTS) == "updated" for each in observed.workers(role))
        limits[role] = replace(
            limits[role], gpus=gpus_of(template), least=max(limits[role].least, int(updated))
        )
    return replace(goal, pools=limits)


def _new_marks(observed: Observed, asked: dict[str, list[Rank]], found: dict[str, Sample]) -> dict[str, str]:
    """Routers remember an update even when no worker has it any more, so their word counts too."""
    told = ((label(pod, MODEL), found.get(pod["metadata"]["name"])) for pod in observed.routers())
    missed = {model for model, sample in told if sample and sample.values.get(OUTDATED, 0) > 0}
    marks = {}
    for worker in observed.workers():
        if own := asked.get(worker["metadata"]["name"]):
            mark = "outdated" if label(worker, MODEL) in missed else ""
            mark = "updated" if all(rank.updated for rank in own) else mark
            if mark != annotation(worker, WEIGHTS):
                marks[worker["metadata"]["uid"]] = mark
    return marks


def _pod(pod: Object, observed: Observed, sample: Sample | None) -> Pod:
    statuses = (each.get("status", {}).get("containerStatuses", []) for each in pods_of(pod))
    restarted = any(container.get("restartCount") for each in statuses for container in each)
    start = (ready_since(pod) - created(pod)).total_seconds() if is_ready(pod) and not restarted else None
    role = cast(PoolName, label(pod, ROLE) or "router")
    return Pod(pod["metadata"]["name"], role, state_of(pod, observed.now), sample, start)
