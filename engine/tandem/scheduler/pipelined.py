"""The scheduler of a worker with several pipeline stages.

The first stage does not see what the last one samples. So a step holds only tokens that the host knows, and
carries them. Streams take turns, so that each stage has a step to work on.
"""

from tandem.protocol.status import Capacity
from tandem.scheduler.request import Request
from tandem.scheduler.scheduler import Scheduler
from tandem.scheduler.step import Step


class PipelinedScheduler(Scheduler):
    def __init__(self, capacity: Capacity) -> None:
        super().__init__(capacity)
        self._stages = capacity.stages

    def schedule(self) -> Step | None:
        step = super().schedule()
        if step:
            batch = self._in_flight[-1]
            requests = [*batch.sampling[: batch.decodes], *(request for request, _ in batch.chunks)]
            entries = zip(requests, step.starts, step.counts, strict=True)
            step.tokens = b"".join(request.tokens[start : start + count] for request, start, count in entries)
        return step

    def _due(self) -> list[Request]:
        known = [request for request in self._decoding if request.computed < len(request.tokens)]
        # Those that wait for a page or a grammar stay on the list, and must not use up the others' turn.
        room, due = -(-len(self._decoding) // self._stages), []
        for request in known:
            if room:
                due.append(request)
                room -= request.computed != request.check_at
        return due
