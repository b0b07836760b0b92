"""A real Prometheus as a pod, set up from the PodMonitor and the alerts that Tandem ships."""

import json
import re
from urllib.parse import urlencode

import yaml
from kube import CHECKOUT, LABEL, NAMESPACE, Refused, apply, eventually, get, kubectl

URL = f"http://prometheus.{NAMESPACE}.svc:9090"
PROXY = f"/api/v1/namespaces/{NAMESPACE}/services/prometheus:9090/proxy"


def shipped(name):
    return yaml.safe_load((CHECKOUT / "manifests/monitoring" / name).read_text())["spec"]


def configuration():
    """What the Prometheus Operator would make of the PodMonitor."""
    (endpoint,) = shipped("podmonitor.yaml")["podMetricsEndpoints"]
    pod = "__meta_kubernetes_pod"
    relabelings = [
        {"source_labels": [f"{pod}_container_port_name"], "regex": endpoint["port"], "action": "keep"},
        {"source_labels": ["__meta_kubernetes_namespace"], "target_label": "namespace"},
        {"source_labels": [f"{pod}_name"], "target_label": "pod"},
        *(
            {"source_labels": r["sourceLabels"], "target_label": r["targetLabel"]}
            for r in endpoint["relabelings"]
        ),
    ]
    pods = {
        "role": "pod",
        "namespaces": {"names": [NAMESPACE]},
        "selectors": [{"role": "pod", "label": f"{LABEL}/component,!{LABEL}/leader"}],
    }
    job = {
        "job_name": "tandem",
        "scrape_interval": endpoint["interval"],
        "scrape_timeout": endpoint["scrapeTimeout"],
        "kubernetes_sd_configs": [pods],
        "relabel_configs": relabelings,
    }
    return {"scrape_configs": [job], "rule_files": ["alerts.json"]}


def install(image):
    def make(api_version, kind, **fields):
        apply({"apiVersion": api_version, "kind": kind, "metadata": {"name": "prometheus"}, **fields})

    kubectl("create", "serviceaccount", "prometheus")
    kubectl("create", "role", "prometheus", "--verb=list,watch", "--resource=pods")
    kubectl(
        "create", "rolebinding", "prometheus", "--role=prometheus", f"--serviceaccount={NAMESPACE}:prometheus"
    )
    files = {"prometheus.json": configuration(), "alerts.json": shipped("alerts.yaml")}
    make("v1", "ConfigMap", data={name: json.dumps(content) for name, content in files.items()})
    probe = {"httpGet": {"path": "/-/ready", "port": 9090}, "periodSeconds": 2}
    probe |= {"timeoutSeconds": 30, "failureThreshold": 30}  # a busy machine must not take it out of service
    container = {
        "name": "prometheus",
        "image": image,
        "args": ["--config.file=/config/prometheus.json", "--storage.tsdb.path=/data"],
        "resources": {"requests": {"cpu": "100m"}},  # with none, it would starve beside busy workers
        "readinessProbe": probe,
        "volumeMounts": [{"name": name, "mountPath": f"/{name}"} for name in ("config", "data")],
        "securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
    }
    pod = {
        "serviceAccountName": "prometheus",
        "containers": [container],
        "volumes": [
            {"name": "config", "configMap": {"name": "prometheus"}},
            {"name": "data", "emptyDir": {}},
        ],
        "securityContext": {
            "runAsNonRoot": True,
            "runAsUser": 65532,
            "seccompProfile": {"type": "RuntimeDefault"},
        },
    }
    labels = {"app": "prometheus"}
    template = {"metadata": {"labels": labels}, "spec": pod}
    make("apps/v1", "Deployment", spec={"selector": {"matchLabels": labels}, "template": template})
    make("v1", "Service", spec={"selector": labels, "ports": [{"port": 9090}]})


def stop():
    def is_gone():
        assert not get("pods", "--selector=app=prometheus")

    kubectl("scale", "deployment/prometheus", "--replicas=0")
    eventually(is_gone)


def start():
    kubectl("scale", "deployment/prometheus", "--replicas=1")


def query(text):
    """Fails an assertion while Prometheus is still starting, so that `eventually` asks again."""
    try:
        answer = kubectl("get", f"--raw={PROXY}/api/v1/query?{urlencode({'query': text})}")
    except Refused as error:
        raise AssertionError(error) from None
    return json.loads(answer)["data"]["result"]


def queries_answered():
    metrics = kubectl("get", f"--raw={PROXY}/metrics")
    return float(re.search(r'http_requests_total\{code="200",handler="/api/v1/query"\} (\S+)', metrics)[1])
