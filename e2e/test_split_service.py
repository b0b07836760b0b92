"""The main path: apply a service with prefill and decode pools, and call it through the Ingress."""

import httpx
import openai
import pytest
import yaml
from kube import CHECKOUT, OPERATOR_NAMESPACE, OPERATOR_PODS, Service, eventually, get, kubectl, name_of
from prometheus_client.parser import text_string_to_metric_families
from tokenizers import Tokenizer

from tiny_models import reference_tokens, tiny_model

HOST = "chat.example.com"
MODEL = "pvc://models/tiny"


@pytest.fixture(scope="module")
def ingress(request):
    address = f"http://{request.config.option.ingress}"
    with httpx.Client(base_url=address, headers={"Host": HOST}, timeout=60, trust_env=False) as client:
        yield client


@pytest.fixture(scope="module")
def chat(tiny_spec, ingress):
    example = yaml.safe_load((CHECKOUT / "manifests/examples/split.yaml").read_text())
    service = Service("chat", example["spec"] | tiny_spec | {"router": {"split": "always"}})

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
    return openai.OpenAI(base_url=url, api_key="unused", default_headers={"Host": HOST}, max_retries=0)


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


def api_requests(verbs, resources):
    families = text_string_to_metric_families(kubectl("get", "--raw=/metrics"))
    samples = next(family.samples for family in families if family.name == "apiserver_request")
    return sum(s.value for s in samples if s.labels["verb"] in verbs and s.labels["resource"] in resources)


def test_a_reconcile_that_finds_nothing_to_do_sends_no_write(chat):
    def writes():
        ours = ("inferenceservices", "workerpools", "deployments", "services", "ingresses")
        return api_requests(("APPLY", "POST", "DELETE"), ours)

    before = writes()
    for poke in range(2):  # the second look proves that the first has ended
        looks = api_requests(("LIST",), ("workerpools",))
        kubectl("annotate", "inferenceservice", "chat", f"poke={poke}", "--overwrite")

        def looked(looks=looks):
            assert api_requests(("LIST",), ("workerpools",)) > looks

        eventually(looked)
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
