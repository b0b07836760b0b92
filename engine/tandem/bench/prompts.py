"""A user's own prompts: text with one on each line, or JSON Lines with a request on each."""

import re
from pathlib import Path
from typing import Any

from tandem.bench.load import Request
from tandem.config.errors import SetupError
from tandem.config.text_file import json_records, read_text, unreadable

JSON_SUFFIXES = {".jsonl", ".ndjson", ".json"}
TABLE_SUFFIXES = {".csv", ".tsv", ".xlsx", ".parquet"}
LIMITS = ("max_tokens", "max_completion_tokens")
WHOLE_NUMBERS = {*LIMITS, "seed", "top_k"}
NUMBERS = {"temperature", "top_p", "min_p", "presence_penalty", "frequency_penalty", "repetition_penalty"}
OTHERS = {"prompt", "messages", "ignore_eos", "stop", "tools", "tool_choice", "response_format"}
# Any other key is the file's own note, such as an id or a label, which a strict server would refuse.
SENT = WHOLE_NUMBERS | NUMBERS | OTHERS


def read_prompts(path: Path, max_tokens: int, chat: bool) -> list[Request]:
    """The requests in a file. `max_tokens` is for those that set none; `chat` makes text a user's message."""
    if path.suffix.lower() in TABLE_SUFFIXES:
        raise SetupError(f"{path} is a table: save its prompts as text, one on each line, or as JSON Lines")
    text = read_text(path)
    if path.suffix.lower() in JSON_SUFFIXES or re.match(r'\s*\{\s*"', text):
        records = list(json_records(path, text))
    else:
        records = [(line, words.rstrip()) for line, words in enumerate(text.split("\n"), 1) if words.strip()]
    if not records:
        raise SetupError(f"{path} holds no prompts")
    requests = []
    for line, record in records:
        try:
            request = _request(record)
        except ValueError as error:
            raise unreadable(path, line, str(error)) from None
        if chat and isinstance(request.get("prompt"), str):
            request["messages"] = [{"role": "user", "content": request.pop("prompt")}]
        if request.keys().isdisjoint(LIMITS):
            request["max_tokens"] = max_tokens
        requests.append({"temperature": 0} | request)
    return requests


def _request(record: Any) -> Request:
    if not isinstance(record, dict):
        record = {"prompt": record}
    if isinstance(record.get("body"), dict):  # a line of an OpenAI batch file
        record = record["body"]
    request = {key: value for key, value in record.items() if key in SENT and value is not None}
    prompt, messages = request.get("prompt"), request.get("messages")
    if (prompt is None) == (messages is None):
        raise ValueError(f'needs either "prompt" or "messages", and has the keys {list(record)}')
    if messages is not None and not _list_of(dict, messages):
        raise ValueError('"messages" must be a list of objects with a role and a content')
    if prompt is not None and not ((isinstance(prompt, str) and prompt) or _list_of(int, prompt)):
        raise ValueError('"prompt" must be text or a list of token ids, and not empty')
    return request | {key: _number(key, request[key]) for key in request.keys() - OTHERS}


def _number(key: str, value: Any) -> float:
    """Tools that export tables write 12 as 12.0 or as "12"."""
    text = str(value).strip().removesuffix(".0")
    if key in LIMITS:
        form, wanted = r"[1-9]\d*", "a whole number above 0"
    elif key in WHOLE_NUMBERS:
        form, wanted = r"-?\d+", "a whole number"
    else:
        form, wanted = r"-?\d*\.?\d+([eE]-?\d\d?)?", "a number"
    if not re.fullmatch(form, text):
        raise ValueError(f'"{key}" must be {wanted}, not {value!r}')
    return int(text) if key in WHOLE_NUMBERS else float(text)


def _list_of(kind: type, value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(type(item) is kind for item in value)
