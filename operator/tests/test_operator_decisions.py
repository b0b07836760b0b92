"""What the operator decides from one look at a cluster. The cluster tests show that it is carried out."""

from datetime import UTC, datetime, timedelta

import pytest

from tandem.config.service import API_VERSION, ServiceSpec
from tandem_operator.kubernetes import children
from tandem_operator.kubernetes.changes import changes, wanted_pools
from tandem_operator.kubernetes.objects import digest
from tandem_operator.kubernetes.observed import Observed
from tandem_operator.kubernetes.pods import Images, worker_template
from tandem_operator.kubernetes.problem import find_problem
from tandem_operator.kubernetes.status import service_status

IMAGES = Images("router:1", "worker:1")
START = datetime(2030, 1, 1, tzinfo=UTC)
READY = {"conditions": [{"type": "Ready", "status": "True"}]}
SERVICE = {
    "apiVersion": API_VERSION,
    "kind": "InferenceService",
    "metadata": {"name": "chat", "namespace": "ai", "uid": "1", "generation": 1},
}
OLD, NEW = ServiceSpec(model="org/old"), ServiceSpec(model="org/new")
SPLIT = ServiceSpec.model_validate({"model": "org/old", "prefill": {}, "decode": {}})


def stored(obj, status=None):
    metadata = {"uid": "2", "resourceVersion": "7", "generation": 1, "creationTimestamp": START.isoformat()}
    return obj | {"metadata": obj["metadata"] | metadata, "status": status or {}}


def pool(spec, role="mixed", replicas=1):
    return stored(children.worker_pool(SERVICE, role, spec.pools()[role], replicas))


def worker(spec, worker_id="mixed-0", status=READY):
    role = worker_id.partition("-")[0]
    template = worker_template("chat", spec, role, IMAGES.worker)
    return stored(children.worker_pod(SERVICE, pool(spec, role), worker_id, template), status)


def routers(spec):
    deployment = children.router_deployment(SERVICE, spec, IMAGES.router)
    pod = {"kind": "Pod", "metadata": deployment["spec"]["template"]["metadata"] | {"name": "chat-router-x"}}
    counts = {"observedGeneration": 1, "replicas": 1, "updatedReplicas": 1, "readyReplicas": 1}
    return [stored(deployment, counts), stored(pod, READY)]


def due(spec, *objects, age=0):
    found = changes(spec, Observed(SERVICE, list(objects), START + timedelta(seconds=age)), IMAGES)
    return {(change.verb, change.obj["kind"], change.obj["metadata"]["name"]): change.obj for change in found}


def names(found, verb):
    return {name for each, _, name in found if each == verb}


def status(spec, *objects, former=None, age=0):
    observed = Observed(SERVICE | {"status": former or {}}, list(objects), START + timedelta(seconds=age))
    return service_status(spec, observed, wanted_pools(spec, observed, IMAGES), find_problem(observed), False)


def true_conditions(found):
    return {condition["type"] for condition in found["conditions"] if condition["status"] == "True"}


def test_a_scaled_pool_gets_its_pods_and_a_write_to_it_cannot_undo_a_later_scale():
    found = due(OLD, pool(OLD, replicas=3), worker(OLD))
    assert names(found, "create") == {"chat-mixed-1", "chat-mixed-2"}
    applied = found["apply", "WorkerPool", "chat-mixed"]
    assert (applied["spec"]["replicas"], applied["metadata"]["resourceVersion"]) == (3, "7")


def test_an_ingress_has_its_class_and_certificate_and_only_the_public_paths():
    ingress = {"host": "a.example.com", "className": "traefik", "tlsSecretName": "cert"}
    spec = ServiceSpec.model_validate({"model": "m", "ingress": ingress})
    built = due(spec)["apply", "Ingress", "chat"]["spec"]
    assert [path["path"] for path in built["rules"][0]["http"]["paths"]] == ["/v1", "/health"]
    assert built["tls"] == [{"hosts": ["a.example.com"], "secretName": "cert"}]
    assert built["ingressClassName"] == "traefik"
    assert status(spec)["url"] == "https://a.example.com"


