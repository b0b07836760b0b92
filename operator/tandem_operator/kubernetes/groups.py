"""Shows the pods of each worker as one object, so that a worker on several nodes is handled as a unit.

Invariant: such a worker is ready only when all its pods are, and stopping or failed as soon as one is.
"""

from collections.abc import Iterable

from tandem_operator.kubernetes.objects import (
    LEADER,
    MODEL,
    NODES,
    WEIGHTS,
    Object,
    annotation,
    condition,
    is_deleting,
    label,
)

_NOT_READY = [{"type": "Ready", "status": "False"}]


def workers_of(pods: Iterable[Object]) -> list[Object]:
    """Each looks like its first pod, with the state of the whole. `pods_of` gives the pods themselves."""
    groups: dict[str, list[Object]] = {}
    for pod in sorted(pods, key=lambda pod: bool(label(pod, LEADER))):
        groups.setdefault(label(pod, LEADER) or pod["metadata"]["name"], []).append(pod)
    workers = [_joined(name, members) for name, members in sorted(groups.items())]

    # Routers pass over a worker that lacks a weight update, so it must not be taken to replace another.
    updated = {label(each, MODEL) for each in workers if annotation(each, WEIGHTS) == "updated"}
    for place, worker in enumerate(workers):
        mark = annotation(worker, WEIGHTS)
        lacks = mark == "outdated" or (not mark and label(worker, MODEL) in updated)
        if lacks and _has_started(worker):
            status = worker["status"] | {"conditions": _NOT_READY}
            workers[place] = worker | {"pods": pods_of(worker), "status": status, "outdated": True}
    return workers


def pods_of(worker: Object) -> list[Object]:
    return worker.get("pods", [worker])


def size_of(worker: Object) -> int:
    """How many pods a worker, or one made from this template, should have."""
    nodes = annotation(worker, NODES)
    return int(nodes) if nodes.isdecimal() and len(nodes) < 6 else 1


def is_outdated(worker: Object) -> bool:
    return "outdated" in worker and not is_deleting(worker)


def _has_started(pod: Object) -> bool:
    return condition(pod, "Ready").get("status") == "True"


def _joined(name: str, pods: list[Object]) -> Object:
    first = pods[0]
    if len(pods) == size_of(first) == 1:
        return first
    metadata = first["metadata"] | {"name": name}
    if stopping := next(filter(is_deleting, pods), None):
        metadata["deletionTimestamp"] = stopping["metadata"]["deletionTimestamp"]
    status = first.get("status", {}) | {"conditions": _NOT_READY}
    phases = {pod.get("status", {}).get("phase") for pod in pods}
    if len(pods) < size_of(first) or phases & {"Failed", "Succeeded"}:
        status["phase"] = "Failed"
    elif all(map(_has_started, pods)):
        readiness = (condition(pod, "Ready") for pod in pods)
        status["conditions"] = [max(readiness, key=lambda each: each.get("lastTransitionTime", ""))]
    spec = min((pod["spec"] for pod in pods), key=lambda spec: "nodeName" in spec)  # placed when all are
    return first | {"metadata": metadata, "spec": spec, "status": status, "pods": pods}
