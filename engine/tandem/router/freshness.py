"""Which workers missed a weight update, and so must take no request.

An update lasts as long as a worker's process. One that restarts, or is added, has the old weights again.
"""

from collections.abc import Iterable

from tandem.protocol.status import Capacity
from tandem.router.link import Link

ADVICE = "missed the last weight update: send a whole one to /admin/weights"


class Freshness:
    def __init__(self) -> None:
        # By the weights that were replaced, so that another model starts afresh. It outlasts the workers.
        self._newest: dict[str, Capacity] = {}

    def mark(self, links: Iterable[Link]) -> None:
        loaded = [(link, link.status.capacity) for link in links if link.status and link.status.capacity]
        for _, own in loaded:
            if own.updated_at >= self._newest.get(own.origin, own).updated_at:
                self._newest[own.origin] = own
        for link, own in loaded:
            link.outdated = own.updated_at < self._newest[own.origin].updated_at
