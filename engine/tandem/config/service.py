"""The InferenceService that users write, and the WorkerPool that the operator makes from it.

The API server checks a spec with the CRD generated from these models, and `tandem serve -f` with the models
themselves. The two must agree, so each check that spans fields has its CEL rule beside it.
"""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, ConfigDict, Field, model_validator

from tandem.config.base import Settings
from tandem.config.engine import EngineSettings, Role, check_same_pages, check_speculation
from tandem.config.errors import SetupError
from tandem.config.router import RouterSettings
from tandem.config.sharding import Sharding

GROUP = "serving.tandem.dev"
VERSION = "v1alpha1"
API_VERSION = f"{GROUP}/{VERSION}"
ROLES: tuple[Role, ...] = ("prefill", "decode", "mixed")
PVC_SCHEME = "pvc://"
# In a cluster, a request that wakes a service, or meets a swap of its only worker, outwaits a pod's start.
WORKER_WAIT_SECONDS = 900
MOST_NODES = 256  # of one worker

_DNS_NAME = r"[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*"
_CLAIM_PATH = rf"^pvc://{_DNS_NAME}(/.*)?$"
_MODEL_FORMS = "must be a hub id, pvc://claim/path or a folder"
_DURATION = r"^([0-9]*[1-9][0-9]*([.][0-9]+)?|0+[.][0-9]*[1-9][0-9]*)(ms|s)$"
_DURATION_FORM = "must be a time above zero with its unit, such as 500ms or 1.5s"


def _rule(cel: str, message: str, field: str | None = None) -> dict[str, Any]:
    """What a schema needs for the API server to refuse an object that fails `cel`."""
    rule = {"rule": cel, "message": message} | ({"fieldPath": f".{field}"} if field else {})
    return {"x-kubernetes-validations": [rule]}


def _at_least(field: str, other: str) -> dict[str, Any]:
    cel = f"!has(self.{field}) || !has(self.{other}) || self.{field} >= self.{other}"
    return _rule(cel, f"{field} must be at least {other}", field)


def _check_model(model: str) -> str:
    if not model.strip() or ("://" in model and not re.fullmatch(_CLAIM_PATH, model)):
        raise ValueError(_MODEL_FORMS)
    return model


def _check_engine(engine: EngineSettings) -> EngineSettings:
    if engine.kv_tokens and engine.max_model_len and engine.kv_tokens < engine.max_model_len:
        raise ValueError("kvTokens must be at least maxModelLen")
    return engine


def _check_duration(text: str) -> str:
    if not re.fullmatch(_DURATION, text):
        raise ValueError(_DURATION_FORM)
    return text


Name = Annotated[str, Field(max_length=253, pattern=f"^{_DNS_NAME}$")]
Model = Annotated[
    str,
    Field(
        max_length=1024,
        json_schema_extra=_rule(
            f"self.trim() != '' && (!self.contains('://') || self.matches(r'{_CLAIM_PATH}'))", _MODEL_FORMS
        ),
    ),
    AfterValidator(_check_model),
]
Duration = Annotated[
    str,
    Field(max_length=16, json_schema_extra=_rule(f"self.matches('{_DURATION}')", _DURATION_FORM)),
    AfterValidator(_check_duration),
]
Engine = Annotated[
    EngineSettings,
    Field(json_schema_extra=_at_least("kvTokens", "maxModelLen")),
    AfterValidator(_check_engine),
]


class PodMetadata(Settings):
    labels: dict[str, str] = Field({}, description="Labels to add. Tandem's own cannot be changed.")
    annotations: dict[str, str] = Field({}, description="Annotations to add.")


class PodTemplate(Settings):
    """A patch of the pods that the operator builds."""

    metadata: PodMetadata = Field(PodMetadata(), description="Added to each pod's metadata.")
    spec: dict[str, Any] = Field({}, description="Part of a Kubernetes PodSpec, merged into Tandem's.")


