"""One Helm install, one Prometheus and one volume of models for the whole run, removed at its end.

Under pytest-xdist, files that are marked `beside_others` run at once, and any other has the cluster alone.
"""

import contextlib
import fcntl
import io
import json
import tarfile

import prometheus
import pytest
from kube import (
    AT_THE_END,
    CHECKOUT,
    HUB_ID,
    LABEL,
    NAMESPACE,
    OPERATOR_NAMESPACE,
    OPERATOR_PODS,
    Refused,
    apply,
    get,
    kubectl,
    run,
)

from tiny_models import tiny_model

CRDS = ("inferenceservices.serving.tandem.dev", "workerpools.serving.tandem.dev")
STRANGE_ARCHITECTURE = {"model_type": "mamba", "architectures": ["MambaForCausalLM"]}


def pytest_addoption(parser):
    parser.addoption(
        "--slim-image", default="localhost/tandem:e2e", help="The operator's and routers' image."
    )
    parser.addoption("--worker-image", default="localhost/tandem-worker:e2e", help="The workers' image.")
    parser.addoption(
        "--prometheus-image", default="localhost/prometheus:e2e", help="Prometheus 2.34 or later."
    )
    parser.addoption("--ingress-tls", default="127.0.0.1:8443", help="The same for HTTPS.")
    parser.addoption("--leave", action="store_true", help="Do not uninstall: the cluster is thrown away.")
    parser.addoption("--device", default="auto", help="`cpu` for a cluster without GPUs.")
    parser.addoption(
        "--ingress", default="127.0.0.1:8080", help="HOST:PORT of the default ingress controller."
    )


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    """The cluster is gone by the time that anyone reads a failure, so the report carries its state."""
    report = yield
    if report.failed:
        with contextlib.suppress(Refused):
            report.sections.append(("events", kubectl("events", "--types=Warning")[-3000:]))
        logs = ("logs", "--prefix", "--ignore-errors", "--tail=30", "--selector")
        for namespace, pods in ((NAMESPACE, f"{LABEL}/service"), (OPERATOR_NAMESPACE, OPERATOR_PODS)):
            with contextlib.suppress(Refused):
                state = kubectl("get", "tandem,pods", "-o=wide", namespace=namespace)
                report.sections.append((namespace, state + kubectl(*logs, pods, namespace=namespace)))
    return report


def pytest_configure(config):
    if config.getoption("numprocesses", None) and not config.option.leave:
        raise pytest.UsageError("several processes need --leave: none knows when it is the last")


def pytest_sessionfinish():
    AT_THE_END.close()


def pytest_collection_modifyitems(items):
    """The longest file first, then those that can run beside it."""
    items.sort(
        key=lambda item: (item.path.stem != "test_autoscaling", not item.get_closest_marker("beside_others"))
    )


@pytest.fixture(scope="session")
def run_folder(request, tmp_path_factory):
    """The same in all the processes of a run."""
    own = tmp_path_factory.getbasetemp()
    return own.parent if hasattr(request.config, "workerinput") else own


def once(marker, action):
    with marker.open("a+") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        if not marker.stat().st_size:
            action()
            file.write("done")


@pytest.fixture(scope="module", autouse=True)
def turn(request, run_folder):
    with (run_folder / "turn").open("a") as file:
        fcntl.flock(
            file, fcntl.LOCK_SH if request.node.get_closest_marker("beside_others") else fcntl.LOCK_EX
        )
        yield


@pytest.fixture(scope="session", autouse=True)
def operator(request, run_folder):
    once(run_folder / "installed", lambda: install(request))


def install(request):
    if get("crd", CRDS[0]):
        pytest.exit(
            "Tandem is already installed in this cluster, and the tests would remove it", returncode=1
        )
    if not request.config.option.leave:
        request.addfinalizer(uninstall)
    # Every pod of the run, the operator's too, has to pass the strictest Pod Security level.
    labels = {"pod-security.kubernetes.io/enforce": "restricted"}
    for name in (NAMESPACE, OPERATOR_NAMESPACE):
        apply({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name, "labels": labels}})
    prometheus.install(request.config.option.prometheus_image)
    images = {"slim": request.config.option.slim_image, "worker": request.config.option.worker_image}
    run(
        *("helm", "install", "tandem", CHECKOUT / "charts/tandem", f"--namespace={OPERATOR_NAMESPACE}"),
        f"--set=prometheusUrl={prometheus.URL}",
        *("--set-json", f"images={json.dumps(images)}", "--wait", "--timeout=5m"),
    )


def uninstall():
    run("helm", "uninstall", "tandem", f"--namespace={OPERATOR_NAMESPACE}", "--ignore-not-found")
    kubectl("delete", "namespace", NAMESPACE, OPERATOR_NAMESPACE, "--ignore-not-found", "--wait=false")
    kubectl("delete", "crd", *CRDS, "--ignore-not-found")


@pytest.fixture(scope="session")
def models(request, run_folder, operator):
    """The claim `models`, which holds `tiny`, `other`, `strange`, and `tiny` as the hub's cache would."""
    once(run_folder / "loaded", lambda: load_models(request))


def load_models(request):
    claim = {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}}
    apply(
        {"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": {"name": "models"}, "spec": claim}
    )
    container = {
        "name": "loader",
        "image": request.config.option.slim_image,
        "command": ["sleep", "3600"],
        "volumeMounts": [{"name": "models", "mountPath": "/models"}],
        "securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
    }
    user = {"runAsNonRoot": True, "runAsUser": 65532, "fsGroup": 65532}
    pod = {
        "containers": [container],
        "volumes": [{"name": "models", "persistentVolumeClaim": {"claimName": "models"}}],
        "securityContext": user | {"seccompProfile": {"type": "RuntimeDefault"}},
        "terminationGracePeriodSeconds": 1,
    }
    apply({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "loader"}, "spec": pod})
    archive = model_archive()
    kubectl("wait", "pod/loader", "--for=condition=Ready", "--timeout=5m")
    kubectl("exec", "--stdin", "loader", "--", "tar", "-xC", "/models", stdin=archive)
    kubectl("delete", "pod", "loader", "--wait=false")


def model_archive():
    tiny = {file.name: file.read_bytes() for file in tiny_model().iterdir()}
    strange = tiny | {
        "config.json": json.dumps(json.loads(tiny["config.json"]) | STRANGE_ARCHITECTURE).encode()
    }
    cached, commit = f"hub/models--{HUB_ID.replace('/', '--')}", "0" * 40
    folders = {
        "tiny": tiny,
        "other": {file.name: file.read_bytes() for file in tiny_model("qwen2").iterdir()},
        "strange": strange,
        f"{cached}/snapshots/{commit}": tiny,
        f"{cached}/refs": {"main": commit.encode()},
    }
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for folder, files in folders.items():
            for name, content in files.items():
                entry = tarfile.TarInfo(f"{folder}/{name}")
                entry.size = len(content)
                archive.addfile(entry, io.BytesIO(content))
    return buffer.getvalue()


@pytest.fixture(scope="session")
def tiny_spec(request, models):
    engine = {"device": request.config.option.device, "dtype": "float32", "kvTokens": 4096}
    return {"model": "pvc://models/tiny", "engine": engine, "router": {"replicas": 1}}
