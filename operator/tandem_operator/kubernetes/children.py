"""A builder for each object that an InferenceService owns.

Invariant: every child has an owner reference, so Kubernetes itself deletes it with the service.
"""

from datetime import datetime

from tandem.config.engine import Role
from tandem.config.service import Gateway, Ingress, PoolSpec, ServiceSpec, WorkerPoolSpec
from tandem_operator.kubernetes import pods
from tandem_operator.kubernetes.groups import size_of
from tandem_operator.kubernetes.objects import (
    KINDS,
    LEADER,
    MEETS_AT,
    MODEL,
    NODE,
    REPLICAS,
    ROLE,
    SERVICE,
    Event,
    Object,
    digest,
    label,
    owner_reference,
    stem,
    timestamp,
)

# What an Ingress or a route lets through. A list keeps /admin, /metrics and later routes in the cluster.
PUBLIC_PATHS = {"/v1": "Prefix"} | dict.fromkeys(
    (
        "/health",
        "/generate",
        "/open_session",
        "/close_session",
        "/tokenize",
        "/detokenize",
        "/classify",
        "/rerank",
    ),
    "Exact",
)
OPERATOR_LABELS = {"app.kubernetes.io/name": "tandem-operator"}  # as the chart gives them to its pods


def child_name(service: Object, suffix: str = "") -> str:
    return stem(service["metadata"]["name"]) + (f"-{suffix}" if suffix else "")


def url(service: Object, spec: ServiceSpec) -> str:
    if spec.ingress:
        return f"{'https' if spec.ingress.tls_secret_name else 'http'}://{spec.ingress.host}"
    # Only the Gateway knows whether its listener has TLS, so the host is given with no scheme.
    return spec.gateway.host if spec.gateway else f"http://{_host(service)}"


def router_deployment(service: Object, spec: ServiceSpec, image: str, replicas: int) -> Object:
    name = service["metadata"]["name"]
    workers_host = _host(service, f"workers-{digest(spec.model)}")
    body = {
        "replicas": replicas,
        "selector": {"matchLabels": pods.selector(name, "router")},
        "strategy": {"type": "RollingUpdate", "rollingUpdate": {"maxUnavailable": 0}},
        "revisionHistoryLimit": 1,
        "template": pods.router_template(name, spec, workers_host, image),
    }
    return _child(service, "Deployment", "router", body)


