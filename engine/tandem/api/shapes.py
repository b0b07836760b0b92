"""The JSON of answers, whole and as server-sent events, for chat and for completions."""

import random
import time
from typing import Any

from msgspec.json import encode

from tandem.router.stream import Stream

DONE = b"data: [DONE]\n\n"


def event(payload: bytes) -> bytes:
    return b"data: %b\n\n" % payload


def usage(stream: Stream) -> dict[str, Any]:
    return {
        "prompt_tokens": stream.prompt_len,
        "completion_tokens": len(stream.output),
        "total_tokens": stream.prompt_len + len(stream.output),
        "prompt_tokens_details": {"cached_tokens": stream.cached_tokens or 0},
    }


class CompletionShape:
    ID, WHOLE, PART = "cmpl", "text_completion", "text_completion"

    def __init__(self, model: str, include_usage: bool) -> None:
        self._head = {
            "id": f"{self.ID}-{random.getrandbits(96):024x}",
            "object": self.PART,
            "created": int(time.time()),
            "model": model,
        }
        self._include_usage = include_usage

    def _whole_text(self, text: str) -> dict[str, Any]:
        return {"text": text}

    def _part_text(self, text: str) -> dict[str, Any]:
        return {"text": text}

    def _event(self, fields: dict[str, Any], finish_reason: str | None = None) -> bytes:
        body = self._head | {"choices": [_choice(fields, finish_reason)]}
        return event(encode(body | {"usage": None} if self._include_usage else body))

    def whole(self, text: str, finish_reason: str, stream: Stream) -> bytes:
        choices = [_choice(self._whole_text(text), finish_reason)]
        return encode(self._head | {"object": self.WHOLE, "choices": choices, "usage": usage(stream)})

    def opening(self) -> bytes:
        """The events before any text."""
        return b""

    def around_text(self) -> tuple[bytes, bytes]:
        """A text event is these two with a JSON string between them."""
        before, _, after = self._event(self._part_text("")).rpartition(b'""')
        return before, after

    def closing(self, text: str, finish_reason: str, stream: Stream) -> bytes:
        events = self._event(self._part_text(text), finish_reason)
        if self._include_usage:
            events += event(encode(self._head | {"choices": [], "usage": usage(stream)}))
        return events + DONE


class ChatShape(CompletionShape):
    ID, WHOLE, PART = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def _whole_text(self, text: str) -> dict[str, Any]:
        return {"message": {"role": "assistant", "content": text}}

    def _part_text(self, text: str) -> dict[str, Any]:
        return {"delta": {"content": text}}

    def opening(self) -> bytes:
        return self._event({"delta": {"role": "assistant", "content": ""}})


def _choice(fields: dict[str, Any], finish_reason: str | None) -> dict[str, Any]:
    return {"index": 0, **fields, "logprobs": None, "finish_reason": finish_reason}
