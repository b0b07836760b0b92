"""From a spec and what exists to the writes that are due: `changes(spec, observed, images)`.

`plan` decides about workers. This module shows it pods as workers, and adds the children around them.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Literal, cast

from tandem.config.engine import Role
from tandem.config.service import ServiceSpec
from tandem_operator.kubernetes import children
from tandem_operator.kubernetes.objects import MODEL, REVISION, ROLE, Object, digest, is_deleting, label
from tandem_operator.kubernetes.observed import Observed, is_ready, ready_models
from tandem_operator.kubernetes.pods import Images, worker_template
from tandem_operator.plan import Pool, Start, Worker, WorkerState, plan, replicas_within

# A node can reject a pod at once. Letting a young failed pod be keeps that from becoming a tight loop.
RETRY_FAILED_POD_AFTER = timedelta(seconds=30)


@dataclass(frozen=True)
class Change:
    verb: Literal["apply", "create", "delete"]  # pods cannot be edited, so they are created, never applied
    obj: Object
    reason: str = ""


def changes(spec: ServiceSpec, observed: Observed, images: Images) -> list[Change]:
    """An `apply` for every child that should exist, as it should be, and the creations and deletions."""
    wanted = list(_wanted(spec, observed, images))
    due = [Change("apply", child) for child in wanted]
    if _routers_must_wait(spec, observed):
        due = [change for change in due if change.obj["kind"] != "Deployment"]
    due += _worker_changes(spec, observed, images)

    names = {(child["kind"], child["metadata"]["name"]) for child in wanted}
    for child in observed.children:
        unwanted = child["kind"] != "Pod" and (child["kind"], child["metadata"]["name"]) not in names
        has_workers = child["kind"] == "WorkerPool" and observed.workers(child["spec"]["role"])
        if unwanted and not has_workers and not is_deleting(child):
            due.append(Change("delete", child, "the spec no longer calls for it"))
    return due


def wanted_pools(spec: ServiceSpec, observed: Observed, images: Images) -> list[Pool]:
    pools, existing = [], observed.pools()
    for role, pool in spec.pools().items():
        replicas = pool.min_replicas
        if role in existing:
            former = existing[role]["spec"]
            replicas = replicas_within(pool, former["replicas"], former["minReplicas"])
        template = worker_template(observed.service["metadata"]["name"], spec, role, images.worker)
        pools.append(Pool(role, replicas, label(template, REVISION)))
    return pools


def _wanted(spec: ServiceSpec, observed: Observed, images: Images) -> Iterator[Object]:
    service, existing = observed.service, observed.pools()
    for pool in wanted_pools(spec, observed, images):
        child = children.worker_pool(service, pool.role, spec.pools()[pool.role], pool.replicas)
        if pool.role in existing:  # the write must fail if `kubectl scale` has come between
            child["metadata"]["resourceVersion"] = existing[pool.role]["metadata"]["resourceVersion"]
        yield child
    for model in sorted({digest(spec.model), *(label(pod, MODEL) for pod in observed.workers())}):
        yield children.workers_service(service, model)
    yield children.router_service(service)
    yield children.router_deployment(service, spec, images.router)
    if spec.ingress:
        yield children.ingress(service, spec.ingress)


def _routers_must_wait(spec: ServiceSpec, observed: Observed) -> bool:
    """After a change of model, the routers stay with the old one until the new one has a ready worker."""
    served = ready_models(observed.workers())
    return observed.deployment() is not None and bool(served) and digest(spec.model) not in served


def _worker_changes(spec: ServiceSpec, observed: Observed, images: Images) -> Iterator[Change]:
    service, pools = observed.service, observed.pools()
    prefix = children.child_name(service) + "-"
    pods = {pod["metadata"]["name"].removeprefix(prefix): pod for pod in observed.workers()}
    # While a router of an older model takes requests, a worker of the new one replaces nobody.
    model = digest(spec.model)
    unreached = model if ready_models(observed.routers()) - {model} else None
    workers = [
        Worker(
            id=worker_id,
            role=cast(Role, label(pod, ROLE)),
            state=_state(pod, label(pod, MODEL) != unreached, observed.now),
            revision=label(pod, REVISION),
            started=_created(pod).timestamp(),
        )
        for worker_id, pod in pods.items()
    ]
    for action in plan(wanted_pools(spec, observed, images), workers):
        if not isinstance(action, Start):
            yield Change("delete", pods[action.id], action.reason)
        # A pod names its pool's uid. A pool that is only now being made brings us back here with its event.
        elif (pool := pools.get(action.role)) and not is_deleting(pool):
            template = worker_template(service["metadata"]["name"], spec, action.role, images.worker)
            yield Change("create", children.worker_pod(service, pool, action.id, template))


def _state(pod: Object, reachable: bool, now: datetime) -> WorkerState:
    if is_deleting(pod):
        return "stopping"
    if pod.get("status", {}).get("phase") in ("Failed", "Succeeded"):
        return "dead" if now - _created(pod) >= RETRY_FAILED_POD_AFTER else "pending"
    if is_ready(pod) and reachable:
        return "ready"
    return "starting" if pod["spec"].get("nodeName") else "pending"


def _created(pod: Object) -> datetime:
    return datetime.fromisoformat(pod["metadata"]["creationTimestamp"])
