"""A router's settings: part of `spec.router` of an InferenceService, and flags of `tandem serve`."""

from typing import Literal

from pydantic import Field

from tandem.config.base import Settings


class RouterSettings(Settings):
    """How a router names the model and places requests."""

    served_model_name: str | None = Field(
        None, min_length=1, description="The model's name in the API. Default: `model` as it was given."
    )
    split: Literal["auto", "always"] = Field(
        "auto", description="When a prefill worker computes the prompt for a decode worker."
    )
    max_waiting: int = Field(
        1024,
        ge=1,
        le=1_000_000,
        description="Most requests with no first token yet, for each ready worker. Any more get 429.",
    )
    worker_wait_seconds: int = Field(
        60, ge=0, le=86_400, description="How long a request waits for a ready worker before it gets 503."
    )
