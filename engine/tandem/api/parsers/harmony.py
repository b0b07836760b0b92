"""Harmony, the format of gpt-oss: an answer is messages, each with a channel and maybe a recipient.

    <|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>Yes.

A message to one of the request's functions is a call, and ends the answer. Of the others, those on the
`analysis` channel or to anybody else are reasoning, and the rest are content.
"""

import json
import re
from typing import Any

from tandem.api.parsers.pieces import Writer
from tandem.api.parsers.scanner import SPACE, Reading, Scanner, discard
from tandem.api.parsers.tool_formats import ToolFormat
from tandem.api.rewrites import one_call_each

START, CHANNEL, CONSTRAIN, MESSAGE, END, CALL, RETURN = MARKERS = tuple(
    f"<|{word}|>" for word in ("start", "channel", "constrain", "message", "end", "call", "return")
)
ENDS, FUNCTIONS = (END, CALL, RETURN), "functions."
_CHANNEL, _RECIPIENT = re.compile(re.escape(CHANNEL) + r"\s*(\w+)"), re.compile(r"\bto=([^\s<]+)")


def _arguments(scan: Scanner, out: Writer) -> Reading[None]:
    yield from scan.run(SPACE)
    if (yield from scan.peek()) in ("{", "["):
        yield from scan.json_value(out.arguments)
        yield from scan.until(ENDS, discard)
    else:
        yield from scan.until(ENDS, out.arguments)


CALLS = ToolFormat(
    (),
    _arguments,
    before=f"{CHANNEL}commentary to={FUNCTIONS}",
    between=f" {CONSTRAIN}json{MESSAGE}",
    after="",
)


def read_messages(scan: Scanner, out: Writer, calls: bool, answering: bool) -> Reading[None]:
    """With `calls`, the request has tools. With `answering`, the prompt ends inside the final message."""
    spoken = set()
    while (yield from scan.peek()):
        header = "" if answering else (yield from _header(scan, out))
        answering, channel, recipient = False, _CHANNEL.search(header), _RECIPIENT.search(header)
        if calls and recipient and recipient[1].startswith(FUNCTIONS) and recipient[1] != FUNCTIONS:
            if header.endswith(MESSAGE):  # or the name may be cut short
                out.call(recipient[1].removeprefix(FUNCTIONS))
                yield from CALLS.read(scan, out)
            continue
        thinks = bool(recipient or (channel and channel[1] == "analysis"))
        emit = out.reasoning if thinks else out.content
        if thinks in spoken and header.endswith(MESSAGE):
            emit("\n")
        spoken.add(thinks)
        if (yield from scan.until(ENDS, emit)) or thinks:
            out.take_space()
    if not out.calls:
        out.verbatim("")


def _header(scan: Scanner, out: Writer) -> Reading[str]:
    """Up to a message's text. Text that comes with no header is taken as content."""
    space = yield from scan.word(SPACE)
    if not (first := (yield from scan.take(START, CHANNEL, "to="))):
        out.content(space)
        return ""
    parts = [first]
    closed = yield from scan.until((MESSAGE,), parts.append)
    return "".join(parts) + closed


def for_template(chat: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Its template shows one call a message, names a result after the last call, and reads `thinking`."""
    return [_thinking(message) if message.get("tool_calls") else message for message in one_call_each(chat)]


def tool_for_template(tool: dict[str, Any]) -> dict[str, Any]:
    """It fails on a parameter that has choices and a default, unless that is text."""

    def shown(schema: Any) -> Any:
        chooses = isinstance(schema, dict) and (schema.get("enum") or schema.get("oneOf"))
        if not chooses or isinstance(schema.get("default", ""), str):
            return schema
        return schema | {"default": json.dumps(schema["default"], ensure_ascii=False)}

    parameters = tool["function"].get("parameters", {})
    if not isinstance(properties := parameters.get("properties"), dict):
        return tool
    parameters = parameters | {"properties": {name: shown(schema) for name, schema in properties.items()}}
    return tool | {"function": tool["function"] | {"parameters": parameters}}


def _thinking(message: dict[str, Any]) -> dict[str, Any]:
    """It takes reasoning or content before a call, not both, and shows either as reasoning."""
    said = "\n".join(filter(None, (message.get("reasoning_content"), message.get("content"))))
    return {"role": "assistant", "tool_calls": message["tool_calls"]} | ({"thinking": said} if said else {})
