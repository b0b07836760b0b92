"""One streamed answer: when its parts came, and what they amount to.

While requests run, chunks are only stored with their times, so that the client is not what is measured.
"""

import itertools
import json
import re
from dataclasses import dataclass
from typing import Any

from tandem.bench.load import Request

# Inside a JSON string a quote is escaped, so these match keys and never the model's own words.
SOME_TEXT = re.compile(rb'"(?:text|content|reasoning|reasoning_content|arguments)": ?"[^"]')
USAGE = re.compile(rb'"usage": ?\{')
ERROR = re.compile(rb'"error": ?[{"]|"object": ?"error"')
FINISHED = re.compile(rb'(?m)^data: ?\[DONE\]|"finish_reason": ?"')


@dataclass(frozen=True)
class Answer:
    """A request that succeeded. Times are in seconds."""

    ttft: float
    tpot: float
    stall: float  # the longest wait between two chunks, after the first text
    input_tokens: int | None  # unknown for a text prompt if the server reports no usage
    output_tokens: int
    cached_tokens: int | None
    events: int
    words: int  # of the yardstick's tokenizer, in which every token is one


@dataclass(frozen=True)
class Failure:
    reason: str


class Stream:
    def __init__(self, request: Request, start: float) -> None:
        prompt = request.get("prompt")
        self._prompt_tokens = len(prompt) if isinstance(prompt, list) else None
        self._owed_tokens = request.get("max_tokens") if request.get("ignore_eos") else None
        self._start = start
        self._chunks: list[bytes] = []
        self._arrivals: list[float] = []
        self._tail = b""

    def add(self, chunk: bytes, now: float) -> None:
        self._chunks.append(chunk)
        if self._arrivals or SOME_TEXT.search(self._tail + chunk):
            self._arrivals.append(now)
        else:
            self._tail = (self._tail + chunk)[-32:]  # the network may cut the key in two

    def outcome(self, status: int, end: float) -> Answer | Failure:
        body = b"".join(self._chunks)
        if status != 200:
            return Failure(f"HTTP {status}: {explain(body)}")
        if error := ERROR.search(body):
            return Failure(f"an error in the stream: {explain(_event_at(body, error.start()))}")
        events = body.count(b"\ndata:") + body.startswith(b"data:")
        if not events:
            return Failure(f"the answer is not an event stream: {explain(body)}")
        if not FINISHED.search(body):
            return Failure("the stream ended before its answer did")
        try:
            usage = _usage(body)
            tokens = int(usage["completion_tokens"]) if usage else len(SOME_TEXT.findall(body))
            input_tokens = int(usage["prompt_tokens"]) if "prompt_tokens" in usage else self._prompt_tokens
            cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens")
        except (ValueError, LookupError, TypeError, AttributeError):
            return Failure("the stream's usage is not in OpenAI's format")
        if self._owed_tokens and usage and tokens != self._owed_tokens:
            return Failure(f"asked for {self._owed_tokens} tokens with ignore_eos, and got {tokens}")
        first = self._arrivals[0] if self._arrivals else end
        return Answer(
            ttft=first - self._start,
            tpot=(end - first) / max(tokens - 1, 1),
            stall=max(
                (later - earlier for earlier, later in itertools.pairwise(self._arrivals)), default=0.0
            ),
            input_tokens=input_tokens,
            output_tokens=tokens,
            cached_tokens=cached,
            events=events,
            words=body.count(b" w"),
        )


def explain(body: bytes) -> str:
    """The message in an error's body, on one line."""
    message: Any = body.decode(errors="replace")
    try:
        message = json.loads(message)
    except ValueError:
        message = message or "no message"
    for key in ("error", "detail", "message"):
        if isinstance(message, dict):
            message = message.get(key, message)
    return " ".join(str(message).split())[:300]


def _usage(body: bytes) -> dict[str, Any]:
    """The last usage in a stream: some servers send a running count with every event."""
    found = [match.start() for match in USAGE.finditer(body)]
    return dict(json.loads(_event_at(body, found[-1]))["usage"]) if found else {}


def _event_at(body: bytes, position: int) -> bytes:
    return body[body.rfind(b"\n", 0, position) + 1 :].partition(b"\n")[0].removeprefix(b"data:")
