"""Fits draft models to the runner, which knows only `Model`, and has the model hand a head its states."""

import copy
from typing import Any

from torch import Tensor

from tandem.layers.attention import Batch
from tandem.layers.parts import Parts
from tandem.models.base import Model
from tandem.models.decoder import Decoder, Layer
from tandem.models.draft_heads import DraftHead


class FittedModel:
    """The sizes of one family may pad their vocabularies differently.

    So it scores only the tokens that both models have, and reads any other as the last of those.
    """

    def __init__(self, model: Model, vocab_size: int) -> None:
        self._model, self.width, self.hidden = model, model.width, model.hidden
        self.vocab_size = min(vocab_size, model.vocab_size)

    def body(self, batch: Batch) -> tuple[Tensor, ...]:
        batch.inputs.tokens.clamp_(max=self.vocab_size - 1)
        return self._model.body(batch)

    def head(self, *state: Tensor, out: Tensor | None = None) -> Tensor:
        if self.vocab_size == self._model.vocab_size:
            return self._model.head(*state, out=out)
        logits = self._model.head(*state)[:, : self.vocab_size]
        return logits.contiguous() if out is None else out.copy_(logits)


class FittedHead:
    """It reads a state for each token of a step from a fixed place, where `target` leaves them."""

    def __init__(self, head: DraftHead, model: Decoder, parts: Parts, step_tokens: int) -> None:
        self._head, self.vocab_size, self.width = head, model.vocab_size, model.width
        self._states = parts.empty(step_tokens, model.width).zero_()
        self.target = _Tapped(model, head, self._states)

    def body(self, batch: Batch) -> tuple[Tensor, ...]:
        # After a prompt that generates nothing, the token that follows is whatever the row held.
        tokens = batch.inputs.tokens.clamp_(0, self.vocab_size - 1)
        return self._head.body(self._head.embedding(tokens), self._states[: len(tokens)], batch)

    def head(self, *state: Tensor, out: Tensor | None = None) -> Tensor:
        return self._head.head(state[0], state[1], out)

    def hidden(self, *state: Tensor) -> Tensor:
        self._head.layer.finish(*state)
        return self._head.next_states(state[0])

    def carry(self, finished: Tensor) -> None:
        """Make the head's own results, [streams, width], its next pass's states."""
        self._states[: len(finished)] = self._head.next_states(finished)

    def move_states(self, moves: Tensor) -> None:
        """moves: [streams, 2], from and to."""
        self._states[moves[:, 1]] = self._states[moves[:, 0]]


class _Tapped:
    def __init__(self, model: Decoder, head: DraftHead, states: Tensor) -> None:
        self.vocab_size, self.width = model.vocab_size, model.width
        self.head, self.hidden = model.head, model.hidden
        self._model, self._head, self._states = copy.copy(model), head, states
        self._inputs = states.new_empty(len(states), len(head.taps), model.width)
        layers = self._model.layers = list(model.layers)
        for index, place in zip(head.taps, self._inputs.unbind(1), strict=True):
            layers[index] = _TappedLayer(layers[index], place)

    def body(self, batch: Batch) -> tuple[Tensor, ...]:
        results, tokens = self._model.body(batch), len(batch.inputs.tokens)
        if self._head.taps:
            self._head.fuse(self._inputs[:tokens].flatten(1), self._states[:tokens])
            return results
        self._states[:tokens] = self.hidden(*results)  # which finishes the last layer in place
        return results[:1]


class _TappedLayer:
    def __init__(self, layer: Layer, place: Tensor) -> None:
        self._layer, self._place = layer, place
        self.finish: Any = layer.finish

    def attend(self, x: Tensor, batch: Batch) -> Tensor:
        self._place[: len(x)] = x
        return self._layer.attend(x, batch)
