"""A model's text side: its tokenizer and end tokens, as transformers reads them.

Nothing changes after loading, so any thread may encode.
"""

import functools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tandem.api.detokenizer import Detokenizer, Showing, detokenizers, piece_bytes
from tandem.config.errors import SetupError
from tandem.weights.source import read_json

VOCABULARY_FILES = ("tokenizer.json", "*.model", "vocab.json", "vocab.txt")
# Cutting a text can add a few tokens at the cut.
CUT_MARGIN = 256


class Tokenizer:
    def __init__(self, folder: Path) -> None:
        from transformers import AutoTokenizer

        # Without these, transformers makes up an empty vocabulary.
        if not any(any(folder.glob(name)) for name in VOCABULARY_FILES):
            raise SetupError(f"{folder} has no tokenizer: add the model's tokenizer.json")
        try:
            self.auto = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
            self._native = self.auto.backend_tokenizer
        except Exception as error:  # its loaders share no exception type
            cause = str(error).strip().partition("\n")[0]
            raise SetupError(f"cannot load the tokenizer in {folder}: {cause}") from None
        # transformers sets these for each call, whatever tokenizer.json says.
        self._native.no_truncation()
        self._native.no_padding()
        self._native.encode_special_tokens = self.auto.split_special_tokens
        self._detokenizer = detokenizers(self._native)
        self.end_tokens = _end_tokens(folder, self.auto.eos_token_id)
        added = self._native.get_added_tokens_decoder()
        self.added_tokens = {entry.content: token for token, entry in added.items()}
        if "<|channel|>" in self.added_tokens and "<|call|>" in self.added_tokens:
            self.end_tokens |= {self.added_tokens["<|call|>"]}  # harmony's, which not every config names
        self.special_tokens = {token: entry.content for token, entry in added.items() if entry.special}
        self.size = max([self._native.get_vocab_size(False), *(token + 1 for token in added)])
        self._byte_level = "ByteLevel" in str(self._native.decoder)
        self.drops_space = not self._byte_level  # the one that starts a text
        self.token_bytes = functools.lru_cache(1 << 15)(self._token_bytes)

    def detokenizer(self, before: Sequence[int] = (), shown: Mapping[int, str] | None = None) -> Detokenizer:
        """For one stream. `before` is the prompt, if the output continues its text."""
        plain = self._detokenizer(before)
        return Showing(plain, shown) if shown else plain

    def encode(self, text: str, add_special_tokens: bool, limit: int) -> list[int] | None:
        """The text's tokens, or None as soon as its start alone has more than `limit`.

        Megabytes of text would take seconds and gigabytes, only to be refused.
        """
        size = 8 * (limit + CUT_MARGIN)
        while size < len(text):
            if len(self._encode(text[:size], False)) > limit + CUT_MARGIN:
                return None
            size *= 2
        return self._encode(text, add_special_tokens).ids

    def _encode(self, text: str, add_special_tokens: bool) -> Any:
        # The batch call is the one that releases the GIL.
        return self._native.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0]

    def encode_cut(
        self, texts: Sequence[str], add_special_tokens: bool, most: int
    ) -> tuple[list[int], int | None]:
        """One text or a pair, with ends cut off to fit. Also returns where a second token type starts."""
        parts = [self._encode_start(text, most) for text in texts]
        added = self._native.num_special_tokens_to_add(len(parts) == 2) if add_special_tokens else 0
        room = max(most - added, 0)
        if len(parts) == 2:  # the longer one gives way first
            parts[0].truncate(max(room // 2, room - len(parts[1])))
            room -= len(parts[0])
        parts[-1].truncate(room)
        whole = self._native.post_process(*parts, add_special_tokens=add_special_tokens)
        types = whole.type_ids
        return whole.ids, types.index(1) if len(parts) == 2 and 1 in types else None

    def _encode_start(self, text: str, most: int) -> Any:
        """At least the first `most` tokens."""
        size = 8 * (most + CUT_MARGIN)
        while len(start := self._encode(text[:size], False)) <= most + CUT_MARGIN and size < len(text):
            size *= 2
        return start

    def decode(self, tokens: list[int], skip_special_tokens: bool) -> str:
        return self._native.decode_batch([tokens], skip_special_tokens=skip_special_tokens)[0]

    def special_among(self, texts: Sequence[str]) -> dict[int, str]:
        return {t: text for text in texts if (t := self.added_tokens.get(text, -1)) in self.special_tokens}

    def _token_bytes(self, token: int) -> bytes:
        piece = self._native.id_to_token(token) or ""
        return piece.encode() if token in self.special_tokens else piece_bytes(piece, self._byte_level)

    def token_name(self, token: int) -> str:
        """Its text, or as OpenAI spells a token that is no whole character."""
        data = self.token_bytes(token)
        try:
            return data.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


def _end_tokens(folder: Path, of_tokenizer: int | None) -> frozenset[int]:
    named = [of_tokenizer]
    for path in (folder / "generation_config.json", folder / "config.json"):
        value = read_json(path).get("eos_token_id") if path.is_file() else None
        named += value if isinstance(value, list) else [value]
    return frozenset(token for token in named if isinstance(token, int) and token >= 0)
