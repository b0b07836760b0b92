"""The bodies of the routes that read text and generate none."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from tandem.api.schema.base import MAX_STREAMS, Addressed, Body, Prompts, Queued, TokenId
from tandem.api.schema.chat import Messages, Templated


class TokenizeRequest(Addressed, Templated):
    prompt: str | Annotated[list[str], Field(max_length=MAX_STREAMS, fail_fast=True)] | None = None
    messages: Messages | None = None
    add_special_tokens: bool | None = None
    return_token_strs: bool = False


class DetokenizeRequest(Addressed):
    tokens: list[TokenId] = Field(fail_fast=True)
    skip_special_tokens: bool = False


class Pooling(Queued):
    IGNORED = frozenset({"user", "request_id", "rid"})

    truncate_prompt_tokens: int | None = Field(None, ge=-1, lt=2**31)  # -1 is the context


class Inputs(Pooling):
    input: Prompts | None = None
    messages: Messages | None = None
    add_special_tokens: bool | None = None


class EmbeddingRequest(Inputs):
    NEUTRAL: ClassVar[dict[str, list[Any]]] = {"embed_dtype": ["float32"]}

    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = Field(None, ge=1)


class ClassifyRequest(Inputs):
    SPELLINGS: ClassVar[dict[str, str]] = {"input_ids": "text", "activation": "use_activation"}

    text: Prompts | None = None  # SGLang's name for the input, which asks for its shape of answer too
    use_activation: bool = True


class Document(Body):
    text: str


class RerankRequest(Pooling):
    query: str = Field(min_length=1)
    documents: list[str | Document] = Field(min_length=1, max_length=MAX_STREAMS, fail_fast=True)
    top_n: int = Field(0, ge=0)  # 0 is all
    return_documents: bool = True
