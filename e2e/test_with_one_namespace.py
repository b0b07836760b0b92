"""An operator with rights in its own namespace only."""

import pytest
from kube import (
    CHECKOUT,
    NAMESPACE,
    OPERATOR_NAMESPACE,
    OPERATOR_PODS,
    Refused,
    apply,
    eventually,
    get,
    is_ready,
    kubectl,
    manifest,
    run,
)


@pytest.fixture
def confined():
    home = f"--namespace={OPERATOR_NAMESPACE}"
    run(
        "helm",
        "upgrade",
        "tandem",
        CHECKOUT / "charts/tandem",
        home,
        "--reuse-values",
        "--set=clusterWide=false",
    )
    yield
    kubectl("delete", "inferenceservices", "--all", namespace=OPERATOR_NAMESPACE)
    run("helm", "rollback", "tandem", home)

    def is_back():
        """Other files may come after this one."""
        pods = get("pods", "--selector", OPERATOR_PODS, namespace=OPERATOR_NAMESPACE)
        assert list(map(is_ready, pods)) == [True, True]
        assert not any("--namespace" in pod["spec"]["containers"][0]["args"] for pod in pods)

    eventually(is_back)


def test_it_serves_its_namespace_and_has_no_right_in_another(confined):
    def has_children():
        assert get("pod", "inside-mixed-0", namespace=OPERATOR_NAMESPACE)

    kubectl("rollout", "status", "deployment/tandem-operator", "--timeout=5m", namespace=OPERATOR_NAMESPACE)
    nowhere = {"podTemplate": {"spec": {"nodeSelector": {"no": "node"}}}}
    apply(
        manifest("inside", {"model": "m", "mixed": nowhere, "router": nowhere}), namespace=OPERATOR_NAMESPACE
    )
    eventually(has_children)
    with pytest.raises(Refused, match="forbidden"):
        kubectl(
            "get",
            "pods",
            f"--as=system:serviceaccount:{OPERATOR_NAMESPACE}:tandem-operator",
            namespace=NAMESPACE,
        )
