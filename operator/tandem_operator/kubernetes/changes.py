"""From a target and what exists to the writes that are due: `changes(target, observed, ...)`.

`plan` decides about workers. This module shows it pods as workers, and adds the children around them.
Invariant: a router holds one model's tokenizer, and its workers stay for as long as it can get a request.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Literal, cast

from tandem.config.engine import Role
from tandem_operator.kubernetes import children
from tandem_operator.kubernetes.groups import pods_of, size_of
from tandem_operator.kubernetes.objects import (
    MODEL,
    REVISION,
    ROLE,
    Object,
    created,
    digest,
    is_deleting,
    label,
)
from tandem_operator.kubernetes.observed import Observed, is_ready, ready_models, state_of
from tandem_operator.kubernetes.pods import gpus_of, has_replicas
from tandem_operator.kubernetes.rollout import Target, giving_way
from tandem_operator.plan import Start, Worker, plan

MAKING_ROOM = "the new revision has no room to start beside it"
WITH_ITS_WORKER = "the pods of a worker stop together"


@dataclass(frozen=True)
class Change:
    verb: Literal["apply", "create", "delete"]  # pods cannot be edited, so they are created, never applied
    obj: Object
    reason: str = ""


def changes(target: Target, observed: Observed, drain_cost: Mapping[str, float], home: str) -> list[Change]:
    """An `apply` for every child that should exist, as it should be, and the creations and deletions.

    `home` is the operator's namespace.
    """
    of_workers, over_budget = _worker_changes(target, observed, drain_cost)
    routers_wait = _routers_must_wait(target, observed)
    # What is being started or stopped just now may be all that it takes.
    if not of_workers and (pod := giving_way(target, observed, over_budget, drain_cost)):
        model = label(pod, MODEL)
        fellows = sum(is_ready(each) and label(each, MODEL) == model for each in observed.workers())
        if model == digest(target.spec.model) or fellows > 1:
            of_workers += _stop(pod, MAKING_ROOM)
        else:  # the last of its model: the routers move first, and hold requests for the new one
            routers_wait = False

    wanted = list(_wanted(target, observed, home))
    due = [Change("apply", child) for child in wanted if not (routers_wait and child["kind"] == "Deployment")]
    due += of_workers
    names = {(child["kind"], child["metadata"]["name"]) for child in wanted}
    for child in observed.children:
        unwanted = child["kind"] != "Pod" and (child["kind"], child["metadata"]["name"]) not in names
        has_workers = child["kind"] == "WorkerPool" and observed.workers(child["spec"]["role"])
        if unwanted and not has_workers and not is_deleting(child):
            due.append(Change("delete", child, "the spec no longer calls for it"))
    return due


def _wanted(target: Target, observed: Observed, home: str) -> Iterator[Object]:
    service, spec, existing = observed.service, target.spec, observed.pools()
    mark = children.autoscaled if spec.scaling == "auto" else lambda child: child
    for role, pool in spec.pools().items():
        child = mark(children.worker_pool(service, role, pool, target.sizes[role]))
        if role in existing:  # the write must fail if `kubectl scale` has come between
            child["metadata"]["resourceVersion"] = existing[role]["metadata"]["resourceVersion"]
        yield child
    # Workers of an older revision count too, for as long as they run.
    workers = [*target.templates.values(), *observed.workers()]
    yield children.network_policy(service, home if any(map(has_replicas, workers)) else None)
    for model in sorted({digest(spec.model), *(label(pod, MODEL) for pod in observed.workers())}):
        yield children.workers_service(service, model)
    yield children.router_service(service)
    yield mark(children.router_deployment(service, spec, target.images.router, target.sizes["router"]))
    yield children.disruption_budget(service, "router")
    count = sum(target.sizes[role] * size_of(template) for role, template in target.templates.items())
    yield children.disruption_budget(service, "worker", count if max(map(size_of, workers)) > 1 else None)
    if spec.ingress:
        yield children.ingress(service, spec.ingress)
    if spec.gateway:
        yield children.http_route(service, spec.gateway)


def _routers_must_wait(target: Target, observed: Observed) -> bool:
    """After a change of model, the routers stay with the old one until the new one can take its load."""
    routed, model = observed.routed_model(), digest(target.spec.model)
    served = [label(pod, MODEL) for pod in observed.workers() if is_ready(pod)]
    return routed not in (None, model) and served.count(model) < min(
        served.count(routed or ""), target.workers
    )


def _worker_changes(
    target: Target, observed: Observed, drain_cost: Mapping[str, float]
) -> tuple[list[Change], set[Role]]:
    """Also returns the roles of the workers that the GPU budget holds back."""
    service, pools, model = observed.service, observed.pools(), digest(target.spec.model)
    prefix = children.child_name(service) + "-"
    pods = {pod["metadata"]["name"].removeprefix(prefix): pod for pod in observed.workers()}
    # A router that is stopping still gets requests for a moment.
    routed = {label(pod, MODEL) for pod in observed.routers() if is_ready(pod) or is_deleting(pod)}
    moved = routed == {model} == ready_models(observed.routers()) and observed.routed_model() == model
    proven = any(target.has(pod) and is_ready(pod) for pod in pods.values())

    due, workers = [], []
    for worker_id, pod in pods.items():
        state = state_of(pod, observed.now)
        if state == "ready" and label(pod, MODEL) != model and moved:
            due += _stop(pod, "no router has its model" if proven else MAKING_ROOM)
            state = "stopping"
        elif state == "stopping":
            due += _stop(pod, WITH_ITS_WORKER)
        elif state == "ready" and label(pod, MODEL) == model and routed - {model}:
            state = "starting"  # while a router of an older model takes requests, it replaces nobody
        role, cost = cast(Role, label(pod, ROLE)), drain_cost.get(pod["metadata"]["name"], 0.0)
        workers.append(Worker(worker_id, role, state, label(pod, REVISION), created(pod).timestamp(), cost))
    for pod in observed.lost_workers():
        workers.append(
            Worker(pod["metadata"]["name"].removeprefix(prefix), cast(Role, label(pod, ROLE)), "stopping")
        )

    budget, held, over_budget = target.spec.gpu_budget, sum(map(gpus_of, pods.values())), set()
    # Groups that wait for nodes side by side could each get some, and none all. So a pool's go one by one.
    # In a rollout all do, or the nodes that one old group frees might be split between two pools.
    rolling = not all(map(target.has, pods.values()))
    placing = {w.role for w in workers if w.state == "pending" and target.has(pods[w.id])}
    for action in plan(target.pools, workers):
        if not isinstance(action, Start):
            due += _stop(pods[action.id], action.reason)
        # A pod names its pool's uid. A pool that is only now being made brings us back here with its event.
        elif (pool := pools.get(action.role)) and not is_deleting(pool):
            template = target.templates[action.role]
            if size_of(template) > 1 and (action.role in placing or (placing and rolling)):
                continue
            if budget is not None and held + gpus_of(template) > budget:
                over_budget.add(action.role)
                continue
            held += gpus_of(template)
            placing.add(action.role)
            due += [Change("create", pod) for pod in children.worker_pods(service, pool, action.id, template)]
    return due, over_budget


def _stop(worker: Object, reason: str) -> list[Change]:
    left = (pod for pod in pods_of(worker) if not is_deleting(pod))
    return [Change("delete", pod, WITH_ITS_WORKER if place else reason) for place, pod in enumerate(left)]
