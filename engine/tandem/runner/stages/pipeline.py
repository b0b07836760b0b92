"""Takes each step through the stages that its requests asked for. Other steps never come here."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch import Tensor

from tandem.protocol.options import Options
from tandem.runner.stages.base import UNBOUNDED, Entry, Pass, Stage, Wish
from tandem.scheduler.request import Request
from tandem.scheduler.step import Step


class Wishes:
    """A request's `Task`: the stages that it asked for."""

    def __init__(self, request: Request, by_stage: dict[Stage[Any], Wish]) -> None:
        self.request, self.by_stage = request, by_stage

    @property
    def reusable(self) -> int:
        return min((wish.reusable for wish in self.by_stage.values()), default=UNBOUNDED)

    @property
    def step_tokens(self) -> int:
        return min((wish.step_tokens for wish in self.by_stage.values()), default=UNBOUNDED)

    @property
    def takes_drafts(self) -> bool:
        return all(wish.takes_drafts for wish in self.by_stage.values())

    def ready(self) -> bool:
        return all(wish.ready() for wish in self.by_stage.values())

    def may_draw(self) -> bool:
        return all(wish.may_draw() for wish in self.by_stage.values())


class Route:
    """The stages of one step, in order, each with its entries."""

    def __init__(
        self, entries: dict[Stage[Any], list[tuple[Wish, Entry]]], after_drafts: dict[int, range] | None
    ) -> None:
        """`after_drafts` has the further places of each drafted entry, if the worker speculates."""
        self._entries, self._after_drafts = entries, after_drafts
        self.step = Pass()
        # After drafts, only the host's tokens tell where a stream stands.
        self.needs_tokens = after_drafts is not None or any(stage.needs_tokens for stage in entries)
        self.reads_within = any(stage.reads_within(*pair) for stage in entries for pair in entries[stage])

    def read(self, states: Callable[[Entry, int, int], tuple[Tensor, ...]]) -> None:
        self.step.states = states
        for stage, entries in self._entries.items():
            stage.read(entries, self.step)
        del self.step.states  # and with it the body's result

    def shape(self, logits: Tensor, drafts: list[int], drawn: Tensor) -> Tensor:
        """`drafts` are those before the last rows of `logits`."""
        self.step.logits, self.step.drawn = logits, drawn
        for stage, entries in self._entries.items():
            if self._after_drafts is not None:
                entries = list(_each_draw(entries, self._after_drafts, drafts, len(logits) - len(drafts)))
            if drawing := [(wish, entry) for wish, entry in entries if _draws(wish.request, entry)]:
                stage.shape(drawing, self.step)
        logits = self.step.logits
        del self.step.logits
        return logits

    def follow_sampling(self) -> None:
        while self.step.afterwards:
            self.step.afterwards.pop(0)()


class Pipeline:
    def __init__(self, stages: Sequence[Stage[Any]], speculates: bool = False) -> None:
        self._stages, self._speculates = stages, speculates
        self._by_row: dict[int, Wishes] = {}

    def prepare(self, request: Request, options: Options) -> Wishes:
        wishes = {stage: stage.prepare(request, options) for stage in self._stages}
        return Wishes(request, {stage: wish for stage, wish in wishes.items() if wish})

    def warm_up(self, logits: Tensor) -> None:
        for stage in self._stages:
            stage.warm_up(logits)

    def route(self, step: Step) -> Route | None:
        by_row = self._by_row
        for admission in step.admissions:
            if isinstance(admission.task, Wishes):
                by_row[admission.row] = admission.task
            else:
                by_row.pop(admission.row, None)
        if not by_row:
            return None
        for row in [row for row, wishes in by_row.items() if wishes.request.ended]:
            del by_row[row]

        entries: dict[Stage[Any], list[tuple[Wish, Entry]]] = {stage: [] for stage in self._stages}
        further = range(len(step.rows), step.draws)
        after_drafts = {place: further[at :: len(step.drafted)] for at, place in enumerate(step.drafted)}
        for place, row in enumerate(step.rows):
            if wishes := by_row.get(row):
                start = step.starts[place]
                entry = Entry(place, row, start, start + (1 if place in after_drafts else step.counts[place]))
                for stage, wish in wishes.by_stage.items():
                    entries[stage].append((wish, entry))
        entries = {stage: found for stage, found in entries.items() if found}
        return Route(entries, after_drafts if self._speculates else None) if entries else None


def _each_draw(
    entries: list[tuple[Wish, Entry]], after_drafts: dict[int, range], drafts: list[int], first_draft: int
) -> Iterator[tuple[Wish, Entry]]:
    for wish, entry in entries:
        known = len(wish.request.tokens)
        yield wish, entry._replace(start=known - 1, end=known) if entry.end > known else entry
        for end, place in enumerate(after_drafts.get(entry.place, ()), known + 1):
            yield wish, Entry(place, entry.row, end - 1, end, drafts[place - first_draft])


def _draws(request: Request, entry: Entry) -> bool:
    return len(request.tokens) <= entry.end < request.max_len and not request.ended
