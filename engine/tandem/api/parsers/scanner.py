"""Reading text that arrives in pieces, as if all of it were there.

A parser is a generator written in a straight line: `yield from scan.take("{")`. It pauses whenever the
answer depends on text that has not come. So it cannot tell how the text was cut.
"""

import re
from collections.abc import Callable, Generator
from typing import TypeVar

import msgspec

T = TypeVar("T")
Reading = Generator[None, None, T]
Emit = Callable[[str], object]

SPACE = re.compile(r"\s*")
_IN_STRING = re.compile(r'[^"\\]*')
_SCALAR = re.compile(r"[\w.+-]*")
# `<` and a backtick are never JSON. They start a closing marker, which ends a value that lacks a bracket.
_BETWEEN_BRACKETS = re.compile(r'[^"{}\[\]<`]*')


def discard(text: str) -> None:
    pass


class Scanner:
    def __init__(self) -> None:
        self.ended = False
        self._text, self._at = "", 0
        self._record: list[str] | None = None

    def feed(self, text: str) -> None:
        self._text, self._at = self._text[self._at :] + text, 0

    def record(self) -> None:
        self._record = []

    def recorded(self) -> str:
        """What was read since `record`."""
        record, self._record = self._record, None
        return "".join(record or ())

    def _read_to(self, end: int) -> str:
        text, self._at = self._text[self._at : end], end
        if self._record is not None:
            self._record.append(text)
        return text

    def peek(self) -> Reading[str]:
        """The next character, or "" at the end."""
        while self._at == len(self._text) and not self.ended:
            yield
        return self._text[self._at : self._at + 1]

    def next(self) -> Reading[str]:
        character = yield from self.peek()
        return self._read_to(self._at + len(character))

    def take(self, *literals: str) -> Reading[str]:
        """Read the first of `literals` that comes next, and return it; or read nothing."""
        for literal in literals:
            while (ahead := self._text[self._at : self._at + len(literal)]) != literal:
                if self.ended or not literal.startswith(ahead):
                    break
                yield
            else:
                return self._read_to(self._at + len(literal))
        return ""

    def run(self, characters: re.Pattern[str], emit: Emit = discard) -> Reading[None]:
        """Read on while the pattern, which is a starred class of characters, matches."""
        while True:
            match = characters.match(self._text, self._at)
            if match and match.end() > self._at:
                emit(self._read_to(match.end()))
            if self._at < len(self._text) or self.ended:
                return
            yield

    def word(self, characters: re.Pattern[str]) -> Reading[str]:
        parts: list[str] = []
        yield from self.run(characters, parts.append)
        return "".join(parts)

    def punctuation(self, *literals: str) -> Reading[str]:
        """As `take`, after any white space."""
        yield from self.run(SPACE)
        return (yield from self.take(*literals))

    def until(self, markers: tuple[str, ...], emit: Emit) -> Reading[str]:
        """Pass on the text before the first marker. Returns that marker, read too, or "" at the end."""
        starts = re.escape("".join(marker[0] for marker in markers))
        plain = re.compile(f"[^{starts}]*" if markers else "(?s:.*)")
        while True:
            yield from self.run(plain, emit)
            if marker := (yield from self.take(*markers)):
                return marker
            if not (character := (yield from self.next())):
                return ""
            emit(character)

    def json_string(self) -> Reading[str | None]:
        """The value of the JSON string that comes next, if one does."""
        yield from self.run(SPACE)
        if (yield from self.peek()) != '"':
            return None
        parts: list[str] = []
        yield from self._string(parts.append)
        try:
            return msgspec.json.decode("".join(parts), type=str)
        except ValueError:
            return None

    def json_value(self, emit: Emit) -> Reading[None]:
        """Pass on a JSON value's text as it comes. Only its brackets and quotes are looked at."""
        depth = 0
        while True:
            character = yield from self.peek()
            if character == '"':
                yield from self._string(emit)
            elif character in ("{", "[") or (depth and character in ("}", "]")):
                depth += 1 if character in "{[" else -1
                emit((yield from self.next()))
            elif depth:
                return
            else:
                yield from self.run(_SCALAR, emit)
            if not depth:
                return
            yield from self.run(_BETWEEN_BRACKETS, emit)

    def _string(self, emit: Emit) -> Reading[None]:
        emit((yield from self.next()))
        while True:
            yield from self.run(_IN_STRING, emit)
            emit(character := (yield from self.next()))
            if character != "\\":
                return
            emit((yield from self.next()))
