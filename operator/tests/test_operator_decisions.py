"""What the operator decides from one look at a cluster. The cluster tests show that it is carried out."""

from datetime import UTC, datetime, timedelta

import pytest

from tandem.config.service import API_VERSION, ServiceSpec
from tandem_operator.kubernetes import children
from tandem_operator.kubernetes.changes import MAKING_ROOM, changes
from tandem_operator.kubernetes.objects import digest
from tandem_operator.kubernetes.observed import Observed
from tandem_operator.kubernetes.pods import Images, worker_template
from tandem_operator.kubernetes.problem import find_problem
from tandem_operator.kubernetes.rollout import target_of
from tandem_operator.kubernetes.sizes import undone_edits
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


def spec_of(**fields):
    return ServiceSpec.model_validate({"model": "org/old"} | fields)


def stored(obj, status=None):
    metadata = {"resourceVersion": "7", "generation": 1, "creationTimestamp": START.isoformat()}
    metadata["uid"] = f"{obj['kind']}/{obj['metadata']['name']}"
    return obj | {"metadata": obj["metadata"] | metadata, "status": status or {}}


def pool(spec, role="mixed", replicas=1):
    return stored(children.worker_pool(SERVICE, role, spec.pools()[role], replicas))


def worker(spec, worker_id="mixed-0", status=READY):
    (pod,) = group(spec, worker_id, status)
    return pod


def group(spec, worker_id="mixed-0", status=READY):
    role = worker_id.partition("-")[0]
    template = worker_template("chat", spec, role, IMAGES.worker)
    return [
        stored(pod, status) for pod in children.worker_pods(SERVICE, pool(spec, role), worker_id, template)
    ]


def routers(spec):
    deployment = children.router_deployment(SERVICE, spec, IMAGES.router, 1)
    pod = {"kind": "Pod", "metadata": deployment["spec"]["template"]["metadata"] | {"name": "chat-router-x"}}
    counts = {"observedGeneration": 1, "replicas": 1, "updatedReplicas": 1, "readyReplicas": 1}
    return [stored(deployment, counts), stored(pod, READY)]


def look(objects, former, age):
    return Observed(SERVICE | {"status": former or {}}, list(objects), START + timedelta(seconds=age))


def due(spec, *objects, former=None, age=0, costs=None):
    observed = look(objects, former, age)
    found = changes(target_of(spec, observed, IMAGES), observed, costs or {}, "tandem-system")
    return {(c.verb, c.obj["kind"], c.obj["metadata"]["name"]): c.obj | {"why": c.reason} for c in found}


def names(found, verb):
    return {name for each, _, name in found if each == verb}


def status(spec, *objects, former=None, age=0):
    observed = look(objects, former, age)
    return service_status(target_of(spec, observed, IMAGES), observed, find_problem(observed), False)


def true_conditions(found):
    return {condition["type"] for condition in found["conditions"] if condition["status"] == "True"}


def test_a_scaled_pool_gets_its_pods_and_a_write_to_it_cannot_undo_a_later_scale():
    found = due(spec_of(scaling="external"), pool(OLD, replicas=3), worker(OLD))
    assert names(found, "create") == {"chat-mixed-1", "chat-mixed-2"}
    applied = found["apply", "WorkerPool", "chat-mixed"]
    assert (applied["spec"]["replicas"], applied["metadata"]["resourceVersion"]) == (3, "7")


def test_an_ingress_has_its_class_and_certificate_and_only_the_public_paths():
    ingress = {"host": "a.example.com", "className": "traefik", "tlsSecretName": "cert"}
    spec = ServiceSpec.model_validate({"model": "m", "ingress": ingress})
    built = due(spec)["apply", "Ingress", "chat"]["spec"]
    paths = {path["path"]: path["pathType"] for path in built["rules"][0]["http"]["paths"]}
    assert [path for path, match in paths.items() if match != "Exact"] == ["/v1"]
    assert "/health" in paths and not any(path.startswith(("/admin", "/metrics")) for path in paths)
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


def reason_of(found, type_):
    return next(condition["reason"] for condition in found["conditions"] if condition["type"] == type_)


def test_a_route_names_its_gateway_and_has_the_paths_of_an_ingress():
    gateway = {"host": "a.example.com", "name": "public", "sectionName": "https"}
    route = due(spec_of(gateway=gateway))["apply", "HTTPRoute", "chat"]["spec"]
    assert route["parentRefs"] == [{"name": "public", "sectionName": "https"}]
    paths = [match["path"]["value"] for rule in route["rules"] for match in rule["matches"]]
    assert paths == list(children.PUBLIC_PATHS)


