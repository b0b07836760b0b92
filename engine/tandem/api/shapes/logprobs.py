"""A stream's rows of logprobs, in the shapes that clients know.

Each token's entry is encoded on its own: one call for a long prompt would hold the interpreter too long.
"""

from typing import Any

from msgspec import Raw
from msgspec.json import encode

from tandem.api.token_ids import unpack
from tandem.api.tokenizer import Tokenizer
from tandem.protocol.options import read_logprobs
from tandem.router.stream import Stream

NULL = Raw(b"null")


def raw(value: Any) -> Raw:
    return Raw(encode(value))


def output_rows(stream: Stream, tokens: range) -> list[tuple[int, bytes]]:
    assert stream.results
    return [(stream.output[at], stream.results.logprobs[at]) for at in tokens]


def prompt_rows(stream: Stream) -> list[tuple[int, bytes]]:
    """From the first position that was asked for."""
    assert stream.results
    tokens = unpack(stream.prompt)[stream.results.options.prompt_logprobs_from :]
    return list(zip(tokens, stream.results.prompt_logprobs, strict=True))


def chat_entries(tokenizer: Tokenizer, rows: list[tuple[int, bytes]]) -> list[Raw]:
    def entry(token: int, logprob: float) -> dict[str, Any]:
        return {
            "token": tokenizer.token_name(token),
            "logprob": logprob,
            "bytes": [*tokenizer.token_bytes(token)],
        }

    read = ((token, read_logprobs(row)) for token, row in rows)
    return [
        raw(entry(token, row.logprob) | {"top_logprobs": [entry(*t) for t in row.top]}) for token, row in read
    ]


def completion_lists(tokenizer: Tokenizer, rows: list[tuple[int, bytes]], top: int) -> dict[str, list[Any]]:
    """OpenAI's older shape, without its offsets. The token that was drawn is always among the top ones."""
    name = tokenizer.token_name
    lists: dict[str, list[Any]] = {"tokens": [], "token_logprobs": [], "top_logprobs": []}
    for token, data in rows:
        row = read_logprobs(data)
        likeliest: dict[str, float] = {}
        for other, logprob in [*row.top[:top], (token, row.logprob)]:
            likeliest.setdefault(name(other), logprob)
        lists["tokens"].append(name(token))
        lists["token_logprobs"].append(row.logprob)
        lists["top_logprobs"].append(raw(likeliest))
    return lists


def ranked_prompt(tokenizer: Tokenizer, stream: Stream, top: int) -> list[Raw]:
    """vLLM's `prompt_logprobs`: for each position, token ids with their ranks."""
    entries = [NULL]
    for token, data in prompt_rows(stream):
        row = read_logprobs(data)
        ranked = [(token, row.logprob, row.rank), *((*pair, at) for at, pair in enumerate(row.top[:top], 1))]
        names = (
            (t, {"logprob": p, "rank": r, "decoded_token": tokenizer.token_name(t)}) for t, p, r in ranked
        )
        entries.append(raw(dict(names)))
    return entries