class PoolSpec(Settings):
    """The workers of one role."""

    model_config = ConfigDict(json_schema_extra=_at_least("maxReplicas", "minReplicas"))

    min_replicas: int = Field(1, ge=0, le=1024, description="Fewest workers. With 0, an idle pool has none.")
    max_replicas: int | None = Field(
        None,
        ge=1,
        le=1024,
        description="Most workers. Default: what `gpuBudget` allows, and without one `minReplicas`, or 1 if "
        "that is 0. Under external scaling, no limit.",
    )
    engine: Engine = Field(EngineSettings(), description="Settings laid over `spec.engine` for this pool.")
    gpus_per_node: int = Field(
        8,
        ge=1,
        le=1024,
        description="GPUs of a node. A worker takes `tp` x `pp` x `dp` GPUs, and with more than this it is a "
        "group of equal pods.",
    )
    pod_template: PodTemplate = Field(
        PodTemplate(), description="A patch of the pool's pod template. The container is named `worker`."
    )

    @model_validator(mode="after")
    def _check_bounds(self) -> Self:
        if self.max_replicas is not None and self.max_replicas < self.min_replicas:
            raise ValueError("maxReplicas must be at least minReplicas")
        return self


class RouterSpec(RouterSettings):
    """The routers: their settings, and how they run as pods."""

    model_config = ConfigDict(json_schema_extra=_at_least("maxReplicas", "replicas"))

    replicas: int | None = Field(
        None,
        ge=1,
        le=1024,
        description="Fewest router pods. Default: 2, so that one can be evicted, unless `maxReplicas` is 1.",
    )
    max_replicas: int | None = Field(
        None, ge=1, le=1024, description="Most router pods that the autoscaler may run. Default: `replicas`."
    )
    pod_template: PodTemplate = Field(
        PodTemplate(), description="A patch of the routers' pod template. The container is named `router`."
    )

    @model_validator(mode="after")
    def _check_bounds(self) -> Self:
        if self.max_replicas is not None and self.max_replicas < self.fewest():
            raise ValueError("maxReplicas must be at least replicas")
        return self

    def wait_in_cluster(self) -> int:
        given = "worker_wait_seconds" in self.model_fields_set
        return self.worker_wait_seconds if given else WORKER_WAIT_SECONDS

    def fewest(self) -> int:
        return self.replicas or min(2, self.max_replicas or 2)

    def settings(self) -> RouterSettings:
        """The part that `tandem router` takes as flags."""
        given = self.model_dump(include=set(RouterSettings.model_fields), exclude_unset=True)
        return RouterSettings.model_validate(given)


class Slo(Settings):
    """The latency that the service should keep."""

    ttft: Duration | None = Field(None, description="Time to the first token, such as `500ms`.")
    tpot: Duration | None = Field(None, description="Time for each later token, such as `30ms`.")


class Ingress(Settings):
    """How clients outside the cluster reach the routers."""

    host: Name = Field(description="The host name that clients call.")
    class_name: Name | None = Field(None, description="The IngressClass. Default: the cluster's.")
    tls_secret_name: Name | None = Field(
        None, description="A TLS Secret with the host's certificate. Default: plain HTTP."
    )


class Gateway(Settings):
    """A Gateway of the Gateway API, through which clients reach the routers."""

    host: Name = Field(description="The host name that clients call.")
    name: Name = Field(description="The Gateway's name.")
    namespace: Name | None = Field(None, description="The Gateway's namespace. Default: the service's.")
    section_name: Name | None = Field(None, description="One listener of the Gateway. Default: all that fit.")


class SecretKey(Settings):
    """One value of a Secret in the service's namespace."""

    name: Name = Field(description="The Secret's name.")
    key: str = Field("token", max_length=253, pattern=r"^[-._a-zA-Z0-9]+$", description="The value's key.")


class ModelCache(Settings):
    """Where pods keep what they fetch from the hub."""

    claim_name: Name = Field(description="A PersistentVolumeClaim that all the service's pods can write to.")


class AdapterSpec(Settings):
    """A LoRA adapter of the model."""

    name: str = Field(max_length=200, pattern=r"^[!-~]+$", description="What requests give as `model`.")
    path: str = Field(
        max_length=1024, pattern=r"^/[ -~]*$", description="A folder from PEFT, as every worker sees it."
    )


