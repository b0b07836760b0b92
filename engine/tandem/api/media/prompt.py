"""Where pictures stand in a prompt: from a message's gaps, through the chat template, to spans of tokens.

Only a link makes a span. A mark or a slot that a user types is hidden from the count while the template runs,
and ends as the one token that it spells.
"""

import re
import secrets
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tandem.api.errors import ApiError
from tandem.api.media.families import Words
from tandem.api.media.pool import Processed
from tandem.api.schema.content import FENCE, Link, gap
from tandem.api.tokenizer import Tokenizer
from tandem.protocol.media import Media, Pixels, Sight

Chat = list[dict[str, Any]]


class Placer:
    def __init__(self, words: dict[str, Words], tokenizer: Tokenizer, template: str) -> None:
        self._words, self._tokenizer = words, tokenizer
        self._takes_parts = "image" in template
        self._takes_text = not self._takes_parts or "is string" in template
        self._hidden = {kind: secrets.token_hex(16) for kind in words}
        slots = [own.slot for own in words.values() if own.slot in tokenizer.added_tokens]
        self._slot_ids = [tokenizer.added_tokens[slot] for slot in slots]
        self._slots = re.compile("|".join(map(re.escape, slots)) or "(?!)")

    def render(self, apply: Callable[..., str], chat: Chat, options: dict[str, Any]) -> str:
        """`apply` is the chat template. Its text comes back with a gap for each link."""
        chat = [message | {"content": self._parts(message["content"])} for message in chat]
        hidden = self._hide(options) | {"chat_template": options["chat_template"]}
        text = apply(self._hide(chat), tokenize=False, **hidden)
        for kind, words in self._words.items():
            text = text.replace(words.mark, gap(kind)).replace(self._hidden[kind], words.mark)
        return text

    def _kind(self, kind: str) -> str:
        return kind if kind in self._words else "image"

    def _parts(self, content: str | None) -> Any:
        if content is None or (self._takes_text and FENCE not in content):
            return content
        if not self._takes_parts:
            raise ValueError("it has no place for an image")
        runs = content.split(FENCE)
        return [
            {"type": self._kind(run)} if at % 2 else {"type": "text", "text": run}
            for at, run in enumerate(runs)
            if run or len(runs) == 1
        ]

    def _hide(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {self._hide(key): self._hide(inner) for key, inner in value.items()}
        if isinstance(value, list):
            return [self._hide(inner) for inner in value]
        if isinstance(value, str):
            for kind, words in self._words.items():
                value = value.replace(words.mark, self._hidden[kind])
        return value

    def lacks_start(self, text: str) -> bool:
        """Whether to add special tokens, as a processor does after a template that writes none."""
        start = self._tokenizer.auto.bos_token
        return bool(start) and not text.startswith(start)

    def place(
        self,
        text: str,
        links: Sequence[Link],
        loaded: Sequence[Processed],
        sight: Sight,
        encode: Callable[[str], list[int] | None],
    ) -> tuple[list[int] | None, tuple[Media, ...]]:
        """The prompt's tokens, if `encode` gives any, and what stands in for some of them."""
        # A template may move pictures ahead of videos, but keeps the order of each.
        waiting: dict[str, deque[Processed]] = {kind: deque() for kind in self._words}
        for link, done in zip(links, loaded, strict=True):
            waiting[self._kind(link.kind)].append(done)
        runs = text.split(FENCE)
        if sorted(runs[1::2]) != sorted(self._kind(link.kind) for link in links):
            shown = f"it shows {len(runs) // 2} of {len(links)}"
            raise ApiError(f"the model's chat template takes no image there: {shown}", "messages")
        owners: list[Pixels | None] = []  # of each slot in the text
        for at, run in enumerate(runs):
            if at % 2:
                runs[at] = (done := waiting[run].popleft()).text
                owners += done.pieces
            else:
                owners += [None] * len(self._slots.findall(run))
        if (ids := encode("".join(runs))) is None:
            return None, ()

        slots = np.flatnonzero(np.isin(ids, self._slot_ids))
        if len(slots) != len(owners):
            raise ApiError("the model's tokenizer has no token of its own for an image", "messages")
        repeats = np.ones(len(ids), np.int64)
        repeats[slots] = [sight.tokens(pixels) if pixels else 1 for pixels in owners]
        spans = zip(np.cumsum(repeats)[slots].tolist(), repeats[slots].tolist(), owners, strict=True)
        media = tuple(Media(end - count, end, pixels) for end, count, pixels in spans if pixels)
        return np.repeat(ids, repeats).tolist(), media
