"""The ways to ask for structured output: OpenAI's `response_format`, and vLLM's and SGLang's fields."""

from typing import Any, ClassVar, Literal

from pydantic import Field

from tandem.api.schema.base import Body

JsonSchema = dict[str, Any] | str  # as an object, or as its JSON


class NamedSchema(Body):
    IGNORED = frozenset({"name", "description", "strict"})

    of: JsonSchema = Field(default_factory=dict, alias="schema")


class Structure(Body):
    begin: str = Field(min_length=1)
    of: dict[str, Any] = Field(alias="schema")
    end: str


class StructuralTags(Body):
    """Free text in which each trigger must go on as one of the structures that begin with it."""

    IGNORED = frozenset({"type"})

    structures: list[Structure] = Field(min_length=1, max_length=1024, fail_fast=True)
    triggers: list[str] = Field(min_length=1, max_length=64)


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema", "structural_tag"]
    json_schema: NamedSchema | None = None
    structures: list[Any] | None = None
    triggers: list[Any] | None = None


class StructuredOutputs(Body):
    NEUTRAL: ClassVar[dict[str, list[Any]]] = {
        "disable_fallback": [True, False],
        "disable_any_whitespace": [False],
        "disable_additional_properties": [False],
    }
    SPELLINGS: ClassVar[dict[str, str]] = {"json": "json_schema"}

    json_schema: JsonSchema | None = None
    json_object: bool = False
    regex: str | None = None
    choice: list[str] | None = Field(None, min_length=1, fail_fast=True)
    grammar: str | None = None
    structural_tag: dict[str, Any] | str | None = None
