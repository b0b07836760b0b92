"""Show a service's health, pools, queues, cache hits and last decisions."""

import argparse
import json
import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import urlsplit

from tandem.config.errors import SetupError
from tandem.config.keys import ADMIN_KEY, keys_from
from tandem.config.service import ROLES

DEFAULT_URL = "http://127.0.0.1:8000"
WORDS = ("id", "role", "state")
POOL_COLUMNS = {
    "role": "POOL",
    "ready": "READY",
    "wanted": "WANTED",
    "running": "RUNNING",
    "waiting": "WAITING",
    "waiting_tokens": "WAITING TOKENS",
    "hit_rate": "HIT RATE",
}
WORKER_COLUMNS = {
    "id": "WORKER",
    "role": "ROLE",
    "state": "STATE",
    "pid": "PID",
    "running": "RUNNING",
    "waiting": "WAITING",
    "pages_in_use": "PAGES",
    "fetched_tokens": "FETCHED",
}
_NAME = r"[a-z0-9]([-.a-z0-9]*[a-z0-9])?"


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="tandem status", description=__doc__, epilog="The exit code is 0 only if the service is healthy."
    )
    which = parser.add_mutually_exclusive_group()
    which.add_argument("url", nargs="?", default=DEFAULT_URL, metavar="URL", help="Default: %(default)s.")
    which.add_argument(
        "--service",
        metavar="[NAMESPACE/]NAME",
        help="An InferenceService in kubectl's cluster, in place of a URL.",
    )
    parser.add_argument("--json", action="store_true", help="Print JSON instead of tables.")
    args = parser.parse_args(argv)
    status = look(args.url) if args.service is None else look_in_cluster(args.service)
    status["pools"] = pools_of(status["workers"] or [], status.pop("wanted", {}))
    print(json.dumps(status, indent=2) if args.json else describe(status))
    return 0 if status["healthy"] else 1


def look(address: str) -> dict[str, Any]:
    """What a router says of itself. `workers` is None where its `/admin` routes are closed to us."""
    url = (address if "://" in address else f"http://{address}").rstrip("/").removesuffix("/v1")
    health, _ = _get(url, "/health")
    if health not in (200, 503):
        raise SetupError(f"{url}/health answered HTTP {health}: is that a Tandem service?")
    keys = keys_from(argparse.Namespace(api_key=["unused"], admin_key=None)).admin
    code, workers = _get(url, "/admin/workers", {"Authorization": f"Bearer {keys[0]}"} if keys else {})
    listed = code == 200 and isinstance(workers, list) and all(isinstance(worker, dict) for worker in workers)
    counted = re.findall(r"(?m)^tandem_router_(\w+)_tokens_total ([\d.e+]+)$", str(_get(url, "/metrics")[1]))
    tokens = {name: float(count) for name, count in counted}
    return {
        "url": url,
        "healthy": health == 200,
        "workers": workers if listed else None,
        "hit_rate": tokens.get("cached", 0) / tokens["prompt"] if tokens.get("prompt") else None,
    }


def look_in_cluster(service: str) -> dict[str, Any]:
    if not re.fullmatch(f"({_NAME}/)?{_NAME}", service):
        raise SetupError(f"{service!r} is not the name of an InferenceService: give NAME or NAMESPACE/NAME")
    try:
        from tandem_operator.kubernetes.overview import overview
    except ModuleNotFoundError as error:
        raise SetupError(f"--service needs {error.name}: install Tandem with its `operator` extra") from None
    namespace, _, name = service.rpartition("/")
    return overview(namespace or "default", name)


def pools_of(workers: list[dict[str, Any]], wanted: Mapping[str, int]) -> list[dict[str, Any]]:
    pools = []
    for role in ROLES:
        members = [worker for worker in workers if worker.get("role") == role]
        pool: dict[str, Any] = {"role": role, "ready": sum(each.get("state") == "ready" for each in members)}
        pool["wanted"] = wanted.get(role, len(members))
        for key in ("running", "waiting", "waiting_tokens"):
            known = [each[key] for each in members if key in each]
            pool[key] = sum(known) if known else None
        prompt, cached = (
            sum(each.get(f"{key}_tokens", 0) for each in members) for key in ("prompt", "cached")
        )
        if members or role in wanted:
            pools.append(pool | {"hit_rate": cached / prompt if prompt else None})
    return pools


def describe(status: dict[str, Any]) -> str:
    headline = f"{status['url']} is {'healthy' if status['healthy'] else 'not healthy'}"
    workers = status["workers"]
    if workers is None:
        return f"{headline}.\nTo list its workers, ask on its machine, set {ADMIN_KEY}, or use --service."
    ready = sum(worker.get("state") == "ready" for worker in workers)
    notes = [f"{headline}: {ready} of {len(workers)} workers ready."]
    notes += [
        f"{each['type']} ({each['reason']}): {each['message']}"
        for each in status.get("conditions", [])
        if each["status"] == "True" and each["reason"] != "Serving"
    ]
    if status.get("hit_rate") is not None:
        notes.append(f"{status['hit_rate']:.0%} of its prompt tokens came from the cache.")
    decisions = [f"{each['time']}  {each['message']}" for each in status.get("decisions", [])]
    parts = [notes, _table(status["pools"], POOL_COLUMNS), _table(workers, WORKER_COLUMNS), decisions]
    return "\n\n".join("\n".join(lines) for lines in parts if lines)


def _table(rows: list[dict[str, Any]], titles: Mapping[str, str]) -> list[str]:
    """A column in which no row has a value is left out."""
    columns = []
    for key, title in titles.items():
        values = [row.get(key) for row in rows]
        if any(value is not None for value in values):
            form = ".0%" if key == "hit_rate" else ""
            cells = [title, *("-" if value is None else format(value, form) for value in values)]
            width = max(map(len, cells))
            columns.append([cell.ljust(width) if key in WORDS else cell.rjust(width) for cell in cells])
    return ["  ".join(line) for line in zip(*columns, strict=True)]


def _get(url: str, path: str, headers: Mapping[str, str] | None = None) -> tuple[int, Any]:
    """The status of an answer, and its JSON or else its text."""
    import http.client

    try:
        parts = urlsplit(url)
        connect = {"http": http.client.HTTPConnection, "https": http.client.HTTPSConnection}.get(parts.scheme)
        if not connect or not parts.hostname:
            raise ValueError(url)
        connection = connect(parts.netloc, timeout=10)
        try:
            connection.request("GET", parts.path + path, headers=headers or {})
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
        return reply.status, body.decode(errors="replace")
