"""Hidden states: the last layer's, after its norm."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from tandem.models.base import Model
from tandem.protocol.options import Options, Result
from tandem.runner.stages.base import Entry, Pass, Report, Stage, Wish, download, rows_of
from tandem.scheduler.request import Request
from tandem.scheduler.task import InvalidRequest

STEP_BYTES = 2 << 20  # of a prompt's states in one step, so that a link is never sent more than it can hold


class Watched(Wish):
    """`reusable` is the next position to report."""

    takes_drafts = False  # states are read before the drafts are judged


class HiddenStates(Stage[Wish]):
    def __init__(self, model: Model) -> None:
        self._model = model

    def prepare(self, request: Request, options: Options) -> Wish | None:
        if options.hidden_from is None:
            return None
        if options.hidden_from < 0:
            raise InvalidRequest("hidden states start at position 0 or later")
        wish = Watched(request)
        wish.reusable = options.hidden_from
        self._set_pace(wish)
        return wish

    def reads_within(self, wish: Wish, entry: Entry) -> bool:
        return max(wish.reusable, entry.start) < entry.end - 1

    def read(self, entries: list[tuple[Wish, Entry]], step: Pass) -> None:
        spans, states = [], []
        for wish, entry in entries:
            if (first := max(wish.reusable, entry.start)) < entry.end:
                spans.append((wish.request, first, entry.end))
                states.append(step.states(entry, first, entry.end))
                wish.reusable = entry.end
                self._set_pace(wish)
        if spans:
            hidden = self._model.hidden(*(torch.cat(column) for column in zip(*states, strict=True)))
            step.reports.append(partial(_reports, spans, download(hidden.float().nan_to_num_())))

    def _set_pace(self, wish: Wish) -> None:
        behind = wish.reusable < len(wish.request.tokens) - 1
        wish.step_tokens = max(1, STEP_BYTES // (4 * self._model.width)) if behind else Wish.step_tokens


def _reports(spans: list[tuple[Request, int, int]], hidden: Tensor) -> Iterator[Report]:
    pieces = hidden.split([end - first for _, first, end in spans])
    for (request, first, _), piece in zip(spans, pieces, strict=True):
        yield request, Result(request.id, "hidden", first, rows_of(piece))
