"""One look at a service and its children: all that the operator's decisions may depend on."""

from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import cached_property

from tandem.config.engine import Role
from tandem.config.service import ROLES
from tandem_operator.kubernetes.groups import pods_of, workers_of
from tandem_operator.kubernetes.objects import (
    COMPONENT,
    MODEL,
    ROLE,
    Object,
    condition,
    created,
    is_deleting,
    label,
)
from tandem_operator.plan import WorkerState

# A node can reject a pod at once. Letting a young failed pod be keeps that from becoming a tight loop.
RETRY_FAILED_POD_AFTER = timedelta(seconds=30)
# A pod on a node that is gone is deleted for ever. So long after its grace period, nothing waits for it.
LOST_AFTER = timedelta(minutes=5)


@dataclass(frozen=True)
class Observed:
    service: Object
    children: list[Object]  # all that carry the service's label, the routers' pods among them
    now: datetime

    def of_kind(self, kind: str) -> list[Object]:
        return [child for child in self.children if child["kind"] == kind]

    def deployment(self) -> Object | None:
        return next(iter(self.of_kind("Deployment")), None)

    def routed_model(self) -> str | None:
        """The digest of the model that the routers have, or are being moved to."""
        deployment = self.deployment()
        return label(deployment["spec"]["template"], MODEL) if deployment else None

    def pools(self) -> dict[Role, Object]:
        return {pool["spec"]["role"]: pool for pool in self.of_kind("WorkerPool")}

    def routers(self) -> list[Object]:
        routers = (pod for pod in self.of_kind("Pod") if label(pod, COMPONENT) == "router")
        return [pod for pod in routers if not self._is_lost(pod)]

    def workers(self, role: Role | None = None) -> list[Object]:
        """One object for each, however many pods it has: see `groups`."""
        return [
            each for each in self._workers if role in (None, label(each, ROLE)) and not self._is_lost(each)
        ]

    def lost_workers(self) -> list[Object]:
        """Those that `workers` leaves out. They hold only their names."""
        return list(filter(self._is_lost, self._workers))

    def _is_lost(self, worker: Object) -> bool:
        ends = (pod["metadata"].get("deletionTimestamp") for pod in pods_of(worker))
        return all(end and self.now - datetime.fromisoformat(end) > LOST_AFTER for end in ends)

    @cached_property
    def _workers(self) -> list[Object]:
        return workers_of(pod for pod in self.of_kind("Pod") if label(pod, ROLE) in ROLES)


def is_ready(pod: Object) -> bool:
    return condition(pod, "Ready").get("status") == "True" and not is_deleting(pod)


def ready_since(pod: Object) -> datetime:
    since = condition(pod, "Ready").get("lastTransitionTime")
    return datetime.fromisoformat(since) if since else created(pod)


def state_of(pod: Object, now: datetime) -> WorkerState:
    if is_deleting(pod):
        return "stopping"
    if pod.get("status", {}).get("phase") in ("Failed", "Succeeded"):
        return "dead" if now - created(pod) >= RETRY_FAILED_POD_AFTER else "pending"
    if is_ready(pod):
        return "ready"
    return "starting" if pod["spec"].get("nodeName") else "pending"


def ready_models(pods: list[Object]) -> set[str]:
    """The digests of the models that at least one of `pods` is ready to serve."""
    return {label(pod, MODEL) for pod in pods if is_ready(pod)}
