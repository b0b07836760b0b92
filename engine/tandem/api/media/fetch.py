"""The bytes behind a URL that a client names, within limits of time, size and redirects.

A client must not reach through the router what it cannot reach by itself. The guard stands where a socket is
made, so it sees the very address that will be dialled: after resolution, and on every redirect.
"""

import asyncio
import os
import re
import socket
import stat
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network, ip_address
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote, urljoin, urlsplit

import aiohttp
from aiohttp.abc import AbstractResolver, ResolveResult
from yarl import URL

from tandem.config.errors import SetupError

SECONDS = 20.0
MAX_BYTES = 64 << 20
MAX_REDIRECTS = 3
REDIRECTS = (301, 302, 303, 307, 308)
LONE_PERCENT = re.compile("%(?![0-9a-fA-F]{2})")
RESOLVERS = 32
HEADERS = {"Accept-Encoding": "identity", "User-Agent": "tandem"}
NAT64 = IPv6Network("64:ff9b::/96")
AZURE_HOST = IPv4Address("168.63.129.16")  # a public address, but each machine's own platform answers it

Network = IPv4Network | IPv6Network
LookUp = Callable[[str, int, int, int], Sequence[Any]]  # as getaddrinfo


class BadMedia(ValueError):
    """Its text goes to the client, after the name of the picture or video."""


def is_allowed(host: str, networks: Sequence[Network]) -> bool:
    """Whether a numeric address is public, or in one of the deployer's networks."""
    try:
        address = ip_address(host)
    except ValueError:  # such as 0x7f.1, which the system would still dial
        return False
    if isinstance(address, IPv6Address):  # some are IPv4 addresses in a wrapping
        translated = IPv4Address(address.packed[12:]) if address in NAT64 else None
        address = address.ipv4_mapped or address.sixtofour or translated or address
    if any(address in network for network in networks):
        return True
    special = address.is_multicast or address.is_reserved or getattr(address, "is_site_local", False)
    return address.is_global and not special and address != AZURE_HOST


class Resolver(AbstractResolver):
    """On threads of its own: the loop's few also find the workers, and a client may name a slow host."""

    def __init__(self, look_up: LookUp) -> None:
        self._look_up, self._threads = look_up, ThreadPoolExecutor(RESOLVERS, "resolver")

    async def resolve(self, host: str, port: int = 0, family: int = socket.AF_INET) -> list[ResolveResult]:
        found = await asyncio.wrap_future(
            self._threads.submit(self._look_up, host, port, family, socket.SOCK_STREAM)
        )
        numeric = socket.AI_NUMERICHOST | socket.AI_NUMERICSERV
        return [
            ResolveResult(hostname=host, host=at[0], port=at[1], family=kind, proto=protocol, flags=numeric)
            for kind, _, protocol, _, at in found
        ]

    async def close(self) -> None:
        """It outlasts the sessions that use it."""


class Fetcher:
    def __init__(
        self,
        networks: Sequence[Network] = (),
        folder: Path | None = None,
        look_up: LookUp = socket.getaddrinfo,
        seconds: float = SECONDS,
    ) -> None:
        if folder and not folder.is_dir():
            raise SetupError(f"--media-dir {folder} is not a folder")
        self._networks, self._folder = networks, folder and folder.resolve()
        self._resolver, self._seconds = Resolver(look_up), seconds

    async def fetch(self, url: str) -> bytes:
        scheme = url[:8].partition(":")[0].lower()
        if scheme == "file":
            return await asyncio.to_thread(self._read, url)
        if scheme not in ("http", "https"):
            raise BadMedia("its URL must begin with https://, http:// or data:")
        refused = []

        def guarded(address: tuple[Any, ...]) -> socket.socket:
            family, kind, protocol, _, (host, *_) = address
            if not is_allowed(host, self._networks):
                refused.append(host)
                raise PermissionError(host)
            return socket.socket(family, kind, protocol)

        # A session of its own, so that no client's cookies or connections serve another.
        connector = aiohttp.TCPConnector(resolver=self._resolver, socket_factory=guarded)
        try:
            async with (
                asyncio.timeout(self._seconds),
                aiohttp.ClientSession(connector=connector, headers=HEADERS, auto_decompress=False) as session,
            ):
                return await _follow(session, url)
        except BadMedia:
            raise
        except TimeoutError:
            raise BadMedia(f"fetching it is over the limit of {self._seconds:g} s") from None
        except (aiohttp.InvalidURL, UnicodeError):
            raise BadMedia("its URL, or one that it redirects to, is no valid HTTP URL") from None
        except (aiohttp.ClientError, OSError, ValueError) as error:
            if refused:  # which is not told: it would map the names of the network behind the router
                cause = "its host has a private, loopback or link-local address"
                raise BadMedia(f"{cause}: send it as a data: URL, or set --media-networks") from None
            raise BadMedia(f"it could not be fetched: {error!s:.200}") from None

    def _read(self, url: str) -> bytes:
        if self._folder is None:
            raise BadMedia("local files are refused: send it as a data: URL, or set --media-dir")
        try:
            parts = urlsplit(url)
            path = Path(os.path.realpath(unquote(parts.path)))
            if parts.netloc in ("", "localhost") and path.is_relative_to(self._folder):
                # Without O_NONBLOCK, opening a pipe would wait for a writer.
                with open(
                    path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK)
                ) as file:
                    about = os.fstat(file.fileno())
                    if stat.S_ISREG(about.st_mode):
                        _check_size(about.st_size)
                        return file.read(MAX_BYTES)
        except BadMedia:
            raise
        except (OSError, ValueError):
            pass
        raise BadMedia("it is no readable file under --media-dir")


async def _follow(session: aiohttp.ClientSession, url: str) -> bytes:
    target = _as_written(url)
    for _ in range(MAX_REDIRECTS + 1):
        async with session.get(target, allow_redirects=False) as response:
            if response.status not in REDIRECTS or "Location" not in response.headers:
                return await _body(response)
            target = _as_written(response.headers["Location"], str(target))
    raise BadMedia(f"its redirects are over the limit of {MAX_REDIRECTS}")


def _as_written(url: str, base: str = "") -> URL:
    """Escapes only what a request cannot carry. aiohttp would also undo escapes that a signature covers."""
    try:
        parts = urlsplit(urljoin(base, url.strip()))
        if parts.scheme in ("http", "https") and parts.hostname:
            rest = LONE_PERCENT.sub("%25", f"{parts.path}?{parts.query}" if parts.query else parts.path)
            rest = quote(rest, safe="%/?:@!$&'()*+,;=[]", errors="surrogateescape")
            return URL(f"{URL(f'{parts.scheme}://{parts.netloc}')}{rest}", encoded=True)
    except ValueError:
        pass
    raise aiohttp.InvalidURL(url)


async def _body(response: aiohttp.ClientResponse) -> bytes:
    if response.status != 200:
        raise BadMedia(f"its server answered with the status {response.status}")
    _check_size(response.content_length or 0)
    parts, size = [], 0
    async for part in response.content.iter_any():
        parts.append(part)
        _check_size(size := size + len(part))
    return b"".join(parts)


def _check_size(size: int) -> None:
    if size > MAX_BYTES:
        raise BadMedia(f"it is over the limit of {MAX_BYTES >> 20} MiB")
