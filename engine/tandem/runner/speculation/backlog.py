"""Which tokens a draft model may compute later, many at once. Pure.

A stream that drafts nothing leaves its tokens waiting until it drafts again or fills a page. Only full pages
and prompts are ever shared or moved, so nobody else meets the gap.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from tandem.scheduler.step import Step


class Span(NamedTuple):
    row: int
    start: int
    tokens: int
    late: bool = False  # it begins before the step's own tokens, and `start` is exact


class Backlog:
    def __init__(self, page_size: int) -> None:
        self._page_size = page_size
        self._given: dict[int, int] = {}  # by row: the tokens that it was admitted with
        self._waits_from: dict[int, int] = {}
        self._drafted: set[int] = set()  # their next start is only a bound, which may hide a page's end

    def before(self, step: Step) -> list[Span]:
        """What the step's drafts need first."""
        for admission in step.admissions:
            self._given[admission.row] = len(admission.tokens) // 4
            self._waits_from.pop(admission.row, None)
            self._drafted.discard(admission.row)
        spans = []
        for entry in step.drafted:
            if (first := self._waits_from.pop(step.rows[entry], None)) is not None:
                spans.append(Span(step.rows[entry], first, step.starts[entry] - first, late=True))
        return spans

    def after(self, step: Step) -> list[Span]:
        """What cannot wait once the model has computed the step."""
        spans, waits_from = [], self._waits_from
        for row, start, count in zip(step.rows, step.starts, step.counts, strict=True):
            if count > 1 or start < self._given[row] or row in self._drafted:
                self._drafted.discard(row)
                spans.append(Span(row, start, count))
            elif (start + 1) % self._page_size:
                waits_from.setdefault(row, start)
            else:
                first = waits_from.pop(row, start)
                spans.append(Span(row, first, start + 1 - first, late=True))
        self._drafted.update(step.rows[entry] for entry in step.drafted)
        return spans


def passes(spans: Iterable[Span], room: int) -> Iterator[Step]:
    """The spans in their order, cut into steps of at most `room` tokens."""
    step, left = Step(), room
    for row, start, tokens, _ in spans:
        while tokens:
            count = min(tokens, left)
            step.rows.append(row)
            step.starts.append(start)
            step.counts.append(count)
            start, tokens, left = start + count, tokens - count, left - count
            if not left:
                yield step
                step, left = Step(), room
    if step.rows:
        yield step
