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
# Other keys are the file's own notes, such as ids and labels, which a strict server would refuse.
SENT = {
    *("prompt", "messages", *LIMITS, "ignore_eos", "stop", "seed", "tools", "tool_choice", "response_format"),
    *(
        "temperature",
        "top_p",
        "top_k",
        "min_p",
        "presence_penalty",
        "frequency_penalty",
        "repetition_penalty",
    ),
}


def read_prompts(path: Path, max_tokens: int, chat: bool) -> list[Request]:
    """The requests in a file. `max_tokens` is for those that set none; `chat` makes text a user's message."""
    if path.suffix.lower() in TABLE_SUFFIXES:
        raise SetupError(f"{path} is a table: save its prompts as text, one on each line, or as JSON Lines")
    text = read_text(path)
    if path.suffix.lower() in JSON_SUFFIXES or re.match(r'\s*\{\s*"', text):
        records = list(json_records(path, text))
    else:
        records = [(line, prompt) for line, prompt in enumerate(text.split("\n"), 1) if prompt.strip()]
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
    for key in request.keys() & LIMITS:
        if not re.fullmatch(r"[1-9]\d*(\.0)?", str(request[key])):
            raise ValueError(f'"{key}" must be a whole number above 0, not {request[key]!r}')
        request[key] = int(float(request[key]))
    return request


def _list_of(kind: type, value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(type(item) is kind for item in value)