def test_a_manual_edit_is_undone_unless_scaling_is_external():
    spec = spec_of(mixed={"maxReplicas": 8})
    edited = children.autoscaled(pool(spec, replicas=2))
    edited["spec"]["replicas"] = 5
    external = spec.model_copy(update={"scaling": "external"})
    sizes = [
        due(each, edited)["apply", "WorkerPool", "chat-mixed"]["spec"]["replicas"]
        for each in (spec, external)
    ]
    assert sizes == [2, 5]
    assert [len(list(undone_edits(each, look([edited], None, 0)))) for each in (spec, external)] == [1, 0]


def test_the_worker_that_is_cheapest_to_drain_is_retired():
    objects = pool(OLD), worker(OLD), worker(OLD, "mixed-1")
    assert names(due(OLD, *objects, costs={"chat-mixed-0": 3, "chat-mixed-1": 9}), "delete") == {
        "chat-mixed-0"
    }
    assert names(due(OLD, *objects, costs={"chat-mixed-0": 9, "chat-mixed-1": 3}), "delete") == {
        "chat-mixed-1"
    }


def test_a_sleeping_or_waking_service_is_ready_and_a_crashing_one_is_not():
    spec = spec_of(mixed={"minReplicas": 0})
    asleep = status(spec, *routers(spec), pool(spec, replicas=0))
    waking = status(spec, *routers(spec), pool(spec), worker(spec, status={}), former=asleep)
    assert [reason_of(each, "Ready") for each in (asleep, waking)] == ["Asleep", "Waking"]
    assert "Ready" in true_conditions(asleep) & true_conditions(waking)
    for former in (waking, status(spec, *routers(spec), pool(spec), worker(spec))):
        crashing = status(spec, *routers(spec), pool(spec), worker(spec, status=ended(1, "x")), former=former)
        assert true_conditions(crashing) == {"Progressing", "Degraded"}


TWO = spec_of(mixed={"minReplicas": 2})
NEXT = spec_of(mixed={"minReplicas": 2}, engine={"maxRunning": 7})
SERVING = [pool(TWO, replicas=2), *routers(TWO), worker(TWO), worker(TWO, "mixed-1")]
PROVEN = status(TWO, *SERVING)


def unschedulable(message="0/1 nodes are available: 1 Insufficient nvidia.com/gpu."):
    return {"conditions": [{"type": "PodScheduled", "reason": "Unschedulable", "message": message}]}


def waiting(spec=NEXT, **how):
    return [worker(spec, f"mixed-{number}", unschedulable(**how)) for number in (2, 3)]


def room_made(spec, *objects):
    former = status(spec, *objects, former=PROVEN)
    return former | {"rollout": former["rollout"] | {"roomMadeAt": "2030-01-01T00:00:10Z"}}


def test_with_no_spare_gpu_one_old_worker_gives_way_and_the_next_only_for_a_ready_one():
    first = due(NEXT, *SERVING, *waiting(), former=PROVEN, age=10, costs={"chat-mixed-0": 5})
    assert names(first, "delete") == {"chat-mixed-1"}
    assert first["delete", "Pod", "chat-mixed-1"]["why"] == MAKING_ROOM

    taken_by_another = *SERVING[:-1], *waiting()
    former = room_made(NEXT, *taken_by_another)
    assert not names(due(NEXT, *taken_by_another, former=former, age=60), "delete")

    ready = {
        "conditions": [{"type": "Ready", "status": "True", "lastTransitionTime": "2030-01-01T00:00:50Z"}]
    }
    objects = *SERVING[:-1], worker(NEXT, "mixed-2", ready), waiting()[1]
    assert names(due(NEXT, *objects, former=former, age=60), "delete") == {"chat-mixed-0"}


def test_no_old_worker_gives_way_to_a_pod_that_would_not_fit_in_its_place():
    elsewhere = waiting(message="1 node(s) didn't match Pod's node affinity/selector.")
    assert not names(due(NEXT, *SERVING, *elsewhere, former=PROVEN, age=600), "delete")
    large = {"spec": {"containers": [{"name": "worker", "resources": {"limits": {"nvidia.com/gpu": 99}}}]}}
    spec = spec_of(mixed={"minReplicas": 2, "podTemplate": large})
    assert not names(due(spec, *SERVING, *waiting(spec), former=PROVEN, age=600), "delete")


