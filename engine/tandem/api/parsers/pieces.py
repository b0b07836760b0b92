"""What a parser finds, in the order in which the model wrote it."""

from typing import Literal, NamedTuple

# "call" starts a tool call, and its text is the name. "arguments" belong to the last call.
Kind = Literal["reasoning", "content", "call", "arguments"]


class Piece(NamedTuple):
    kind: Kind
    text: str


def joined(pieces: list[Piece]) -> list[Piece]:
    """With neighbours of one kind made one."""
    runs: list[tuple[Kind, list[str]]] = []
    for kind, text in pieces:
        if runs and runs[-1][0] == kind != "call":
            runs[-1][1].append(text)
        elif text:
            runs.append((kind, [text]))
    return [Piece(kind, "".join(texts)) for kind, texts in runs]


class Writer:
    """Collects pieces. White space at the end of prose waits, since a marker after it would drop it."""

    def __init__(self, tools: frozenset[str], parallel: bool) -> None:
        self.tools = tools
        self.calls = 0
        self.pieces: list[Piece] = []
        self._parallel = parallel
        self._space: list[str] = []

    def reasoning(self, text: str) -> None:
        self._prose("reasoning", text)

    def content(self, text: str) -> None:
        self._prose("content", text)

    def verbatim(self, text: str) -> None:
        """Content that no marker can follow."""
        self.pieces.append(Piece("content", self.take_space() + text))

    def call(self, name: str) -> None:
        self.take_space()
        self.calls += 1
        if self._parallel or self.calls == 1:
            self.pieces.append(Piece("call", name))

    def arguments(self, text: str) -> None:
        if self._parallel or self.calls == 1:
            self.pieces.append(Piece("arguments", text))

    def take_space(self) -> str:
        space, self._space = "".join(self._space), []
        return space

    def _prose(self, kind: Kind, text: str) -> None:
        if words := text.rstrip():
            self.pieces.append(Piece(kind, self.take_space() + words))
        if len(words) < len(text):
            self._space.append(text[len(words) :])
