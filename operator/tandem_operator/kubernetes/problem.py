"""Why a service's pods do not run, as the one message most worth a user's attention.

A message holds nothing that ticks, such as a count of restarts, so a lasting problem is written once.
"""

from datetime import timedelta
from typing import NamedTuple

from tandem.config.errors import SETUP_EXIT_CODE, SETUP_PREFIX
from tandem_operator.kubernetes.groups import is_outdated, pods_of, size_of
from tandem_operator.kubernetes.objects import ROLE, Object, condition, is_deleting, label
from tandem_operator.kubernetes.observed import Observed, is_ready, ready_since

CATCH_UP = timedelta(minutes=1)  # for routers to have a new worker read the last weight update

# Most telling first: a wrong model matters more than the node that its worker is waiting for.
_REASONS = (
    "SetupFailed",
    "ImagePullFailed",
    "OutOfMemory",
    "CannotStart",
    "Unschedulable",
    "Crashed",
    "Outdated",
)
_PULL_FAILURES = {"ErrImagePull", "ImagePullBackOff", "ErrImageNeverPull", "InvalidImageName"}
_START_FAILURES = {"CreateContainerConfigError", "CreateContainerError", "RunContainerError"}


class Problem(NamedTuple):
    reason: str
    message: str


def find_problem(observed: Observed) -> Problem | None:
    pods = [pod for pod in observed.workers() + observed.routers() if not (is_ready(pod) or is_deleting(pod))]
    problems = [problem for pod in pods if (problem := pod_problem(pod))]
    refusal = condition(observed.deployment() or {}, "ReplicaFailure")
    if refusal.get("status") == "True":
        problems.append(Problem("CannotStart", f"router: {refusal.get('message', '')}"))
    lasting = (pod for pod in pods if observed.now - ready_since(pods_of(pod)[0]) > CATCH_UP)
    if outdated := [pod["metadata"]["name"] for pod in lasting if is_outdated(pod)]:
        advice = "send a whole one to /admin/weights, or save the weights and change `model`"
        problems.append(
            Problem("Outdated", f"{', '.join(outdated)} has not got the last weight update: {advice}")
        )
    return _most_telling(problems)


def pod_problem(worker: Object) -> Problem | None:
    """Of a router, or of all the pods of a worker."""
    pods = pods_of(worker)
    problems = [problem for pod in pods if (problem := _own_problem(pod))]
    if len(pods) < size_of(worker):
        message = f"{label(worker, ROLE)} worker has {len(pods)} of its {size_of(worker)} pods"
        problems.append(Problem("CannotStart", message))
    return _most_telling(problems)


def _most_telling(problems: list[Problem]) -> Problem | None:
    return min(problems, key=lambda problem: _REASONS.index(problem.reason), default=None)


def _own_problem(pod: Object) -> Problem | None:
    role, status = label(pod, ROLE), pod.get("status", {})
    who = f"{role} worker" if role else "router"
    scheduled = condition(pod, "PodScheduled")
    if scheduled.get("reason") == "Unschedulable":
        cause = scheduled.get("message", "").partition(" preemption:")[0]
        return Problem("Unschedulable", f"{who} fits no node: {cause}")
    if status.get("phase") == "Failed" and "message" in status:
        return Problem("CannotStart", f"{who} was refused or evicted by its node: {status['message']}")
    for container in status.get("initContainerStatuses", []) + status.get("containerStatuses", []):
        if not container.get("ready") and (problem := _container_problem(container, who, role or "router")):
            return problem
    return None


def _container_problem(container: Object, who: str, spec_field: str) -> Problem | None:
    waiting = container.get("state", {}).get("waiting", {})
    if waiting.get("reason") in _PULL_FAILURES:
        cause = waiting.get("message", "").rpartition("ErrImagePull: ")[2]
        return Problem("ImagePullFailed", f"{who} cannot pull the image {container['image']}: {cause}")
    if waiting.get("reason") in _START_FAILURES:
        return Problem("CannotStart", f"{who} cannot start: {waiting.get('message', '')}")

    # The last end still explains a container that has started again, until it is ready.
    end = container.get("state", {}).get("terminated") or container.get("lastState", {}).get("terminated")
    if not end or (end["exitCode"] == 0 and end.get("reason") != "OOMKilled"):
        return None
    log = end.get("message", "").strip()
    if end.get("reason") == "OOMKilled":
        advice = f"raise its memory in spec.{spec_field}.podTemplate"
        return Problem("OutOfMemory", f"{who} was killed for lack of host memory: {advice}")
    if end["exitCode"] == SETUP_EXIT_CODE and SETUP_PREFIX in log:
        return Problem("SetupFailed", f"{who}: {log.rpartition(SETUP_PREFIX)[2]}")
    last_line = f": {log.splitlines()[-1]}" if log else ""
    return Problem("Crashed", f"{who} ended with exit code {end['exitCode']}{last_line}")
