"""The pod templates of workers and routers.

Invariant: a worker's role is only a label, which its command line reads. So pools with equal settings have
one revision, and a pod can pass between them.
"""

import math
import posixpath
from contextlib import suppress
from dataclasses import dataclass

from tandem.config.engine import EngineSettings, Role
from tandem.config.flags import to_flags
from tandem.config.keys import ADMIN_KEY, API_KEY
from tandem.config.service import GROUP, PVC_SCHEME, PodTemplate, SecretKey, ServiceSpec
from tandem.protocol.framing import WORKER_KEY
from tandem_operator.kubernetes.groups import size_of
from tandem_operator.kubernetes.objects import (
    COMPONENT,
    DP,
    MEETS_AT,
    MODEL,
    NODE,
    NODES,
    REVISION,
    ROLE,
    SERVICE,
    Object,
    annotation,
    digest,
    stem,
)
from tandem_operator.kubernetes.patch import merge

PORT = 8000
ROUTERS_PORT = 80  # of their Service
MEETING_PORT = 8001  # at which the pods of a worker find its first
USER = 65532  # the images' user
GPU = "nvidia.com/gpu"
HOST, ZONE = "kubernetes.io/hostname", "topology.kubernetes.io/zone"
KERNEL_FOLDER = "/opt/tandem/kernels"  # filled when the worker image is built, and writable by USER
MODEL_FOLDER = "/mnt/model"
CACHE_FOLDER = "/mnt/model-cache"
# A pod ends as soon as it has drained. With no peer to take them, that is when its longest stream has.
GRACE_SECONDS = 600
PROCESS_GIB = 6  # of host memory that a rank needs beside the host cache


@dataclass(frozen=True)
class Images:
    router: str
    worker: str


def selector(name: str, component: str) -> dict[str, str]:
    """The labels of all the routers, or all the workers, of the service `name`."""
    return {SERVICE: stem(name), COMPONENT: component}


def worker_key_secret(name: str) -> SecretKey:
    return SecretKey(name=f"{stem(name)}-worker-key")


def gpus_of(worker: Object) -> int:
    """What all its pods ask for, or would. A malformed patch counts as none: it will be refused."""
    try:
        limits = (each.get("resources", {}).get("limits", {}) for each in worker["spec"]["containers"])
        return size_of(worker) * sum(int(each.get(GPU, 0)) for each in limits)
    except (AttributeError, KeyError, TypeError, ValueError):
        return 0


def has_replicas(worker: Object) -> bool:
    """Whether it has data-parallel ranks, which listen on ports of their own."""
    return bool(annotation(worker, DP))


def worker_template(name: str, spec: ServiceSpec, role: Role, image: str) -> Object:
    """That of each of a worker's pods. They differ only in what their command line reads from annotations."""
    engine, (nodes, ranks) = spec.engine_of(role), spec.spread_of(role)
    engine = engine.model_copy(update={"kernel_cache": engine.kernel_cache or KERNEL_FOLDER})
    identity = ["--id=$(POD_NAME)", "--advertise=$(POD_IP)", "--role=$(POD_ROLE)"]
    identity.append(f"--revision={_service_revision(spec, image)}")
    own: Object = {
        "env": [
            _from_pod("POD_NAME", "metadata.name"),
            _from_pod("POD_IP", "status.podIP"),
            _from_pod("POD_ROLE", f"metadata.labels['{ROLE}']"),
        ],
        # A container's own /dev/shm holds 64 MiB, too little for NCCL and torch's shared tensors.
        "volumeMounts": [{"name": "shm", "mountPath": "/dev/shm"}],
    }
    if nodes > 1:
        identity += [f"--nodes={nodes}", "--node=$(POD_NODE)", f"--leader=$(POD_MEETS_AT):{MEETING_PORT}"]
        for variable, key in (("POD_NODE", NODE), ("POD_MEETS_AT", MEETS_AT)):
            own["env"].append(_from_pod(variable, f"metadata.annotations['{key}']"))
    extra: Object = {
        "containers": [{"name": "worker"} | own],
        "volumes": [{"name": "shm", "emptyDir": {"medium": "Memory"}}],
    }
    if engine.device != "cpu":
        extra["containers"][0]["resources"] = {"limits": {GPU: str(ranks)}}
        extra["tolerations"] = [{"key": GPU, "operator": "Exists", "effect": "NoSchedule"}]
    pod = merge(_pod(name, spec, "worker", image, [*identity, *map(_literal, to_flags(engine))]), extra)
    template = _template(name, spec, "worker", pod, spec.pools()[role].pod_template)
    # A malformed patch is passed on as it is, for the API server to refuse in its own words.
    with suppress(AttributeError, LookupError, TypeError):
        template["spec"] = merge(
            template["spec"], _room_for_caches(engine, ranks, template["spec"]["containers"][0])
        )
    if nodes > 1:
        template["metadata"]["annotations"][NODES] = str(nodes)
    if engine.dp > 1:
        template["metadata"]["annotations"][DP] = str(engine.dp)
    template["metadata"]["labels"] |= {REVISION: digest(template), ROLE: role}
    return template


