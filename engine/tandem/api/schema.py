"""The request bodies.

No field is dropped unseen. Each one is declared, or is listed as harmless, or is refused by name unless its
value asks for nothing. A null always means that the field was not given.
"""

import codecs
from typing import Annotated, Any, ClassVar, Literal, TypeVar

import msgspec
from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    SkipValidation,
    TypeAdapter,
    ValidationError,
    field_validator,
    model_validator,
)

from tandem.api.errors import ApiError

MAX_MESSAGES = 10_000
MAX_STOPS = 64
MAX_STOP_CHARS = 1024
MAX_STOP_TOKENS = 1024


class Body(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid", allow_inf_nan=False)

    # Fields that cannot change the answer.
    IGNORED: ClassVar[frozenset[str]] = frozenset()
    # Fields that are not supported, each with the values at which it changes nothing.
    NEUTRAL: ClassVar[dict[str, list[Any]]] = {}

    @model_validator(mode="before")
    @classmethod
    def _sort_fields(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        kept, declared = {}, cls.__pydantic_fields__
        for name, value in given.items():
            if value is None or name in cls.IGNORED:
                continue
            if name in declared:
                # JSON has one kind of number, so 16.0 is an integer.
                kept[name] = int(value) if isinstance(value, float) and value.is_integer() else value
            elif not any(_same(value, neutral) for neutral in cls.NEUTRAL.get(name, ())):
                raise ApiError(
                    f"`{name:.100}` is not supported: leave it out", name[:100], code="unsupported"
                )
        return kept


def _same(value: Any, neutral: Any) -> bool:
    # `logprobs: 0` asks for something that `logprobs: false` does not.
    return value == neutral and isinstance(value, bool) == isinstance(neutral, bool)


class StreamOptions(Body):
    IGNORED = frozenset({"include_obfuscation", "continuous_usage_stats"})

    include_usage: bool = False


class Generation(Body):
    """What chat and completion requests share."""

    IGNORED = frozenset({
        "user", "metadata", "store", "service_tier", "safety_identifier", "prompt_cache_key",
        "prompt_cache_retention", "parallel_tool_calls", "request_id",
    })  # fmt: skip
    NEUTRAL: ClassVar[dict[str, list[Any]]] = {
        "n": [1],
        "best_of": [1],
        "echo": [False],
        "suffix": [""],
        "logprobs": [False],
        "top_logprobs": [0],
        "logit_bias": [{}],
        "min_tokens": [0],
        "priority": [0],
        "response_format": [{"type": "text"}],
        "modalities": [["text"]],
        "tools": [[]],
        "tool_choice": ["none", "auto"],
        "functions": [[]],
        "function_call": ["none", "auto"],
        "chat_template_kwargs": [{}],
        "add_generation_prompt": [True],
        "continue_final_message": [False],
        "skip_special_tokens": [True],
        "include_stop_str_in_output": [False],
        "use_beam_search": [False],
    }

    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions | None = None
    max_tokens: int | None = Field(None, ge=1, lt=2**63)
    max_completion_tokens: int | None = Field(None, ge=1, lt=2**63)
    temperature: float = Field(1.0, ge=0, le=100)
    top_k: int = Field(0, ge=-1)
    top_p: float = Field(1.0, ge=0, le=1)
    min_p: float = Field(0.0, ge=0, le=1)
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    presence_penalty: float = Field(0.0, ge=-2, le=2)
    frequency_penalty: float = Field(0.0, ge=-2, le=2)
    repetition_penalty: float = Field(1.0, ge=0.01, le=100)
    stop: list[Annotated[str, Field(min_length=1, max_length=MAX_STOP_CHARS)]] = Field(
        default_factory=list, max_length=MAX_STOPS, fail_fast=True
    )
    stop_token_ids: list[Annotated[int, Field(ge=0, lt=2**31)]] = Field(
        default_factory=list, max_length=MAX_STOP_TOKENS, fail_fast=True
    )
    ignore_eos: bool = False

    @field_validator("stop", mode="before")
    @classmethod
    def _one_stop(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str) else stop


class CompletionRequest(Generation):
    # Text or token ids. The ids are checked as they are packed: pydantic would copy them one by one.
    prompt: SkipValidation[str | list[Any]]


class TextPart(Body):
    IGNORED = frozenset({"cache_control"})

    type: Literal["text"]
    text: str


class Message(Body):
    IGNORED = frozenset({"annotations"})
    NEUTRAL: ClassVar[dict[str, list[Any]]] = {"tool_calls": [[]]}

    role: Literal["system", "developer", "user", "assistant"]
    content: str
    name: str | None = None

    @field_validator("content", mode="before")
    @classmethod
    def _join_parts(cls, content: Any) -> Any:
        if isinstance(content, list):
            return "\n".join(part.text for part in _PARTS.validate_python(content))
        return content


_PARTS: TypeAdapter[list[TextPart]] = TypeAdapter(
    Annotated[list[TextPart], Field(max_length=MAX_MESSAGES, fail_fast=True)]
)


class ChatRequest(Generation):
    messages: list[Message] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)


G = TypeVar("G", bound=Generation)


def parse(kind: type[G], body: bytes) -> G:
    try:
        given = msgspec.json.decode(body.removeprefix(codecs.BOM_UTF8))
    except (ValueError, RecursionError) as error:
        raise ApiError(f"the body is not valid JSON in UTF-8: {error}") from None
    if not isinstance(given, dict):
        raise ApiError("the body must be a JSON object")
    try:
        return kind.model_validate(given)
    except ValidationError as error:
        problem = error.errors(include_input=False)[0]
        param = ".".join(map(str, problem["loc"]))
        raise ApiError(f"`{param}`: {problem['msg']}", param) from None
