"""kopf watches, threads reconcile, and one more thread runs the autoscaler.

The only handlers are raw event handlers, which store nothing on objects and add no finalizer. They just
fill the cache and queue a service, so nothing blocks kopf's loop. A standby replica watches too.
"""

import logging
import socket
import threading
import time
import uuid
from http import HTTPStatus
from typing import Any

import kopf

from tandem.config.errors import SetupError
from tandem.config.service import GROUP
from tandem_operator.kubernetes.cache import Cache
from tandem_operator.kubernetes.client import ApiError, Client
from tandem_operator.kubernetes.keys import load_keys
from tandem_operator.kubernetes.lease import Lease
from tandem_operator.kubernetes.objects import CHILD_KINDS, KINDS, OPTIONAL_KIND, SERVICE, Key, key_of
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
    client, cache = Client(connections=THREADS + 2), Cache()
    try:
        _relist(client, cache, namespace)  # also because kopf would wait in silence for a missing CRD
        keys = load_keys(client, home)
    except ApiError as error:
        raise SetupError(str(error)) from None
    queue: WorkQueue[Key] = WorkQueue()
    lease = Lease(client, home, f"{socket.gethostname()}_{uuid.uuid4().hex[:8]}")
    scaler = Scaler(cache, images, keys, prometheus, queue.add)
    reconciler = Reconciler(client, cache, images, keys, scaler)
    for _ in range(THREADS):
        threading.Thread(target=_work, args=(queue, lease, reconciler), daemon=True).start()
    threading.Thread(target=scaler.run, args=(lease.is_held,), daemon=True).start()
    threading.Thread(target=_keep_listing, args=(client, cache, namespace), daemon=True).start()
    stop = threading.Event()
    keeper = threading.Thread(target=lease.keep, args=(stop,))
    keeper.start()
    try:
        kopf.run(
            registry=_handlers(cache, queue),
            settings=_settings(),
            clusterwide=not namespace,
            namespaces=[namespace] if namespace else [],
            standalone=True,
            liveness_endpoint=f"http://0.0.0.0:{health_port}/live" if health_port else None,
        )
    finally:
        stop.set()
        keeper.join()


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


def _keep_listing(client: Client, cache: Cache, namespace: str | None) -> None:
    while True:
        time.sleep(RELIST_S)
        try:
            _relist(client, cache, namespace)
        except ApiError as error:
            log.warning("%s", error)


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
        if obj["kind"] != "InferenceService":
            name = obj["metadata"].get("annotations", {}).get(SERVICE)
        if name:
            queue.add((namespace, name), GATHER_S)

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