def _room_for_caches(engine: EngineSettings, ranks: int, container: Object) -> Object:
    """The memory and folders that `engine` calls for, where the user's patch has not provided them."""
    volumes, mounts = [], []
    covered = [mount["mountPath"] for mount in container["volumeMounts"] if not mount.get("readOnly")]
    for name, folder in (("disk-cache", engine.disk_cache_dir), ("profiles", engine.profile_dir)):
        path = posixpath.normpath(posixpath.join("/", folder or ""))
        if folder and not any(f"{path}/".startswith(f"{each.rstrip('/')}/") for each in covered):
            # No sizeLimit: the worker keeps to its own, and a kubelet that counted otherwise would evict it.
            volumes.append({"name": f"tandem-{name}", "emptyDir": {}})
            mounts.append({"name": f"tandem-{name}", "mountPath": path})
            covered.append(path)
    replicas = min(engine.dp, math.ceil(ranks / engine.tp))  # on this pod, each with tiers of its own
    needs = {"memory": engine.host_cache_gb and replicas * engine.host_cache_gb + ranks * PROCESS_GIB}
    if any(volume["name"] == "tandem-disk-cache" for volume in volumes):
        needs["ephemeral-storage"] = replicas * engine.disk_cache_gb + 1
    given = {
        name for amounts in container["resources"].values() if isinstance(amounts, dict) for name in amounts
    }
    requests = {name: f"{math.ceil(gib)}Gi" for name, gib in needs.items() if gib and name not in given}
    own = {"name": "worker", "volumeMounts": mounts, "resources": {"requests": requests}}
    return {"containers": [own], "volumes": volumes}


def _service_revision(spec: ServiceSpec, image: str) -> str:
    """Stands for all that decides a worker's tokens. It spans the pools, as pages and streams do."""
    builds = set()
    for role, pool in spec.pools().items():
        patched = merge({"containers": [{"name": "worker", "image": image}]}, pool.pod_template.spec)
        containers = patched.get("containers")
        own = containers[0].get("image") if isinstance(containers, list) else None
        builds.add(digest([own, to_flags(spec.engine_of(role))]))
    return digest([spec.model, sorted(builds)])


def router_template(name: str, spec: ServiceSpec, workers_host: str, image: str) -> Object:
    settings = spec.router.settings()
    # Clients name the model as the spec does, not by the folder where its claim is mounted.
    settings = settings.model_copy(update={"served_model_name": settings.served_model_name or spec.model})
    settings = settings.model_copy(update={"worker_wait_seconds": spec.router.wait_in_cluster()})
    keys = {API_KEY: spec.api_key_secret, ADMIN_KEY: spec.admin_key_secret}
    routers_host = f"{stem(name)}.{workers_host.partition('.')[2]}"  # a Service of the same namespace
    flags = [f"--discover={workers_host}:{PORT}", f"--successor={routers_host}:{ROUTERS_PORT}"]
    flags += map(_literal, to_flags(settings))
    own = {
        "name": "router",
        "env": [_from_secret(variable, secret) for variable, secret in keys.items() if secret],
        # Requests keep arriving until every proxy has learned that the pod is going.
        "lifecycle": {"preStop": {"sleep": {"seconds": 5}}},
        "securityContext": {"readOnlyRootFilesystem": True},
    }
    pod = merge(_pod(name, spec, "router", image, flags), {"containers": [own]})
    return _template(name, spec, "router", pod, spec.router.pod_template)


def _template(name: str, spec: ServiceSpec, component: str, pod: Object, patch: PodTemplate) -> Object:
    return {
        "metadata": {
            "labels": _theirs(patch.metadata.labels)
            | selector(name, component)
            | {MODEL: digest(spec.model)},
            "annotations": _theirs(patch.metadata.annotations) | {SERVICE: name},
        },
        "spec": merge(pod, patch.spec),
    }


