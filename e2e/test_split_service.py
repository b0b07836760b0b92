"""The main path: apply a service with prefill and decode pools, and call it through the Ingress."""

import contextlib
import json
import re
import ssl

import httpx
import openai
import prometheus
import pytest
import yaml
from kube import (
    CHECKOUT,
    NAMESPACE,
    OPERATOR_NAMESPACE,
    OPERATOR_PODS,
    Refused,
    Service,
    api_server_count,
    eventually,
    get,
    kubectl,
    name_of,
    run,
    uids,
)
from tokenizers import Tokenizer

from tandem.protocol.framing import ROUTER_PATH
from tandem.tiers.peer_messages import LEASE_PATH, READ_PATH
from tiny_models import reference_tokens, tiny_model

HOST = "chat.example.com"
API_KEY = "not-a-real-key"
MODEL = "pvc://models/tiny"


@pytest.fixture(scope="module")
def ingress(request):
    address = f"http://{request.config.option.ingress}"
    with httpx.Client(base_url=address, headers={"Host": HOST}, timeout=60, trust_env=False) as client:
        yield client


@pytest.fixture(scope="module")
def chat(tiny_spec, ingress):
    example = yaml.safe_load((CHECKOUT / "manifests/examples/split.yaml").read_text())
    kubectl("create", "secret", "generic", "api", f"--from-literal=token={API_KEY}")
    # A tiny model on a busy CPU misses the example's SLO, so the budget keeps its pools at one worker.
    changes = {"router": {"split": "always", "replicas": 1}, "apiKeySecret": {"name": "api"}, "gpuBudget": 2}
    service = Service("chat", example["spec"] | tiny_spec | changes)

    def answers():
        assert ingress.get("/health").status_code == 200
        assert [worker["state"] for worker in service.router_json("/admin/workers")] == ["ready", "ready"]

    try:
        service.wait_until_settled()
        eventually(answers)
        yield service
    finally:
        service.delete()


@pytest.fixture(scope="module")
def client(chat, ingress):
    url = str(ingress.base_url.join("/v1"))
    return openai.OpenAI(base_url=url, api_key=API_KEY, default_headers={"Host": HOST}, max_retries=0)


def fetched_tokens(chat):
    return {worker["role"]: worker["fetched_tokens"] for worker in chat.router_json("/admin/workers")}


def test_a_streamed_answer_equals_transformers_and_its_pages_move_between_pods(chat, client):
    prompt, before = list(range(7, 207)), fetched_tokens(chat)
    stream = client.completions.create(
        model=MODEL, prompt=prompt, max_tokens=24, temperature=0, stream=True, extra_body={"ignore_eos": True}
    )
    pieces = [chunk.choices[0].text for chunk in stream]

    tokenizer = Tokenizer.from_file(str(tiny_model() / "tokenizer.json"))
    assert "".join(pieces) == tokenizer.decode(reference_tokens(tiny_model(), prompt, 24))
    assert len(pieces) > 1

    def moved():
        assert fetched_tokens(chat) == {"prefill": 0, "decode": before["decode"] + len(prompt)}

    eventually(moved, timeout=30)


def test_a_chat_streams_through_the_ingress(client):
    stream = client.chat.completions.create(
        model=MODEL,
        messages=[{"role": "user", "content": "Hello"}],
        max_tokens=8,
        stream=True,
        stream_options={"include_usage": True},
        extra_body={"ignore_eos": True},
    )
    *chunks, last = stream
    assert chunks[-1].choices[0].finish_reason == "length"
    assert last.usage.completion_tokens == 8


@pytest.mark.parametrize("path", ["/admin/workers", "/metrics"])
def test_the_ingress_has_no_route_to_private_paths(chat, ingress, path):
    unrouted = ingress.get("/", headers={"Host": "nobody.example.com"})
    response = ingress.get(path)
    assert (response.status_code, response.text) == (404, unrouted.text)  # the controller's, not the router's


def test_kubectl_get_shows_readiness_workers_and_the_url(chat):
    header, row = (line.split() for line in kubectl("get", "inferenceservice", "chat").splitlines())
    shown = dict(zip(header, row, strict=True))
    assert (shown["READY"], shown["WORKERS"], shown["URL"]) == ("True", "2/2", f"http://{HOST}")


def test_a_worker_has_a_gpu_and_shared_memory_and_can_add_kernels(chat, tiny_spec):
    (pod,) = chat.children("pods", role="decode")
    gpus = pod["spec"]["containers"][0]["resources"].get("limits", {}).get("nvidia.com/gpu")
    assert gpus == (None if tiny_spec["engine"]["device"] == "cpu" else "1")
    script = "touch /opt/tandem/kernels/new && id -u && df -kP /dev/shm | tail -1"
    user, _, shared_kib, *_ = kubectl("exec", name_of(pod), "--", "sh", "-c", script).split()
    assert user == "65532"
    assert int(shared_kib) > 64 * 1024


