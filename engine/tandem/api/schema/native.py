"""The bodies of SGLang's /generate and its sessions."""

from typing import Annotated, ClassVar

from pydantic import Field

from tandem.api.schema.base import MAX_STREAMS, Body, Prompts, Queued
from tandem.api.schema.generation import Generation, TopCount

Name = Annotated[str, Field(min_length=1, max_length=128)]


class SamplingParams(Generation):
    SPELLINGS: ClassVar[dict[str, str]] = Generation.SPELLINGS | {
        "max_new_tokens": "max_tokens",
        "min_new_tokens": "min_tokens",
        "sampling_seed": "seed",
    }
    # These belong beside `sampling_params`, or to OpenAI's routes.
    OUTSIDE: ClassVar[frozenset[str]] = frozenset(
        {"model", "priority", "cache_salt", "stream", "stream_options", "prompt_logprobs"}
    )


class SessionParams(Body):
    id: Name
    rid: Name | None = None
    offset: int = Field(0, ge=-(2**31), lt=2**31)
    replace: bool = False
    drop_previous_output: bool = False


class GenerateRequest(Queued):
    IGNORED = frozenset({"log_metrics"})
    SPELLINGS: ClassVar[dict[str, str]] = {"extra_key": "cache_salt"}

    text: Prompts | None = None
    input_ids: Prompts | None = None
    sampling_params: (
        SamplingParams | Annotated[list[SamplingParams], Field(max_length=MAX_STREAMS, fail_fast=True)] | None
    ) = None
    rid: Name | Annotated[list[Name], Field(max_length=MAX_STREAMS, fail_fast=True)] | None = None
    stream: bool = False
    return_logprob: bool = False
    logprob_start_len: int = Field(-1, ge=-1, lt=2**31)
    top_logprobs_num: TopCount = 0
    return_text_in_logprobs: bool = False
    return_hidden_states: bool = False
    session_params: SessionParams | None = None


class OpenSession(Body):
    IGNORED = frozenset({"capacity_of_str_len"})

    session_id: Name | None = None
    streaming: bool = False
    timeout: float = Field(3600, gt=0, le=86_400)


class CloseSession(Body):
    session_id: Name
