"""The body of /v1/responses, and the chat request that it stands for."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from tandem.api.errors import ApiError, unsupported
from tandem.api.schema.base import Addressed, Body, validate
from tandem.api.schema.chat import MAX_MESSAGES, MAX_TOOLS, ChatRequest, Function
from tandem.api.schema.content import Detail
from tandem.api.schema.generation import Generation

# Chat's fields that mean the same here, and are checked there.
SHARED = (
    "temperature", "top_p", "top_k", "min_p", "seed", "presence_penalty", "frequency_penalty",
    "repetition_penalty", "logit_bias", "stop", "ignore_eos", "min_tokens", "priority", "cache_salt",
    "chat_template_kwargs", "structured_outputs", "logits_processors", "top_logprobs",
)  # fmt: skip
# In an item of another type, the text of these fields would be lost.
TYPES_OF_FIELD = {
    "content": ("message", "reasoning"),
    "arguments": ("function_call",),
    "output": ("function_call_output",),
}
LOGPROBS = "message.output_text.logprobs"


class Part(Body):
    IGNORED = frozenset({"annotations", "logprobs", "parsed"})

    type: Literal["input_text", "output_text", "reasoning_text", "text"]
    text: str


class Picture(Body):
    type: Literal["input_image"]
    image_url: str
    detail: Detail = "auto"


Content = str | Annotated[list[Annotated[Part | Picture, Field(discriminator="type")]], Field(fail_fast=True)]


class Item(Body):
    """A message, a function call, its output, or reasoning."""

    IGNORED = frozenset({"id", "status", "summary", "phase", "parsed_arguments"})

    type: Literal["message", "function_call", "function_call_output", "reasoning"] = "message"
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: Content = ""
    call_id: str | None = None
    name: str | None = None
    arguments: str = "{}"
    output: Content = ""


class FunctionTool(Function):
    type: Literal["function"]


class ChosenFunction(Body):
    type: Literal["function"]
    name: str


class Format(Body):
    IGNORED = frozenset({"description", "strict"})

    type: Literal["text", "json_object", "json_schema"]
    name: str | None = None
    of: dict[str, Any] | None = Field(None, alias="schema")


class Text(Body):
    NEUTRAL: ClassVar[dict[str, list[Any]]] = {"verbosity": ["medium"]}

    format: Format | None = None


class Effort(Body):
    NEUTRAL: ClassVar[dict[str, list[Any]]] = {"summary": ["auto"]}

    effort: str | None = Field(None, max_length=32)


class ResponsesRequest(Addressed):
    IGNORED = Generation.IGNORED - {"metadata"} | {"stream_options", *SHARED}
    NEUTRAL: ClassVar[dict[str, list[Any]]] = {"background": [False], "truncation": ["disabled"]}

    input: str | Annotated[list[Item], Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)]
    instructions: str | None = None
    max_output_tokens: int | None = Field(None, ge=1, lt=2**63)
    stream: bool = False
    tools: list[FunctionTool] = Field(default_factory=list, max_length=MAX_TOOLS, fail_fast=True)
    tool_choice: Literal["none", "auto", "required"] | ChosenFunction = "auto"
    parallel_tool_calls: bool = True
    text: Text | None = None
    reasoning: Effort | None = None
    include: list[Literal["message.output_text.logprobs", "reasoning.encrypted_content"]] | None = None
    metadata: dict[str, str] | None = None


def read_responses(given: dict[str, Any]) -> tuple[ResponsesRequest, ChatRequest]:
    for name in ("previous_response_id", "conversation"):
        if given.get(name) is not None:
            raise unsupported(
                f"`{name}` is not supported, since nothing is stored: send the whole `input`", name
            )
    request = validate(ResponsesRequest, given)
    choice, form = request.tool_choice, request.text and request.text.format
    chat = {name: given.get(name) for name in SHARED} | {
        "messages": _messages(request),
        "max_tokens": request.max_output_tokens,
        "stream": request.stream,
        "tools": [{"function": tool.model_dump(exclude={"type"})} for tool in request.tools],
        "tool_choice": choice if isinstance(choice, str) else {"function": {"name": choice.name}},
        "parallel_tool_calls": request.parallel_tool_calls,
        "reasoning_effort": request.reasoning and request.reasoning.effort,
        "logprobs": LOGPROBS in (request.include or ()) or bool(given.get("top_logprobs")),
    }
    if form:
        chat["response_format"] = {"type": form.type, "json_schema": form.of and {"schema": form.of}}
    return request, validate(ChatRequest, chat)


def _text(content: Content) -> str | list[dict[str, Any]]:
    """As a chat's message has it."""
    if isinstance(content, str):
        return content
    if len(texts := [part.text for part in content if isinstance(part, Part)]) == len(content):
        return "\n".join(texts)
    return [
        {"type": "text", "text": part.text}
        if isinstance(part, Part)
        else {"type": "image_url", "image_url": {"url": part.image_url, "detail": part.detail}}
        for part in content
    ]


def _messages(request: ResponsesRequest) -> list[dict[str, Any]]:
    """An assistant's reasoning, text and calls are items of their own here, and one message in a chat."""
    messages: list[dict[str, Any]] = []
    if request.instructions:
        messages.append({"role": "system", "content": request.instructions})
    if isinstance(request.input, str):
        return [*messages, {"role": "user", "content": request.input}]

    def assistant(*unless: str) -> dict[str, Any]:
        if not messages or messages[-1]["role"] != "assistant" or any(key in messages[-1] for key in unless):
            messages.append({"role": "assistant"})
        return messages[-1]

    for at, item in enumerate(request.input):
        for name, types in TYPES_OF_FIELD.items():
            if name in item.model_fields_set and item.type not in types:
                raise ApiError(f"an item of the type {item.type} has no `{name}`", f"input.{at}.{name}")
        if item.type == "reasoning":
            assistant("reasoning", "content", "tool_calls")["reasoning"] = _text(item.content)
        elif item.type == "function_call_output":
            messages.append({"role": "tool", "content": _text(item.output), "tool_call_id": item.call_id})
        elif item.type == "function_call" and item.name:
            call = {"id": item.call_id, "function": {"name": item.name, "arguments": item.arguments}}
            assistant().setdefault("tool_calls", []).append(call)
        elif item.type == "message" and item.role == "assistant":
            assistant("content")["content"] = _text(item.content)
        elif item.type == "message" and item.role:
            messages.append({"role": item.role, "content": _text(item.content)})
        else:
            param = f"input.{at}.{'role' if item.type == 'message' else 'name'}"
            raise ApiError(f"`{param}`: Field required", param)
    return messages
