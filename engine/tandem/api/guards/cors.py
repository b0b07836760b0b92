"""Lets a web page of any origin call the API, and never /admin.

A key travels in a header that the page must set itself, and no cookie is read. So a page gains nothing from
its visitor but a way to the router's address.
"""

from collections.abc import Mapping

from starlette.responses import Response

ALLOWING = [
    (b"access-control-allow-origin", b"*"),
    (b"access-control-expose-headers", b"x-request-id, retry-after"),
]
PREFLIGHT_SECONDS = 600


def allows(path: str, headers: Mapping[bytes, bytes]) -> bool:
    """Whether the answer gets the headers `ALLOWING`."""
    return b"origin" in headers and not path.startswith("/admin")


def preflight(method: str, headers: Mapping[bytes, bytes]) -> Response | None:
    """The answer, if a browser asks for leave. It sends no key with that."""
    if method != "OPTIONS" or b"access-control-request-method" not in headers:
        return None
    granted = {
        "access-control-allow-methods": "GET, POST",
        # A wildcard would not cover Authorization.
        "access-control-allow-headers": headers.get(b"access-control-request-headers", b"").decode("latin-1"),
        "access-control-max-age": str(PREFLIGHT_SECONDS),
    }
    return Response(status_code=204, headers=granted)
