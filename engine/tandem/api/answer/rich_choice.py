"""A choice that is parsed, or reports its tokens.

A token is reported with the event that completes its text. So its logprobs give away no part of a stop string
before the text would, and a character's bytes never come after the character.
"""

import asyncio
from bisect import bisect_left, bisect_right
from collections.abc import Callable

from tandem.api.answer.choice import Choice, Delta, Events
from tandem.api.detokenizer import Detokenizer
from tandem.api.offsets import Offsets
from tandem.api.parsers.message import MessageParser
from tandem.api.parsers.pieces import Piece, joined
from tandem.api.stops import Stops
from tandem.router.stream import Stream


class RichChoice(Choice):
    def __init__(
        self,
        index: int,
        stream: Stream,
        detokenizer: Detokenizer,
        stops: Stops | None,
        parser: MessageParser | None,
        offsets: Offsets | None,
    ) -> None:
        super().__init__(index, stream, detokenizer, stops)
        self.offsets = offsets
        self._parser = parser
        self._min_tokens = stream.results.options.min_tokens if stream.results else 0
        self._pieces: list[Piece] = []
        self._chars = 0  # of the text that has passed the stop strings
        self._told = 0  # tokens
        self._event_of: Callable[[Choice, Delta], bytes] | None = None

    def read(self, token: int, hold: bool) -> bool:
        text, stops = self._detokenizer.push(token), self.stops
        if self.offsets:
            self.offsets.push(token)
        if stops and len(self.stream.output) > self._min_tokens:
            text = stops.push(text)
        if text:
            self._add(text)
        if stops and stops.found:
            return True
        if not hold:
            self.flush()
        return False

    def attach(self, events: Events) -> None:
        self._transport, self._event_of = events.transport, events.of_delta

    def ended(self) -> None:
        self._event_of = None  # its shape points back at this, and the collector seldom runs
        super().ended()

    def take(self) -> Delta:
        if self._finish_reason():
            self._add(self._held_text(), last=True)
        reason = self._finish_reason()
        pieces, self._pieces = self._pieces, []
        tokens = range(self._told, self._settled_tokens(finished=bool(reason)))
        self._told = tokens.stop
        reason = "tool_calls" if reason == "stop" and self.calls else reason
        return Delta(joined(pieces) if len(pieces) > 1 else pieces, tokens, reason)

    def _write(self, transport: asyncio.Transport) -> None:
        delta = self.take()
        if self._event_of and any(delta) and (event := self._event_of(self, delta)):
            transport.write(b"%x\r\n%b\r\n" % (len(event), event))

    def _add(self, text: str, last: bool = False) -> None:
        self._chars += len(text)
        if self._parser is None:
            self._pieces += [Piece("content", text)] if text else []
            return
        for piece in self._parser.push(text, last):
            self._pieces.append(piece)
            self.calls += piece.kind == "call"
            if piece.kind == "reasoning":
                self.reasoning_tokens = len(self.stream.output)

    def _settled_tokens(self, finished: bool) -> int:
        if not self.offsets:
            return 0
        if not finished:
            return max(self._told, bisect_right(self.offsets.ends, self._chars))
        if self.stops and self.stops.found:
            return max(self._told, bisect_left(self.offsets.starts, self._chars))
        return len(self.offsets.starts)  # which lacks an end token, since no reader is given one
