"""The routes that take a body, and their description in OpenAPI."""

from collections.abc import Awaitable, Callable
from importlib.metadata import version
from typing import Any

from pydantic.json_schema import models_json_schema
from starlette.responses import Response

from tandem.api.routes import chat, completions, native, pooling, tokens
from tandem.api.routes.call import Call
from tandem.api.schema import inputs
from tandem.api.schema.base import Body
from tandem.api.schema.chat import ChatRequest
from tandem.api.schema.generation import CompletionRequest
from tandem.api.schema.native import CloseSession, GenerateRequest, OpenSession
from tandem.api.schema.responses import ResponsesRequest

ROUTES: dict[str, tuple[Callable[[Call], Awaitable[Response]], type[Body]]] = {
    "/v1/completions": (completions.completions, CompletionRequest),
    "/v1/chat/completions": (chat.chat, ChatRequest),
    "/v1/responses": (chat.responses, ResponsesRequest),
    "/v1/embeddings": (pooling.embeddings, inputs.EmbeddingRequest),
    "/v1/rerank": (pooling.rerank, inputs.RerankRequest),
    "/classify": (pooling.classify, inputs.ClassifyRequest),
    "/generate": (native.generate, GenerateRequest),
    "/open_session": (native.open_session, OpenSession),
    "/close_session": (native.close_session, CloseSession),
    "/tokenize": (tokens.tokenize, inputs.TokenizeRequest),
    "/detokenize": (tokens.detokenize, inputs.DetokenizeRequest),
}
# Where vLLM or SGLang has the same route too.
OTHER_PATHS = {
    "/rerank": "/v1/rerank",
    "/v2/rerank": "/v1/rerank",
    "/v1/classify": "/classify",
    "/v1/tokenize": "/tokenize",
    "/v1/detokenize": "/detokenize",
}


def openapi() -> dict[str, Any]:
    references, definitions = models_json_schema(
        [(body, "validation") for _, body in ROUTES.values()], ref_template="#/components/schemas/{model}"
    )
    answers = {
        "200": {"description": "The answer."},
        "default": {"description": "An error in OpenAI's shape."},
    }

    def operation(body: type[Body]) -> dict[str, Any]:
        content = {"application/json": {"schema": references[body, "validation"]}}
        return {"post": {"requestBody": {"required": True, "content": content}, "responses": answers}}

    return {
        "openapi": "3.1.0",
        "info": {"title": "Tandem", "version": version("tandem-serve")},
        "paths": {path: operation(body) for path, (_, body) in ROUTES.items()},
        "components": {"schemas": definitions["$defs"]},
    }
