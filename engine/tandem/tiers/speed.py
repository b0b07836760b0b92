"""A measured speed, from which a worker or a router decides whether to move pages or compute them."""

from collections import deque
from time import monotonic

MIN_SAMPLES = 3


class Speed:
    """Of the last few pieces of work, but for the slowest, which may have paid for a start or a pause."""

    def __init__(self, forget_seconds: float = 60.0) -> None:
        """What was found too slow is not used, so not measured: it gets another chance by being forgotten."""
        self._forget_seconds = forget_seconds
        self._samples: deque[tuple[int, float]] = deque(maxlen=16)
        self._ended = self._per_second = 0.0

    @property
    def per_second(self) -> float:
        """0 if it is not known."""
        return self._per_second if monotonic() - self._ended < self._forget_seconds else 0.0

    def observe(self, amount: int, started: float) -> None:
        """For work that ends now. Time in which pieces overlap counts once."""
        now = monotonic()
        if started - self._ended > self._forget_seconds:
            self._samples.clear()
            self._per_second = 0.0
        self._samples.append((amount, max(1e-9, now - max(started, self._ended))))
        self._ended = now
        if len(samples := sorted(self._samples, key=lambda sample: sample[0] / sample[1])) >= MIN_SAMPLES:
            amounts, seconds = zip(*samples[1:], strict=True)
            self._per_second = sum(amounts) / sum(seconds)
