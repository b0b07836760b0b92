"""Brings pictures into steps, for a model that sees. It wraps the attention backend, whose plan it extends.

A piece is encoded when a step first computes one of its tokens. So one whose pages came from a cache, a tier
or a prefill worker never is. A step with such tokens runs op by op, hidden behind the encoder's work. Any
other is replayed from its graph as a text model's is.
"""

from collections import OrderedDict
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from tandem.layers.attention import Attend
from tandem.layers.backends.base import Backend, Entries, Ints, Write
from tandem.layers.blocks import Block, attend_blocks
from tandem.layers.parts import Parts
from tandem.models.vision.base import Encoder, upload
from tandem.models.vision.seeing import Seeing, Shown
from tandem.protocol.media import MAX_PIECE_TOKENS, Media, Pixels
from tandem.runner.state import DeviceState

KEPT_BYTES = {"cuda": 1 << 30, "cpu": 1 << 28}


class Encoded:
    """An encoder's latest results, by content."""

    def __init__(self, encoder: Encoder, most_bytes: int) -> None:
        self._encoder, self._most_bytes = encoder, most_bytes
        self._kept: OrderedDict[tuple[bytes, int], Tensor] = OrderedDict()
        self._bytes = 0
        self.tokens = 0  # that the encoder has made

    def rows(self, pieces: Sequence[Media]) -> list[Tensor]:
        """Those of the last call are kept whatever their size, since its last chunk may end inside one."""
        keys = [(piece.pixels.digest, piece.end - piece.start) for piece in pieces]
        missing = {
            key: piece.pixels for key, piece in zip(keys, pieces, strict=True) if key not in self._kept
        }
        while missing:
            count = np.searchsorted(np.cumsum([tokens for _, tokens in missing]), MAX_PIECE_TOKENS, "right")
            some = list(missing)[:count]
            for key, rows in zip(some, self._encoder([missing.pop(key) for key in some]), strict=True):
                self._kept[key] = rows.clone()  # or it would hold on to the others of its call
                self._bytes += rows.nbytes
                self.tokens += len(rows)
        for key in keys:
            self._kept.move_to_end(key)
        while self._bytes > self._most_bytes and len(self._kept) > len(set(keys)):
            self._bytes -= self._kept.popitem(last=False)[1].nbytes
        return [self._kept[key] for key in keys]

    def forget(self) -> None:
        self._kept.clear()
        self._bytes = 0


class Prompt(NamedTuple):
    media: tuple[Media, ...]
    positions: np.ndarray | None  # see `MRope.positions`


class Seen(NamedTuple):
    """The tokens of one piece that a step computes."""

    piece: Media
    row: int
    start: int  # positions
    end: int
    first: int  # in the step


class MediaBackend:
    def __init__(self, rest: Backend, model: Seeing, state: DeviceState, parts: Parts) -> None:
        self.replayable, self.sight = rest.replayable, model.encoder.sight
        self._rest, self._arrived, self._device = rest, state.arrived, parts.device
        self._embeds = parts.ranks.is_first_stage
        self.encoded = Encoded(model.encoder, KEPT_BYTES[parts.device.type])
        self._prompts: dict[int, Prompt] = {}  # by row, until its last piece is computed
        self._shifts = np.zeros(len(state.last), np.int32)  # by row, of the text after its last piece
        self.model = model.for_runner(state.words(len(state.inputs.tokens)))
        if (
            self._embeds and parts.device.type == "cuda"
        ):  # or the first picture would wait for kernels to build
            side = self.sight.side
            model.encoder([Pixels(b"", (1, side, side), bytes(3 * side * side), (0, 0, 0), (1, 1, 1))])

    def plan(self, entries: Entries, pages: Ints, padded: int, write: Write) -> Attend:
        attend, model = self._rest.plan(entries, pages, padded, write), self.model
        while self._arrived:
            self._admit(*self._arrived.popitem())
        if not (model.mrope or self._prompts):
            return attend
        used = int(entries.counts.sum())
        shifts = np.zeros((padded, 3 if self._prompts else 1), np.int32)
        shifts[:used] = np.repeat(self._shifts[entries.rows], entries.counts)[:, None]
        seen = self._follow(entries, shifts) if self._prompts else []
        if not seen:
            if model.mrope:
                write(model.shifts, shifts[:, 0])
            return attend

        by_axis = upload(shifts.astype(np.int64), self._device) if model.mrope else None
        model.shown = Shown(self._rows(seen) if self._embeds else [], by_axis)
        if not self.sight.whole:
            return partial(attend)  # for which there is no graph
        blocks = [Block(one.first, one.start, one.end, upload(pages[one.row], self._device)) for one in seen]
        return partial(attend_blocks, attend, blocks)

    def _admit(self, row: int, media: tuple[Media, ...]) -> None:
        self._shifts[row] = 0
        self._prompts.pop(row, None)
        if media:
            positions = self.model.mrope.positions(media) if self.model.mrope else None
            self._prompts[row] = Prompt(media, positions)
            if positions is not None:
                self._shifts[row] = positions[-1, 0] - media[-1].end

    def _follow(self, entries: Entries, shifts: np.ndarray) -> list[Seen]:
        """Find the step's pieces, and set the `shifts`: [tokens, 3] of all that is not after a last piece."""
        seen = []
        for row, start, count, first in zip(*(column.tolist() for column in entries), strict=True):
            if (prompt := self._prompts.get(row)) is None:
                continue
            end, last = start + count, prompt.media[-1].end
            for piece in prompt.media:
                if (at := max(start, piece.start)) < (to := min(end, piece.end)):
                    seen.append(Seen(piece, row, at, to, first + at - start))
            if prompt.positions is not None:
                indices = np.arange(start, min(end, last))
                shifts[first : first + len(indices)] = prompt.positions[indices] - indices[:, None]
            if end >= last:
                del self._prompts[row]
        return seen

    def _rows(self, seen: list[Seen]) -> list[tuple[int, Tensor]]:
        whole = self.encoded.rows([one.piece for one in seen])
        return [
            (one.first, rows[one.start - one.piece.start : one.end - one.piece.start])
            for one, rows in zip(seen, whole, strict=True)
        ]


def spare_tokens(model: Any) -> int:
    """How far a step may run over its budget, to finish a picture that no chunk may end in."""
    return model.encoder.sight.tile_tokens if isinstance(model, Seeing) and model.encoder.sight.whole else 0


def media_bytes(model: Any, parts: Parts) -> int:
    """What a GPU keeps free for the encoder and its results."""
    if not (isinstance(model, Seeing) and parts.device.type == "cuda"):
        return 0
    return KEPT_BYTES["cuda"] + model.encoder.working_values * parts.dtype.itemsize
