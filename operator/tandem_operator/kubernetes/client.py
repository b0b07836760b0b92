"""The few calls that the operator makes, over the kubernetes client, with plain objects in and out.

Every call blocks and has a timeout.
"""

import json
from http import HTTPStatus
from typing import Any

import urllib3
from kubernetes import client, config, dynamic

from tandem.config.errors import SetupError
from tandem_operator.kubernetes.objects import KINDS, Object, slim

FIELD_MANAGER = "tandem-operator"
_TIMEOUT_S = 10


class ApiError(Exception):
    """A call failed. `status` is the HTTP status, or 0 when the server did not answer."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class Client:
    def __init__(self, connections: int) -> None:
        try:
            config.load_incluster_config()
        except config.ConfigException:
            try:
                config.load_kube_config()
            except config.ConfigException as error:
                raise SetupError(f"found no cluster: run in a pod, or set KUBECONFIG ({error})") from None
        settings = client.Configuration.get_default_copy()
        settings.connection_pool_maxsize = connections
        settings.retries = False  # callers look again before they try again
        # KINDS stands in for discovery. The typed APIs would add 20 MB of models that we would not use.
        self._client = dynamic.DynamicClient(client.ApiClient(settings), discoverer=lambda *_: None)

    def get(self, kind: str, namespace: str, name: str) -> Object | None:
        try:
            return self._call("get", _path(kind, namespace, name))
        except ApiError as error:
            if error.status == HTTPStatus.NOT_FOUND:
                return None
            raise

    def find(self, kind: str, namespace: str | None, labels: str | None = None) -> tuple[list[Object], int]:
        """The objects, and the resource version at which the list was made."""
        identity, items, more = {"apiVersion": KINDS[kind].api_version, "kind": kind}, [], None
        while True:
            page = self._call("get", _path(kind, namespace), label_selector=labels, limit=200, _continue=more)
            items += [slim(item | identity) for item in page["items"]]
            if not (more := page["metadata"].get("continue")):
                return items, int(page["metadata"]["resourceVersion"])

    def read_pod(self, pod: Object, port: int, path: str) -> str:
        """The answer of one of the pod's own routes, by way of the API server."""
        return str(self._call("get", f"{_path_of(pod)}:{port}/proxy{path}", serialize=False).data.decode())  # type: ignore[attr-defined]

    def create(self, obj: Object) -> Object:
        path = _path(obj["kind"], obj["metadata"]["namespace"])
        # Strict, or a misspelt field in a user's pod template would be dropped without a word.
        strict = [("fieldValidation", "Strict")]
        return self._call("post", path, obj, field_manager=FIELD_MANAGER, query_params=strict)

    def apply(self, obj: Object, subresource: str = "") -> Object:
        """Server-side apply. If `obj` has a resourceVersion, the write fails unless that is still current."""
        return self._call(
            "patch",
            _path_of(obj) + subresource,
            obj,
            content_type="application/apply-patch+yaml",
            field_manager=FIELD_MANAGER,
            force_conflicts=True,
        )

    def patch(self, obj: Object, changes: Object) -> Object:
        """A JSON merge patch."""
        return self._call("patch", _path_of(obj), changes, content_type="application/merge-patch+json")

    def set_status(self, obj: Object, status: Object) -> Object:
        metadata = {key: obj["metadata"][key] for key in ("name", "namespace", "uid")}
        identity = {"apiVersion": obj["apiVersion"], "kind": obj["kind"], "metadata": metadata}
        return self.apply(identity | {"status": status}, "/status")

    def delete(self, obj: Object) -> Object:
        """Deletes this very object, and not a later one of its name."""
        return self._call("delete", _path_of(obj), {"preconditions": {"uid": obj["metadata"]["uid"]}})

    def _call(self, method: str, path: str, body: Object | None = None, **options: Any) -> Object:
        try:
            return self._client.request(
                method, path, body, serializer=lambda _, obj: obj, _request_timeout=_TIMEOUT_S, **options
            )
        except client.ApiException as error:
            try:
                message = json.loads(error.body)["message"]
            except (TypeError, ValueError, KeyError):
                message = str(error.body or error.reason).strip()
            raise ApiError(error.status, message) from None
        except urllib3.exceptions.HTTPError as error:
            raise ApiError(0, f"the API server did not answer: {error}") from None


def _path(kind: str, namespace: str | None, name: str = "") -> str:
    version, plural = KINDS[kind].api_version, KINDS[kind].plural
    parts = [
        "apis" if "/" in version else "api",
        version,
        namespace and f"namespaces/{namespace}",
        plural,
        name,
    ]
    return "/" + "/".join(part for part in parts if part)


def _path_of(obj: Object) -> str:
    return _path(obj["kind"], obj["metadata"]["namespace"], obj["metadata"]["name"])
