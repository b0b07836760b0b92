"""Which revision of the workers should run, and which old worker gives way when there is no room for both.

A new revision starts beside the old one. One that fails is left to try again for as long as the old one is
at full strength. Once it is not, the last revision that served is the target again, until the spec changes.
Invariant: for lack of room only one old worker stops, and the next only after a new one has become ready.
"""

import json
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from datetime import datetime, timedelta

from tandem.config.engine import Role
from tandem.config.service import ROLES, Rollout, ServiceSpec
from tandem_operator.kubernetes.groups import is_outdated, pods_of
from tandem_operator.kubernetes.objects import (
    REVISION,
    ROLE,
    Object,
    condition,
    created,
    digest,
    is_deleting,
    label,
    timestamp,
)
from tandem_operator.kubernetes.observed import Observed, is_ready, ready_since, state_of
from tandem_operator.kubernetes.pods import Images, gpus_of, worker_template
from tandem_operator.kubernetes.problem import pod_problem
from tandem_operator.kubernetes.sizes import Sizes, sizes_of
from tandem_operator.plan import Pool

MAKE_ROOM_AFTER = timedelta(seconds=5)  # a pod that has just ended may still count against its node
ROOM_DEADLINE = timedelta(seconds=90)  # for a new pod to get the place of an old one that is gone
START_DEADLINE = timedelta(minutes=30)

_WORKER_FIELDS = ("model", "engine", "hubTokenSecret", "modelCache", *ROLES)
_BOUNDS = ("minReplicas", "maxReplicas")


@dataclass(frozen=True)
class Target:
    """What should run: the spec, or after a rollback the spec with its last good workers."""

    spec: ServiceSpec
    images: Images
    templates: dict[Role, Object]
    sizes: Sizes
    rollout: Rollout

    @property
    def revisions(self) -> dict[str, str]:
        return {role: label(template, REVISION) for role, template in self.templates.items()}

    @property
    def pools(self) -> list[Pool]:
        return [Pool(role, self.sizes[role], label(each, REVISION)) for role, each in self.templates.items()]

    @property
    def workers(self) -> int:
        return sum(self.sizes[role] for role in self.templates)

    def has(self, pod: Object) -> bool:
        """Whether the worker is of this revision, and of one of its pools."""
        return self.revisions.get(label(pod, ROLE)) == label(pod, REVISION)

    def noting(self, **fields: str | None) -> "Target":
        return replace(self, rollout=self.rollout.model_copy(update=fields))


def target_of(spec: ServiceSpec, observed: Observed, images: Images) -> Target:
    record = Rollout.model_validate(observed.service.get("status", {}).get("rollout", {}))
    asked = _target(spec, observed, images, record)
    attempt = digest([observed.service["metadata"]["generation"], asked.revisions])
    if record.attempt != attempt:
        asked = asked.noting(attempt=attempt, room_made_at=None, rolled_back=None)

    snapshot = _snapshot(spec, images)
    good = _last_good(asked, observed) if record.last_good not in (None, snapshot) else None
    if good and asked.rollout.rolled_back:
        return good
    ready = {label(pod, ROLE) for pod in observed.workers() if asked.has(pod) and is_ready(pod)}
    unproven = [pool.role for pool in asked.pools if pool.replicas and pool.role not in ready]
    if ready and not unproven:
        return asked.noting(last_good=snapshot)

    made = _room_made_at(asked)
    if made and any(map(is_deleting, observed.workers())) and observed.now - made > ROOM_DEADLINE / 3:
        asked = asked.noting(room_made_at=timestamp(observed.now))  # a long drain is not the new pod's fault
    if good and sum(good.has(pod) and is_ready(pod) for pod in observed.workers()) < good.workers:
        stalled = _is_stalled(asked, observed)
        for pod in filter(asked.has, observed.workers()):
            if label(pod, ROLE) in unproven and (why := _failure(pod, stalled, observed.now)):
                return good.noting(rolled_back=why, room_made_at=None)
    return asked


