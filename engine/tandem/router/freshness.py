"""Which workers missed a weight update, and so must take no request.

An update lasts as long as a worker's process. One that restarts, or is added, has the old weights again. If
the last update came from a folder, it is told to read that too.
"""

import logging
from collections.abc import Iterable

from tandem.protocol.status import Capacity
from tandem.router.link import Link

log = logging.getLogger("tandem.router")

SLOW_SECONDS = 1800.0  # for commands that move all of the weights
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

    async def catch_up(self, link: Link) -> None:
        """Have an outdated worker read the last update's folder. It is asked once for each connection."""
        if not (link.outdated and link.status and link.status.capacity):
            return
        newest = self._newest[link.status.capacity.origin]
        if link.told_of_update == newest.updated_at:
            return
        link.told_of_update = newest.updated_at
        # Even with no folder: only the worker knows whether it is just slower to commit the same update.
        path, digest = newest.updated_from or (None, "")
        missed = {"path": path, "digest": digest, "updated_at": newest.updated_at}
        cause = (await link.call("weights.catch_up", missed, SLOW_SECONDS, stalls=True)).error
        if cause and link.outdated:
            log.warning("worker %s gets no request, since it %s (%s)", link.id, ADVICE, cause)