def test_a_workers_port_asks_for_the_key_and_a_policy_covers_the_rest(chat):
    (pod,) = chat.workers(role="decode")
    ask = (
        "import http.client, sys\n"
        "for path in sys.argv[2:]:\n"
        "    to = http.client.HTTPConnection(sys.argv[1], 8000)\n"
        "    to.request('GET', path, headers={'Upgrade': 'tandem/1', 'Authorization': 'Bearer wrong'})\n"
        "    print(to.getresponse().status)"
    )
    paths = (ROUTER_PATH, LEASE_PATH, READ_PATH, "/status", "/metrics")
    assert chat.in_router("python", "-c", ask, pod["status"]["podIP"], *paths).split() == [
        *["401"] * 4,
        "200",
    ]

    (policy,) = chat.children("networkpolicies")
    selector = ",".join(map("=".join, policy["spec"]["podSelector"]["matchLabels"].items()))
    assert uids(get("pods", "--selector", selector)) == uids(chat.workers())


def test_the_api_asks_for_the_key_of_the_secret(chat, ingress):
    assert ingress.get("/v1/models").status_code == 401
    assert ingress.get("/v1/models", headers={"Authorization": f"Bearer {API_KEY}"}).status_code == 200


def test_the_operator_may_read_no_secret_of_a_service():
    def may(*what):
        account = f"--as=system:serviceaccount:{OPERATOR_NAMESPACE}:tandem-operator"
        with contextlib.suppress(Refused):  # "no" is also an exit code
            return kubectl("auth", "can-i", *what, account).strip() == "yes"
        return False

    assert may("create", "secrets")
    assert not any(may(verb, "secrets") for verb in ("get", "list", "watch", "patch"))


def test_every_query_of_the_dashboard_and_of_keda_finds_data(chat, client):
    client.completions.create(model=MODEL, prompt="Hello", max_tokens=4)
    dashboard = json.loads((CHECKOUT / "manifests/monitoring/dashboard.json").read_text())
    queries = [target["expr"] for panel in dashboard["panels"] for target in panel["targets"]]
    *_, keda = yaml.safe_load_all((CHECKOUT / "manifests/external-scaling/keda.yaml").read_text())
    queries.append(keda["spec"]["triggers"][0]["metadata"]["query"])
    names = {"$namespace": NAMESPACE, "default": NAMESPACE, "$service": "chat", "by-keda": "chat"}
    for query in queries:
        for name, value in (names | {"$__rate_interval": "1m"}).items():
            query = query.replace(name, value)

        def found(query=query):
            assert prometheus.query(query), query

        eventually(found, timeout=60)


def test_the_alerts_read_only_metrics_that_exist(chat):
    for metric in set(re.findall(r"tandem_\w+", (CHECKOUT / "manifests/monitoring/alerts.yaml").read_text())):
        assert prometheus.query(metric), metric


def test_an_idle_operator_sends_no_write(chat):
    def writes():
        ours = "inferenceservices workerpools deployments services ingresses networkpolicies secrets"
        return api_server_count(
            "apiserver_request_total", verb=("APPLY", "POST", "DELETE"), resource=ours.split()
        )

    before = writes()
    for poke in range(2):  # each wakes the reconcile, and is followed by a round of the autoscaler
        asked = prometheus.queries_answered()
        kubectl("annotate", "inferenceservice", "chat", f"poke={poke}", "--overwrite")

        def decided(asked=asked):
            assert prometheus.queries_answered() > asked

        eventually(decided)
    assert writes() == before > 0


def test_the_operator_and_an_idle_router_stay_small(chat):
    def peak_mb(status):
        return int(status.partition("VmHWM:")[2].split()[0]) * 1024 / 1e6

    operators = get("pods", "--selector", OPERATOR_PODS, namespace=OPERATOR_NAMESPACE)
    read = ("cat", "/proc/1/status")
    peaks = [
        peak_mb(kubectl("exec", name_of(pod), "--", *read, namespace=OPERATOR_NAMESPACE)) for pod in operators
    ]
    router = peak_mb(chat.in_router(*read))
    print(f"peak resident memory in MB: operators {peaks}, router {router}")
    assert len(peaks) == 2 and max(peaks) < 150
    assert router < 400


def test_an_ingress_with_a_certificate_answers_over_tls(request, chat, tmp_path):
    key, certificate = tmp_path / "key", tmp_path / "certificate"
    run(
        *("openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", f"/CN={HOST}"),
        *("-addext", f"subjectAltName=DNS:{HOST}", "-keyout", key, "-out", certificate),
    )
    kubectl("create", "secret", "tls", "certificate", f"--key={key}", f"--cert={certificate}")
    chat.patch({"ingress": {"tlsSecretName": "certificate"}})
    trusted = ssl.create_default_context(cafile=certificate)

    def answers():
        with httpx.Client(verify=trusted, headers={"Host": HOST}, trust_env=False) as https:
            try:
                url = f"https://{request.config.option.ingress_tls}/health"
                assert https.get(url, extensions={"sni_hostname": HOST}).status_code == 200
            except httpx.TransportError as error:  # the controller's own certificate, until it has ours
                raise AssertionError(error) from None
        assert chat.get()["status"]["url"] == f"https://{HOST}"

    eventually(answers, timeout=60)
