"""One stream's part of an answer.

`read` is called from the worker's link, and writes each event straight to the socket. What cannot be written
now (the answer is not streamed, or the client is behind) is kept as text and goes out with the next event, so
a choice never holds more than its answer.
"""

import asyncio
from collections.abc import Callable
from typing import NamedTuple

from msgspec.json import encode

from tandem.api.detokenizer import Detokenizer
from tandem.api.parsers.pieces import Piece
from tandem.api.stops import Stops
from tandem.router.stream import Stream

BEHIND_BYTES = 32 << 10  # unsent, on top of the kernel's full buffer
FINISHED = ("stop", "length")


class Delta(NamedTuple):
    """What a choice has to tell since it last did."""

    pieces: list[Piece]
    tokens: range = range(0)  # of the output, for a choice that reports tokens
    finish_reason: str | None = None

    @property
    def text(self) -> str:
        return "".join([piece.text for piece in self.pieces if piece.kind == "content"])


class Events(NamedTuple):
    """How a streamed choice is written."""

    transport: asyncio.Transport
    of_delta: Callable[["Choice", Delta], bytes]
    around_text: tuple[bytes, bytes] | None  # an event of text alone is these two around a JSON string


class Choice:
    """A choice that is only text. This is the path that most tokens take, so it does little for each."""

    calls = 0
    reasoning_tokens = 0

    def __init__(self, index: int, stream: Stream, detokenizer: Detokenizer, stops: Stops | None) -> None:
        self.index, self.stream, self.stops = index, stream, stops
        self.streamed = False
        self.changed: Callable[[Choice], None]  # tells the response's task that it has work
        self._detokenizer = detokenizer
        self._unsent: list[str] = []
        self._transport: asyncio.Transport | None = None
        self._chunk, self._chunk_size = b"", 0  # a text event's format, and its size without the text

    def read(self, token: int, hold: bool) -> bool:
        text = self._detokenizer.push(token)
        stops = self.stops
        self._unsent.append(text if stops is None else stops.push(text))
        if stops is not None and stops.found:
            return True
        if not hold:
            self.flush()
        return False

    def flush(self) -> None:
        transport = self._transport
        if transport is None:
            if self.streamed and self.stream.output:
                self.changed(self)
        elif transport.get_write_buffer_size() <= BEHIND_BYTES and not transport.is_closing():
            self._write(transport)

    def ended(self) -> None:
        self._transport = None
        self.changed(self)

    def attach(self, events: Events) -> None:
        """From now on, write to the client directly."""
        assert events.around_text
        before, after = events.around_text
        # One event as one chunk of HTTP/1.1, which is how the server frames a body of unknown length.
        self._chunk = b"%%x\r\n%b%%b%b\r\n" % (before.replace(b"%", b"%%"), after)
        self._chunk_size = len(before) + len(after)
        self._transport = events.transport

    def take(self) -> Delta:
        """What has not been told. Once the stream has finished, that is all the rest."""
        text, reason = "".join(self._unsent), self._finish_reason()
        self._unsent.clear()
        if reason:
            text += self._held_text()
        return Delta([Piece("content", text)] if text else [], finish_reason=self._finish_reason())

    def _write(self, transport: asyncio.Transport) -> None:
        text = "".join(self._unsent)
        self._unsent.clear()
        if text:
            quoted = encode(text)
            transport.write(self._chunk % (self._chunk_size + len(quoted), quoted))

    def _finish_reason(self) -> str | None:
        """None too for a stream that was cut short: what it holds may be part of a stop or a character."""
        if self.stream.outcome not in FINISHED:
            return None
        return "stop" if self.stops and self.stops.found else self.stream.outcome

    def _held_text(self) -> str:
        if self.stops is None:
            return self._detokenizer.flush()
        return "" if self.stops.found else self.stops.push(self._detokenizer.flush()) + self.stops.flush()