def test_a_new_model_gets_a_worker_and_then_routers_before_the_old_one_goes():
    deployment = ("apply", "Deployment", "chat-router")
    old_names = stored(children.workers_service(SERVICE, digest(OLD.model)))
    old = [pool(OLD), worker(OLD), old_names]

    loading = due(NEW, *old, *routers(OLD), worker(NEW, "mixed-1", status={}))
    assert deployment not in loading and not names(loading, "delete")

    loaded = due(NEW, *old, *routers(OLD), worker(NEW, "mixed-1"))
    assert deployment in loaded and not names(loaded, "delete")

    assert names(due(NEW, *old, *routers(NEW), worker(NEW, "mixed-1")), "delete") == {"chat-mixed-0"}
    finished = due(NEW, pool(NEW), old_names, *routers(NEW), worker(NEW, "mixed-1"))
    assert names(finished, "delete") == {old_names["metadata"]["name"]}


def test_a_dropped_pool_outlives_its_pods():
    split = [
        pool(SPLIT, "prefill"),
        pool(SPLIT, "decode"),
        worker(SPLIT, "prefill-0"),
        worker(SPLIT, "decode-0"),
    ]
    assert names(due(SPLIT, *split, pool(OLD), worker(OLD)), "delete") == {"chat-mixed-0"}
    assert names(due(SPLIT, *split, pool(OLD)), "delete") == {"chat-mixed"}


def test_a_pod_that_its_node_refused_is_replaced_after_a_pause():
    objects = pool(OLD), worker(OLD, status={"phase": "Failed"})
    assert not names(due(OLD, *objects, age=1), "create")
    later = due(OLD, *objects, age=60)
    assert (names(later, "delete"), names(later, "create")) == ({"chat-mixed-0"}, {"chat-mixed-1"})


def test_a_service_first_waits_for_each_role_and_then_stays_ready_with_any_worker():
    prefill, decode = worker(SPLIT, "prefill-0"), worker(SPLIT, "decode-0")
    assert true_conditions(status(SPLIT, *routers(SPLIT), prefill)) == {"Progressing"}
    whole = status(SPLIT, *routers(SPLIT), prefill, decode)
    assert (true_conditions(whole), whole["workers"]) == ({"Ready"}, "2/2")
    assert true_conditions(status(SPLIT, *routers(SPLIT), decode, former=whole)) == {"Ready", "Progressing"}
    assert true_conditions(status(SPLIT, *routers(SPLIT), former=whole)) == {"Progressing"}
    assert true_conditions(status(SPLIT, prefill, decode, former=whole)) == {"Progressing"}


def test_time_alone_does_not_change_a_status():
    first = status(OLD, *routers(OLD), worker(OLD))
    assert status(OLD, *routers(OLD), worker(OLD), former=first, age=3600) == first


def container(**fields):
    return {"containerStatuses": [{"name": "worker", "image": "worker:1", "ready": False, **fields}]}


def ended(code, log):
    return container(state={"running": {}}, lastState={"terminated": {"exitCode": code, "message": log}})


@pytest.mark.parametrize(
    ("pod_status", "problem"),
    [
        (container(state={"waiting": {"reason": "ContainerCreating"}}), None),
        (
            ended(78, "loading\ntandem: error: no such model\n"),
            ("SetupFailed", "mixed worker: no such model"),
        ),
        (
            ended(1, "Traceback:\n  File x\nKeyError: 3\n"),
            ("Crashed", "mixed worker ended with exit code 1: KeyError: 3"),
        ),
        (
            container(state={"waiting": {"reason": "ErrImagePull", "message": "not found"}}),
            ("ImagePullFailed", "mixed worker cannot pull the image worker:1: not found"),
        ),
        (ended(1, "an earlier crash") | READY, None),
    ],
)
def test_a_pods_state_becomes_one_message(pod_status, problem):
    assert find_problem(Observed(SERVICE, [worker(OLD, status=pod_status)], START)) == problem


def test_a_setup_error_is_told_before_a_mere_crash():
    pods = [worker(OLD, status=ended(1, "boom")), worker(OLD, "mixed-1", ended(78, "tandem: error: gated"))]
    assert find_problem(Observed(SERVICE, pods, START)).message == "mixed worker: gated"
