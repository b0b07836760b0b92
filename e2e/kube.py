"""The cluster as a user sees it: through kubectl and helm."""

import contextlib
import functools
import json
import subprocess
import time
from pathlib import Path

import httpx
from prometheus_client.parser import text_string_to_metric_families

from tandem_operator.kubernetes.objects import KINDS

CHECKOUT = Path(__file__).resolve().parents[1]
NAMESPACE = "tandem-e2e"
OPERATOR_NAMESPACE = "tandem-e2e-operator"
OPERATOR_PODS = "app.kubernetes.io/name=tandem-operator"
LABEL = "serving.tandem.dev"
HUB_ID = "tandem-e2e/tiny"  # in the tests' model cache only
CHILD_KINDS = "workerpools,deployments,replicasets,services,ingresses,pods,networkpolicies,pdb,secrets"
PATHS = {
    kind.plural: f"{'apis' if '/' in kind.api_version else 'api'}/{kind.api_version}"
    for kind in KINDS.values()
}
AT_THE_END = contextlib.ExitStack()


class Refused(Exception):
    """A command failed. The message is its standard error."""


def run(*command, stdin=b""):
    done = subprocess.run(list(map(str, command)), input=stdin, capture_output=True, check=False)
    if done.returncode:
        raise Refused(done.stderr.decode())
    return done.stdout.decode()


def kubectl(*arguments, namespace=NAMESPACE, stdin=b""):
    return run("kubectl", f"--namespace={namespace}", *arguments, stdin=stdin)


def apply(obj, *flags, namespace=NAMESPACE):
    return kubectl("apply", "--filename=-", *flags, namespace=namespace, stdin=json.dumps(obj).encode())


def get(*arguments, namespace=NAMESPACE):
    """The object, the list of objects, or None."""
    found = json.loads(
        kubectl("get", *arguments, "--ignore-not-found", "-o=json", namespace=namespace) or "null"
    )
    return found["items"] if found and "items" in found else found


@functools.cache
def _proxy():
    """Starting kubectl for every poll would take a good part of the CPU that the pods wait for."""
    process = subprocess.Popen(["kubectl", "proxy", "--port=0"], stdout=subprocess.PIPE, text=True)
    AT_THE_END.callback(process.terminate)
    return httpx.Client(
        base_url=f"http://{process.stdout.readline().split()[-1]}", timeout=60, trust_env=False
    )


def poll(plural, name="", **selectors):
    """As `get`, for what is asked again and again."""
    path = f"/{PATHS[plural]}/namespaces/{NAMESPACE}/{plural}/{name}".rstrip("/")
    answer = _proxy().get(path, params=selectors)
    if answer.status_code == 404:
        return None
    assert answer.is_success, answer.text
    return answer.json() if name else answer.json()["items"]


def name_of(obj):
    return obj["metadata"]["name"]


def condition_of(obj, type_):
    return next((c for c in obj.get("status", {}).get("conditions", []) if c["type"] == type_), {})


def is_ready(pod):
    return condition_of(pod, "Ready").get("status") == "True" and "deletionTimestamp" not in pod["metadata"]


def evict(pod):
    eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name_of(pod)}}
    path = f"/api/v1/namespaces/{NAMESPACE}/pods/{name_of(pod)}/eviction"
    kubectl("create", f"--raw={path}", "--filename=-", stdin=json.dumps(eviction).encode())


def wait_until_one_may_go(budget, of):
    def allowed():
        status = poll("poddisruptionbudgets", budget)["status"]
        assert (status["currentHealthy"], status["disruptionsAllowed"]) == (of, 1)

    eventually(allowed)


def eventually(check, timeout=300):
    """Return what `check` returns, once it passes its assertions."""
    deadline = time.monotonic() + timeout
    while True:
        began = time.monotonic()
        try:
            return check()
        except AssertionError:
            if time.monotonic() > deadline:
                raise
            time.sleep(min(0.2 + 3 * (time.monotonic() - began), 1))  # a dear check is made less often


def api_server_count(metric, **allowed):
    """The sum of the series of one of its counters whose labels have one of the allowed values."""
    lines = (line for line in kubectl("get", "--raw=/metrics").splitlines() if line.startswith(metric + "{"))
    samples = (
        sample for family in text_string_to_metric_families("\n".join(lines)) for sample in family.samples
    )
    return sum(s.value for s in samples if all(s.labels[name] in values for name, values in allowed.items()))


def uids(objects):
    return {obj["metadata"]["uid"] for obj in objects}


def manifest(name, spec):
    return {
        "apiVersion": f"{LABEL}/v1alpha1",
        "kind": "InferenceService",
        "metadata": {"name": name},
        "spec": spec,
    }


class Service:
    """An InferenceService in the tests' namespace."""

    def __init__(self, name, spec):
        self.name = name
        apply(manifest(name, spec))

    def get(self):
        return poll("inferenceservices", self.name)

    def patch(self, spec):
        kubectl("patch", "inferenceservice", self.name, "--type=merge", "--patch", json.dumps({"spec": spec}))

    def delete(self):
        kubectl("delete", "inferenceservice", self.name, "--ignore-not-found")

    def children(self, kinds, **labels):
        selector = ",".join(
            [f"{LABEL}/service", *(f"{LABEL}/{key}={value}" for key, value in labels.items())]
        )
        found = poll(kinds, labelSelector=selector) if kinds == "pods" else get(kinds, "--selector", selector)
        return [
            child
            for child in found or []
            if child["metadata"]["annotations"][f"{LABEL}/service"] == self.name
        ]

    def workers(self, **labels):
        return self.children("pods", component="worker", **labels)

    def routers(self):
        return self.children("pods", component="router")

    def events(self, reason):
        selector = f"involvedObject.uid={self.get()['metadata']['uid']},reason={reason}"
        return [event["message"] for event in poll("events", fieldSelector=selector)]

    def wait_for_event(self, reason, text=""):
        def told():
            messages = self.events(reason)
            assert any(text in message for message in messages), (messages, self.get().get("status"))
            return next(message for message in messages if text in message)

        return eventually(told)

    def conditions(self):
        """Those that describe the current spec, by type."""
        service = self.get()
        conditions = service.get("status", {}).get("conditions", [])
        return {
            c["type"]: c for c in conditions if c["observedGeneration"] == service["metadata"]["generation"]
        }

    def wait_until_settled(self):
        def settled():
            conditions = self.conditions()
            states = {type_: condition["status"] for type_, condition in conditions.items()}
            assert states == {"Ready": "True", "Progressing": "False", "Degraded": "False"}, conditions

        eventually(settled)

    def wait_until_replaced(self, old):
        def replaced():
            assert not uids(self.workers()) & old

        eventually(replaced)
        self.wait_until_settled()

    def wait_for_problem(self, reason):
        """The message of the Degraded condition, once it has that reason."""

        def degraded():
            condition = self.conditions().get("Degraded", {})
            assert (condition.get("status"), condition.get("reason")) == ("True", reason), condition
            return condition["message"]

        return eventually(degraded)

    def in_router(self, *command):
        def ready_router():
            routers = list(filter(is_ready, self.routers()))
            assert routers
            return routers[0]

        return kubectl("exec", name_of(eventually(ready_router)), "--", *command)

    def router_json(self, path):
        """Asks from inside the router's pod, where /admin answers."""
        fetch = "import sys, urllib.request as r; print(r.urlopen(sys.argv[1]).read().decode())"
        return json.loads(self.in_router("python", "-c", fetch, f"http://127.0.0.1:8000{path}"))
