"""An assistant's message: reasoning, if there is any, then content and tool calls.

Only markers, and the white space around them, are dropped. Text that starts like a call and never comes to a
name is content.
"""

from dataclasses import dataclass

from tandem.api.parsers import harmony
from tandem.api.parsers.pieces import Piece, Writer, joined
from tandem.api.parsers.reasoning import Reasoning
from tandem.api.parsers.scanner import SPACE, Reading, Scanner
from tandem.api.parsers.tool_formats import ToolFormat


@dataclass(frozen=True)
class Syntax:
    """What one request's answers may hold."""

    reasoning: Reasoning | None = None
    calls: ToolFormat | None = None
    tools: frozenset[str] = frozenset()
    parallel: bool = True  # if not, calls after the first are dropped

    def markers(self) -> list[str]:
        """The parser must see these, even if they are special tokens."""
        if self.reasoning and self.reasoning.channels:
            return list(harmony.MARKERS)
        marks = [self.reasoning.start, self.reasoning.end] if self.reasoning else []
        return [*marks, *self.calls.markers, *self.calls.inner_markers] if self.calls else marks


class MessageParser:
    def __init__(self, syntax: Syntax) -> None:
        self._scan, self._out = Scanner(), Writer(syntax.tools, syntax.parallel)
        self._reading = _message(self._scan, self._out, syntax)

    def push(self, text: str, last: bool = False) -> list[Piece]:
        """The pieces that this text settles."""
        self._scan.feed(text)
        self._scan.ended = last
        next(self._reading, None)
        pieces, self._out.pieces = self._out.pieces, []
        return joined(pieces)


def _message(scan: Scanner, out: Writer, syntax: Syntax) -> Reading[None]:
    if syntax.reasoning and syntax.reasoning.channels:
        yield from harmony.read_messages(scan, out, syntax.calls is not None, syntax.reasoning.open)
        return
    if syntax.reasoning:
        yield from _reasoning(scan, out, syntax.reasoning)
    if calls := syntax.calls:
        if calls.bare:
            yield from scan.run(SPACE, out.content)
            yield from _calls("", scan, out, calls)
        while marker := (yield from scan.until(calls.markers, out.content)):
            yield from _calls(marker, scan, out, calls)
    if not out.calls:
        out.verbatim("")
    yield from scan.until((), out.verbatim)


def _reasoning(scan: Scanner, out: Writer, marks: Reasoning) -> Reading[None]:
    yield from scan.run(SPACE, out.content)
    if (yield from scan.take(marks.start)) or marks.open:
        out.take_space()
        yield from scan.run(SPACE)
        yield from scan.until((marks.end,), out.reasoning)
        out.take_space()
        yield from scan.run(SPACE)


def _calls(marker: str, scan: Scanner, out: Writer, calls: ToolFormat) -> Reading[None]:
    before = out.calls
    scan.record()
    yield from calls.read(scan, out)
    text = scan.recorded()
    if out.calls == before:
        out.content(marker + text)
    elif calls.bare and text.strip():
        out.content(text.lstrip())
    else:
        yield from scan.run(SPACE)
