"""Times the requests that a router traces, from their arrival to their first token here.

The router makes spans of these, so a worker needs no collector's address. Other requests cost nothing.
"""

from dataclasses import dataclass
from time import monotonic

from tandem.protocol.connection import Connection
from tandem.protocol.framing import encode
from tandem.protocol.messages import Output, Phase
from tandem.protocol.status import Load
from tandem.scheduler.request import Request


@dataclass(slots=True)
class _Times:
    router: Connection
    arrived: float
    paged: float = 0.0  # it has pages, which a tier fills
    launched: float = 0.0


class Phases:
    def __init__(self) -> None:
        self.open: dict[Request, _Times] = {}

    def add(self, request: Request, router: Connection) -> None:
        self.open[request] = _Times(router, monotonic())

    def look(self, launched_at: float, load: Load) -> None:
        """Call it after each turn and before its tokens are sent, with the time of the newest launch."""
        now = monotonic()
        for request, times in list(self.open.items()):
            if request.started:
                times.launched = times.launched or launched_at
            elif request.pages:
                times.paged = times.paged or now
            if request.arrived is None or request.ended:
                del self.open[request]
                times.router.send(encode(Output(load, phases=_phases(request.id, times, now))))


def _phases(request_id: int, times: _Times, now: float) -> list[Phase]:
    computing = now - times.launched if times.launched else 0.0
    fetching = now - times.paged if times.paged else computing
    phases = [Phase(request_id, "queue", now - times.arrived, fetching)]
    if times.paged:
        phases.append(Phase(request_id, "fetch", fetching, computing))
    if times.launched:
        phases.append(Phase(request_id, "compute", computing, 0.0))
    return phases
