"""The services and their children, as watches, lists and the answers to our own writes have shown them.

Invariant: an object is never replaced by an older version of itself, and one that was deleted stays so. A
look therefore shows all our own writes, however late their events come.
"""

import threading
from collections.abc import Iterator
from datetime import UTC, datetime

from tandem_operator.kubernetes.objects import SERVICE, Key, Object, key_of, label, owners, slim, stem
from tandem_operator.kubernetes.observed import Observed

_REMEMBERED_DELETIONS = 10_000


class Cache:
    def __init__(self) -> None:
        self._lock = threading.RLock()
        # By namespace and the service's stem, then by kind and name.
        self._families: dict[Key, dict[tuple[str, str], Object]] = {}
        self._deleted: dict[str, int] = {}  # by uid, the last version that it had

    def put(self, obj: Object) -> None:
        with self._lock:
            held = self._families.get(_family(obj), {}).get(_place(obj))
            if _version(obj) > max(_version(held) if held else 0, self._deleted.get(_uid(obj), 0)):
                self._families.setdefault(_family(obj), {})[_place(obj)] = slim(obj)

    def remove(self, obj: Object) -> None:
        with self._lock:
            family = self._families.get(_family(obj), {})
            held = family.get(_place(obj))
            # An object that only lost our label, and has it again, is newer than the event that says so.
            if held and _uid(held) == _uid(obj) and _version(held) <= _version(obj):
                del family[_place(obj)]
                if not family:
                    del self._families[_family(obj)]
            self._deleted[_uid(obj)] = max(_version(obj), self._deleted.get(_uid(obj), 0))
            if len(self._deleted) > _REMEMBERED_DELETIONS:
                del self._deleted[next(iter(self._deleted))]

    def replace(self, kind: str, listed: list[Object], version: int) -> None:
        """Take in a whole list, made at `version`. What is newer than that was missed by it, and stays."""
        present = {(_family(obj), _uid(obj)) for obj in listed}
        with self._lock:
            for held in list(self._all(kind)):
                if (_family(held), _uid(held)) not in present and _version(held) <= version:
                    self.remove(held)
            for obj in listed:
                self.put(obj)

    def services(self) -> list[Key]:
        with self._lock:
            return [key_of(service) for service in self._all("InferenceService")]

    def look(self, key: Key) -> Observed | None:
        namespace, name = key
        with self._lock:
            family = dict(self._families.get((namespace, stem(name)), {}))
        if (service := family.pop(("InferenceService", name), None)) is None:
            return None
        # Users may put our label on objects of their own. Those are not ours to delete.
        children = [
            child
            for _, child in sorted(family.items())
            if child["kind"] == "Pod" or owners(child) == [_uid(service)]
        ]
        return Observed(service, children, datetime.now(UTC))

    def _all(self, kind: str) -> Iterator[Object]:
        return (obj for family in self._families.values() for obj in family.values() if obj["kind"] == kind)


def _family(obj: Object) -> Key:
    namespace, name = key_of(obj)
    return namespace, stem(name) if obj["kind"] == "InferenceService" else label(obj, SERVICE)


def _place(obj: Object) -> tuple[str, str]:
    return obj["kind"], obj["metadata"]["name"]


def _uid(obj: Object) -> str:
    return obj["metadata"]["uid"]


def _version(obj: Object) -> int:
    return int(obj["metadata"]["resourceVersion"])
