"""What routes share: the served model, and the steps that each request takes."""

import asyncio
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

from starlette.requests import Request
from starlette.responses import Response

from tandem.api.answer.response import Answer
from tandem.api.defaults import sampling_defaults
from tandem.api.errors import ApiError, overloaded, unavailable, unsupported
from tandem.api.grammar.checker import GrammarChecker
from tandem.api.guards.body import read_body
from tandem.api.guards.exchange import exchange_of
from tandem.api.media.families import processor_template, words_of
from tandem.api.media.library import Library
from tandem.api.media.pool import Processed
from tandem.api.prepare import Preparer
from tandem.api.schema.base import Addressed, Body, parse
from tandem.api.schema.content import Link
from tandem.api.sessions import Sessions
from tandem.api.shapes.base import Shape
from tandem.api.template import Template
from tandem.api.tokenizer import Tokenizer
from tandem.config.router import RouterSettings
from tandem.protocol.adapters import Adapter
from tandem.router.admission import Overloaded
from tandem.router.dispatcher import Dispatcher
from tandem.router.fleet import Limits
from tandem.weights.source import read_json

# A body up to these sizes is tokenized, or parsed, in little more time than a thread takes to wake.
TOKENIZE_INLINE_BYTES = 1024
PARSE_INLINE_BYTES = 64 << 10
# Larger bodies have threads of their own, so that usual ones never queue behind them.
HUGE_BYTES = 256 << 10
ROUTES_OF_TASK = {"generate": "/v1/completions or a chat", "embed": "/v1/embeddings", "classify": "/classify"}

T = TypeVar("T")
B = TypeVar("B", bound=Body)


class Served:
    """The one model of a router."""

    def __init__(self, name: str, folder: Path, settings: RouterSettings, dispatcher: Dispatcher) -> None:
        self.name, self.dispatcher = name, dispatcher
        self.tokenizer = Tokenizer(folder)
        if (words := words_of(folder)) and (template := processor_template(folder)):
            self.tokenizer.auto.chat_template = template
        self.template = Template(self.tokenizer, settings, words)
        self.library = Library(folder, settings) if words else None
        self.defaults = sampling_defaults(folder) if settings.sampling_defaults == "model" else {}
        self.hidden_size = read_json(folder / "config.json").get("hidden_size", 0)
        self.grammars = GrammarChecker()
        self.sessions = Sessions()
        self.threads, self.huge_threads = (
            ThreadPoolExecutor(4, "prompt"),
            ThreadPoolExecutor(2, "huge prompt"),
        )

    def check_name(self, name: str | None) -> Adapter | None:
        """Returns the adapter that it names, if not the base model."""
        if name is None or name == self.name:
            return None
        if adapter := self.dispatcher.adapters.find(name):
            return adapter
        message = f"the model `{name:.200}` does not exist: this server has `{self.name}`"
        if self.dispatcher.adapters.loaded():
            message += ", and the adapters that /v1/models lists"
        raise ApiError(message, "model", 404, "model_not_found")

    def endpoint(
        self, route: Callable[["Call"], Awaitable[Response]]
    ) -> Callable[[Request], Awaitable[Response]]:
        async def respond(http: Request) -> Response:
            call = Call(self, http)
            try:
                call.body = call.exchange.body = await read_body(http)
                try:
                    return await route(call)
                except Overloaded as error:
                    raise overloaded(str(error), error.retry_after) from None
            except ApiError as error:
                call.exchange.error = error.with_traceback(None)
                self.dispatcher.metrics.requests.labels(error.status).inc()
                return error.response()

        return respond


class Call:
    """One request."""

    def __init__(self, served: Served, http: Request) -> None:
        self.served, self.exchange = served, exchange_of(http.scope)
        self.body = b""
        self.model = served.name
        self._adapter: Adapter | None = None

    async def choose(self, model: str | None) -> None:
        dispatcher = self.served.dispatcher
        if model and model != self.served.name and not await dispatcher.learn_name(model):
            raise unavailable(dispatcher.no_worker)
        self._adapter, self.model = self.served.check_name(model), model or self.model

    async def parse(self, kind: type[B]) -> B:
        request = await self.work(parse, kind, self.body, inline_bytes=PARSE_INLINE_BYTES)
        if isinstance(request, Addressed):
            await self.choose(request.model)
        return request

    async def work(
        self, job: Callable[..., T], *arguments: Any, inline_bytes: int = TOKENIZE_INLINE_BYTES
    ) -> T:
        """Run what takes longer for a larger body, without holding up any stream."""
        if len(self.body) <= inline_bytes:
            return job(*arguments)
        threads = self.served.huge_threads if len(self.body) > HUGE_BYTES else self.served.threads
        return await asyncio.wrap_future(threads.submit(job, *arguments))

    async def limits(self, *tasks: str) -> Limits:
        """What the workers can take, once one is ready. Their model must have one of `tasks`, if any."""
        dispatcher = self.served.dispatcher
        if (limits := await dispatcher.limits()) is None:
            raise unavailable(dispatcher.no_worker)
        if tasks and (task := limits.abilities.task) not in tasks:
            raise unsupported(f"this model cannot {tasks[0]}: use {ROUTES_OF_TASK[task]}", "model")
        return limits

    async def preparer(self) -> Preparer:
        served, limits = self.served, await self.limits("generate")
        return Preparer(served.tokenizer, served.defaults, limits, self.exchange.arrived, self._adapter)

    async def media(self, links: list[Link], limits: Limits, salt: str) -> list[Processed]:
        library, sight = self.served.library, limits.abilities.sight
        if not (library and sight):
            raise unsupported(f"this model takes only text: leave the {links[0].kind} out", "messages")
        return await library.load(links, sight, limits.max_model_len, salt)

    async def check_grammars(self, preparer: Preparer) -> None:
        for grammar in preparer.grammars:
            await self.served.grammars.check(grammar)

    def answer(self, shape: Shape, streamed: bool = False) -> Answer:
        return Answer(self.served.dispatcher, self.exchange, shape, streamed)