def router_service(service: Object) -> Object:
    body = {
        "selector": pods.selector(service["metadata"]["name"], "router"),
        "ports": [{"name": "http", "port": pods.ROUTERS_PORT, "targetPort": "http"}],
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


def http_route(service: Object, spec: Gateway) -> Object:
    matches = [
        {"path": {"type": "PathPrefix" if match == "Prefix" else match, "value": path}}
        for path, match in PUBLIC_PATHS.items()
    ]
    backends = [{"name": child_name(service), "port": pods.ROUTERS_PORT}]
    body = {
        "parentRefs": [spec.model_dump(by_alias=True, exclude_none=True, exclude={"host"})],
        "hostnames": [spec.host],
        # Older Gateway APIs allow 8 matches a rule. Envoy's default timeout would cut a stream after 15 s.
        "rules": [
            {"matches": matches[at : at + 8], "backendRefs": backends, "timeouts": {"request": "0s"}}
            for at in range(0, len(matches), 8)
        ],
    }
    return _child(service, "HTTPRoute", "", body)


def network_policy(service: Object, operator_namespace: str | None) -> Object:
    """The ports of Mooncake and NCCL are picked at run time and ask for no key, so only workers reach them.

    Those of data-parallel ranks are picked so too. With `operator_namespace`, their callers are let in.
    """
    name = service["metadata"]["name"]
    workers = {"matchLabels": pods.selector(name, "worker")}
    trusted: list[Object] = [{"podSelector": workers}]
    if operator_namespace:
        namespace = {"matchLabels": {"kubernetes.io/metadata.name": operator_namespace}}
        trusted.append({"podSelector": {"matchLabels": pods.selector(name, "router")}})
        trusted.append({"namespaceSelector": namespace, "podSelector": {"matchLabels": OPERATOR_LABELS}})
    body = {
        "podSelector": workers,
        "policyTypes": ["Ingress"],
        # Our own port has its key, and Prometheus and the operator may call from anywhere.
        "ingress": [{"from": trusted}, {"ports": [{"port": pods.PORT, "protocol": "TCP"}]}],
    }
    return _child(service, "NetworkPolicy", "workers", body)


def disruption_budget(service: Object, component: str, of_pods: int | None = None) -> Object:
    """One for all the pools, since any worker can take over from any other.

    Kubernetes takes a pool's replicas for its number of pods. Where that is wrong, `of_pods` tells it.
    """
    body = {
        "selector": {"matchLabels": pods.selector(service["metadata"]["name"], component)},
        **({"maxUnavailable": 1} if of_pods is None else {"minAvailable": max(of_pods - 1, 0)}),
        "unhealthyPodEvictionPolicy": "AlwaysAllow",  # a crashing pod must not hold up a node's drain
    }
    return _child(service, "PodDisruptionBudget", f"{component}s", body)


def worker_key(service: Object, key: str) -> Object:
    secret = _child(service, "Secret", "", {})
    del secret["spec"]
    reference = pods.worker_key_secret(service["metadata"]["name"])
    secret["metadata"]["name"] = reference.name
    return secret | {"immutable": True, "stringData": {reference.key: key}}


def event(service: Object, told: Event, now: datetime) -> Object:
    identity = {key: service["metadata"][key] for key in ("name", "namespace", "uid")}
    return {
        "apiVersion": KINDS["Event"].api_version,
        "kind": "Event",
        "metadata": {"generateName": f"{child_name(service)}-", "namespace": identity["namespace"]},
        "involvedObject": {"apiVersion": service["apiVersion"], "kind": service["kind"]} | identity,
        "type": "Warning" if told.warning else "Normal",
        "reason": told.reason,
        "message": told.message[:1024],
        "source": {"component": "tandem-operator"},
        "firstTimestamp": timestamp(now),
        "lastTimestamp": timestamp(now),
        "count": 1,
    }


def autoscaled(child: Object) -> Object:
    """A pool or a Deployment, marked with the size that the autoscaler gives it."""
    child["metadata"]["annotations"][REPLICAS] = str(child["spec"]["replicas"])
    return child


def worker_pool(service: Object, role: Role, pool: PoolSpec, replicas: int) -> Object:
    body = WorkerPoolSpec(
        role=role, replicas=replicas, min_replicas=pool.min_replicas, max_replicas=pool.max_replicas
    )
    return _child(service, "WorkerPool", role, body.model_dump(by_alias=True, exclude_none=True))


def pool_selector(service: Object, role: Role) -> str:
    labels = pods.selector(service["metadata"]["name"], "worker") | {ROLE: role}
    return ",".join([*(f"{key}={value}" for key, value in labels.items()), f"!{LEADER}"])  # one pod a worker


def worker_pods(service: Object, pool: Object, worker_id: str, template: Object) -> list[Object]:
    """One for each of the worker's nodes. The first has the worker's name, and the others meet it there."""
    first, nodes, made = child_name(service, worker_id), size_of(template), []
    listing = f"workers-{label(template, MODEL)}"
    for node in range(nodes):
        pod = _child(service, "Pod", f"{worker_id}-{node}" if node else worker_id, template["spec"])
        metadata = pod["metadata"]
        metadata |= template["metadata"] | {"ownerReferences": [owner_reference(pool)]}
        if nodes > 1:
            pod["spec"] = pod["spec"] | {
                "hostname": metadata["name"],
                "subdomain": child_name(service, listing),
            }
            meets_at = f"{first}.{_host(service, listing)}" if node else first
            metadata["annotations"] = metadata["annotations"] | {NODE: str(node), MEETS_AT: meets_at}
        if node:
            metadata["labels"] = metadata["labels"] | {LEADER: first}
        made.append(pod)
    return made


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
