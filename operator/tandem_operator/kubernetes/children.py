"""A builder for each object that an InferenceService owns.

Invariant: every child has an owner reference, so Kubernetes itself deletes it with the service.
"""

from tandem.config.engine import Role
from tandem.config.service import Ingress, PoolSpec, ServiceSpec, WorkerPoolSpec
from tandem_operator.kubernetes import pods
from tandem_operator.kubernetes.objects import (
    KINDS,
    MODEL,
    ROLE,
    SERVICE,
    Object,
    digest,
    owner_reference,
    stem,
)

# What an Ingress lets through. Listing them keeps /admin, /metrics and any later route inside the cluster.
PUBLIC_PATHS = {"/v1": "Prefix", "/health": "Exact"}


def child_name(service: Object, suffix: str = "") -> str:
    return stem(service["metadata"]["name"]) + (f"-{suffix}" if suffix else "")


def url(service: Object, spec: ServiceSpec) -> str:
    if spec.ingress:
        return f"{'https' if spec.ingress.tls_secret_name else 'http'}://{spec.ingress.host}"
    return f"http://{_host(service)}"


def router_deployment(service: Object, spec: ServiceSpec, image: str) -> Object:
    name = service["metadata"]["name"]
    workers_host = _host(service, f"workers-{digest(spec.model)}")
    body = {
        "replicas": spec.router.replicas,
        "selector": {"matchLabels": pods.selector(name, "router")},
        "strategy": {"type": "RollingUpdate", "rollingUpdate": {"maxUnavailable": 0}},
        "revisionHistoryLimit": 1,
        "template": pods.router_template(name, spec, workers_host, image),
    }
    return _child(service, "Deployment", "router", body)


def router_service(service: Object) -> Object:
    body = {
        "selector": pods.selector(service["metadata"]["name"], "router"),
        "ports": [{"name": "http", "port": 80, "targetPort": "http"}],
    }
    return _child(service, "Service", "", body)


def workers_service(service: Object, model_digest: str) -> Object:
    """Where routers find workers, ready or not. Each model has its own: a router holds one tokenizer."""
    body = {
        "clusterIP": "None",
        "publishNotReadyAddresses": True,
        "selector": pods.selector(service["metadata"]["name"], "worker") | {MODEL: model_digest},
        "ports": [{"name": "http", "port": pods.PORT, "targetPort": "http"}],
    }
    return _child(service, "Service", f"workers-{model_digest}", body)


def ingress(service: Object, spec: Ingress) -> Object:
    backend = {"service": {"name": child_name(service), "port": {"name": "http"}}}
    paths = [{"path": path, "pathType": match, "backend": backend} for path, match in PUBLIC_PATHS.items()]
    body: Object = {"rules": [{"host": spec.host, "http": {"paths": paths}}]}
    if spec.class_name:
        body["ingressClassName"] = spec.class_name
    if spec.tls_secret_name:
        body["tls"] = [{"hosts": [spec.host], "secretName": spec.tls_secret_name}]
    return _child(service, "Ingress", "", body)


def worker_pool(service: Object, role: Role, pool: PoolSpec, replicas: int) -> Object:
    body = WorkerPoolSpec(
        role=role, replicas=replicas, min_replicas=pool.min_replicas, max_replicas=pool.max_replicas
    )
    return _child(service, "WorkerPool", role, body.model_dump(by_alias=True, exclude_none=True))


def pool_selector(service: Object, role: Role) -> str:
    labels = pods.selector(service["metadata"]["name"], "worker") | {ROLE: role}
    return ",".join(f"{key}={value}" for key, value in labels.items())


def worker_pod(service: Object, pool: Object, worker_id: str, template: Object) -> Object:
    pod = _child(service, "Pod", worker_id, template["spec"])
    pod["metadata"] |= template["metadata"] | {"ownerReferences": [owner_reference(pool)]}
    return pod


def _host(service: Object, suffix: str = "") -> str:
    return f"{child_name(service, suffix)}.{service['metadata']['namespace']}.svc"


def _child(service: Object, kind: str, suffix: str, spec: Object) -> Object:
    metadata = {
        "name": child_name(service, suffix),
        "namespace": service["metadata"]["namespace"],
        "labels": {SERVICE: child_name(service)},
        "annotations": {SERVICE: service["metadata"]["name"]},
        "ownerReferences": [owner_reference(service)],
    }
    return {"apiVersion": KINDS[kind].api_version, "kind": kind, "metadata": metadata, "spec": spec}