@pytest.mark.parametrize(
    ("pod_status", "age", "cause"),
    [(ended(1, "boom"), 20, "boom"), (unschedulable(), 120, "fits no node"), ({}, 3600, "30 minutes")],
)
def test_a_revision_that_fails_in_an_old_workers_place_is_rolled_back(pod_status, age, cause):
    new = worker(NEXT, "mixed-2", pod_status)
    assert "rolledBack" not in status(NEXT, *SERVING, new, former=PROVEN, age=age)["rollout"]

    short = *SERVING[:-1], new
    former = status(NEXT, *short, former=room_made(NEXT, *SERVING), age=age)
    assert reason_of(former, "Degraded") == "RolledBack" and cause in former["rollout"]["rolledBack"]
    found = due(NEXT, *short, former=former, age=age)
    assert names(found, "delete") == {"chat-mixed-2"}
    assert found["create", "Pod", "chat-mixed-1"]["spec"] == SERVING[-1]["spec"]
    assert not names(due(NEXT, *SERVING, former=former, age=age), "create")

    mended = spec_of(mixed={"minReplicas": 2}, engine={"maxRunning": 8})
    assert len(names(due(mended, *SERVING, former=former, age=age), "create")) == 2


def placed(pod, at="2030-01-01T00:00:20Z"):
    scheduled = {"type": "PodScheduled", "status": "True", "lastTransitionTime": at}
    return pod | {"spec": pod["spec"] | {"nodeName": "a"}, "status": {"conditions": [scheduled]}}


def test_a_worker_that_waits_for_its_turn_while_another_starts_slowly_has_not_failed():
    first, second = waiting()
    former = room_made(NEXT, *SERVING)
    slow = status(NEXT, *SERVING[:-1], placed(first), second, former=former, age=600)
    assert "rolledBack" not in slow["rollout"]
    late = status(NEXT, *SERVING[:-1], placed(first, "2030-01-01T00:50:00Z"), former=former, age=3600)
    assert "rolledBack" not in late["rollout"]


def test_after_a_slow_start_in_one_pool_the_next_pool_gives_way():
    new = spec_of(prefill={}, decode={}, engine={"maxRunning": 7})
    kept = pool(SPLIT, "prefill"), pool(SPLIT, "decode"), *routers(SPLIT), worker(SPLIT, "decode-0")
    former = status(new, *kept, former=status(SPLIT, *kept, worker(SPLIT, "prefill-0")))
    former["rollout"]["roomMadeAt"] = "2030-01-01T00:00:10Z"
    ready = {"conditions": [READY["conditions"][0] | {"lastTransitionTime": "2030-01-01T00:09:00Z"}]}
    objects = *kept, worker(new, "prefill-1", ready), worker(new, "decode-1", unschedulable())
    assert names(due(new, *objects, former=former, age=600), "delete") == {"chat-decode-0"}


def test_a_pod_that_never_ends_as_on_a_lost_node_holds_only_its_name():
    spec, stuck = spec_of(gpuBudget=1), worker(OLD)
    stuck["metadata"]["deletionTimestamp"] = START.isoformat()
    assert not names(due(spec, pool(spec), stuck, age=60), "create")
    assert names(due(spec, pool(spec), stuck, age=3600), "create") == {"chat-mixed-1"}
    replaced = status(spec, pool(spec), *routers(spec), stuck, worker(spec, "mixed-1"), age=3600)
    assert true_conditions(replaced) == {"Ready"}


def test_a_rollout_stays_within_the_gpu_budget():
    def found(budget):
        writes = due(NEXT.model_copy(update={"gpu_budget": budget}), *SERVING, former=PROVEN)
        return len(names(writes, "create")), len(names(writes, "delete"))

    assert [found(4), found(2)] == [(2, 0), (0, 1)]
    assert found(3) == (1, 0)


def test_the_only_worker_gives_way_to_another_model_after_its_routers_are_gone():
    objects = pool(OLD), worker(OLD), worker(NEW, "mixed-1", unschedulable())
    first = due(NEW, *objects, *routers(OLD), age=10)
    assert ("apply", "Deployment", "chat-router") in first and not names(first, "delete")
    leaving = routers(OLD)[1]
    leaving["metadata"]["deletionTimestamp"] = START.isoformat()
    assert not names(due(NEW, *objects, *routers(NEW), leaving, age=20), "delete")
    assert names(due(NEW, *objects, *routers(NEW), age=30), "delete") == {"chat-mixed-0"}


def test_an_unschedulable_pod_is_reported_and_holds_up_no_other_pool():
    spec = spec_of(prefill={}, decode={"maxReplicas": 4})
    objects = pool(spec, "prefill"), pool(spec, "decode", 2), worker(spec, "prefill-0", unschedulable())
    assert reason_of(status(spec, *objects), "Degraded") == "Unschedulable"
    assert names(due(spec, *objects, age=600), "create") == {"chat-decode-0", "chat-decode-1"}
