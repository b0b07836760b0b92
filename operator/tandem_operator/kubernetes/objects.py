"""The kinds, names and labels of the objects that the operator handles.

Invariant: whatever a service is called, every name and label value made from it is valid, and is its alone.
"""

import hashlib
import json
import re
from dataclasses import dataclass
from datetime import datetime
from typing import Any, NamedTuple

from tandem.config.service import API_VERSION, GROUP

Object = dict[str, Any]  # a Kubernetes object, or a part of one, as in JSON


Key = tuple[str, str]  # a service's namespace and name


class Event(NamedTuple):
    """Something to tell the service's owner."""

    reason: str
    message: str
    warning: bool = False


@dataclass(frozen=True)
class Kind:
    api_version: str
    plural: str


KINDS = {
    "InferenceService": Kind(API_VERSION, "inferenceservices"),
    "WorkerPool": Kind(API_VERSION, "workerpools"),
    "Deployment": Kind("apps/v1", "deployments"),
    "Service": Kind("v1", "services"),
    "Ingress": Kind("networking.k8s.io/v1", "ingresses"),
    "Pod": Kind("v1", "pods"),
    "NetworkPolicy": Kind("networking.k8s.io/v1", "networkpolicies"),
    "PodDisruptionBudget": Kind("policy/v1", "poddisruptionbudgets"),
    "HTTPRoute": Kind("gateway.networking.k8s.io/v1", "httproutes"),
    "Secret": Kind("v1", "secrets"),
    "Event": Kind("v1", "events"),
    "Lease": Kind("coordination.k8s.io/v1", "leases"),
}
CHILD_KINDS = (
    "WorkerPool",
    "Deployment",
    "Service",
    "Ingress",
    "NetworkPolicy",
    "PodDisruptionBudget",
    "Pod",
)
OPTIONAL_KIND = "HTTPRoute"  # its CRD may come and go, so it is listed from time to time, and not watched

SERVICE = f"{GROUP}/service"  # as a label, the service's stem; as an annotation, its whole name
COMPONENT = f"{GROUP}/component"  # "router" or "worker"
ROLE = f"{GROUP}/role"
REVISION = f"{GROUP}/revision"
MODEL = f"{GROUP}/model"  # a digest of `spec.model`
REPLICAS = f"{GROUP}/replicas"  # the size that the autoscaler last gave a pool, which tells a manual edit
LEADER = f"{GROUP}/leader"  # a label on the other pods of a worker that has several: the name of its first
NODES = f"{GROUP}/nodes"  # annotations of such pods: how many there are,
NODE = f"{GROUP}/node"  # which one this is,
MEETS_AT = f"{GROUP}/meets-at"  # and the first one's host name
DP = f"{GROUP}/dp"  # an annotation of a worker with several data-parallel ranks: how many
WEIGHTS = f"{GROUP}/weights"  # an annotation of a worker: "updated" through /admin, or "outdated"

_LONGEST_STEM = 40  # leaves room for every suffix within the 63 characters of a DNS label


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:10]


def stem(name: str) -> str:
    """What the names of a service's children start with: its own name, if a Service may be called that."""
    if len(name) <= _LONGEST_STEM and re.fullmatch(r"[a-z][-a-z0-9]*", name):
        return name
    readable = ("" if name[0].isalpha() else "s") + name.replace(".", "-")
    return f"{readable[: _LONGEST_STEM - 11].rstrip('-')}-{digest(name)}"


def label(obj: Object, key: str) -> str:
    return obj["metadata"].get("labels", {}).get(key, "")


def annotation(obj: Object, key: str) -> str:
    return obj["metadata"].get("annotations", {}).get(key, "")


def slim(obj: Object) -> Object:
    """Without the record of who set which field, which is half of an object's bytes."""
    return obj | {
        "metadata": {key: value for key, value in obj["metadata"].items() if key != "managedFields"}
    }


def key_of(obj: Object) -> Key:
    return obj["metadata"]["namespace"], obj["metadata"]["name"]


def created(obj: Object) -> datetime:
    return datetime.fromisoformat(obj["metadata"]["creationTimestamp"])


def timestamp(time: datetime) -> str:
    return f"{time:%Y-%m-%dT%H:%M:%SZ}"


def owners(obj: Object) -> list[str]:
    return [owner["uid"] for owner in obj["metadata"].get("ownerReferences", []) if owner.get("controller")]


def is_deleting(obj: Object) -> bool:
    return "deletionTimestamp" in obj["metadata"]


def condition(obj: Object, type_: str) -> Object:
    """The object's condition of that type, or an empty one."""
    return next((c for c in obj.get("status", {}).get("conditions", []) if c["type"] == type_), {})


def owner_reference(owner: Object) -> Object:
    return {
        "apiVersion": owner["apiVersion"],
        "kind": owner["kind"],
        "name": owner["metadata"]["name"],
        "uid": owner["metadata"]["uid"],
        "controller": True,
        "blockOwnerDeletion": True,
    }
