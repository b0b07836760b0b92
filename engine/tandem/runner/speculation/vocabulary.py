"""Whether a draft model's tokenizer is the model's.

Added tokens and padding do not count. The sizes of one family differ in those, and a GGUF file lists them
with the other tokens, where a checkpoint does not.
"""

import json
from pathlib import Path
from typing import NamedTuple

from tandem.config.errors import SetupError
from tandem.weights.source import tokenizer_json

WAY_OUT = "choose one with the model's tokenizer"


class Vocabulary(NamedTuple):
    tokens: list[str]  # by id
    ordinary: set[str]  # those that text is cut into; of byte pairs, only those that a merge makes


def check_vocabulary(draft_folder: Path, model_folder: Path) -> None:
    """The draft model's may go on further, since `FittedModel` never proposes those tokens."""
    draft, model = _read(draft_folder), _read(model_folder)
    for id, (own, wanted) in enumerate(zip(draft.tokens, model.tokens, strict=False)):
        if own != wanted:
            raise SetupError(
                f"the draft model has another vocabulary, with {own!r:.40} for the model's token {id}, "
                f"{wanted!r:.40}: {WAY_OUT}"
            )
    if lacking := [token for token in model.tokens[len(draft.tokens) :] if token in model.ordinary]:
        raise SetupError(
            f"the draft model has another vocabulary, which lacks {len(lacking)} of the model's tokens, "
            f"such as {lacking[0]!r:.40}: {WAY_OUT}"
        )


def _read(folder: Path) -> Vocabulary:
    try:
        whole = json.loads(tokenizer_json(folder))
        vocab, merges = whole["model"]["vocab"], whole["model"].get("merges")
        if isinstance(vocab, dict):
            tokens = sorted(vocab, key=vocab.__getitem__)
        else:
            tokens = [piece for piece, _score in vocab]
        if merges is None:
            ordinary = set(tokens)
        else:
            ordinary = {"".join(pair.split(" ") if isinstance(pair, str) else pair) for pair in merges}
        return Vocabulary(tokens, ordinary - {added["content"] for added in whole.get("added_tokens", ())})
    except Exception as error:  # transformers has no one type for a missing tokenizer
        raise SetupError(f"cannot read the tokenizer in {folder}: {error!r:.200}") from None
