"""Conversations and tools, and the body of /v1/chat/completions."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, ValidatorFunctionWrapHandler, field_validator

from tandem.api.schema.base import Body
from tandem.api.schema.content import Link, Mixed, join_parts
from tandem.api.schema.generation import Generation, TopCount

MAX_MESSAGES = 10_000
MAX_TOOLS = 1024

ToolName = Annotated[str, Field(pattern=r"^[a-zA-Z0-9_.:/-]{1,128}$")]


class Function(Body):
    name: ToolName
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class Tool(Body):
    IGNORED = frozenset({"cache_control"})

    type: Literal["function"] = "function"
    function: Function


class FunctionName(Body):
    name: str


class NamedTool(Body):
    type: Literal["function"] = "function"
    function: FunctionName


class CalledFunction(Body):
    IGNORED = frozenset({"parsed_arguments"})

    name: str
    arguments: str | dict[str, Any] = "{}"


class ToolCall(Body):
    IGNORED = frozenset({"index"})

    id: str | None = None
    type: Literal["function"] = "function"
    function: CalledFunction


class Message(Body):
    IGNORED = frozenset({"annotations", "parsed", "provider_specific_fields"})
    SPELLINGS: ClassVar[dict[str, str]] = {"reasoning": "reasoning_content"}

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str = ""
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[ToolCall] | None = Field(None, max_length=MAX_TOOLS, fail_fast=True)
    tool_call_id: str | None = None

    @field_validator("content", mode="wrap")
    @classmethod
    def _join_parts(cls, content: Any, as_text: ValidatorFunctionWrapHandler) -> Any:
        return join_parts(content) if isinstance(content, list) else as_text(content)


def links_of(messages: list[Message]) -> list[Link]:
    return [link for one in messages if isinstance(one.content, Mixed) for link in one.content.links]


Messages = Annotated[list[Message], Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)]


class Templated(Body):
    """What a chat template is given beside the messages."""

    tools: list[Tool] | None = Field(None, max_length=MAX_TOOLS, fail_fast=True)
    documents: list[dict[str, Any]] | None = Field(None, fail_fast=True)
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] | None = None
    reasoning_effort: str | None = Field(None, max_length=32)


class ChatRequest(Generation, Templated):
    NEUTRAL: ClassVar[dict[str, list[Any]]] = Generation.NEUTRAL | {
        "modalities": [["text"]],
        "functions": [[]],
        "function_call": ["none", "auto"],
        "verbosity": ["medium"],
        "include_reasoning": [True],
        "separate_reasoning": [True],
        "stream_reasoning": [True],
    }

    messages: Messages
    tool_choice: Literal["none", "auto", "required"] | NamedTool = "auto"
    parallel_tool_calls: bool = True
    add_special_tokens: bool = False
    echo: bool = False
    logprobs: bool = False
    top_logprobs: TopCount = 0
