"""The kinds, names and labels of the objects that the operator handles.

Invariant: whatever a service is called, every name and label value made from it is valid, and is its alone.
"""

import hashlib
import json
import re
from dataclasses import dataclass
from typing import Any

from tandem.config.service import API_VERSION, GROUP

Object = dict[str, Any]  # a Kubernetes object, or a part of one, as in JSON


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
    "Lease": Kind("coordination.k8s.io/v1", "leases"),
}
CHILD_KINDS = ("WorkerPool", "Deployment", "Service", "Ingress", "Pod")

SERVICE = f"{GROUP}/service"  # as a label, the service's stem; as an annotation, its whole name
COMPONENT = f"{GROUP}/component"  # "router" or "worker"
ROLE = f"{GROUP}/role"
REVISION = f"{GROUP}/revision"
MODEL = f"{GROUP}/model"  # a digest of `spec.model`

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
