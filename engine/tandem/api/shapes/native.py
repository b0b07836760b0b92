"""The answers of /generate. Each event repeats the output so far, and the last adds the prompt's rows."""

from collections import defaultdict
from typing import Any

from msgspec import Raw
from msgspec.json import encode

from tandem.api.answer.choice import Choice, Delta
from tandem.api.schema.native import GenerateRequest
from tandem.api.shapes.base import Shape, event
from tandem.api.shapes.logprobs import NULL, output_rows, prompt_rows, raw
from tandem.api.token_ids import unpack
from tandem.api.tokenizer import Tokenizer
from tandem.protocol.options import read_floats, read_logprobs
from tandem.router.stream import Stream


class NativeShape(Shape):
    def __init__(
        self,
        tokenizer: Tokenizer,
        request: GenerateRequest,
        choices: list[Choice],
        ids: list[str],
        listed: bool,
    ) -> None:
        """`ids` names each choice. `listed`: the answer is a list, as for a batch."""
        super().__init__(ids[0], choices)
        self._tokenizer, self._request, self._ids, self._listed = tokenizer, request, ids, listed
        self.heavy = request.return_logprob or request.return_hidden_states
        self._texts = [""] * len(choices)
        self._rows: dict[int, tuple[list[Raw], list[Raw]]] = defaultdict(lambda: ([], []))

    def whole(self) -> bytes:
        answers = [self._answer(choice, choice.take()) for choice in self.choices]
        return encode(answers if self._listed else answers[0])

    def events(self, choice: Choice, delta: Delta) -> bytes:
        if not any(delta):
            return b""
        return event(self._answer(choice, delta) | ({"index": choice.index} if self._listed else {}))

    def _answer(self, choice: Choice, delta: Delta) -> dict[str, Any]:
        stream, request, finished = choice.stream, self._request, bool(delta.finish_reason)
        count = len(stream.output) if finished else delta.tokens.stop
        self._texts[choice.index] += delta.text
        meta: dict[str, Any] = {
            "id": self._ids[choice.index],
            "finish_reason": _finish(choice, delta) if finished else None,
            "prompt_tokens": stream.prompt_len,
            "completion_tokens": count,
            "cached_tokens": stream.cached_tokens or 0,
        }
        if request.return_logprob:
            rows = self._rows[choice.index]
            self._add(rows, output_rows(stream, range(len(rows[0]), count)))
            meta |= self._named("output", rows)
            if finished:
                meta |= self._named("input", self._of_prompt(stream))
        if request.return_hidden_states and finished:
            assert stream.results
            states = [raw(read_floats(row)) for row in stream.results.hidden]
            prompt, steps = states[: stream.prompt_len], states[stream.prompt_len :]
            meta["hidden_states"] = [prompt, *steps[: max(count - 1, 0)]]
        return {"text": self._texts[choice.index], "output_ids": stream.output[:count], "meta_info": meta}

    def _of_prompt(self, stream: Stream) -> tuple[list[Raw], list[Raw]]:
        assert stream.results
        first = unpack(stream.prompt)[stream.results.options.prompt_logprobs_from - 1]
        rows = [raw(self._triple(first, None))], [NULL]
        self._add(rows, prompt_rows(stream))
        return rows

    def _add(self, rows: tuple[list[Raw], list[Raw]], more: list[tuple[int, bytes]]) -> None:
        for token, data in more:
            row = read_logprobs(data)
            rows[0].append(raw(self._triple(token, row.logprob)))
            rows[1].append(raw([self._triple(*pair) for pair in row.top]))

    def _named(self, side: str, rows: tuple[list[Raw], list[Raw]]) -> dict[str, Any]:
        top = {f"{side}_top_logprobs": rows[1]} if self._request.top_logprobs_num else {}
        return {f"{side}_token_logprobs": rows[0]} | top

    def _triple(self, token: int, logprob: float | None) -> tuple[float | None, int, str | None]:
        return (
            logprob,
            token,
            self._tokenizer.token_name(token) if self._request.return_text_in_logprobs else None,
        )


def _finish(choice: Choice, delta: Delta) -> dict[str, Any]:
    output = choice.stream.output
    if delta.finish_reason == "length":
        return {"type": "length", "length": len(output)}
    return {
        "type": "stop",
        "matched": choice.stops.match if choice.stops and choice.stops.found else output[-1],
    }
