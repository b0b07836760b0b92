"""The HTTP response of a request's streams.

Its task sleeps while they run, and wakes only where a choice begins or ends. Headers wait for the first
token, so that a request which fails before it gets a true status. When one stream fails, all end.
"""

import asyncio
from collections.abc import Callable
from time import monotonic
from typing import Any

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from tandem.api.answer.choice import FINISHED, Choice, Events
from tandem.api.answer.stays import StayWatcher
from tandem.api.errors import CLIENT_LEFT, ApiError, overloaded, unavailable
from tandem.api.guards.exchange import Exchange
from tandem.api.server import transport_of
from tandem.api.shapes.base import Shape
from tandem.protocol.options import Options
from tandem.router.dispatcher import Dispatcher
from tandem.router.stream import Stream

# Of one request at a time. The rest wait here, so that one batch cannot fill the workers' queues or links.
OPEN_STREAMS = 256
OPEN_BYTES = 16 << 20
EVENT_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


class Answer(Response):
    def __init__(self, dispatcher: Dispatcher, exchange: Exchange, shape: Shape, streamed: bool) -> None:
        self.background = None
        self._dispatcher, self._exchange, self._shape, self._streamed = dispatcher, exchange, shape, streamed
        self._choices = shape.choices
        self._started = self._ended = 0
        self._at_once = _at_once(self._choices) if len(self._choices) > 1 else 1
        self._due: dict[Choice, None] = {}  # those that have news for the task
        self._progress = asyncio.Event()
        self._error: ApiError | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        transport, exchange = transport_of(scope), self._exchange
        exchange.answer_id, exchange.streams = self._shape.id, [choice.stream for choice in self._choices]
        if transport.is_closing():
            self._fail(_client_left())
        self._start_more()
        watcher = asyncio.create_task(self._watch_client(receive))
        try:
            if self._streamed:
                await self._progress.wait()
            else:
                while not self._error and self._ended < len(self._choices):
                    await self._news()
            if self._error:
                await self._error.response()(scope, receive, send)
            elif self._streamed:
                await self._send_events(transport, send)
            else:
                body = await self._render(self._shape.whole)
                await Response(body, media_type="application/json")(scope, receive, send)
        finally:
            watcher.cancel()
            exchange.error = self._error
            self._dispatcher.metrics.requests.labels(self._error.status if self._error else 200).inc()
            self._abort()
            for choice in self._choices[: self._started]:
                del choice.changed  # they point at each other, and the collector seldom runs

    def _start_more(self) -> None:
        while not self._error and self._started < min(len(self._choices), self._ended + self._at_once):
            choice, stays = self._choices[self._started], self._exchange.stays
            choice.streamed, choice.changed = self._streamed, self._changed
            self._started += 1
            watcher = None if stays is None else StayWatcher(choice, stays)
            choice.stream.reader = watcher or choice
            self._dispatcher.start(choice.stream)
            if watcher:
                watcher.started()

    def _changed(self, choice: Choice) -> None:
        self._due[choice] = None
        self._progress.set()
        if choice.stream.outcome in FINISHED:
            self._ended += 1
        elif choice.stream.outcome:
            self._error = self._error or _error_of(choice.stream)

    async def _news(self) -> list[Choice]:
        await self._progress.wait()
        self._progress.clear()
        due, self._due = list(self._due), {}
        self._start_more()
        return due

    async def _watch_client(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        if self._ended < len(self._choices):
            self._fail(_client_left())

    def _fail(self, error: ApiError) -> None:
        self._error = self._error or error
        self._progress.set()
        self._abort()

    def _abort(self) -> None:
        for choice in self._choices[: self._started]:
            self._dispatcher.abort(choice.stream)

    async def _render(self, write: Callable[..., bytes], *arguments: Any) -> bytes:
        if self._shape.heavy:
            return await asyncio.to_thread(write, *arguments)
        return write(*arguments)

    async def _send_events(self, transport: asyncio.Transport, send: Send) -> None:
        shape = self._shape
        self._exchange.first_token_at = monotonic()
        await send({"type": "http.response.start", "status": 200, "headers": EVENT_HEADERS})
        begun: set[Choice] = set()
        closed: set[Choice] = set()
        events = b""
        while not self._error and len(closed) < len(self._choices):
            for choice in await self._news():
                stream = choice.stream
                if choice in closed or not (stream.output or stream.outcome in FINISHED):
                    continue
                if choice not in begun:
                    begun.add(choice)
                    events += await self._render(shape.opening, choice)
                if stream.outcome is None:
                    events += shape.events(choice, choice.take())
                    await send({"type": "http.response.body", "body": events, "more_body": True})
                    events = b""
                    if stream.outcome is None:
                        choice.attach(Events(transport, shape.events, shape.around_text(choice)))
                        choice.flush()
                else:
                    closed.add(choice)
                    events += await self._render(shape.events, choice, choice.take())
            if events and not self._error and len(closed) < len(self._choices):
                await send({"type": "http.response.body", "body": events, "more_body": True})
                events = b""
        self._abort()
        events += shape.failure(self._error) if self._error else shape.closing()
        await send({"type": "http.response.body", "body": events})


def _at_once(choices: list[Choice]) -> int:
    """A worker is sent the prompt and the options again for each choice."""

    def size(stream: Stream) -> int:
        options = stream.results.options if stream.results else Options()
        texts = [options.grammar or "", *(processor.arguments for processor in options.processors)]
        return len(stream.prompt) + 16 * len(options.logit_bias) + sum(map(len, texts))

    return min(OPEN_STREAMS, 1 + OPEN_BYTES // max(size(choice.stream) for choice in choices))


def _client_left() -> ApiError:
    return ApiError("the client went away", status=CLIENT_LEFT)


def _error_of(stream: Stream) -> ApiError:
    match stream.outcome:
        case "invalid":
            return ApiError(stream.detail)
        case "overloaded":
            return overloaded(stream.detail, stream.retry_after)
        case "unavailable":
            return unavailable(stream.detail)
    return _client_left()
