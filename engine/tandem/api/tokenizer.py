"""A model's text side: its tokenizer, chat template and end tokens, as transformers reads them.

Nothing changes after loading, so any thread may encode.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tandem.api.detokenizer import Detokenizer, detokenizers
from tandem.api.errors import ApiError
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
            self._auto = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
            self._native = self._auto.backend_tokenizer
        except Exception as error:  # its loaders share no exception type
            cause = str(error).strip().partition("\n")[0]
            raise SetupError(f"cannot load the tokenizer in {folder}: {cause}") from None
        # transformers sets these for each call, whatever tokenizer.json says.
        self._native.no_truncation()
        self._native.no_padding()
        self._native.encode_special_tokens = self._auto.split_special_tokens
        self._detokenizer = detokenizers(self._native)
        self.end_tokens = _end_tokens(folder, self._auto.eos_token_id)

    def detokenizer(self, before: Sequence[int] = ()) -> Detokenizer:
        """For one stream. `before` is the prompt, if the output continues its text."""
        return self._detokenizer(before)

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

    def render(self, messages: list[dict[str, str]]) -> str:
        """The chat as text, with any special tokens that the model wants: encode it without adding more."""
        if not self._auto.chat_template:
            raise ApiError("this model has no chat template: use /v1/completions", "messages")
        if "developer" not in str(self._auto.chat_template):  # a template may skip a role that it lacks
            messages = [m | {"role": "system"} if m["role"] == "developer" else m for m in messages]
        try:
            return self._auto.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
        except Exception as error:  # a template is a program, run in Jinja's sandbox: it may raise anything
            raise ApiError(f"the model's chat template refused the messages: {error}", "messages") from None


def _end_tokens(folder: Path, of_tokenizer: int | None) -> frozenset[int]:
    named = [of_tokenizer]
    for path in (folder / "generation_config.json", folder / "config.json"):
        value = read_json(path).get("eos_token_id") if path.is_file() else None
        named += value if isinstance(value, list) else [value]
    return frozenset(token for token in named if isinstance(token, int) and token >= 0)
