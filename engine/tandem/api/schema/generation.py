"""The fields of every request that generates, and those of /v1/completions."""

from typing import Annotated, Any, ClassVar

from pydantic import Field, field_validator

from tandem.api.schema.base import Body, Prompts, Queued, TokenId
from tandem.api.schema.structured import JsonSchema, ResponseFormat, StructuredOutputs
from tandem.protocol.options import MAX_LOGIT_BIAS, MAX_PROCESSORS, MAX_TOP_LOGPROBS

MAX_CHOICES = 128
MAX_STOPS = 64
MAX_STOP_CHARS = 1024
MAX_STOP_TOKENS = 1024

TopCount = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]
TokenCount = Annotated[int, Field(ge=0, lt=2**63)]
Bias = dict[
    Annotated[str, Field(pattern=r"^-?[0-9]{1,30}$")],
    Annotated[float, Field(ge=-MAX_LOGIT_BIAS, le=MAX_LOGIT_BIAS)],
]


class StreamOptions(Body):
    IGNORED = frozenset({"include_obfuscation", "continuous_usage_stats"})

    include_usage: bool = False


class ProcessorChoice(Body):
    SPELLINGS: ClassVar[dict[str, str]] = {"qualname": "name", "kwargs": "arguments"}

    name: str
    arguments: dict[str, Any] = Field(default_factory=dict)


class Generation(Queued):
    IGNORED = frozenset({
        "user", "metadata", "store", "service_tier", "safety_identifier", "prompt_cache_key",
        "prompt_cache_retention", "request_id", "rid", "prediction", "guided_decoding_backend",
    })  # fmt: skip
    NEUTRAL: ClassVar[dict[str, list[Any]]] = {
        "use_beam_search": [False],
        "length_penalty": [1],
        "bad_words": [[]],
        "spaces_between_special_tokens": [True],
        "return_tokens_as_token_ids": [False],
        "return_token_ids": [False],
        "return_hidden_states": [False],
    }
    SPELLINGS: ClassVar[dict[str, str]] = {
        "guided_json": "json_schema",
        "guided_regex": "regex",
        "guided_grammar": "ebnf",
        "no_stop_trim": "include_stop_str_in_output",
    }

    stream: bool = False
    stream_options: StreamOptions | None = None
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    best_of: int | None = None
    max_tokens: TokenCount | None = None
    max_completion_tokens: TokenCount | None = None
    min_tokens: TokenCount = 0

    temperature: float = Field(1.0, ge=0, le=100)
    top_k: int = Field(0, ge=-1)
    top_p: float = Field(1.0, ge=0, le=1)
    min_p: float = Field(0.0, ge=0, le=1)
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    presence_penalty: float = Field(0.0, ge=-2, le=2)
    frequency_penalty: float = Field(0.0, ge=-2, le=2)
    repetition_penalty: float = Field(1.0, ge=0.01, le=100)
    logit_bias: Bias | None = None
    logits_processors: list[ProcessorChoice] | None = Field(None, max_length=MAX_PROCESSORS)
    prompt_logprobs: TopCount | None = None

    stop: list[Annotated[str, Field(min_length=1, max_length=MAX_STOP_CHARS)]] = Field(
        default_factory=list, max_length=MAX_STOPS, fail_fast=True
    )
    stop_token_ids: list[TokenId] = Field(default_factory=list, max_length=MAX_STOP_TOKENS, fail_fast=True)
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True

    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    json_schema: JsonSchema | None = None
    regex: str | None = None
    ebnf: str | None = None
    guided_choice: list[str] | None = Field(None, min_length=1, fail_fast=True)
    structural_tag: dict[str, Any] | str | None = None

    @field_validator("stop", mode="before")
    @classmethod
    def _one_stop(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str) else stop

    @field_validator("logits_processors", mode="before")
    @classmethod
    def _bare_names(cls, chosen: Any) -> Any:
        if not isinstance(chosen, list) or len(chosen) > MAX_PROCESSORS:
            return chosen
        return [{"name": one} if isinstance(one, str) else one for one in chosen]

    @property
    def include_usage(self) -> bool:
        return bool(self.stream_options and self.stream_options.include_usage)


class CompletionRequest(Generation):
    NEUTRAL: ClassVar[dict[str, list[Any]]] = Generation.NEUTRAL | {"suffix": [""]}

    prompt: Prompts
    add_special_tokens: bool = True
    echo: bool = False
    logprobs: TopCount | None = None

    @field_validator("logprobs", mode="before")
    @classmethod
    def _switch(cls, logprobs: Any) -> Any:
        return (1 if logprobs else None) if isinstance(logprobs, bool) else logprobs
