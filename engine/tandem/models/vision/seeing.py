"""A language model that is given, for some of a step's tokens, an encoder's rows in place of embeddings."""

from typing import NamedTuple

import torch
from torch import Tensor

from tandem.layers.attention import Batch
from tandem.models.decoder import Decoder
from tandem.models.vision.base import Encoder
from tandem.models.vision.mrope import MRope


class Shown(NamedTuple):
    """The pictures of one step."""

    rows: list[tuple[int, Tensor]]  # from this token of the step on: [tokens, width]
    shifts: Tensor | None  # under M-RoPE: [tokens of the step, 3], from index to position on each axis


class Seeing:
    """Each runner has one of its own, whose `shown` and `shifts` it sets for each step."""

    splits = True  # each rank has the whole encoder

    def __init__(self, language: Decoder, encoder: Encoder, mrope: MRope | None) -> None:
        self.encoder, self.mrope, self._language = encoder, mrope, language
        self.vocab_size, self.width = language.vocab_size, language.width
        self.head, self.hidden = language.head, language.hidden
        self.shown: Shown | None = None
        self.shifts = torch.empty(0)  # under M-RoPE: for each token of a step, from its index to its position

    def for_runner(self, shifts: Tensor) -> "Seeing":
        own = Seeing(self._language, self.encoder, self.mrope)
        own.shifts = shifts
        return own

    def body(self, batch: Batch) -> tuple[Tensor, ...]:
        shown, self.shown = self.shown, None
        if self.mrope:
            batch = self._turned(batch, self.mrope, shown.shifts if shown else None)
        if not (shown and shown.rows):
            return self._language.body(batch)
        x = self._language.embed(batch)
        for first, rows in shown.rows:
            x[first : first + len(rows)] = rows
        return self._language.body(batch, x)

    def _turned(self, batch: Batch, mrope: MRope, by_axis: Tensor | None) -> Batch:
        """Only rope reads a batch's positions. Attention's masks have their own."""
        inputs, tokens = batch.inputs, len(batch.inputs.tokens)
        if by_axis is None:
            return batch._replace(inputs=inputs._replace(positions=inputs.positions + self.shifts[:tokens]))
        each = torch.arange(tokens, dtype=torch.int32, device=by_axis.device)
        angles = mrope.angles(by_axis + inputs.positions[:, None])
        return batch._replace(inputs=inputs._replace(positions=each), angles=angles)
