"""Tokens to text, one at a time.

The pieces that a detokenizer returns add up to the tokenizer's decoding of all the tokens, without special
tokens. Text that a later token could still change, such as part of a character, is held back.
"""

import functools
import re
from codecs import utf_8_decode
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol


class Detokenizer(Protocol):
    def push(self, token: int) -> str:
        """The text that this token settles, which may be none."""

    def flush(self) -> str:
        """At the end: whatever is still held."""


def detokenizers(native: Any) -> Callable[[Sequence[int]], Detokenizer]:
    """Given a `tokenizers.Tokenizer`, return what makes a stream's detokenizer from the tokens before it."""
    pieces = Pieces(native)
    if type(native.decoder).__name__ == "ByteLevel":
        table = byte_table(pieces)
        return lambda before: ByteLevel(table)
    return lambda before: Windowed(pieces, before)


class Pieces:
    def __init__(self, native: Any) -> None:
        self._native = native
        self._special = {token for token, added in native.get_added_tokens_decoder().items() if added.special}
        self.count = max(native.get_vocab().values()) + 1  # ids may have gaps

    def get(self, token: int) -> str | None:
        """None for a special token, and for an id that is not in the vocabulary."""
        return None if token in self._special else self._native.id_to_token(token)

    def decode(self, tokens: list[int]) -> str:
        return self._native.decode(tokens)


@functools.cache
def _byte_alphabet() -> dict[str, int]:
    """Printable Latin-1 bytes stand for themselves, and the others, in order, are U+0100 onwards."""
    printable = {*range(0x21, 0x7F), *range(0xA1, 0x100)} - {0xAD}
    others = sorted(set(range(256)) - printable)
    return {chr(byte): byte for byte in printable} | {chr(256 + i): byte for i, byte in enumerate(others)}


def piece_bytes(piece: str, byte_level: bool) -> bytes:
    """What an entry of the vocabulary stands for, apart from any tokens around it."""
    if byte_level:
        alphabet = _byte_alphabet()
        return bytes(map(alphabet.__getitem__, piece)) if alphabet.keys() >= set(piece) else piece.encode()
    if Windowed.BYTE.fullmatch(piece):
        return bytes.fromhex(piece[3:5])
    return piece.replace("\u2581", " ").encode()


def byte_table(pieces: Pieces) -> list[str | bytes]:
    """Each token's text, or its bytes where they are not whole characters."""
    byte_of = _byte_alphabet().__getitem__

    def entry(piece: str) -> str | bytes:
        try:
            return bytes(map(byte_of, piece)).decode()
        except KeyError:  # an added token, which is plain text
            return piece
        except UnicodeDecodeError as error:
            return error.object

    return [entry(pieces.get(token) or "") for token in range(pieces.count)]


class ByteLevel:
    """For vocabularies in which a token is a string of bytes, whatever comes before it."""

    __slots__ = ("_held", "_table")

    def __init__(self, table: list[str | bytes]) -> None:
        self._table = table
        self._held = b""

    def push(self, token: int) -> str:
        try:
            piece = self._table[token]
        except IndexError:  # a model's output is often padded past the vocabulary
            return ""
        if isinstance(piece, str):
            if not self._held:
                return piece
            piece = piece.encode()
        data = self._held + piece
        text, used = utf_8_decode(data, "replace", False)
        self._held = data[used:]
        return text

    def flush(self) -> str:
        held, self._held = self._held, b""
        return held.decode(errors="replace")


class Showing:
    """Writes out some special tokens, which the detokenizer inside it would skip."""

    def __init__(self, inner: Detokenizer, texts: Mapping[int, str]) -> None:
        self._inner, self._texts = inner, texts

    def push(self, token: int) -> str:
        text = self._texts.get(token)
        return self._inner.push(token) if text is None else self._inner.flush() + text

    def flush(self) -> str:
        return self._inner.flush()


class Windowed:
    """For any other decoder: decodes new tokens after the last settled ones, and returns what they add.

    The library's DecodeStream would not do. SentencePiece's byte tokens are decoded a run at a time, and
    one bad byte turns the whole run into U+FFFD, so a run is settled only by the token after it.
    """

    BYTE = re.compile("<0x[0-9A-Fa-f]{2}>")

    def __init__(self, pieces: Pieces, before: Sequence[int]) -> None:
        self._pieces = pieces
        self._held: list[int] = []
        # Decoders drop the space that starts a text. One word of the prompt keeps the output's.
        words = (
            token for token in reversed(before) if not self.BYTE.fullmatch(pieces.get(token) or "<0x00>")
        )
        word = next(words, None)
        self._settled = [] if word is None else [word]

    def push(self, token: int) -> str:
        piece = self._pieces.get(token)
        if piece is None:
            return ""
        self._held.append(token)
        if self.BYTE.fullmatch(piece):
            return ""
        text = self._added()
        if text.endswith("\ufffd"):
            return ""
        self._settled, self._held = self._held, []
        return text

    def flush(self) -> str:
        text, self._held = self._added(), []
        return text

    def _added(self) -> str:
        decode = self._pieces.decode
        return decode(self._settled + self._held)[len(decode(self._settled)) :]