def giving_way(
    target: Target, observed: Observed, over_budget: Collection[str], drain_cost: Mapping[str, float]
) -> Object | None:
    """The old worker that has to stop before a new one can start. `over_budget`: roles that must wait."""
    pods = observed.workers()
    new = [pod for pod in pods if target.has(pod)]
    if any(map(is_deleting, pods)) or any(state_of(pod, observed.now) == "starting" for pod in new):
        return None
    made = _room_made_at(target)
    if made and not any(is_ready(pod) and ready_since(pod) > made for pod in new):
        return None
    cramped = {*over_budget, *(label(pod, ROLE) for pod in new if _lacks_room(pod, observed.now))}
    needs = [gpus_of(template) for role, template in target.templates.items() if role in cramped]
    old = [
        pod for pod in pods if not target.has(pod) and is_ready(pod) and needs and gpus_of(pod) >= min(needs)
    ]

    def loss(pod: Object) -> tuple[bool, float]:
        return label(pod, ROLE) not in cramped, drain_cost.get(pod["metadata"]["name"], 0.0)

    return min(old, key=loss, default=None)


def _target(spec: ServiceSpec, observed: Observed, images: Images, record: Rollout) -> Target:
    name = observed.service["metadata"]["name"]
    templates = {role: worker_template(name, spec, role, images.worker) for role in spec.pools()}
    return Target(spec, images, templates, sizes_of(spec, observed), record)


def _snapshot(spec: ServiceSpec, images: Images) -> str:
    given = spec.model_dump(by_alias=True, exclude_unset=True)
    fields = {name: given[name] for name in _WORKER_FIELDS if name in given}
    return json.dumps({"image": images.worker, "spec": fields}, sort_keys=True, separators=(",", ":"))


def _last_good(asked: Target, observed: Observed) -> Target | None:
    """None if its workers are those that are asked for, or if it no longer goes with the rest of the spec."""
    # Adapters are in no pod's template, and the last good workers may have had no slots for them.
    given = asked.spec.model_dump(by_alias=True, exclude_unset=True, exclude={"adapters"})
    try:
        good = json.loads(asked.rollout.last_good or "")
        fields = {name: value for name, value in given.items() if name not in _WORKER_FIELDS} | good["spec"]
        for role in ROLES:
            if fields.get(role) is not None and given.get(role) is not None:  # its bounds are today's
                kept = {name: value for name, value in fields[role].items() if name not in _BOUNDS}
                fields[role] = kept | {name: given[role][name] for name in _BOUNDS if name in given[role]}
        images = replace(asked.images, worker=good["image"])
        target = _target(ServiceSpec.model_validate(fields), observed, images, asked.rollout)
    except ValueError:
        return None
    return target if target.revisions != asked.revisions else None


def _is_stalled(target: Target, observed: Observed) -> bool:
    """Room was made in vain. While one new worker uses it, the others only wait for their turn."""
    made = _room_made_at(target)
    if not made or observed.now - made <= ROOM_DEADLINE:
        return False
    starting = any(
        target.has(pod) and state_of(pod, observed.now) == "starting" for pod in observed.workers()
    )
    return not (starting or giving_way(target, observed, (), {}))


def _failure(pod: Object, stalled: bool, now: datetime) -> str | None:
    if is_outdated(pod):  # a new worker of the last good revision would be so too
        return None
    problem = None if is_deleting(pod) else pod_problem(pod)
    if problem and problem.reason == "Unschedulable":
        return problem.message if stalled else None
    if not problem and now - _placed_at(pod) > START_DEADLINE:
        return f"{label(pod, ROLE)} worker was not ready after {START_DEADLINE.seconds // 60} minutes"
    return problem.message if problem else None


def _placed_at(worker: Object) -> datetime:
    """The time that it waited for its turn is no part of its start."""
    times = (condition(pod, "PodScheduled").get("lastTransitionTime") for pod in pods_of(worker))
    return max((datetime.fromisoformat(time) for time in times if time), default=created(worker))


def _lacks_room(worker: Object, now: datetime) -> bool:
    """As opposed to a pod that fits no node for a reason that stopping another would not mend."""
    full = any(
        each.get("reason") == "Unschedulable" and "Insufficient " in each.get("message", "")
        for each in (condition(pod, "PodScheduled") for pod in pods_of(worker))
    )
    return full and now - created(worker) >= MAKE_ROOM_AFTER


def _room_made_at(target: Target) -> datetime | None:
    made = target.rollout.room_made_at
    return datetime.fromisoformat(made) if made else None
