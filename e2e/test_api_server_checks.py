"""The API server and the settings models accept and refuse the same specs, and a refusal names the field."""

import pytest
import yaml
from kube import CHECKOUT, Refused, apply, kubectl, manifest, run
from pydantic import ValidationError

from tandem.config.service import ServiceSpec

pytestmark = pytest.mark.beside_others


@pytest.mark.parametrize(
    ("field", "spec"),
    [
        ("spec.model", {"model": None}),
        ("spec.model", {"model": " "}),
        ("spec.model", {"model": "pvc:///path"}),
        ("spec.model", {"model": "s3://bucket/model"}),
        ("spec.decode.maxReplicas", {"decode": {"minReplicas": 3, "maxReplicas": 2}}),
        ("spec.prefill.minReplicas", {"prefill": {"minReplicas": -1}}),
        ("spec.prefill.minReplica", {"prefill": {"minReplica": 1}}),
        ("spec.engine.kvTokens", {"engine": {"kvTokens": 100, "maxModelLen": 101}}),
        ("spec.mixed.engine.kvTokens", {"mixed": {"engine": {"kvTokens": 100, "maxModelLen": 101}}}),
        ("spec.engine.dtype", {"engine": {"dtype": "int3"}}),
        ("spec.engine.gpuMemoryFraction", {"engine": {"gpuMemoryFraction": 0}}),
        ("spec.slo.ttft", {"slo": {"ttft": "500"}}),
        ("spec.slo.tpot", {"slo": {"tpot": "0.0ms"}}),
        ("spec.ingress.host", {"ingress": {"host": "https://chat.example.com"}}),
        ("spec.router.replicas", {"router": {"replicas": 0}}),
        ("spec.router.maxReplicas", {"router": {"replicas": 3, "maxReplicas": 2}}),
        ("spec.scaling", {"scaling": "hpa"}),
        ("spec.gpuBudget", {"gpuBudget": 0}),
        ("spec.gateway.name", {"gateway": {"host": "chat.example.com"}}),
        ("spec.mixed.podTemplate.nodeSelector", {"mixed": {"podTemplate": {"nodeSelector": {"a": "b"}}}}),
    ],
)
def test_an_impossible_spec_is_refused_by_field(field, spec):
    spec = {"model": "org/name"} | spec
    with pytest.raises(Refused) as refusal:
        apply(manifest("impossible", spec), "--dry-run=server")
    assert field in str(refusal.value)
    with pytest.raises(ValidationError, match=field.rpartition(".")[2]):
        ServiceSpec.model_validate(spec)


@pytest.mark.parametrize(
    "spec",
    [
        {"model": "pvc://claim", "slo": {"ttft": "0.5s"}},
        {
            "model": "/models/my model",
            "engine": {"kvTokens": 100, "maxModelLen": 100, "gpuMemoryFraction": 1},
        },
        {"model": "gpt2", "decode": {"minReplicas": 2, "maxReplicas": 2}, "prefill": {}},
    ],
)
def test_a_spec_at_the_limits_is_accepted(spec):
    assert "created" in apply(manifest("possible", spec), "--dry-run=server")
    assert ServiceSpec.model_validate(spec).model == spec["model"]


def test_the_examples_apply():
    examples = CHECKOUT / "manifests/examples"
    output = kubectl("create", "--dry-run=server", "--filename", examples)
    assert output.count("created") == len(list(examples.iterdir()))


def test_the_hpa_example_applies():
    output = kubectl(
        "create", "--dry-run=server", "--filename", CHECKOUT / "manifests/external-scaling/hpa.yaml"
    )
    assert output.count("created") == 2


def test_the_plain_manifest_is_what_helm_renders():
    def objects(text):
        return {(obj["kind"], obj["metadata"]["name"]): obj for obj in yaml.safe_load_all(text) if obj}

    plain = objects((CHECKOUT / "manifests/install.yaml").read_text())
    del plain["Namespace", "tandem-system"]
    chart = CHECKOUT / "charts/tandem"
    assert plain == objects(run("helm", "template", chart, "--namespace=tandem-system", "--include-crds"))
