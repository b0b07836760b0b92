"""A stream's tokens as an HTTP response.

The response's task sleeps through the stream: `read` is called from the worker's link, and writes each
event straight to the socket. Text that cannot be written now (the answer is not streamed, or the client is
behind) is kept as text and goes out with the next event, so a response never holds more than its answer.

Headers wait for the first token, so that a request which fails before it gets a true status.
"""

import asyncio

from msgspec.json import encode
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from tandem.api.detokenizer import Detokenizer
from tandem.api.errors import CLIENT_LEFT, ApiError, unavailable
from tandem.api.server import transport_of
from tandem.api.shapes import DONE, CompletionShape, event
from tandem.api.stops import Stops
from tandem.router.dispatcher import Dispatcher
from tandem.router.stream import Stream

BEHIND_BYTES = 32 << 10  # unsent, on top of the kernel's full buffer
EVENT_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


class Answer(Response):
    def __init__(
        self,
        dispatcher: Dispatcher,
        stream: Stream,
        detokenizer: Detokenizer,
        stops: list[str],
        shape: CompletionShape,
        streamed: bool,
    ) -> None:
        self.background = None
        self._dispatcher, self._stream, self._shape, self._streamed = dispatcher, stream, shape, streamed
        self._detokenizer = detokenizer
        self._stops = Stops(stops) if stops else None
        self._unsent: list[str] = []
        self._transport: asyncio.Transport | None = None  # set once the headers of a streamed answer are out
        self._chunk, self._chunk_size = b"", 0  # a text event's format, and its size without the text
        self._progress = asyncio.Event()

    def read(self, token: int, hold: bool) -> bool:
        text = self._detokenizer.push(token)
        stops = self._stops
        self._unsent.append(text if stops is None else stops.push(text))
        if stops is not None and stops.found:
            return True
        if not hold:
            self.flush()
        return False

    def flush(self) -> None:
        transport = self._transport
        if transport is None:
            if self._streamed and self._unsent:
                self._progress.set()
            return
        if transport.get_write_buffer_size() > BEHIND_BYTES or transport.is_closing():
            return
        if text := self._take_unsent():
            quoted = encode(text)
            transport.write(self._chunk % (self._chunk_size + len(quoted), quoted))

    def ended(self) -> None:
        self._progress.set()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        stream, transport = self._stream, transport_of(scope)
        stream.reader = self
        if transport.is_closing():
            self._dispatcher.metrics.requests.labels(CLIENT_LEFT).inc()
            return
        self._dispatcher.start(stream)
        watcher = asyncio.create_task(self._abort_on_disconnect(receive))
        try:
            await self._progress.wait()
            if self._streamed and stream.outcome in (None, "stop", "length"):
                await self._send_events(transport, send)
            elif error := self._error():
                await error.response()(scope, receive, send)
            else:
                body = self._shape.whole(*self._rest(), stream)
                await Response(body, media_type="application/json")(scope, receive, send)
        finally:
            watcher.cancel()
            self._dispatcher.abort(stream)
            error = self._error()
            self._dispatcher.metrics.requests.labels(error.status if error else 200).inc()

    async def _abort_on_disconnect(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self._dispatcher.abort(self._stream)

    async def _send_events(self, transport: asyncio.Transport, send: Send) -> None:
        stream, events = self._stream, self._shape.opening()
        before, after = self._shape.around_text()
        await send({"type": "http.response.start", "status": 200, "headers": EVENT_HEADERS})
        if stream.outcome is None:
            if text := self._take_unsent():
                events += before + encode(text) + after
            await send({"type": "http.response.body", "body": events, "more_body": True})
            events = b""
            # One event as one chunk of HTTP/1.1, which is how the server frames a body of unknown length.
            self._chunk = b"%%x\r\n%b%%b%b\r\n" % (before.replace(b"%", b"%%"), after)
            self._chunk_size = len(before) + len(after)
            self._transport = transport
            while stream.outcome is None:
                self._progress.clear()
                await self._progress.wait()
        text, finish_reason = self._rest()
        if error := self._error():
            events += (before + encode(text) + after if text else b"") + event(error.body()) + DONE
        else:
            events += self._shape.closing(text, finish_reason, stream)
        await send({"type": "http.response.body", "body": events})

    def _take_unsent(self) -> str:
        text = "".join(self._unsent)
        self._unsent.clear()
        return text

    def _rest(self) -> tuple[str, str]:
        """After the stream's end: the text that has not been sent, and the finish reason."""
        text, stops, outcome = self._take_unsent(), self._stops, self._stream.outcome
        if outcome not in ("stop", "length"):  # cut short: what is held may be part of a stop or a character
            return text, ""
        if stops is None:
            return text + self._detokenizer.flush(), outcome
        if not stops.found:
            text += stops.push(self._detokenizer.flush()) + stops.flush()
        return text, "stop" if stops.found else outcome

    def _error(self) -> ApiError | None:
        match self._stream.outcome:
            case "invalid":
                return ApiError(self._stream.detail)
            case "unavailable":
                return unavailable(self._stream.detail)
            case "aborted":
                return ApiError("the client went away", status=CLIENT_LEFT)
        return None
