"""Whether a new request may join the queue."""


class Overloaded(Exception):
    """The queue is full. The message says how full."""

    def __init__(self, message: str, retry_after: int) -> None:
        super().__init__(message)
        self.retry_after = retry_after  # seconds
