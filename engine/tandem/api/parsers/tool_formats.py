"""How each family of models writes tool calls.

A format reads leniently, and has one exact layout, which grammars enforce. A call exists from the moment that
its name is whole; from then on its arguments are passed on as the model writes them.
"""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass, replace

from tandem.api.parsers.pieces import Writer
from tandem.api.parsers.scanner import SPACE, Reading, Scanner, discard

NAME = re.compile(r"[\w.:/-]*")
ARGUMENT_KEYS = ("arguments", "parameters")
CALLS_BEGIN, CALLS_END, CALL_BEGIN, CALL_END, CALL_SEPARATOR = (
    "<\uff5ctool\u2581{}\uff5c>".format(words.replace(" ", "\u2581"))
    for words in ("calls begin", "calls end", "call begin", "call end", "sep")
)


@dataclass(frozen=True)
class ToolFormat:
    """The layout is: opening, calls with the separator between them, closing.

    A call is: before, the name, between, the arguments, after.
    """

    markers: tuple[str, ...]  # each starts calls
    read: Callable[[Scanner, Writer], Reading[None]]  # what follows a marker
    opening: str = ""
    before: str = '{"name": "'
    between: str = '", "arguments": '
    after: str = "}"
    separator: str = ""
    closing: str = ""
    inner_markers: tuple[str, ...] = ()  # the other tokens that `read` must see
    bare: bool = False  # an answer may start with a call that has no marker

    def write(self, calls: list[tuple[str, object]]) -> str:
        texts = (
            self.before + name + self.between + json.dumps(arguments, ensure_ascii=False) + self.after
            for name, arguments in calls
        )
        return self.opening + self.separator.join(texts) + self.closing


def _object(scan: Scanner, out: Writer, offered_only: bool = False) -> Reading[bool]:
    """`{"name": ..., "arguments": ...}`, in either order. Returns whether it was a call."""
    if not (yield from scan.punctuation("{")):
        return False
    named = has_arguments = False
    early: list[str] = []
    while (key := (yield from scan.json_string())) is not None and (yield from scan.punctuation(":")):
        yield from scan.run(SPACE)
        emit, first = out.arguments if named else early.append, (yield from scan.peek())
        if key == "name" and not named:
            name = yield from scan.json_string()
            if not name or (offered_only and name not in out.tools):
                return False
            named = True
            out.call(name)
            out.arguments("".join(early))
        elif key in ARGUMENT_KEYS and not has_arguments and first in ("{", "[", '"'):
            has_arguments = True
            if first == '"':  # JSON inside a string, as the API itself has it
                emit((yield from scan.json_string()) or "{}")
            else:
                yield from scan.json_value(emit)
        elif offered_only and not named and key != "type":
            return False  # an answer in JSON, which should not be held to its end
        else:
            yield from scan.json_value(discard)
        if not (yield from scan.punctuation(",")):
            break
    if (yield from scan.take("}")) and named and not has_arguments:
        out.arguments("{}")
    return named


def _objects(scan: Scanner, out: Writer) -> Reading[None]:
    """One call, or a JSON list of them."""
    listed = yield from scan.punctuation("[")
    while (yield from _object(scan, out)):
        if not (listed and (yield from scan.punctuation(","))):
            break
    if listed:
        yield from scan.punctuation("]")


def _tagged(scan: Scanner, out: Writer) -> Reading[None]:
    yield from _objects(scan, out)
    yield from scan.punctuation("</tool_call>")


def _llama(scan: Scanner, out: Writer) -> Reading[None]:
    while (yield from _object(scan, out, offered_only=True)):
        yield from scan.punctuation(";", ",")
        scan.record()  # what follows is content if it is no call


def _named(name: str, scan: Scanner, out: Writer) -> Reading[None]:
    yield from scan.run(SPACE)
    if name and (yield from scan.peek()) == "{":
        out.call(name)
        yield from scan.json_value(out.arguments)


def _mistral(scan: Scanner, out: Writer) -> Reading[None]:
    yield from scan.run(SPACE)
    if not (name := (yield from scan.word(NAME))):
        yield from _objects(scan, out)
        return
    if (yield from scan.take("[CALL_ID]")):
        yield from scan.run(NAME)
    yield from scan.take("[ARGS]")
    yield from _named(name, scan, out)


def _deepseek(scan: Scanner, out: Writer) -> Reading[None]:
    while (yield from scan.punctuation(CALL_BEGIN)):
        name = yield from scan.word(NAME)
        yield from scan.punctuation(CALL_SEPARATOR)
        # In V3 the first word was the call's type, and the name comes here.
        name = (yield from scan.word(NAME)) or name
        yield from scan.punctuation("```json", "```")
        yield from _named(name, scan, out)
        yield from scan.punctuation("```")
        yield from scan.punctuation(CALL_END)
    yield from scan.take(CALLS_END)


FORMATS = {
    "hermes": ToolFormat(
        ("<tool_call>",),
        _tagged,
        before='<tool_call>\n{"name": "',
        after="}\n</tool_call>",
        separator="\n",
        inner_markers=("</tool_call>",),
    ),
    "llama3": ToolFormat(("<|python_tag|>",), _llama, between='", "parameters": ', separator="; ", bare=True),
    "mistral": ToolFormat(
        ("[TOOL_CALLS]",),
        _mistral,
        opening="[TOOL_CALLS][",
        separator=", ",
        closing="]",
        inner_markers=("[ARGS]", "[CALL_ID]"),
    ),
    "deepseek": ToolFormat(
        (CALLS_BEGIN,),
        _deepseek,
        opening=CALLS_BEGIN,
        before=f"{CALL_BEGIN}function{CALL_SEPARATOR}",
        between="\n```json\n",
        after=f"\n```{CALL_END}",
        separator="\n",
        closing=CALLS_END,
        inner_markers=(CALLS_END, CALL_BEGIN, CALL_END, CALL_SEPARATOR),
    ),
    "granite": ToolFormat(
        ("<|tool_call|>", "<tool_call>"), _tagged, opening="<|tool_call|>[", separator=", ", closing="]"
    ),
}
# What only that format's templates hold. Granite's and Llama's may name other markers too, so order counts.
SIGNS = {
    "<|tool_call|>": "granite",
    CALLS_BEGIN: "deepseek",
    "[TOOL_CALLS]": "mistral",
    "<tool_call>": "hermes",
    "<|python_tag|>": "llama3",
    "<|start_header_id|>ipython": "llama3",
}


def tool_format(name: str, template: str) -> ToolFormat | None:
    """The named format, or with "auto" the template's, in the layout that the template uses."""
    if name == "auto":
        if "<arg_key>" in template or "<function=" in template:  # Hermes' tags around arguments in XML
            return None
        name = next((name for sign, name in SIGNS.items() if sign in template), "none")
    if name == "mistral" and "[ARGS]" in template:
        layout = {"opening": "", "before": "[TOOL_CALLS]", "between": "[ARGS]", "after": "", "closing": ""}
    elif name == "deepseek" and CALL_SEPARATOR in template and "```json" not in template:
        layout = {"before": CALL_BEGIN, "between": CALL_SEPARATOR, "after": CALL_END}
    else:
        return FORMATS.get(name)
    return replace(FORMATS[name], separator="", **layout)  # type: ignore[arg-type]
