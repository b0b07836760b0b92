"""Which of the operator's replicas is active: the one that holds a Kubernetes Lease.

A holder stops working well before the others may take over, and each replica goes by its own clock alone.
kopf's peering is not used: it needs a CRD of its own, and freezes all replicas of equal priority.
"""

import logging
import threading
import time
from datetime import UTC, datetime

from tandem_operator.kubernetes.client import ApiError, Client
from tandem_operator.kubernetes.objects import KINDS, Object

log = logging.getLogger(__name__)

NAME = "tandem-operator"
DURATION_S = 15  # how long a lease must stay unrenewed before another replica takes it
WORK_FOR_S = 10  # how long after a renewal the holder may still start work
RENEW_EVERY_S = 3


class Lease:
    def __init__(self, client: Client, namespace: str, identity: str) -> None:
        self._client = client
        self._namespace = namespace
        self._identity = identity
        self._held_until = 0.0
        self._renewed = threading.Condition()
        self._version = ""
        self._version_seen_at = 0.0

    def is_held(self) -> bool:
        return time.monotonic() < self._held_until

    def wait_until_held(self) -> None:
        with self._renewed:
            self._renewed.wait_for(self.is_held)

    def keep(self, stop: threading.Event) -> None:
        """Take the lease when it is free and renew it until `stop`. Then hand it on at once."""
        while not stop.is_set():
            try:
                self._try_to_hold()
            except ApiError as error:
                log.warning("cannot take or renew the lease: %s", error)
            stop.wait(RENEW_EVERY_S)
        if self.is_held():
            self._held_until = 0.0
            try:
                self._client.apply(self._lease(holder=""))
            except ApiError as error:
                log.warning("cannot hand on the lease, which will expire instead: %s", error)

    def _try_to_hold(self) -> None:
        began = time.monotonic()
        current = self._client.get("Lease", self._namespace, NAME)
        if current is None:
            self._version = ""
            written = self._client.create(self._lease(self._identity))
        else:
            if current["metadata"]["resourceVersion"] != self._version:
                self._version, self._version_seen_at = (
                    current["metadata"]["resourceVersion"],
                    time.monotonic(),
                )
            another_holds = current["spec"].get("holderIdentity", "") not in ("", self._identity)
            if another_holds and began - self._version_seen_at < DURATION_S:
                self._held_until = 0.0
                return
            written = self._client.apply(self._lease(self._identity))
        if not self.is_held():
            log.info("%s is the active replica", self._identity)
        self._version = written["metadata"]["resourceVersion"]
        with self._renewed:
            self._held_until = began + WORK_FOR_S
            self._renewed.notify_all()

    def _lease(self, holder: str) -> Object:
        """It names the version last seen, so of two replicas that write at once, one fails."""
        return {
            "apiVersion": KINDS["Lease"].api_version,
            "kind": "Lease",
            "metadata": {"name": NAME, "namespace": self._namespace, "resourceVersion": self._version},
            "spec": {
                "holderIdentity": holder,
                "leaseDurationSeconds": DURATION_S,
                "renewTime": f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%S.%fZ}",
            },
        }
