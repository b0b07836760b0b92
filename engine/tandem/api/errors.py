"""Failures that a client is told about, in OpenAI's shape."""

import msgspec
from starlette.responses import Response

CLIENT_LEFT = 499  # nginx's number. It is only counted: there is nobody to send it to


class ApiError(Exception):
    def __init__(self, message: str, param: str | None = None, status: int = 400, code: str | None = None):
        super().__init__(message)
        self.param, self.status, self.code = param, status, code

    def body(self) -> bytes:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        error = {"message": str(self), "type": kind, "param": self.param, "code": self.code}
        return msgspec.json.encode({"error": error})

    def response(self) -> Response:
        headers = {"retry-after": "1"} if self.status == 503 else None
        return Response(self.body(), self.status, headers, "application/json")


def unavailable(message: str) -> ApiError:
    return ApiError(message, status=503, code="service_unavailable")


def too_long(message: str, param: str) -> ApiError:
    return ApiError(message, param, code="context_length_exceeded")
