"""Conversations that OpenAI's API takes, in forms that narrower chat templates take too.

Each rewrite has a sample. A template gets the rewrite only if it refuses the sample or leaves some of it out,
and shows all of it once rewritten. So a template that needs none gives the prompts that transformers does.
"""

import hashlib
import json
import re
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from tandem.api.guards.body import decode_inner
from tandem.api.parsers.tool_formats import ToolFormat
from tandem.api.schema.content import FENCE

Chat = list[dict[str, Any]]
Rewrite = Callable[[Chat], Chat]

MARK = re.compile(r"MARK\d")  # in a sample, text that must reach the prompt
SHORT_ID = re.compile("[a-zA-Z0-9]{9}")


def one_system_message(chat: Chat) -> Chat:
    """One with a picture stays where it is, since pictures are matched to their places by order."""
    moved = [m["role"] in ("system", "developer") and FENCE not in m["content"] for m in chat]
    if not any(moved):
        return chat
    text = "\n\n".join(message["content"] for message, moves in zip(chat, moved, strict=True) if moves)
    rest = [message for message, moves in zip(chat, moved, strict=True) if not moves]
    return [chat[moved.index(True)] | {"content": text}, *rest]


def system_as_user(chat: Chat) -> Chat:
    return _said_by_user(one_system_message(chat), ("system", "developer"), "{}")


def results_as_user(chat: Chat) -> Chat:
    return _said_by_user(chat, ("tool",), "<tool_response>\n{}\n</tool_response>")


def _said_by_user(chat: Chat, roles: tuple[str, ...], layout: str) -> Chat:
    """Such a message joins those like it and the user's next one, so that roles still alternate."""
    shown: Chat = []
    joins = False
    for message in chat:
        if recast := message["role"] in roles:
            message = {"role": "user", "content": layout.format(message["content"])}
        if joins and message["role"] == "user":
            message = message | {"content": f"{shown.pop()['content']}\n\n{message['content']}"}
        shown.append(message)
        joins = recast
    return shown


def one_call_each(chat: Chat) -> Chat:
    """Each call is a message, followed by its result. The first has the text that came with the calls."""
    shown: Chat = []
    unanswered: Chat = []
    text: dict[str, Any] = {}

    def show(at: int) -> None:
        nonlocal text
        shown.append({"role": "assistant", "content": ""} | text | {"tool_calls": [unanswered.pop(at)]})
        text = {}

    for message in chat:
        if message["role"] == "tool" and unanswered:
            ids, wanted = [call.get("id") for call in unanswered], message.get("tool_call_id")
            show(ids.index(wanted) if wanted in ids else 0)
        else:
            while unanswered:
                show(0)
        if message.get("tool_calls"):
            text, unanswered = message, list(message["tool_calls"])
        else:
            shown.append(message)
    while unanswered:
        show(0)
    return shown


def calls_after_text(form: ToolFormat, chat: Chat) -> Chat:
    """For a template that shows a message's calls only if it has no text."""
    return [written(form, m) if m.get("tool_calls") and m["content"] else m for m in chat]


def written(form: ToolFormat, message: dict[str, Any]) -> dict[str, Any]:
    """With its calls in its text, as the model writes them."""
    functions = [call["function"] for call in message["tool_calls"]]
    calls = [(function["name"], arguments_as(function["arguments"], True)) for function in functions]
    rest = {key: value for key, value in message.items() if key != "tool_calls"}
    return rest | {"content": message["content"] + form.write(calls)}


def arguments_as(arguments: Any, an_object: bool) -> Any:
    """As an object, or as the text of one."""
    if not isinstance(arguments, str):
        return arguments if an_object else json.dumps(arguments, ensure_ascii=False)
    try:
        return decode_inner(arguments or "{}") if an_object else arguments
    except ValueError:  # a model may have written it, and been cut short
        return arguments


def short_ids(chat: Chat) -> Chat:
    """Mistral's templates refuse any id but nine letters and digits."""

    def short(given: str) -> str:
        return given if SHORT_ID.fullmatch(given) else hashlib.sha256(given.encode()).hexdigest()[:9]

    def changed(message: dict[str, Any]) -> dict[str, Any]:
        if message["role"] == "tool":
            return {"tool_call_id": short(message.get("tool_call_id", ""))}
        calls = [call | {"id": short(call.get("id", ""))} for call in message.get("tool_calls", ())]
        return {"tool_calls": calls} if calls else {}

    return [message | changed(message) for message in chat]


class Remedy(NamedTuple):
    sample: Chat
    rewrite: Rewrite


def remedies(form: ToolFormat) -> list[Remedy]:
    """In the order in which they apply."""

    def said(*roles: str) -> Chat:
        return [{"role": role, "content": f"MARK{at}"} for at, role in enumerate(roles)]

    def round_trip(*ids: str, text: str = "") -> Chat:
        calls = [
            {"id": one, "function": {"name": "look", "arguments": {"at": f"MARK{1 + at}"}}}
            for at, one in enumerate(ids)
        ]
        results = [
            {"role": "tool", "tool_call_id": one, "content": f"MARK{5 + at}"} for at, one in enumerate(ids)
        ]
        return [*said("user"), {"role": "assistant", "content": text, "tool_calls": calls}, *results]

    return [
        Remedy(said("system", "user"), system_as_user),
        Remedy(said("system", "system", "user", "assistant", "system", "user"), one_system_message),
        Remedy(round_trip("123456789"), results_as_user),
        Remedy(round_trip("call_1"), short_ids),
        Remedy(round_trip("123456789", "abcdefghi"), one_call_each),
        Remedy(round_trip("123456789", text="So."), partial(calls_after_text, form)),
    ]