class ServiceSpec(Settings):
    """One model behind one OpenAI endpoint."""

    model: Model = Field(description="A hub id, `pvc://claim/path`, or a folder that the pods can see.")
    engine: Engine = Field(EngineSettings(), description="Settings of every worker.")
    adapters: list[AdapterSpec] = Field(
        [],
        max_length=1024,
        description="LoRA adapters, which need `engine.loraSlots`. Changing them restarts nothing.",
        json_schema_extra={"x-kubernetes-list-type": "map", "x-kubernetes-list-map-keys": ["name"]},
    )
    router: RouterSpec = Field(RouterSpec(), description="The routers, which speak the OpenAI API.")
    prefill: PoolSpec | None = Field(None, description="Workers that compute prompts.")
    decode: PoolSpec | None = Field(None, description="Workers that fetch a prompt's pages and generate.")
    mixed: PoolSpec | None = Field(
        None, description="Workers that do both. With no pool given, the service has one of these."
    )
    slo: Slo | None = Field(
        None, description="The latency that the autoscaler holds. Default: it keeps queues short."
    )
    scaling: Literal["auto", "external"] = Field(
        "auto", description="Who sets the pools' sizes: Tandem, or HPA, KEDA and `kubectl scale`."
    )
    gpu_budget: int | None = Field(
        None, ge=1, le=1_000_000, description="Most GPUs that the service holds at once. Default: no limit."
    )
    ingress: Ingress | None = Field(None, description="An Ingress for the public routes. Default: none.")
    gateway: Gateway | None = Field(None, description="An HTTPRoute for the public routes. Default: none.")
    api_key_secret: SecretKey | None = Field(
        None, description="The keys that clients must send, split by commas. Default: none is asked for."
    )
    admin_key_secret: SecretKey | None = Field(
        None, description="The key for `/admin`. Default: `/admin` answers on a router's loopback only."
    )
    hub_token_secret: SecretKey | None = Field(
        None, description="The Hugging Face token, for gated and private models."
    )
    model_cache: ModelCache | None = Field(
        None, description="A volume that keeps models from the hub. Default: each pod fetches its own copy."
    )

    # The API server checks each `engine` alone. What a pool and the service give together is checked here.
    @model_validator(mode="after")
    def _check_merged_engines(self) -> Self:
        for role in self.pools():
            try:
                check_speculation(_check_engine(self.engine_of(role)))
                if (nodes := self.spread_of(role)[0]) > MOST_NODES:
                    raise ValueError(f"tp, pp and dp need {nodes} nodes, and a worker may have {MOST_NODES}")
            except (ValueError, SetupError) as error:
                raise ValueError(f"with {role}.engine laid over engine, {error}") from None
        return self

    @model_validator(mode="after")
    def _check_pages(self) -> Self:
        if self.prefill and self.decode:
            check_same_pages(self.engine_of("prefill"), self.engine_of("decode"))
        return self

    @model_validator(mode="after")
    def _check_adapters(self) -> Self:
        names = [self.router.served_model_name or self.model, *(adapter.name for adapter in self.adapters)]
        if len(set(names)) < len(names):
            raise ValueError(f"two adapters, or one and the model, are named {max(names, key=names.count)}")
        if self.adapters and not all(self.engine_of(role).lora_slots for role in self.pools()):
            raise ValueError("adapters need engine.loraSlots: how many a worker's device holds at once")
        return self

    @model_validator(mode="after")
    def _check_budget(self) -> Self:
        if self.gpu_budget is not None:
            gpus = {role: Sharding.of(self.engine_of(role)).ranks for role in self.pools()}
            least = sum(pool.min_replicas * gpus[role] for role, pool in self.pools().items())
            if self.gpu_budget < least:
                raise ValueError(f"gpuBudget must be at least {least}, the GPUs of the pools' minReplicas")
            if self.gpu_budget < max(gpus.values()):
                raise ValueError(f"gpuBudget must be at least {max(gpus.values())}, the GPUs of one worker")
        return self

    def pools(self) -> dict[Role, PoolSpec]:
        """The service's pools by role. There is always at least one."""
        given = {role: pool for role in ROLES if (pool := getattr(self, role)) is not None}
        return given or {"mixed": PoolSpec()}

    def engine_of(self, role: Role) -> EngineSettings:
        """`engine`, with what the pool of `role` sets laid over it."""
        common = self.engine.model_dump(exclude_unset=True)
        given = {
            key: common | pool.engine.model_dump(exclude_unset=True) for key, pool in self.pools().items()
        }
        if len({settings.get("pp", 1) > 1 for settings in given.values()}) > 1:
            given[role]["window_cache"] = False  # a pipeline has none, and both pools need the same pages
        return EngineSettings.model_validate(given[role])

    def spread_of(self, role: Role) -> tuple[int, int]:
        """The fewest nodes among which the ranks of a worker divide evenly, and the ranks on each."""
        ranks, most = Sharding.of(self.engine_of(role)).ranks, self.pools()[role].gpus_per_node
        each = next(count for count in range(min(ranks, most), 0, -1) if ranks % count == 0)
        return ranks // each, each


