"""The answers of /v1/chat/completions."""

import random
import string
from typing import Any

from tandem.api.answer.choice import Choice, Delta
from tandem.api.parsers.pieces import Piece
from tandem.api.schema.chat import ChatRequest
from tandem.api.schema.content import without_gaps
from tandem.api.shapes.completion import ChoicesShape, entry
from tandem.api.shapes.logprobs import chat_entries, output_rows
from tandem.api.tokenizer import Tokenizer


def call_id() -> str:
    """Nine letters and digits, since Mistral's templates refuse any other id when it comes back."""
    return "".join(random.choices(string.ascii_letters + string.digits, k=9))


class ChatShape(ChoicesShape):
    ID, WHOLE, PART = "chatcmpl-", "chat.completion", "chat.completion.chunk"

    def __init__(self, model: str, tokenizer: Tokenizer, request: ChatRequest, choices: list[Choice]) -> None:
        super().__init__(model, tokenizer, request, choices)
        self._logprobs, last = request.logprobs, request.messages[-1]
        self._echo = without_gaps(last.content) if request.echo and last.role == "assistant" else ""
        self.heavy |= request.logprobs and not request.stream

    def whole(self) -> bytes:
        entries = []
        for choice in self.choices:
            delta = choice.take()
            message = _message(delta.pieces, 0)
            content = self._echo + message.get("content", "")
            for call in message.get("tool_calls", ()):
                del call["index"]
            message = {"role": "assistant"} | message | {"content": content or (None if choice.calls else "")}
            entries.append(
                entry(choice, {"message": message} | self._rows(choice, delta), delta.finish_reason)
            )
        return self._whole(entries, **self._ranked_prompt(self.choices[0]))

    def opening(self, choice: Choice) -> bytes:
        fields = {"delta": {"role": "assistant", "content": self._echo}}
        return self._event(choice, fields | self._ranked_prompt(choice))

    def events(self, choice: Choice, delta: Delta) -> bytes:
        if not any(delta):
            return b""
        earlier_calls = choice.calls and choice.calls - sum(piece.kind == "call" for piece in delta.pieces)
        fields = {"delta": _message(delta.pieces, earlier_calls) or {"content": ""}}
        return self._event(choice, fields | self._rows(choice, delta), delta.finish_reason)

    def around_text(self, choice: Choice) -> tuple[bytes, bytes]:
        return self._around(choice, {"delta": {"content": ""}})

    def _rows(self, choice: Choice, delta: Delta) -> dict[str, Any]:
        if not self._logprobs:
            return {}
        return {
            "logprobs": {"content": chat_entries(self._tokenizer, output_rows(choice.stream, delta.tokens))}
        }


def _message(pieces: list[Piece], earlier_calls: int) -> dict[str, Any]:
    """The fields of a delta, which for all of a choice's pieces are those of its message."""
    message: dict[str, Any] = {}
    for kind, text in pieces:
        if kind == "content":
            message["content"] = message.get("content", "") + text
        elif kind == "reasoning":  # under SGLang's name and vLLM's
            message["reasoning_content"] = message["reasoning"] = message.get("reasoning", "") + text
        elif kind == "call":
            call = {"index": earlier_calls, "id": call_id(), "type": "function"}
            message.setdefault("tool_calls", []).append(call | {"function": {"name": text, "arguments": ""}})
            earlier_calls += 1
        else:
            calls = message.setdefault(
                "tool_calls", [{"index": earlier_calls - 1, "function": {"arguments": ""}}]
            )
            calls[-1]["function"]["arguments"] += text
    return message
