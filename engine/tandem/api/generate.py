"""The two routes that generate: from an HTTP request to its answer, or to an error that names the cause."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from time import monotonic
from typing import Any

from starlette.requests import Request
from starlette.responses import Response

from tandem.api.answer import Answer
from tandem.api.errors import CLIENT_LEFT, ApiError, unavailable
from tandem.api.prepare import make_stream, single_prompt, tokenize
from tandem.api.schema import ChatRequest, CompletionRequest, parse
from tandem.api.shapes import ChatShape, CompletionShape
from tandem.api.tokenizer import Tokenizer
from tandem.router.dispatcher import Dispatcher

MAX_BODY_BYTES = 16 << 20
# A body up to this size is tokenized in less time than it takes to hand it to a thread and back.
INLINE_BYTES = 1024
TOKENIZER_THREADS = 4


class Generator:
    def __init__(self, model: str, tokenizer: Tokenizer, dispatcher: Dispatcher) -> None:
        self._model, self._tokenizer, self._dispatcher = model, tokenizer, dispatcher
        self._threads = ThreadPoolExecutor(TOKENIZER_THREADS, "tokenizer")

    async def chat(self, http: Request) -> Response:
        return await self._respond(http, ChatRequest)

    async def completion(self, http: Request) -> Response:
        return await self._respond(http, CompletionRequest)

    def check_model(self, name: str | None) -> None:
        if name is not None and name != self._model:
            message = f"the model `{name:.200}` does not exist: this server has `{self._model}`"
            raise ApiError(message, "model", 404, "model_not_found")

    async def _respond(self, http: Request, kind: type[ChatRequest | CompletionRequest]) -> Response:
        try:
            return await self._answer(http, kind)
        except ApiError as error:
            self._dispatcher.metrics.requests.labels(error.status).inc()
            return error.response()

    async def _answer(self, http: Request, kind: type[ChatRequest | CompletionRequest]) -> Answer:
        arrived, tokenizer = monotonic(), self._tokenizer
        body = await _read_body(http)
        request = parse(kind, body)
        self.check_model(request.model)
        chat = isinstance(request, ChatRequest)
        prompt = request if isinstance(request, ChatRequest) else single_prompt(request)
        limits = await self._dispatcher.limits()
        if limits is None:
            raise unavailable(self._dispatcher.no_worker)

        ids: list[Any] | None
        if isinstance(prompt, list):
            ids = prompt
        elif len(body) <= INLINE_BYTES:
            ids = tokenize(prompt, tokenizer, limits)
        else:
            ids = await asyncio.wrap_future(self._threads.submit(tokenize, prompt, tokenizer, limits))
        stream = make_stream(request, ids, tokenizer.end_tokens, limits, arrived)
        detokenizer = tokenizer.detokenizer(() if chat else ids or ())
        include_usage = bool(request.stream_options and request.stream_options.include_usage)
        shape = (ChatShape if chat else CompletionShape)(self._model, include_usage)
        return Answer(self._dispatcher, stream, detokenizer, request.stop, shape, request.stream)


async def _read_body(http: Request) -> bytes:
    parts, size, more = [], 0, True
    while more:
        message = await http.receive()
        if message["type"] == "http.disconnect":
            raise ApiError("the client went away", status=CLIENT_LEFT)
        parts.append(message["body"])
        size, more = size + len(message["body"]), message["more_body"]
        if size > MAX_BODY_BYTES:
            raise ApiError(f"the body is over the limit of {MAX_BODY_BYTES >> 20} MiB", code="body_too_large")
    return b"".join(parts)