class Condition(Settings):
    """One aspect of a service's state, in Kubernetes' usual form."""

    type: str = Field(description="`Ready`, `Progressing` or `Degraded`.")
    status: Literal["True", "False"] = Field(description="Whether it holds.")
    reason: str = Field(description="The cause, as one word.")
    message: str = Field(description="The cause, for people.")
    observed_generation: int = Field(description="The generation of the spec that this describes.")
    last_transition_time: str = Field(description="When `status` last changed.")


class ScalingDecision(Settings):
    """A change of a pool's size, or of a worker's role."""

    time: str = Field(description="When it was made.")
    message: str = Field(description="What changed and why, with the numbers.")


class Rollout(Settings):
    """What the operator has to remember of a change of the workers."""

    attempt: str = Field("", description="A digest of the spec and image that are being rolled out.")
    last_good: str | None = Field(None, description="The last image and settings that served, as JSON.")
    room_made_at: str | None = Field(None, description="When an old worker last gave way for lack of room.")
    rolled_back: str | None = Field(None, description="Why this attempt was given up, if it was.")


class ServiceStatus(Settings):
    """What the operator last saw."""

    observed_generation: int | None = Field(None, description="The generation of the spec last acted on.")
    url: str | None = Field(None, description="Where the service answers. OpenAI clients add `/v1`.")
    workers: str | None = Field(None, description="Ready and wanted workers, such as `2/3`.")
    decisions: list[ScalingDecision] = Field([], description="The autoscaler's last ten, oldest first.")
    rollout: Rollout = Field(Rollout(), description="The state of the last change of the workers.")
    conditions: list[Condition] = Field(
        [],
        description="Whether the service answers, is changing, or has a problem.",
        json_schema_extra={"x-kubernetes-list-type": "map", "x-kubernetes-list-map-keys": ["type"]},
    )


class InferenceService(Settings):
    """A model served behind an OpenAI endpoint."""

    api_version: Literal["serving.tandem.dev/v1alpha1"] = "serving.tandem.dev/v1alpha1"
    kind: Literal["InferenceService"] = "InferenceService"
    metadata: dict[str, Any] = Field({})
    spec: ServiceSpec = Field(description="What to serve, and how.")
    status: ServiceStatus | None = Field(None, description="Written by the operator.")


class WorkerPoolSpec(Settings):
    """A pool's size. The operator sets all of it, except `replicas` under external scaling."""

    model_config = ConfigDict(
        json_schema_extra=_rule(
            "self.replicas >= self.minReplicas"
            " && (!has(self.maxReplicas) || self.replicas <= self.maxReplicas)",
            "replicas must lie between the pool's minReplicas and maxReplicas in the InferenceService",
            "replicas",
        )
    )

    role: Role = Field(description="What the pool's workers do.")
    replicas: int = Field(ge=0, le=1024, description="Workers wanted.")
    min_replicas: int = Field(description="Copied from the service.")
    max_replicas: int | None = Field(None, description="Copied from the service.")


class WorkerPoolStatus(Settings):
    """A pool's pods, leaving out those that are stopping."""

    replicas: int = Field(description="Workers that exist.")
    ready_replicas: int = Field(description="Workers that take requests.")
    updated_replicas: int = Field(description="Workers that run the current spec.")
    selector: str = Field(description="The label selector of the pool's pods.")


class WorkerPool(Settings):
    """The workers of one role in an InferenceService. The operator makes it."""

    api_version: Literal["serving.tandem.dev/v1alpha1"] = "serving.tandem.dev/v1alpha1"
    kind: Literal["WorkerPool"] = "WorkerPool"
    metadata: dict[str, Any] = Field({})
    spec: WorkerPoolSpec = Field(description="The pool's role and size.")
    status: WorkerPoolStatus | None = Field(None, description="Written by the operator.")
