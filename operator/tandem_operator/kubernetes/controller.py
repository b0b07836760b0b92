"""kopf watches, threads reconcile, and one more thread runs the autoscaler.

The only handlers are raw event handlers, which store nothing on objects and add no finalizer. They just
fill the cache and queue a service, so nothing blocks kopf's loop. A standby replica only waits for the
lease, so it costs the API server nothing else.
"""

import gc
import logging
import signal
import socket
import sys
import threading
import time
import uuid
from functools import partial
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

import kopf

from tandem.config.errors import SetupError
from tandem.config.service import GROUP
from tandem_operator.kubernetes.cache import Cache
from tandem_operator.kubernetes.client import ApiError, Client
from tandem_operator.kubernetes.keys import load_keys
from tandem_operator.kubernetes.lease import Lease
from tandem_operator.kubernetes.objects import (
    CHILD_KINDS,
    KINDS,
    OPTIONAL_KIND,
    SERVICE,
    Key,
    annotation,
    is_deleting,
    key_of,
)
from tandem_operator.kubernetes.pods import Images
from tandem_operator.kubernetes.queue import WorkQueue
from tandem_operator.kubernetes.reconcile import RESYNC_S, Reconciler
from tandem_operator.kubernetes.scaler import Scaler

log = logging.getLogger(__name__)

THREADS = 8
GATHER_S = 0.2  # events come in bursts, and one look serves a whole burst
RETRY_S = 5.0
RELIST_S = 60.0  # a watch that starts afresh does not tell what was deleted while it was away


def run(
    images: Images, namespace: str | None, home: str, prometheus: str | None, health_port: int | None
) -> None:
    """Operate on `namespace`, or on all, until SIGTERM or SIGINT. `home` has the operator's own objects."""
    client = Client(connections=THREADS + 2)
    try:
        _relist(client, Cache(), namespace)  # kopf would wait in silence for a missing CRD
        keys = load_keys(client, home)
    except ApiError as error:
        raise SetupError(str(error)) from None
    if health_port:
        _answer_probes(health_port)
    for number in (signal.SIGTERM, signal.SIGINT):  # until kopf takes them
        signal.signal(number, lambda *_: sys.exit(0))
    lease, stop = Lease(client, home, f"{socket.gethostname()}_{uuid.uuid4().hex[:8]}"), threading.Event()
    keeper = threading.Thread(target=lease.keep, args=(stop,))
    keeper.start()
    try:
        lease.wait_until_held()
        cache = Cache()
        while not _try_to_list(client, cache, namespace):  # a reconcile must see all that exists
            time.sleep(RETRY_S)
        queue: WorkQueue[Key] = WorkQueue()
        scaler = Scaler(cache, images, keys, prometheus, partial(queue.add, urgent=True))
        reconciler = Reconciler(client, cache, images, keys, scaler, home)
        for _ in range(THREADS):
            threading.Thread(target=_work, args=(queue, lease, reconciler), daemon=True).start()
        threading.Thread(target=scaler.run, args=(lease.is_held,), daemon=True).start()
        threading.Thread(target=_keep_listing, args=(client, cache, namespace), daemon=True).start()
        gc.freeze()  # or each full collection would go through all that the imports have made
        kopf.run(
            registry=_handlers(cache, queue),
            settings=_settings(),
            clusterwide=not namespace,
            namespaces=[namespace] if namespace else [],
            standalone=True,
        )
    finally:
        stop.set()
        keeper.join()


class _Probe(BaseHTTPRequestHandler):
    timeout = 10

    def do_GET(self) -> None:
        self.send_response(HTTPStatus.OK if self.path == "/live" else HTTPStatus.NOT_FOUND)
        self.end_headers()

    def log_message(self, format: str, *args: Any) -> None:
        pass


def _answer_probes(port: int) -> None:
    try:
        server = ThreadingHTTPServer(("", port), _Probe)
    except (OSError, OverflowError) as error:
        raise SetupError(f"cannot listen on port {port} ({error}): set another --health-port") from None
    threading.Thread(target=server.serve_forever, daemon=True).start()


def _relist(client: Client, cache: Cache, namespace: str | None) -> None:
    for kind in ("InferenceService", *CHILD_KINDS, OPTIONAL_KIND):
        try:
            cache.replace(
                kind, *client.find(kind, namespace, None if kind == "InferenceService" else SERVICE)
            )
        except ApiError as error:
            missing = error.status == HTTPStatus.NOT_FOUND
            if not (missing and kind == OPTIONAL_KIND):
                cause = "its CRD is not installed" if missing else error
                raise ApiError(error.status, f"cannot list {KINDS[kind].plural}: {cause}") from None


def _try_to_list(client: Client, cache: Cache, namespace: str | None) -> bool:
    try:
        _relist(client, cache, namespace)
    except ApiError as error:
        log.warning("%s", error)
        return False
    return True


def _keep_listing(client: Client, cache: Cache, namespace: str | None) -> None:
    while True:
        time.sleep(RELIST_S)
        _try_to_list(client, cache, namespace)


def _work(queue: WorkQueue[Key], lease: Lease, reconciler: Reconciler) -> None:
    while True:
        with queue.take() as key:
            lease.wait_until_held()
            try:
                if delay := reconciler.reconcile(key):
                    queue.add(key, delay)
            except ApiError as error:
                log.warning("%s/%s: will look again: %s", *key, error)
                queue.add(key, RETRY_S)
            except Exception:  # one broken service must not end the thread that serves the others
                log.exception("%s/%s: reconcile failed", *key)
                queue.add(key, RESYNC_S)


def _handlers(cache: Cache, queue: WorkQueue[Key]) -> kopf.OperatorRegistry:
    async def changed(event: Any, **_: Any) -> None:
        obj = event["object"]
        (cache.remove if event["type"] == "DELETED" else cache.put)(obj)
        namespace, name = key_of(obj)
        if obj["kind"] == "InferenceService":
            # A new spec or a lost child calls for children. Most other events only change a status.
            urgent = obj["metadata"]["generation"] != obj.get("status", {}).get("observedGeneration")
        else:
            name, urgent = annotation(obj, SERVICE), event["type"] == "DELETED" or is_deleting(obj)
        if name:
            queue.add((namespace, name), GATHER_S, urgent)

    registry = kopf.OperatorRegistry()
    kopf.on.login(registry=registry)(kopf.login_via_client)
    for kind in ("InferenceService", *CHILD_KINDS):
        kopf.on.event(*_resource(kind), id=kind, registry=registry)(changed)
    return registry


def _settings() -> kopf.OperatorSettings:
    settings = kopf.OperatorSettings()
    settings.posting.enabled = False  # or log lines would become Events
    settings.scanning.disabled = True  # needs no right to watch namespaces and CRDs
    settings.persistence.progress_storage = kopf.AnnotationsProgressStorage(prefix=GROUP)
    settings.persistence.diffbase_storage = kopf.AnnotationsDiffBaseStorage(prefix=GROUP)
    # Without these, a connection that dies in silence leaves a watch deaf.
    settings.watching.connect_timeout = 10
    settings.watching.server_timeout = 300
    settings.watching.client_timeout = 330
    for kind in CHILD_KINDS:  # filtered by the server: the cluster's other pods cost us nothing
        settings.watching.label_selectors[_resource(kind)] = SERVICE
    return settings


def _resource(kind: str) -> tuple[str, str, str]:
    group, _, version = KINDS[kind].api_version.rpartition("/")
    return group, version, KINDS[kind].plural
