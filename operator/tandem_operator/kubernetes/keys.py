"""Each service's worker key, derived from one Secret of the operator's own.

So the operator can command any worker, and make a deleted key again, with no right to read users' Secrets.
"""

import base64
import hmac
import secrets
from http import HTTPStatus

from tandem_operator.kubernetes.client import ApiError, Client
from tandem_operator.kubernetes.objects import Key

NAME = "tandem-operator"


class Keys:
    def __init__(self, root: bytes) -> None:
        self._root = root

    def of(self, service: Key) -> str:
        return hmac.new(self._root, "/".join(service).encode(), "sha256").hexdigest()


def load_keys(client: Client, namespace: str) -> Keys:
    """The first replica ever to start makes the root."""
    while (secret := client.get("Secret", namespace, NAME)) is None:
        new = {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": NAME, "namespace": namespace}}
        try:
            client.create(new | {"immutable": True, "stringData": {"root": secrets.token_hex(32)}})
        except ApiError as error:
            if error.status != HTTPStatus.CONFLICT:
                raise
    if not (root := secret.get("data", {}).get("root")):
        raise ApiError(0, f"the Secret {namespace}/{NAME} has no key `root`: delete it, and it is made anew")
    return Keys(base64.b64decode(root))
