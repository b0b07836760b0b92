"""Failures that a client is told about, in OpenAI's shape."""

from collections.abc import Mapping
from typing import Any

import msgspec
from starlette.responses import Response

CLIENT_LEFT = 499  # nginx's number. It is only counted: there is nobody to send it to
KINDS = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error"}


class ApiError(Exception):
    def __init__(
        self,
        message: str,
        param: str | None = None,
        status: int = 400,
        code: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        self.param, self.status, self.code, self._headers = param, status, code, headers

    def body(self) -> dict[str, Any]:
        kind = KINDS.get(min(self.status, 500), "invalid_request_error")
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}

    def response(self) -> Response:
        return Response(msgspec.json.encode(self.body()), self.status, self._headers, "application/json")


def unavailable(message: str) -> ApiError:
    return ApiError(message, status=503, code="service_unavailable", headers={"retry-after": "1"})


def overloaded(message: str, seconds: int) -> ApiError:
    return ApiError(message, status=429, code="overloaded", headers={"retry-after": str(seconds)})


def unsupported(message: str, param: str) -> ApiError:
    return ApiError(message, param, code="unsupported")


def too_long(message: str, param: str) -> ApiError:
    return ApiError(message, param, code="context_length_exceeded")
