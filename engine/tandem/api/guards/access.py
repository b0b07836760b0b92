"""Who may call what. A path is closed unless it is listed here, so a new route starts out guarded."""

import hashlib
import hmac
import ipaddress
from collections.abc import Mapping

from tandem.api.errors import ApiError
from tandem.config.keys import Keys

OPEN_PATHS = frozenset({"/health", "/metrics", "/live", "/ready"})
# A proxy or a browser on this machine calls from loopback on behalf of someone else.
RELAYED = frozenset({b"origin", b"forwarded", b"via", b"x-forwarded-for", b"x-real-ip"})


class Access:
    def __init__(self, keys: Keys) -> None:
        self._api = [_digest(key.encode()) for key in keys.api]
        self._admin = [_digest(key.encode()) for key in keys.admin]

    def check(self, path: str, headers: Mapping[bytes, bytes], peer: str | None) -> None:
        """Raises ApiError, unless the request may go on to a path that is not open."""
        authorization = headers.get(b"authorization", b"")
        if not path.startswith("/admin"):
            if self._api:
                _require(self._api, authorization, "API")
        elif self._admin:
            _require(self._admin, authorization, "admin")
        # A dual-stack socket shows an IPv4 peer as ::ffff:a.b.c.d.
        elif not (peer and ipaddress.ip_address(peer.removeprefix("::ffff:")).is_loopback):
            raise ApiError("/admin answers on loopback only, unless an admin key is set", status=403)
        elif not RELAYED.isdisjoint(headers):
            raise ApiError("/admin answers no proxy and no web page, unless an admin key is set", status=403)


def _digest(key: bytes) -> bytes:
    """Digests are of one length, so the time of a comparison does not tell a key's length either."""
    return hashlib.sha256(key).digest()


def _require(digests: list[bytes], authorization: bytes, kind: str) -> None:
    scheme, _, key = authorization.partition(b" ")
    given = _digest(key.strip())
    if not (sum(hmac.compare_digest(given, digest) for digest in digests) and scheme.lower() == b"bearer"):
        message = f"the {kind} key is missing or wrong: send it as `Authorization: Bearer KEY`"
        raise ApiError(message, status=401, code="invalid_api_key", headers={"www-authenticate": "Bearer"})
