"""A router's settings: part of `spec.router` of an InferenceService, and flags of `tandem serve`."""

from ipaddress import IPv4Network, IPv6Network, ip_network
from typing import Literal

from pydantic import Field, field_validator

from tandem.config.base import Settings


def parse_networks(text: str | None) -> list[IPv4Network | IPv6Network]:
    """10.1.2.3/8 is refused, since it would allow far more than it seems to."""
    return [ip_network(part.strip()) for part in text.split(",")] if text else []


class RouterSettings(Settings):
    """How a router names the model, reads and writes its text, and places requests."""

    served_model_name: str | None = Field(
        None, min_length=1, description="The model's name in the API. Default: `model` as it was given."
    )
    split: Literal["auto", "always"] = Field(
        "auto", description="When a prefill worker computes the prompt for a decode worker."
    )
    chat_template: str | None = Field(
        None,
        min_length=1,
        description="A Jinja chat template, or a file that holds one. Default: the model's.",
    )
    tool_parser: Literal["auto", "hermes", "llama3", "mistral", "deepseek", "granite"] = Field(
        "auto", description="How the model writes tool calls. `auto` goes by the chat template."
    )
    reasoning_parser: Literal["auto", "none", "think", "mistral"] = Field(
        "auto", description="How the model marks its reasoning. `auto` goes by the chat template."
    )
    sampling_defaults: Literal["model", "openai"] = Field(
        "model", description="Whether the model's generation_config.json fills in what a request leaves out."
    )
    request_log: Literal["off", "summary", "prompts"] = Field(
        "summary", description="A line of JSON for each request. `prompts` adds the start of its body."
    )
    otlp_endpoint: str | None = Field(
        None,
        pattern=r"^https?://[^ ]+$",
        description="An OpenTelemetry collector's OTLP/HTTP address, for traces. Default: no traces.",
    )
    max_waiting: int = Field(
        1024,
        ge=1,
        le=1_000_000,
        description="Most requests with no first token yet, for each ready worker. Any more get 429.",
    )
    worker_wait_seconds: int = Field(
        60,
        ge=0,
        le=86_400,
        description="How long a request waits for a ready worker before it gets 503. In a cluster, where a "
        "pod may have to start first, it is 900 unless given.",
    )
    media_networks: str | None = Field(
        None,
        pattern=r"^[0-9a-fA-F:./]+( *, *[0-9a-fA-F:./]+)*$",
        description="Private networks that pictures and videos may be fetched from, such as "
        "`10.0.0.0/8,fd00::/8`. Default: only public addresses.",
    )
    media_dir: str | None = Field(
        None, min_length=1, description="Folder that `file://` URLs may read from. Default: no local files."
    )

    @field_validator("media_networks")
    @classmethod
    def _check_networks(cls, text: str | None) -> str | None:
        parse_networks(text)
        return text
