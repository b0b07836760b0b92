"""What `tandem status --service` shows, read with the user's own rights through the API server."""

from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from functools import partial
from typing import Any

from tandem.config.errors import SetupError
from tandem.config.service import ROLES
from tandem_operator.autoscaler import parse_sample
from tandem_operator.autoscaler.readings import WORKER_COUNTERS, WORKER_GAUGES
from tandem_operator.kubernetes.client import ApiError, Client
from tandem_operator.kubernetes.objects import ROLE, SERVICE, Object, condition, label, stem
from tandem_operator.kubernetes.observed import Observed, is_ready, state_of
from tandem_operator.kubernetes.pods import PORT

THREADS = 8


def overview(namespace: str, name: str) -> dict[str, Any]:
    client, ours = Client(connections=THREADS), f"{SERVICE}={stem(name)}"
    try:
        service = client.get("InferenceService", namespace, name)
        children = [
            child for kind in ("WorkerPool", "Pod") for child in client.find(kind, namespace, ours)[0]
        ]
    except ApiError as error:
        raise SetupError(f"cannot read {namespace}/{name} from the cluster: {error}") from None
    if service is None:
        raise SetupError(f"the namespace {namespace} has no InferenceService {name}: give NAMESPACE/NAME")
    observed, status = Observed(service, children, datetime.now(UTC)), service.get("status", {})
    with ThreadPoolExecutor(THREADS) as threads:
        workers = list(threads.map(partial(_worker, client, observed.now), observed.workers()))
    pools = observed.pools()
    return {
        "url": status.get("url", name),
        "healthy": condition(service, "Ready").get("status") == "True",
        "workers": workers,
        "wanted": {role: pools[role]["spec"]["replicas"] for role in ROLES if role in pools},
        "conditions": status.get("conditions", []),
        "decisions": status.get("decisions", []),
    }


def _worker(client: Client, now: datetime, pod: Object) -> dict[str, Any]:
    """One whose metrics cannot be read, as without the right to `pods/proxy`, has no numbers."""
    try:
        sample = parse_sample(client.read_pod(pod, PORT, "/metrics"), 0) if is_ready(pod) else None
    except ApiError:
        sample = None
    metrics = {key: WORKER_GAUGES[key] for key in ("running", "waiting", "waiting_tokens", "pages_in_use")}
    metrics |= {f"{key}_tokens": WORKER_COUNTERS[key] for key in ("prompt", "cached", "fetched")}
    values = sample.values if sample else {}
    numbers = {key: int(values[metric]) for key, metric in metrics.items() if metric in values}
    return {"id": pod["metadata"]["name"], "role": label(pod, ROLE), "state": state_of(pod, now), **numbers}
