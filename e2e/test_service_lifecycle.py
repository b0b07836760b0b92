"""A service under change: scaled, robbed of children, given a new spec, and deleted.

Its names are awkward on purpose, and its model comes from the cache by its hub id.
"""

import json

import pytest
from kube import (
    CHILD_KINDS,
    HUB_ID,
    NAMESPACE,
    OPERATOR_NAMESPACE,
    OPERATOR_PODS,
    Refused,
    Service,
    eventually,
    get,
    is_ready,
    kubectl,
    name_of,
    uids,
)

NAME = "8b.a-name-that-no-service-or-label-could-have-because-it-is-far-too-long-for-them"
SERVED_NAME = "-costs $(HOME) and $$5"
TOKEN = "not-a-real-token"


def offline(container):
    return {"spec": {"containers": [{"name": container, "env": [{"name": "HF_HUB_OFFLINE", "value": "1"}]}]}}


@pytest.fixture(scope="module")
def service(tiny_spec):
    kubectl("create", "secret", "generic", "hub", f"--from-literal=token={TOKEN}")
    spec = {
        "model": HUB_ID,
        "scaling": "external",
        "hubTokenSecret": {"name": "hub"},
        "modelCache": {"claimName": "models"},
        "router": {"replicas": 1, "servedModelName": SERVED_NAME, "podTemplate": offline("router")},
        "mixed": {"maxReplicas": 2, "podTemplate": offline("worker")},
        "ingress": {"host": "lifecycle.example.com"},
    }
    service = Service(NAME, tiny_spec | spec)
    try:
        service.wait_until_settled()
        yield service
    finally:
        service.delete()


def test_the_token_and_the_users_text_reach_the_pods_unchanged(service):
    assert [model["id"] for model in service.router_json("/v1/models")["data"]] == [SERVED_NAME]
    (worker,) = service.children("pods", role="mixed")
    assert kubectl("exec", name_of(worker), "--", "sh", "-c", "echo $HF_TOKEN").strip() == TOKEN


def test_kubectl_scale_adds_and_removes_a_worker(service):
    (pool,) = map(name_of, service.children("workerpools"))
    kubectl("scale", "workerpool", pool, "--replicas=2")

    def router_has_both():
        assert [worker["state"] for worker in service.router_json("/admin/workers")] == ["ready", "ready"]
        assert service.get()["status"]["workers"] == "2/2"

    eventually(router_has_both)
    path = f"/apis/serving.tandem.dev/v1alpha1/namespaces/{NAMESPACE}/workerpools/{pool}/scale"
    scale = json.loads(kubectl("get", f"--raw={path}"))["status"]
    assert scale["replicas"] == len(get("pods", "--selector", scale["selector"])) == 2

    kubectl("scale", "workerpool", pool, "--replicas=1")

    def one_is_left():
        assert len(service.workers()) == 1

    eventually(one_is_left)
    assert not service.events("EditUndone")


@pytest.mark.parametrize("replicas", [0, 3])
def test_scaling_past_the_bounds_is_refused(service, replicas):
    (pool,) = map(name_of, service.children("workerpools"))
    with pytest.raises(Refused, match="minReplicas and maxReplicas"):
        kubectl("scale", "workerpool", pool, f"--replicas={replicas}")


def test_an_edited_child_is_put_right(service):
    (ingress,) = service.children("ingresses")
    edit = [{"op": "replace", "path": "/spec/rules/0/http/paths/0/path", "value": "/"}]
    kubectl("patch", "ingress", name_of(ingress), "--type=json", "--patch", json.dumps(edit))

    def restored():
        assert service.children("ingresses")[0]["spec"] == ingress["spec"]

    eventually(restored)


def test_deleted_children_come_back(service):
    def names(objects):
        return {(obj["kind"], name_of(obj)) for obj in objects}

    kinds = "workerpools,deployments,services,ingresses,networkpolicies,pdb,secrets"
    before = service.children(kinds)
    pods = uids(service.children("pods"))
    kubectl(
        "delete", "secret", *(name_of(obj) for obj in before if obj["kind"] == "Secret")
    )  # before its pods
    kubectl("delete", *(f"{kind}/{name}" for kind, name in names(before) if kind != "Secret"))

    def back():
        after, new_pods = service.children(kinds), service.children("pods")
        assert names(after) == names(before) and not uids(after) & uids(before)
        assert not uids(new_pods) & pods and list(map(is_ready, new_pods)) == [True, True]

    eventually(back)
    service.wait_until_settled()


def test_the_standby_takes_over_from_a_deleted_operator(service):
    def holder():
        return get("lease", "tandem-operator", namespace=OPERATOR_NAMESPACE)["spec"]["holderIdentity"]

    def has_acted(pod):
        return NAME in kubectl("logs", pod, namespace=OPERATOR_NAMESPACE)

    pods = set(map(name_of, get("pods", "--selector", OPERATOR_PODS, namespace=OPERATOR_NAMESPACE)))
    active = holder().partition("_")[0]
    (standby,) = pods - {active}
    assert has_acted(active) and not has_acted(standby)
    kubectl("delete", "pod", active, namespace=OPERATOR_NAMESPACE)
    service.patch({"ingress": None})

    def taken_over():
        assert holder() and not holder().startswith(active)
        assert not service.children("ingresses")
        assert service.get()["status"]["url"].endswith(f".{NAMESPACE}.svc")

    eventually(taken_over)


def test_deleting_the_service_leaves_nothing_even_with_the_operator_down(service):
    def scale_operator(replicas):
        kubectl("scale", "deployment/tandem-operator", f"--replicas={replicas}", namespace=OPERATOR_NAMESPACE)

    def operator_is_down():
        assert not get("pods", "--selector", OPERATOR_PODS, namespace=OPERATOR_NAMESPACE)

    def nothing_is_left():
        assert not service.children(CHILD_KINDS)

    assert service.children(CHILD_KINDS)
    scale_operator(0)
    try:
        eventually(operator_is_down)
        service.delete()
        eventually(nothing_is_left)
    finally:
        scale_operator(2)
        kubectl("rollout", "status", "deployment/tandem-operator", namespace=OPERATOR_NAMESPACE)
