"""What a response asks of a route's shape."""

import random
from typing import Any

from msgspec.json import encode

from tandem.api.answer.choice import Choice, Delta
from tandem.api.errors import ApiError

DONE = b"data: [DONE]\n\n"


def event(payload: Any) -> bytes:
    return b"data: %b\n\n" % encode(payload)


def new_id(prefix: str) -> str:
    return f"{prefix}{random.getrandbits(96):024x}"


class Shape:
    """A streamed answer is each choice's opening and events, in any interleaving, and then the closing."""

    heavy = False  # it may hold a row for each token, so it is written on a thread

    def __init__(self, answer_id: str, choices: list[Choice], n: int = 1) -> None:
        self.id, self.choices = answer_id, choices
        self._n = n  # choices for each prompt

    def whole(self) -> bytes:
        raise NotImplementedError

    def opening(self, choice: Choice) -> bytes:
        return b""

    def events(self, choice: Choice, delta: Delta) -> bytes:
        raise NotImplementedError

    def around_text(self, choice: Choice) -> tuple[bytes, bytes] | None:
        """For a plain `Choice`: an event of text is these two with a JSON string between them."""
        return None

    def closing(self) -> bytes:
        return DONE

    def failure(self, error: ApiError) -> bytes:
        return event(error.body()) + DONE

    def usage(self) -> dict[str, Any]:
        firsts = [choice.stream for choice in self.choices[:: self._n]]
        prompt = sum(stream.prompt_len for stream in firsts)
        output = sum(len(choice.stream.output) for choice in self.choices)
        usage = {
            "prompt_tokens": prompt,
            "completion_tokens": output,
            "total_tokens": prompt + output,
            "prompt_tokens_details": {"cached_tokens": sum(stream.cached_tokens or 0 for stream in firsts)},
        }
        if reasoning := sum(choice.reasoning_tokens for choice in self.choices):
            usage["completion_tokens_details"] = {"reasoning_tokens": reasoning}
        return usage
