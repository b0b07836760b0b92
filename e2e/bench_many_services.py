"""Times the operator on 200 services at once: `e2e/run.sh bench_many_services.py -s`. It is no part of CI.

The pods fit no node, so that the API server and the operator are what is measured.
"""

import json
import os
import time
from datetime import datetime

import prometheus
from kube import (
    LABEL,
    OPERATOR_NAMESPACE,
    api_server_count,
    eventually,
    get,
    kubectl,
    manifest,
)

SERVICES = 200
IDLE_SECONDS = 35  # longer than the time between two looks at a service
# For each service. The Deployment's own controller adds a ReplicaSet and the routers' pods.
CHILDREN = {
    "workerpools": 1,
    "deployments": 1,
    "services": 2,
    "ingresses": 1,
    "networkpolicies": 1,
    "pdb": 2,
    "secrets": 1,
}
WRITES = ("APPLY", "POST", "PATCH", "PUT", "DELETE")
OURS = "inferenceservices workerpools deployments services ingresses networkpolicies pods"


def usage():
    """The active operator's CPU seconds and peak memory in MB."""
    holder = get("lease", "tandem-operator", namespace=OPERATOR_NAMESPACE)["spec"]["holderIdentity"]
    read = ("cat", "/proc/1/stat", "/proc/1/status")
    text = kubectl("exec", holder.partition("_")[0], "--", *read, namespace=OPERATOR_NAMESPACE)
    user, system = text.split()[13:15]
    return (int(user) + int(system)) / 100, int(text.partition("VmHWM:")[2].split()[0]) * 1024 / 1e6


def calls():
    """Of service accounts outside kube-system, which leaves the two operators."""
    return api_server_count(
        "apiserver_flowcontrol_dispatched_requests_total", flow_schema=["service-accounts"]
    )


def writes():
    return api_server_count("apiserver_request_total", verb=WRITES, resource=OURS.split())


def count(kind, selector=f"{LABEL}/service"):
    return len(
        kubectl("get", kind, "--selector", selector, "--no-headers", "--ignore-not-found").splitlines()
    )


def newest(kind, selector=f"{LABEL}/service"):
    """When the last one was made, at the latest: the API server's times have whole seconds."""
    times = kubectl(
        "get", kind, "--selector", selector, "-o", "jsonpath={.items[*].metadata.creationTimestamp}"
    )
    return datetime.fromisoformat(max(times.split())).timestamp() + 1


def test_many_services():
    def has_leader():
        assert get("lease", "tandem-operator", namespace=OPERATOR_NAMESPACE)

    prometheus.stop()
    eventually(has_leader)
    nowhere = {"podTemplate": {"spec": {"nodeSelector": {"no": "node"}}}}
    items = [
        manifest(
            f"s{n}",
            {"model": "org/name", "mixed": nowhere, "router": nowhere, "ingress": {"host": f"s{n}.test"}},
        )
        for n in range(SERVICES)
    ]
    cpu_before, calls_before, began = usage()[0], calls(), time.time()
    kubectl(
        "create",
        "--filename=-",
        stdin=json.dumps({"apiVersion": "v1", "kind": "List", "items": items}).encode(),
    )

    applied, workers = time.time() - began, f"{LABEL}/component=worker"

    def have_children():
        time.sleep(5)  # asking costs the API server too
        assert count("pods", workers) == SERVICES
        assert {kind: count(kind) / SERVICES for kind in CHILDREN} == CHILDREN

    eventually(have_children, timeout=600)
    cpu, made = usage()[0] - cpu_before, calls() - calls_before
    seconds = max(newest("pods", workers), *map(newest, CHILDREN)) - began
    print(f"\n{SERVICES} services had their children after {seconds:.0f} s, at load {os.getloadavg()[0]:.1f}")
    print(f"on {os.cpu_count()} cores. Creating the services themselves took {applied:.0f} s of that.")
    print(f"Until they were counted, the operator used {cpu:.1f} CPU seconds and {made:.0f} API calls.")

    def is_quiet():
        before = writes()
        time.sleep(5)
        assert count("pods") == 3 * SERVICES and writes() == before

    eventually(is_quiet)
    before, cpu_before = writes(), usage()[0]
    time.sleep(IDLE_SECONDS)
    idle_writes, (cpu, peak) = writes() - before, usage()
    print(f"Idle for {IDLE_SECONDS} s: {idle_writes:.0f} writes, {cpu - cpu_before:.1f} CPU seconds.")
    print(f"Peak memory: {peak:.0f} MB.")
    assert (idle_writes, peak < 300, seconds < 60) == (0, True, True)
