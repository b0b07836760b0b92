"""Tells the routers that ask which pages this worker has, in any tier. With none asking it costs nothing."""

from collections import deque
from collections.abc import MutableSequence, Sequence
from itertools import chain, islice
from typing import Protocol

from tandem.cache.names import pack_keys
from tandem.protocol.connection import Connection
from tandem.protocol.framing import encode
from tandem.protocol.messages import Holdings

MAX_KEYS = 1 << 20  # in one message: 8 MiB, well under what a link may have waiting


class Store(Protocol):
    changed: MutableSequence[bytes] | None

    def __contains__(self, name: bytes) -> bool: ...

    def names(self) -> list[bytes]: ...


class Watchers:
    def __init__(self, stores: Sequence[Store]) -> None:
        """`stores` are the tiers, the fastest first."""
        self._stores = stores
        self._connections: set[Connection] = set()
        self._changed: deque[bytes] = deque()  # the disk's thread appends too

    def add(self, connection: Connection) -> None:
        self._connections.add(connection)
        for store in self._stores:
            store.changed = self._changed
        connection.send(self._everything())

    def remove(self, connection: Connection) -> None:
        self._connections.discard(connection)
        if not self._connections:
            for store in self._stores:
                store.changed = None

    def flush(self) -> None:
        if not (changed := self._changed):
            return
        names = {changed.popleft() for _ in range(len(changed))}
        gone = names
        for store in self._stores:
            gone = {name for name in gone if name not in store}
        if len(names) > MAX_KEYS:
            frame = self._everything()
        else:
            frame = encode(Holdings(removed=pack_keys(gone), added=pack_keys(names - gone)))
        for connection in self._connections:
            connection.send(frame)

    def _everything(self) -> bytes:
        names = chain.from_iterable(store.names() for store in self._stores)
        return encode(Holdings(reset=True, added=pack_keys(islice(names, MAX_KEYS))))
