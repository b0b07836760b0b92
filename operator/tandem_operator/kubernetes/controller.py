"""kopf watches, and threads reconcile.

The only handlers are raw event handlers, which store nothing on objects and add no finalizer. They just
queue a service's name, so nothing blocks kopf's loop. A standby replica watches too, to be ready.
"""

import logging
import socket
import threading
import uuid
from http import HTTPStatus
from typing import Any

import kopf

from tandem.config.errors import SetupError
from tandem.config.service import GROUP
from tandem_operator.kubernetes.client import ApiError, Client
from tandem_operator.kubernetes.lease import Lease
from tandem_operator.kubernetes.objects import CHILD_KINDS, KINDS, SERVICE
from tandem_operator.kubernetes.pods import Images
from tandem_operator.kubernetes.queue import WorkQueue
from tandem_operator.kubernetes.reconcile import Reconciler

log = logging.getLogger(__name__)

THREADS = 4
GATHER_S = 0.2  # events come in bursts, and one look serves a whole burst
RETRY_S = 5.0
RESYNC_S = 30.0  # covers lost events, and what no event tells, such as a quota that now has room

Queue = WorkQueue[tuple[str, str]]  # of a service's namespace and name


def run(images: Images, lease_namespace: str, health_port: int | None) -> None:
    """Operate until SIGTERM or SIGINT."""
    client = Client(connections=THREADS + 1)
    _check_access(client)
    queue: Queue = WorkQueue()
    lease = Lease(client, lease_namespace, f"{socket.gethostname()}_{uuid.uuid4().hex[:8]}")
    reconciler = Reconciler(client, images)
    for _ in range(THREADS):
        threading.Thread(target=_work, args=(queue, lease, reconciler), daemon=True).start()
    stop = threading.Event()
    keeper = threading.Thread(target=lease.keep, args=(stop,))
    keeper.start()
    try:
        kopf.run(
            registry=_handlers(queue),
            settings=_settings(),
            clusterwide=True,
            standalone=True,
            liveness_endpoint=f"http://0.0.0.0:{health_port}/live" if health_port else None,
        )
    finally:
        stop.set()
        keeper.join()


def _check_access(client: Client) -> None:
    """kopf would wait in silence for a CRD that is not there."""
    for kind in ("InferenceService", *CHILD_KINDS):
        try:
            client.find(kind, None, label_selector=SERVICE, limit=1)
        except ApiError as error:
            cause = "its CRD is not installed" if error.status == HTTPStatus.NOT_FOUND else error
            raise SetupError(f"cannot list {KINDS[kind].plural}: {cause}") from None


def _work(queue: Queue, lease: Lease, reconciler: Reconciler) -> None:
    while True:
        with queue.take() as key:
            lease.wait_until_held()
            try:
                if reconciler.reconcile(*key):
                    queue.add(key, RESYNC_S)
            except ApiError as error:
                log.warning("%s/%s: will look again: %s", *key, error)
                queue.add(key, RETRY_S)
            except Exception:  # one broken service must not end the thread that serves the others
                log.exception("%s/%s: reconcile failed", *key)
                queue.add(key, RESYNC_S)


def _handlers(queue: Queue) -> kopf.OperatorRegistry:
    async def service_changed(body: kopf.Body, **_: Any) -> None:
        queue.add((body["metadata"]["namespace"], body["metadata"]["name"]), GATHER_S)

    async def child_changed(body: kopf.Body, **_: Any) -> None:
        if name := body.metadata.annotations.get(SERVICE):
            queue.add((body["metadata"]["namespace"], name), GATHER_S)

    registry = kopf.OperatorRegistry()
    kopf.on.login(registry=registry)(kopf.login_via_client)
    kopf.on.event(*_resource("InferenceService"), registry=registry)(service_changed)
    for kind in CHILD_KINDS:
        kopf.on.event(*_resource(kind), id=kind, registry=registry)(child_changed)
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
