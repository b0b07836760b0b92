"""What is known about one HTTP request. Routes add to it, and logs and traces are written from it."""

from dataclasses import dataclass, field
from typing import Any

from starlette.types import Scope

from tandem.api.errors import ApiError
from tandem.router.stream import Stream

KEY = "tandem.exchange"


@dataclass(slots=True)
class Stay:
    """A time that a stream spent on one worker, as the router saw it. Times are monotonic."""

    phase: str  # "prefill" or "decode"
    choice: int
    worker: str
    role: str
    start: float
    end: float = 0.0
    lost: bool = False  # another worker had to take over


@dataclass(slots=True)
class Exchange:
    id: str
    method: str
    path: str
    arrived: float  # monotonic
    traceparent: bytes = b""
    status: int = 500
    error: ApiError | None = None
    body: bytes = b""
    answer_id: str | None = None
    first_token_at: float | None = None  # when a streamed answer began
    streams: list[Stream] = field(default_factory=list)
    stays: list[Stay] | None = None  # a list only while tracing is on

    def figures(self) -> dict[str, Any]:
        """What a log or a trace may say. It holds no text of the client's or the model's."""
        figures: dict[str, Any] = {"answer_id": self.answer_id} if self.answer_id else {}
        if self.error and self.error.code:
            figures["error_code"] = self.error.code
        if self.streams:
            figures["prompt_tokens"] = sum(stream.prompt_len for stream in self.streams)
            figures["cached_tokens"] = sum(stream.cached_tokens or 0 for stream in self.streams)
            figures["output_tokens"] = sum(len(stream.output) for stream in self.streams)
        return figures


def exchange_of(scope: Scope) -> Exchange:
    return scope["state"][KEY]
