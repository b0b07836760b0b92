"""Sends a load to an endpoint. Every request ends as an answer or a failure, and none ends the run."""

import asyncio
import json
import time
from collections.abc import Callable
from dataclasses import dataclass

import aiohttp

from tandem.bench.load import Load, Request
from tandem.bench.stream import Answer, Failure, Stream, explain
from tandem.config.errors import SetupError

Outcome = Answer | Failure


@dataclass(frozen=True)
class Endpoint:
    base: str  # what an OpenAI client calls its base URL
    model: str | None
    api_key: str | None
    timeout: float  # seconds for one request


@dataclass(frozen=True)
class Run:
    seconds: float
    outcomes: list[Outcome]


async def run(endpoint: Endpoint, load: Load, done: Callable[[Outcome], None]) -> Run:
    """Warm up, then time the load. `done` hears of each timed request as it ends."""
    headers = {"Content-Type": "application/json"}
    if endpoint.api_key:
        headers["Authorization"] = f"Bearer {endpoint.api_key}"
    async with aiohttp.ClientSession(
        headers=headers,
        # Servers close a connection that idles for 5 s. Reusing one just then would count as their failure.
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=2),
        timeout=aiohttp.ClientTimeout(total=endpoint.timeout),
    ) as http:
        model = endpoint.model or await _first_model(http, endpoint)
        gate = asyncio.Semaphore(load.concurrency or max(load.count, len(load.warm_up)))

        def encode(request: Request) -> bytes:
            streaming = {"stream": True, "stream_options": {"include_usage": True}}
            return json.dumps({"model": model} | request | streaming).encode()

        async def send(request: Request, body: bytes, timed: bool = True) -> Outcome:
            async with gate:
                outcome = await _send(http, endpoint, request, body)
            if timed:
                done(outcome)
            return outcome

        await asyncio.gather(*(send(request, encode(request), timed=False) for request in load.warm_up))
        if load.concurrency:
            encoded = [(request, encode(request)) for request in load.requests]
            start = time.perf_counter()
            sent = [asyncio.create_task(send(*request)) for request in encoded]
        else:
            start, sent = time.perf_counter(), []
            for at, request in zip(load.arrivals, load.requests, strict=True):
                body = encode(request)
                await asyncio.sleep(start + at - time.perf_counter())
                sent.append(asyncio.create_task(send(request, body)))
        outcomes = await asyncio.gather(*sent)
        return Run(time.perf_counter() - start, outcomes)


async def _send(http: aiohttp.ClientSession, endpoint: Endpoint, request: Request, body: bytes) -> Outcome:
    url = endpoint.base + ("/chat/completions" if "messages" in request else "/completions")
    stream = Stream(request, time.perf_counter())
    try:
        async with http.post(url, data=body) as reply:
            async for chunk in reply.content.iter_any():
                stream.add(chunk, time.perf_counter())
    except TimeoutError:
        return Failure(f"no end after {endpoint.timeout:g} s: see --timeout")
    except aiohttp.ClientPayloadError:
        return Failure("the connection broke in the middle of the answer")
    except (aiohttp.ClientError, OSError) as error:
        return Failure(f"the connection failed: {error}")
    return stream.outcome(reply.status, time.perf_counter())


async def _first_model(http: aiohttp.ClientSession, endpoint: Endpoint) -> str:
    url = f"{endpoint.base}/models"
    try:
        async with http.get(url) as reply:
            body = await reply.read()
    except (aiohttp.ClientError, OSError) as error:
        raise SetupError(f"cannot reach {url}: {str(error) or 'no answer in time'}") from None
    if reply.status in (401, 403):
        raise SetupError(f"{url} answered HTTP {reply.status}: {explain(body)}; give a key with --api-key")
    try:
        return str(json.loads(body)["data"][0]["id"])
    except (ValueError, LookupError, TypeError):
        problem = f"lists no model (HTTP {reply.status}: {explain(body)})"
        raise SetupError(f"{url} {problem}: check the URL, or name one with --model") from None
