"""The pod templates of workers and routers.

Invariant: a worker's role is only a label, which its command line reads. So pools with equal settings have
one revision, and a pod can pass between them.
"""

from dataclasses import dataclass

from tandem.config.engine import Role
from tandem.config.flags import to_flags
from tandem.config.service import PVC_SCHEME, PodTemplate, ServiceSpec
from tandem_operator.kubernetes.objects import COMPONENT, MODEL, REVISION, ROLE, SERVICE, Object, digest, stem
from tandem_operator.kubernetes.patch import merge

PORT = 8000
USER = 65532  # the images' user
GPU = "nvidia.com/gpu"
KERNEL_FOLDER = "/opt/tandem/kernels"  # filled when the worker image is built, and writable by USER
MODEL_FOLDER = "/mnt/model"
CACHE_FOLDER = "/mnt/model-cache"


@dataclass(frozen=True)
class Images:
    router: str
    worker: str


def selector(name: str, component: str) -> dict[str, str]:
    """The labels of all the routers, or all the workers, of the service `name`."""
    return {SERVICE: stem(name), COMPONENT: component}


def worker_template(name: str, spec: ServiceSpec, role: Role, image: str) -> Object:
    engine = spec.engine_of(role)
    engine = engine.model_copy(update={"kernel_cache": engine.kernel_cache or KERNEL_FOLDER})
    identity = ["--id=$(POD_NAME)", "--advertise=$(POD_IP)", "--role=$(POD_ROLE)"]
    own: Object = {
        "env": [
            _from_pod("POD_NAME", "metadata.name"),
            _from_pod("POD_IP", "status.podIP"),
            _from_pod("POD_ROLE", f"metadata.labels['{ROLE}']"),
        ],
        # A container's own /dev/shm holds 64 MiB, too little for torch's shared tensors.
        "volumeMounts": [{"name": "shm", "mountPath": "/dev/shm"}],
    }
    extra: Object = {
        "containers": [{"name": "worker"} | own],
        "volumes": [{"name": "shm", "emptyDir": {"medium": "Memory"}}],
    }
    if engine.device != "cpu":
        extra["containers"][0]["resources"] = {"limits": {GPU: "1"}}
        extra["tolerations"] = [{"key": GPU, "operator": "Exists", "effect": "NoSchedule"}]
    pod = merge(_pod(spec, "worker", image, [*identity, *map(_literal, to_flags(engine))]), extra)
    template = _template(name, spec, "worker", pod, spec.pools()[role].pod_template)
    template["metadata"]["labels"] |= {REVISION: digest(template), ROLE: role}
    return template


def router_template(name: str, spec: ServiceSpec, workers_host: str, image: str) -> Object:
    settings = spec.router.settings()
    # Clients name the model as the spec does, not by the folder where its claim is mounted.
    settings = settings.model_copy(update={"served_model_name": settings.served_model_name or spec.model})
    flags = [f"--discover={workers_host}:{PORT}", *map(_literal, to_flags(settings))]
    own = {
        "name": "router",
        # Requests keep arriving until every proxy has learned that the pod is going.
        "lifecycle": {"preStop": {"sleep": {"seconds": 5}}},
        "securityContext": {"readOnlyRootFilesystem": True},
    }
    pod = merge(_pod(spec, "router", image, flags), {"containers": [own]})
    return _template(name, spec, "router", pod, spec.router.pod_template)


def _template(name: str, spec: ServiceSpec, component: str, pod: Object, patch: PodTemplate) -> Object:
    return {
        "metadata": {
            "labels": patch.metadata.labels | selector(name, component) | {MODEL: digest(spec.model)},
            "annotations": patch.metadata.annotations | {SERVICE: name},
        },
        "spec": merge(pod, patch.spec),
    }


def _pod(spec: ServiceSpec, command: str, image: str, flags: list[str]) -> Object:
    """What the pods of `tandem worker` and `tandem router` share."""
    model, volumes, mounts = _storage(spec)
    env: list[Object] = [{"name": "HOME", "value": "/tmp"}, {"name": "HF_HOME", "value": CACHE_FOLDER}]
    if token := spec.hub_token_secret:
        env.append(
            {"name": "HF_TOKEN", "valueFrom": {"secretKeyRef": {"name": token.name, "key": token.key}}}
        )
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
        "startupProbe": _probe("/live", period=2, failures=300),
        "livenessProbe": _probe("/live", period=10, failures=6),
        "readinessProbe": _probe("/ready", period=2, failures=3),
        # Puts the end of the log, and so a SetupError's message, into the pod's status.
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
    }
    return {
        "containers": [container],
        "volumes": volumes,
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,
        "terminationGracePeriodSeconds": 120,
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


def _probe(path: str, period: int, failures: int) -> Object:
    return {
        "httpGet": {"path": path, "port": "http"},
        "periodSeconds": period,
        "timeoutSeconds": 5,
        "failureThreshold": failures,
    }
