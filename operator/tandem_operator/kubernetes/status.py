"""The status of a service and of its pools. The same observation always gives the same status.

Ready: a request would be answered. Progressing: the pods are not yet those that the spec asks for.
Degraded: something stands in the way. A bad change to a running service leaves all three true.
"""

from collections.abc import Sequence

from tandem.config.engine import Role
from tandem.config.service import Condition, ScalingDecision, ServiceStatus, WorkerPoolStatus
from tandem_operator.kubernetes import children
from tandem_operator.kubernetes.objects import (
    MODEL,
    REVISION,
    ROLE,
    Object,
    condition,
    is_deleting,
    label,
    timestamp,
)
from tandem_operator.kubernetes.observed import Observed, is_ready, ready_models
from tandem_operator.kubernetes.problem import Problem
from tandem_operator.kubernetes.rollout import Target
from tandem_operator.plan import Pool

_LONGEST_MESSAGE = 2000
_KEPT_DECISIONS = 10


def pool_status(observed: Observed, role: Role, pools: list[Pool]) -> Object:
    pods = [pod for pod in observed.workers(role) if not is_deleting(pod)]
    revision = next((pool.revision for pool in pools if pool.role == role), None)
    return WorkerPoolStatus(
        replicas=len(pods),
        ready_replicas=sum(map(is_ready, pods)),
        updated_replicas=sum(label(pod, REVISION) == revision for pod in pods),
        selector=children.pool_selector(observed.service, role),
    ).model_dump(by_alias=True)


def service_status(
    target: Target, observed: Observed, problem: Problem | None, wrote: bool, decided: Sequence[str] = ()
) -> Object:
    """`wrote` tells that children were changed after `observed`, which therefore shows them as they were."""
    pools = target.pools
    lack = _lack(observed, pools)
    pending = "changes are being applied" if wrote else _pending(observed, pools)
    holding = _holding(observed, pools) if lack and not problem else None
    if not lack or holding:
        readiness = holding or ("Serving", "requests are answered")
    elif problem:
        readiness = (problem.reason, problem.message)
    else:
        readiness = ("Starting", lack)
    progress = ("Updating", pending) if pending else ("UpToDate", "the pods match the spec")
    if why := target.rollout.rolled_back:
        problem = Problem("RolledBack", f"the last good revision is kept until the spec changes: {why}")
    decisions = [
        *observed.service.get("status", {}).get("decisions", []),
        *(ScalingDecision(time=timestamp(observed.now), message=message) for message in decided),
    ]
    conditions = [
        _condition(observed, "Ready", not lack or bool(holding), *readiness),
        _condition(observed, "Progressing", bool(pending), *progress),
        _degraded(observed, problem),
    ]
    return ServiceStatus(
        observed_generation=observed.service["metadata"]["generation"],
        url=children.url(observed.service, target.spec),
        workers=f"{sum(map(is_ready, observed.workers()))}/{sum(pool.replicas for pool in pools)}",
        decisions=decisions[-_KEPT_DECISIONS:],
        rollout=target.rollout,
        conditions=conditions,
    ).model_dump(by_alias=True, exclude_none=True)


def invalid_status(observed: Observed, problem: Problem) -> Object:
    """The status of a service whose spec cannot be acted on. Its pods are left as they are."""
    serving = bool(ready_models(observed.routers()) & ready_models(observed.workers()))
    conditions = [
        _condition(observed, "Ready", serving, *problem),
        _condition(observed, "Progressing", False, *problem),
        _degraded(observed, problem),
    ]
    return observed.service.get("status", {}) | {
        "observedGeneration": observed.service["metadata"]["generation"],
        "conditions": [each.model_dump(by_alias=True) for each in conditions],
    }


def _holding(observed: Observed, pools: list[Pool]) -> tuple[str, str] | None:
    """A service with no worker still answers, if that is because it was idle: its routers hold requests."""
    if not ready_models(observed.routers()):
        return None
    if not any(pool.replicas for pool in pools):
        return "Asleep", "no worker runs; the next request is held until one does"
    if condition(observed.service, "Ready").get("reason") in ("Asleep", "Waking"):
        return "Waking", "requests are held until a worker is ready"
    return None


def _lack(observed: Observed, pools: list[Pool]) -> str:
    """What keeps the service from being ready, if anything."""
    routed = ready_models(observed.routers())
    if not routed:
        return "no router is ready"
    roles = {label(pod, ROLE) for pod in observed.workers() if is_ready(pod) and label(pod, MODEL) in routed}
    if roles - {pool.role for pool in pools}:
        return ""  # a pool that the spec has dropped still serves
    # One worker can do the whole job, so a service that was ready stays so. At first, wait for each role.
    if roles and condition(observed.service, "Ready").get("status") == "True":
        return ""
    missing = [pool.role for pool in pools if pool.replicas and pool.role not in roles]
    if missing:
        return f"no {' or '.join(missing)} worker is ready"
    return "" if roles else "no worker is ready"


def _pending(observed: Observed, pools: list[Pool]) -> str:
    """What is still to happen before the pods match the spec, if anything."""
    for pool in pools:
        current = [pod for pod in observed.workers(pool.role) if label(pod, REVISION) == pool.revision]
        if (ready := sum(map(is_ready, current))) < pool.replicas:
            return f"{ready} of {pool.replicas} {pool.role} workers are ready with the current spec"
    if not _rolled_out(observed.deployment()):
        return "routers are starting"
    if len(observed.workers()) > sum(pool.replicas for pool in pools):
        return "workers are stopping"
    return ""


def _rolled_out(deployment: Object | None) -> bool:
    if deployment is None:
        return False
    status = deployment.get("status", {})
    counts = {status.get(count, 0) for count in ("replicas", "updatedReplicas", "readyReplicas")}
    seen = status.get("observedGeneration") == deployment["metadata"]["generation"]
    return seen and counts == {deployment["spec"]["replicas"]}


def _degraded(observed: Observed, problem: Problem | None) -> Condition:
    return _condition(observed, "Degraded", bool(problem), *(problem or ("NoProblem", "")))


def _condition(observed: Observed, type_: str, holds: bool, reason: str, message: str) -> Condition:
    former = condition(observed.service, type_)
    changed = former.get("status") != str(holds)
    return Condition(
        type=type_,
        status="True" if holds else "False",
        reason=reason,
        message=message[:_LONGEST_MESSAGE],
        observed_generation=observed.service["metadata"]["generation"],
        last_transition_time=timestamp(observed.now) if changed else former["lastTransitionTime"],
    )
