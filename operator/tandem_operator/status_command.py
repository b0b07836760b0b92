"""Show a service's health and its workers."""

import argparse
import json
from typing import Any
from urllib.parse import urlsplit

from tandem.config.errors import SetupError

DEFAULT_URL = "http://127.0.0.1:8000"
WORDS = {"id": "WORKER", "role": "ROLE", "state": "STATE"}
NUMBERS = {
    "pid": "PID",
    "running": "RUNNING",
    "waiting": "WAITING",
    "pages_in_use": "PAGES",
    "fetched_tokens": "FETCHED",
}


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="tandem status", description=__doc__, epilog="The exit code is 0 only if the service is healthy."
    )
    parser.add_argument("url", nargs="?", default=DEFAULT_URL, metavar="URL", help="Default: %(default)s.")
    parser.add_argument("--json", action="store_true", help="Print JSON instead of a table.")
    args = parser.parse_args(argv)
    status = look(args.url)
    print(json.dumps(status, indent=2) if args.json else describe(status))
    return 0 if status["healthy"] else 1


def look(address: str) -> dict[str, Any]:
    """What a router says of itself. `workers` is None where its `/admin` routes are closed to us."""
    url = (address if "://" in address else f"http://{address}").rstrip("/").removesuffix("/v1")
    health, _ = _get(url, "/health")
    if health not in (200, 503):
        raise SetupError(f"{url}/health answered HTTP {health}: is that a Tandem service?")
    code, workers = _get(url, "/admin/workers")
    listed = code == 200 and isinstance(workers, list) and all(isinstance(worker, dict) for worker in workers)
    return {"url": url, "healthy": health == 200, "workers": workers if listed else None}


def describe(status: dict[str, Any]) -> str:
    headline = f"{status['url']} is {'healthy' if status['healthy'] else 'not healthy'}"
    workers = status["workers"]
    if workers is None:
        hint = "Its workers are listed on loopback only: ask on its machine, or through kubectl port-forward."
        return f"{headline}.\n{hint}"
    ready = sum(worker.get("state") == "ready" for worker in workers)
    headline += f": {ready} of {len(workers)} workers ready."
    if not workers:
        return headline
    columns = []
    for key, title in (WORDS | NUMBERS).items():
        cells = [title, *(str(worker.get(key, "-")) for worker in workers)]
        width = max(map(len, cells))
        columns.append([cell.ljust(width) if key in WORDS else cell.rjust(width) for cell in cells])
    return "\n".join([headline, "", *("  ".join(row) for row in zip(*columns, strict=True))])


def _get(url: str, path: str) -> tuple[int, Any]:
    """The status of an answer, and its JSON if it has any."""
    import http.client

    try:
        parts = urlsplit(url)
        connect = {"http": http.client.HTTPConnection, "https": http.client.HTTPSConnection}.get(parts.scheme)
        if not connect or not parts.hostname:
            raise ValueError(url)
        connection = connect(parts.netloc, timeout=10)
        try:
            connection.request("GET", parts.path + path)
            reply = connection.getresponse()
            body = reply.read()
        finally:
            connection.close()
    except (ValueError, http.client.InvalidURL) as error:
        cause = f" ({error})" if isinstance(error, OSError) else ""  # a bad certificate is both
        raise SetupError(f"cannot use {url!r}{cause}: give a URL such as {DEFAULT_URL}") from None
    except (OSError, http.client.HTTPException) as error:
        raise SetupError(f"no service answers at {url} ({error}): start one, or give its URL") from None
    try:
        return reply.status, json.loads(body)
    except ValueError:
        return reply.status, None
