"""Where each token lies in the text, counted in characters.

A token that holds part of a character starts, and ends, with that whole character.
"""

from codecs import utf_8_decode
from collections.abc import Container, Sequence

from tandem.api.tokenizer import Tokenizer


class Offsets:
    """For an output, as it grows."""

    def __init__(self, tokenizer: Tokenizer, shown: Container[int], drops_space: bool = False) -> None:
        """`shown`: the text's special tokens. `drops_space`: it lacks its first token's space."""
        self.starts: list[int] = []
        self.ends: list[int] = []
        self._tokenizer, self._shown, self._drops_space = tokenizer, shown, drops_space
        self._chars, self._held = 0, b""

    def push(self, token: int) -> None:
        hidden = token in self._tokenizer.special_tokens and token not in self._shown
        data = b"" if hidden else self._tokenizer.token_bytes(token)
        if data and self._drops_space:
            data, self._drops_space = data.removeprefix(b" "), False
        self.add(data)

    def add(self, data: bytes) -> None:
        if self._held and data and not _continues(self._held, data[:1]):
            self._chars, self._held = self._chars + len(self._held.decode(errors="replace")), b""
        self.starts.append(self._chars)
        data = self._held + data
        text, used = utf_8_decode(data, "replace", False)
        self._chars, self._held = self._chars + len(text), data[used:]
        self.ends.append(self._chars + bool(self._held))


def _continues(begun: bytes, byte: bytes) -> bool:
    try:
        utf_8_decode(begun + byte, "strict", False)
    except UnicodeDecodeError:
        return False
    return True


def offsets_in(text: str, tokens: Sequence[int], tokenizer: Tokenizer) -> list[int]:
    """For a prompt, whose text may lack what the tokenizer added: a start token, or a space before a word."""
    offsets = Offsets(tokenizer, ())
    for token in tokens:
        at, data = offsets.ends[-1] if offsets.ends else 0, tokenizer.token_bytes(token)
        if token in tokenizer.special_tokens and not text.startswith(data.decode(), at):
            data = b""
        offsets.add(data if text.startswith(" ", at) else data.removeprefix(b" "))
    return [min(start, len(text)) for start in offsets.starts]
