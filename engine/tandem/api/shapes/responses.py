"""The answers of /v1/responses. A whole answer is what the events would have built."""

import time
from typing import Any

from msgspec.json import encode

from tandem.api.answer.choice import Choice, Delta
from tandem.api.errors import ApiError
from tandem.api.schema.chat import ChatRequest
from tandem.api.schema.responses import ResponsesRequest
from tandem.api.shapes.base import Shape, new_id
from tandem.api.shapes.chat import call_id
from tandem.api.shapes.logprobs import chat_entries, output_rows
from tandem.api.tokenizer import Tokenizer

# For each kind of item: the start of its ids, and the middle of its events' names.
KINDS = {
    "message": ("msg_", "output_text"),
    "reasoning": ("rs_", "reasoning_text"),
    "function_call": ("fc_", "function_call_arguments"),
}
ITEM_OF_PIECE = {"content": "message", "reasoning": "reasoning", "call": "function_call"}


class ResponsesShape(Shape):
    def __init__(
        self, model: str, tokenizer: Tokenizer, request: ResponsesRequest, chat: ChatRequest, choice: Choice
    ) -> None:
        super().__init__(new_id("resp_"), [choice])
        self._tokenizer, self._logprobs = tokenizer, chat.logprobs
        self.heavy = chat.logprobs and not chat.stream
        self._output: list[dict[str, Any]] = []
        self._response = {
            "id": self.id,
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            "status": "in_progress",
            "output": self._output,
            **dict.fromkeys(("error", "incomplete_details", "usage", "previous_response_id")),
            "store": False,
            "temperature": chat.temperature,
            "top_p": chat.top_p,
            **request.model_dump(exclude={"model", "input", "stream", "include"}, by_alias=True),
        }
        self._sequence = 0
        self._item: dict[str, Any] | None = None  # the one that is being written, with its text and rows
        self._texts: list[str] = []
        self._rows: list[Any] = []
        self._rows_sent = 0

    def whole(self) -> bytes:
        self.events(self.choices[0], self.choices[0].take())
        return encode(self._response)

    def opening(self, choice: Choice) -> bytes:
        return b"".join(self._event(name, response=self._response) for name in ("created", "in_progress"))

    def events(self, choice: Choice, delta: Delta) -> bytes:
        if self._logprobs:
            self._rows += chat_entries(self._tokenizer, output_rows(choice.stream, delta.tokens))
        events = b""
        for kind, text in delta.pieces:
            item_type = ITEM_OF_PIECE.get(kind)
            if item_type and (kind == "call" or not self._item or self._item["type"] != item_type):
                events += self._close("completed") + self._open(item_type, text)
            if kind != "call":
                self._texts.append(text)
                events += self._text_event("delta", delta=text, **self._new_rows())
        if delta.finish_reason:
            status = "incomplete" if delta.finish_reason == "length" else "completed"
            events += (b"" if self._output else self._open("message", "")) + self._close(status)
            details = {"reason": "max_output_tokens"} if status == "incomplete" else None
            self._response |= {"status": status, "incomplete_details": details, "usage": self._usage()}
        return events

    def closing(self) -> bytes:
        return self._event(self._response["status"], response=self._response)

    def failure(self, error: ApiError) -> bytes:
        self._response |= {"status": "failed", "error": {"code": "server_error", "message": str(error)}}
        return self.closing()

    def _event(self, name: str, /, **fields: Any) -> bytes:
        body = {"type": f"response.{name}", "sequence_number": self._sequence, **fields}
        self._sequence += 1
        return b"event: response.%b\ndata: %b\n\n" % (name.encode(), encode(body))

    def _item_event(self, name: str, /, **fields: Any) -> bytes:
        assert self._item
        place = {"item_id": self._item["id"], "output_index": len(self._output) - 1}
        return self._event(
            name, **place, **({"content_index": 0} if "content" in self._item else {}), **fields
        )

    def _text_event(self, stage: str, **fields: Any) -> bytes:
        assert self._item
        return self._item_event(f"{KINDS[self._item['type']][1]}.{stage}", **fields)

    def _new_rows(self) -> dict[str, Any]:
        if not self._item or self._item["type"] != "message":
            return {}
        rows, self._rows_sent = self._rows[self._rows_sent :], len(self._rows)
        return {"logprobs": rows}

    def _part(self, text: str, rows: list[Any]) -> dict[str, Any]:
        if self._item and self._item["type"] == "reasoning":
            return {"type": "reasoning_text", "text": text}
        return {"type": "output_text", "text": text, "annotations": [], "logprobs": rows}

    def _open(self, item_type: str, name: str) -> bytes:
        item: dict[str, Any] = {"id": new_id(KINDS[item_type][0]), "type": item_type, "status": "in_progress"}
        if item_type == "function_call":
            item |= {"call_id": call_id(), "name": name, "arguments": ""}
        elif item_type == "message":
            item |= {"role": "assistant", "content": []}
        else:
            item |= {"summary": [], "content": []}
        self._item, self._texts = item, []
        self._output.append(item)
        events = self._event("output_item.added", output_index=len(self._output) - 1, item=item)
        return events + (
            self._item_event("content_part.added", part=self._part("", [])) if "content" in item else b""
        )

    def _close(self, status: str) -> bytes:
        if not (item := self._item):
            return b""
        text, item["status"] = "".join(self._texts), status
        if item["type"] == "function_call":
            item["arguments"] = text
            events = self._text_event("done", name=item["name"], arguments=text)
        else:
            rows = {}
            if item["type"] == "message":
                rows, self._rows, self._rows_sent = {"logprobs": self._rows}, [], 0
            item["content"] = [part := self._part(text, rows.get("logprobs", []))]
            events = self._text_event("done", text=text, **rows) + self._item_event(
                "content_part.done", part=part
            )
        self._item = None
        return events + self._event("output_item.done", output_index=len(self._output) - 1, item=item)

    def _usage(self) -> dict[str, Any]:
        usage = self.usage()
        return {
            "input_tokens": usage["prompt_tokens"],
            "input_tokens_details": usage["prompt_tokens_details"] | {"cache_write_tokens": 0},
            "output_tokens": usage["completion_tokens"],
            "output_tokens_details": {"reasoning_tokens": self.choices[0].reasoning_tokens},
            "total_tokens": usage["total_tokens"],
        }
