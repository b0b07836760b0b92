"""Notes which workers a stream stays on, for traces. It stands before a choice only while tracing is on."""

from time import monotonic

from tandem.api.answer.choice import Choice
from tandem.api.guards.exchange import Stay
from tandem.router.stream import Leg


class StayWatcher:
    def __init__(self, choice: Choice, stays: list[Stay]) -> None:
        self._choice, self._stream, self._stays = choice, choice.stream, stays
        self._stream.phases = []
        self._leg: Leg | None = None
        self._stay: Stay | None = None
        self._seen = monotonic()  # when the stream last made progress

    def started(self) -> None:
        self._at("prefill", self._stream.prefill or self._stream.leg)

    def read(self, token: int, hold: bool) -> bool:
        stream = self._stream
        if len(stream.output) == 1:
            self.started()
        else:
            self._at("decode", stream.leg)
        self._seen = monotonic()
        if len(stream.output) == 1 < stream.max_tokens:
            self._at("decode", stream.leg)
        return self._choice.read(token, hold)

    def flush(self) -> None:
        self._choice.flush()

    def ended(self) -> None:
        if self._stay:
            self._stay.end = monotonic()
        self._choice.ended()

    def _at(self, phase: str, leg: Leg | None) -> None:
        stay = self._stay
        if not (leg and leg.link.status) or (stay and leg is self._leg and stay.phase == phase):
            return
        if stay:
            stay.end, stay.lost = self._seen, stay.phase == phase
        worker = leg.link.status
        self._leg, self._stay = leg, Stay(phase, self._choice.index, worker.id, worker.role, self._seen)
        self._stays.append(self._stay)
