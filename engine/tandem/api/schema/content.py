"""A message's content as a list of parts: text, pictures and videos, in any order."""

import secrets
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import Field, TypeAdapter, field_validator

from tandem.api.schema.base import Body

MAX_PARTS = 10_000
FENCE = secrets.token_hex(16)  # which no client knows, so none can type a gap

Detail = Literal["auto", "low", "high", "original"]


class Link(NamedTuple):
    kind: str  # "image" or "video"
    url: str
    low: bool  # detail


class Mixed(str):
    """Text with a `gap` for each of its links."""

    links: list[Link]


def gap(kind: str) -> str:
    return f"{FENCE}{kind}{FENCE}"


def without_gaps(text: str) -> str:
    return "".join(text.split(FENCE)[::2])


class TextPart(Body):
    IGNORED = frozenset({"cache_control"})

    type: Literal["text"]
    text: str


class VideoUrl(Body):
    url: str


class ImageUrl(VideoUrl):
    detail: Detail = "auto"


class MediaPart(Body):
    IGNORED = frozenset({"cache_control"})

    @field_validator("image_url", "video_url", mode="before", check_fields=False)
    @classmethod
    def _bare_url(cls, given: Any) -> Any:
        return {"url": given} if isinstance(given, str) else given


class ImagePart(MediaPart):
    type: Literal["image_url"]
    image_url: ImageUrl


class VideoPart(MediaPart):
    type: Literal["video_url"]
    video_url: VideoUrl


_Part = Annotated[TextPart | ImagePart | VideoPart, Field(discriminator="type")]
_PARTS: TypeAdapter[list[_Part]] = TypeAdapter(
    Annotated[list[_Part], Field(max_length=MAX_PARTS, fail_fast=True)]
)


def join_parts(given: list[Any]) -> str:
    """A line break parts two texts. Nothing is put beside a picture."""
    texts, links, after_text = [], [], False
    for part in _PARTS.validate_python(given):
        if isinstance(part, TextPart):
            texts.append("\n" * after_text + part.text)
        else:
            links.append(
                Link("image", part.image_url.url, part.image_url.detail == "low")
                if isinstance(part, ImagePart)
                else Link("video", part.video_url.url, False)
            )
            texts.append(gap(links[-1].kind))
        after_text = isinstance(part, TextPart)
    if not links:
        return "".join(texts)
    mixed = Mixed("".join(texts))
    mixed.links = links
    return mixed
