"""A router that is stopping, and knows no worker, passes the requests that it holds to the routers after it.

Those may have another model, as when a new one fails on the only GPU and the old one comes back. Waiting here
could then only end in an error. Invariant: a request is passed on only while nothing of its answer is sent.
"""

import asyncio
from collections.abc import Callable
from time import monotonic

import aiohttp
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tandem.api.errors import CLIENT_LEFT, unavailable
from tandem.api.guards.exchange import exchange_of

POLL_SECONDS = 0.5
# Headers that describe one connection, or that each router writes itself.
_OWN = frozenset(b"connection keep-alive transfer-encoding content-length expect date x-request-id".split())


class Successor:
    def __init__(self, url: str, stranded: Callable[[], bool], wait_seconds: float) -> None:
        """`stranded` tells that no worker will come any more. `wait_seconds` is for a router to be there."""
        self._url, self._stranded, self._wait_seconds = url.rstrip("/"), stranded, wait_seconds
        self._held: dict[asyncio.Timeout, Scope] = {}

    async def watch(self) -> None:
        while True:
            await asyncio.sleep(POLL_SECONDS)
            if self._stranded():
                for cut in [cut for cut, scope in self._held.items() if exchange_of(scope).body]:
                    del self._held[cut]
                    cut.reschedule(0)

    def around(self, app: ASGIApp) -> ASGIApp:
        async def route(scope: Scope, receive: Receive, send: Send) -> None:
            if scope["method"] != "POST" or scope["path"].startswith("/admin"):
                return await app(scope, receive, send)

            async def send_own(message: Message) -> None:
                if message["type"] == "http.response.start":
                    self._held.pop(cut, None)
                    cut.reschedule(None)
                await send(message)

            cut = asyncio.timeout(None)
            try:
                async with cut:
                    self._held[cut] = scope
                    return await app(scope, receive, send_own)
            except TimeoutError:
                if not cut.expired():
                    raise
            finally:
                self._held.pop(cut, None)
            await self._pass_on(scope, receive, send)

        return route

    async def _pass_on(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def client_leaves() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass

        exchange = exchange_of(scope)
        exchange.error, exchange.status, exchange.streams = None, CLIENT_LEFT, []
        relay, left = asyncio.create_task(self._relay(scope, send)), asyncio.create_task(client_leaves())
        try:
            await asyncio.wait([relay, left], return_when=asyncio.FIRST_COMPLETED)
            if relay.done():
                relay.result()
        finally:
            relay.cancel()
            left.cancel()

    async def _relay(self, scope: Scope, send: Send) -> None:
        exchange, deadline = exchange_of(scope), monotonic() + self._wait_seconds
        url = self._url + scope["raw_path"].decode("latin-1")  # no route reads a query
        given = [(name, value) for name, value in scope["headers"] if name not in _OWN]
        headers = [(name.decode("latin-1"), value.decode("latin-1")) for name, value in given]
        headers.append(("x-request-id", exchange.id))
        async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(), auto_decompress=False) as session:
            while True:
                try:
                    answer = await session.post(
                        url, data=exchange.body, headers=headers, allow_redirects=False
                    )
                    break
                except aiohttp.ClientError as error:
                    if monotonic() >= deadline:
                        raise unavailable(f"this router is stopping, and no other answers: {error}") from None
                    await asyncio.sleep(POLL_SECONDS)
            async with answer:
                kept = [
                    (name.lower(), value) for name, value in answer.raw_headers if name.lower() not in _OWN
                ]
                await send({"type": "http.response.start", "status": answer.status, "headers": kept})
                async for chunk in answer.content.iter_any():
                    await send({"type": "http.response.body", "body": chunk, "more_body": True})
        await send({"type": "http.response.body", "body": b""})