def _theirs(marks: dict[str, str]) -> dict[str, str]:
    """Ours tell which pods belong together, so a patch sets none of them."""
    return {key: value for key, value in marks.items() if not key.startswith(f"{GROUP}/")}


def _pod(name: str, spec: ServiceSpec, command: str, image: str, flags: list[str]) -> Object:
    """What the pods of `tandem worker` and `tandem router` share."""
    model, volumes, mounts = _storage(spec)
    env: list[Object] = [{"name": "HOME", "value": "/tmp"}, {"name": "HF_HOME", "value": CACHE_FOLDER}]
    env.append(_from_secret(WORKER_KEY, worker_key_secret(name)))
    if spec.hub_token_secret:
        env.append(_from_secret("HF_TOKEN", spec.hub_token_secret))
    spread = [
        {
            "maxSkew": 1,
            "topologyKey": topology,
            "whenUnsatisfiable": "ScheduleAnyway",
            "labelSelector": {"matchLabels": selector(name, command)},
        }
        # Pages move between workers, and would be slow and dear between zones.
        for topology in ([HOST, ZONE] if command == "router" else [HOST])
    ]
    container = {
        "name": command,
        "image": image,
        "command": ["tandem", command],
        "args": ["--host=0.0.0.0", f"--port={PORT}", *flags, "--", _literal(model)],
        "env": env,
        "ports": [{"name": "http", "containerPort": PORT}],
        "resources": {"requests": {"cpu": "100m"}},
        "volumeMounts": mounts,
        # A router may be fetching its tokenizer before it listens. Loading weights has no deadline.
        "startupProbe": _probe("/live", period=1, failures=600),
        "livenessProbe": _probe("/live", period=10, failures=6),
        "readinessProbe": _probe("/ready", period=1, failures=6),
        # Puts the end of the log, and so a SetupError's message, into the pod's status.
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
    }
    return {
        "containers": [container],
        "volumes": volumes,
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,
        "terminationGracePeriodSeconds": GRACE_SECONDS,
        "topologySpreadConstraints": spread,
        "securityContext": {
            "runAsNonRoot": True,
            "runAsUser": USER,
            "runAsGroup": USER,
            "fsGroup": USER,
            "fsGroupChangePolicy": "OnRootMismatch",
            "seccompProfile": {"type": "RuntimeDefault"},
        },
    }


def _storage(spec: ServiceSpec) -> tuple[str, list[Object], list[Object]]:
    """The model as a container must name it, with the volumes and mounts that it needs."""
    cache = spec.model_cache.claim_name if spec.model_cache else None
    cache_source: Object = {"persistentVolumeClaim": {"claimName": cache}} if cache else {"emptyDir": {}}
    volumes: list[Object] = [{"name": "tmp", "emptyDir": {}}, {"name": "model-cache"} | cache_source]
    mounts: list[Object] = [
        {"name": "tmp", "mountPath": "/tmp"},
        {"name": "model-cache", "mountPath": CACHE_FOLDER},
    ]
    if not spec.model.startswith(PVC_SCHEME):
        return spec.model, volumes, mounts
    claim, slash, path = spec.model.removeprefix(PVC_SCHEME).partition("/")
    volume = "model-cache"
    if claim != cache:  # a pod that lists one claim as two volumes may never start
        volume = "model"
        volumes.append({"name": volume, "persistentVolumeClaim": {"claimName": claim, "readOnly": True}})
    mounts.append({"name": volume, "mountPath": MODEL_FOLDER, "readOnly": True})
    return MODEL_FOLDER + slash + path, volumes, mounts


def _literal(text: str) -> str:
    """Kubernetes expands $(NAME) in a container's arguments, and turns $$ into $."""
    return text.replace("$", "$$")


def _from_pod(name: str, field: str) -> Object:
    return {"name": name, "valueFrom": {"fieldRef": {"fieldPath": field}}}


def _from_secret(name: str, secret: SecretKey) -> Object:
    return {"name": name, "valueFrom": {"secretKeyRef": {"name": secret.name, "key": secret.key}}}


def _probe(path: str, period: int, failures: int) -> Object:
    return {
        "httpGet": {"path": path, "port": "http"},
        "periodSeconds": period,
        "timeoutSeconds": 5,
        "failureThreshold": failures,
    }
