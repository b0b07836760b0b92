"""The CustomResourceDefinitions of InferenceService and WorkerPool."""

from pydantic import BaseModel

from tandem.config.service import GROUP, VERSION, InferenceService, WorkerPool
from tandem_operator.generate.schema import structural_schema
from tandem_operator.kubernetes.objects import KINDS, Object

_READY = '.status.conditions[?(@.type=="Ready")]'
_AGE = {"name": "Age", "type": "date", "jsonPath": ".metadata.creationTimestamp"}


def crds() -> list[Object]:
    service_columns: list[Object] = [
        {"name": "Ready", "type": "string", "jsonPath": f"{_READY}.status"},
        {"name": "Reason", "type": "string", "jsonPath": f"{_READY}.reason"},
        {"name": "Workers", "type": "string", "jsonPath": ".status.workers"},
        {"name": "URL", "type": "string", "jsonPath": ".status.url"},
        {"name": "Model", "type": "string", "jsonPath": ".spec.model", "priority": 1},
    ]
    pool_columns = [
        {"name": "Role", "type": "string", "jsonPath": ".spec.role"},
        {"name": "Wanted", "type": "integer", "jsonPath": ".spec.replicas"},
        {"name": "Ready", "type": "integer", "jsonPath": ".status.readyReplicas"},
        {"name": "Up-to-date", "type": "integer", "jsonPath": ".status.updatedReplicas"},
    ]
    scale = {
        "specReplicasPath": ".spec.replicas",
        "statusReplicasPath": ".status.replicas",
        "labelSelectorPath": ".status.selector",
    }
    return [_crd(InferenceService, service_columns, {}), _crd(WorkerPool, pool_columns, {"scale": scale})]


def _crd(model: type[BaseModel], columns: list[Object], subresources: Object) -> Object:
    kind = model.__name__
    plural = KINDS[kind].plural
    schema = structural_schema(model)
    # The API server checks these three itself, and lets a CRD say next to nothing about them.
    schema["properties"] |= {
        "apiVersion": {"type": "string"},
        "kind": {"type": "string"},
        "metadata": {"type": "object"},
    }
    version = {
        "name": VERSION,
        "served": True,
        "storage": True,
        "subresources": {"status": {}} | subresources,
        "additionalPrinterColumns": [*columns, _AGE],
        "schema": {"openAPIV3Schema": schema},
    }
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{plural}.{GROUP}"},
        "spec": {
            "group": GROUP,
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": plural, "singular": kind.lower(), "categories": ["tandem"]},
            "versions": [version],
        },
    }
