"""The answers of /v1/completions, and the frame that chat shares with them."""

import time
from typing import Any

from msgspec.json import encode

from tandem.api.answer.choice import Choice, Delta
from tandem.api.answer.rich_choice import RichChoice
from tandem.api.offsets import offsets_in
from tandem.api.schema.generation import CompletionRequest, Generation
from tandem.api.shapes.base import DONE, Shape, event, new_id
from tandem.api.shapes.logprobs import completion_lists, output_rows, prompt_rows, ranked_prompt
from tandem.api.token_ids import unpack
from tandem.api.tokenizer import Tokenizer


class ChoicesShape(Shape):
    ID, WHOLE, PART = "cmpl-", "text_completion", "text_completion"

    def __init__(self, model: str, tokenizer: Tokenizer, request: Generation, choices: list[Choice]) -> None:
        super().__init__(new_id(self.ID), choices, request.n)
        self._tokenizer = tokenizer
        self._head = {"id": self.id, "object": self.PART, "created": int(time.time()), "model": model}
        self._include_usage, self._prompt_top = request.include_usage, request.prompt_logprobs
        self.heavy = request.prompt_logprobs is not None

    def _event(self, choice: Choice, fields: dict[str, Any], finish_reason: str | None = None) -> bytes:
        body = self._head | {"choices": [entry(choice, fields, finish_reason)]}
        return event(body | {"usage": None} if self._include_usage else body)

    def _around(self, choice: Choice, fields: dict[str, Any]) -> tuple[bytes, bytes]:
        before, _, after = self._event(choice, fields).rpartition(b'""')
        return before, after

    def _whole(self, entries: list[dict[str, Any]], **more: Any) -> bytes:
        return encode(self._head | {"object": self.WHOLE, "choices": entries, "usage": self.usage()} | more)

    def _ranked_prompt(self, choice: Choice) -> dict[str, Any]:
        if self._prompt_top is None:
            return {}
        return {"prompt_logprobs": ranked_prompt(self._tokenizer, choice.stream, self._prompt_top)}

    def closing(self) -> bytes:
        return (
            event(self._head | {"choices": [], "usage": self.usage()}) + DONE if self._include_usage else DONE
        )


def entry(choice: Choice, fields: dict[str, Any], finish_reason: str | None) -> dict[str, Any]:
    return {
        "index": choice.index,
        **fields,
        "logprobs": fields.get("logprobs"),
        "finish_reason": finish_reason,
    }


class CompletionShape(ChoicesShape):
    def __init__(
        self,
        model: str,
        tokenizer: Tokenizer,
        request: CompletionRequest,
        choices: list[Choice],
        echoes: list[str],
    ) -> None:
        """`echoes` holds each prompt's text, if that was asked for."""
        super().__init__(model, tokenizer, request, choices)
        self._top, self._echoes = request.logprobs, echoes
        self.heavy |= request.logprobs is not None and (request.echo or not request.stream)

    def whole(self) -> bytes:
        entries = []
        for choice in self.choices:
            delta = choice.take()
            prompt, output = self._of_prompt(choice), self._of_output(choice, delta)
            output["text"] = prompt["text"] + output["text"]
            if "logprobs" in prompt:
                output["logprobs"] = {
                    key: rows + output["logprobs"][key] for key, rows in prompt["logprobs"].items()
                }
            entries.append(entry(choice, prompt | output, delta.finish_reason))
        return self._whole(entries)

    def opening(self, choice: Choice) -> bytes:
        return (
            self._event(choice, self._of_prompt(choice))
            if self._echoes or self._prompt_top is not None
            else b""
        )

    def events(self, choice: Choice, delta: Delta) -> bytes:
        if not any(delta):
            return b""
        return self._event(choice, self._of_output(choice, delta), delta.finish_reason)

    def around_text(self, choice: Choice) -> tuple[bytes, bytes]:
        return self._around(choice, {"text": ""})

    def _echo(self, choice: Choice) -> str:
        return self._echoes[choice.index // self._n] if self._echoes else ""

    def _of_prompt(self, choice: Choice) -> dict[str, Any]:
        fields = {"text": self._echo(choice), **self._ranked_prompt(choice)}
        if self._echoes and self._top is not None:
            ids = unpack(choice.stream.prompt)
            lists = completion_lists(self._tokenizer, prompt_rows(choice.stream), self._top)
            firsts = {
                "tokens": self._tokenizer.token_name(ids[0])
            }  # nothing predicts it, so the rest is null
            fields["logprobs"] = {key: [firsts.get(key), *rows] for key, rows in lists.items()}
            fields["logprobs"]["text_offset"] = offsets_in(fields["text"], ids, self._tokenizer)
        return fields

    def _of_output(self, choice: Choice, delta: Delta) -> dict[str, Any]:
        if self._top is None:
            return {"text": delta.text}
        assert isinstance(choice, RichChoice) and choice.offsets
        stream, tokens, starts = choice.stream, delta.tokens, choice.offsets.starts
        offsets = starts[tokens.start : tokens.stop]
        # Harnesses ask for one token, and drop the last row. So an end token has a row too.
        if delta.finish_reason and tokens.stop == len(starts) < len(stream.output):
            tokens = range(tokens.start, len(stream.output))
            offsets += choice.offsets.ends[-1:] or [0]
        lists, shift = (
            completion_lists(self._tokenizer, output_rows(stream, tokens), self._top),
            len(self._echo(choice)),
        )
        return {"text": delta.text, "logprobs": lists | {"text_offset": [shift + at for at in offsets]}}
