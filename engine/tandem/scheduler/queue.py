"""The requests that wait for pages and a row, in the order in which they get them.

The most urgent goes first, and among equals the oldest. But every `FAIR_TURN`th place goes to the oldest of
all, so a request with n ahead of it starts within `FAIR_TURN` * (n + 1) admissions, whatever arrives later.

Requests that are fetched from a prefill worker wait in a line of their own. Neither line may get more than
`LEAD_SECONDS` of arrivals ahead of the other, or a steady flow in one would starve the other.
"""

from collections import OrderedDict
from collections.abc import Iterator

from tandem.scheduler.request import Request

FAIR_TURN = 4
LEAD_SECONDS = 10.0


class WaitQueue:
    def __init__(self) -> None:
        self.tokens = 0
        self._all: OrderedDict[Request, None] = OrderedDict()
        self._by_priority: dict[int, OrderedDict[Request, None]] = {}
        self._turn = 1

    def __len__(self) -> int:
        return len(self._all)

    def __contains__(self, request: Request) -> bool:
        return request in self._all

    def __iter__(self) -> Iterator[Request]:
        return iter(self._all)

    def add(self, request: Request, first: bool = False) -> None:
        """`first` is for one that has waited its turn before."""
        for line in (self._all, self._by_priority.setdefault(request.priority, OrderedDict())):
            line[request] = None
            line.move_to_end(request, last=not first)
        self.tokens += len(request.tokens)

    def head(self) -> Request:
        return next(iter(self._by_priority[min(self._by_priority)] if self._turn else self._all))

    def admit(self, request: Request) -> None:
        self._turn = (self._turn + 1) % FAIR_TURN
        self.remove(request)

    def holds_back(self, outsider: Request) -> bool:
        """Whether the first here came long before a request of the other line, or was preempted."""
        first = next(iter(self._all), None)
        return first is not None and (first.arrived or 0.0) + LEAD_SECONDS < (outsider.arrived or 0.0)

    def yields_to(self, outsider: Request) -> bool:
        """The reverse, and never both. One that has started goes on, since a reader may hold pages for it."""
        first = next(iter(self._all))
        return not first.started and (outsider.arrived or 0.0) + LEAD_SECONDS < (first.arrived or 0.0)

    def remove(self, request: Request) -> None:
        line = self._by_priority[request.priority]
        del self._all[request], line[request]
        if not line:
            del self._by_priority[request.priority]
        self.tokens -= len(request.tokens)
