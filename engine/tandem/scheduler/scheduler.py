"""Chooses each step's work.

A request has known tokens and computed tokens, and a step spends a budget on closing that gap: first for the
requests that lack one token, then for prompts in the order of the queue. A cache hit or a tier makes the gap
smaller, and preemption makes it larger.

Step n+1 is scheduled before the tokens of step n are known. So a request that stops may leave one wasted
entry behind, and a request that leaves its row keeps its pages until the steps in flight have ended.
"""

from collections import OrderedDict, deque
from collections.abc import Callable
from functools import partial

from tandem.protocol.messages import Ended, Reason
from tandem.protocol.status import Capacity
from tandem.scheduler.adapters import AdapterMissing, AdapterSlots
from tandem.scheduler.batch import Batch
from tandem.scheduler.media import PIXELS_PER_TOKEN, chunk_end
from tandem.scheduler.paging import Paging
from tandem.scheduler.queue import WaitQueue
from tandem.scheduler.request import NO_ROW, NO_SLOT, Request
from tandem.scheduler.step import Admission, Step
from tandem.scheduler.task import InvalidRequest

ROWS_PER_SPARE_PAGE = 8  # admission leaves running requests room to grow, or it would soon be undone


class Scheduler(Paging):
    def __init__(self, capacity: Capacity) -> None:
        super().__init__(capacity)
        self._step_tokens, self._tile = capacity.step_tokens, capacity.tile_tokens
        self._whole_prompts = capacity.abilities.encoder
        self._sight = capacity.abilities.sight
        # With no more rows than a step has tokens, every running request gets a token in every step.
        self._rows = min(capacity.max_running, capacity.step_tokens)
        self._free_rows = list(reversed(range(self._rows)))

        self.adapters: AdapterSlots | None = None
        self.preparing: dict[Request, None] = {}  # task or adapter is not ready; perhaps pages from a tier
        self._waiting = WaitQueue()  # no pages, no row
        self._filled: OrderedDict[Request, None] = OrderedDict()  # pages that lack one token, no row
        self._restoring = 0  # requests that `restore` has taken
        self._restored: OrderedDict[Request, None] = OrderedDict()  # pages, no row
        self._chunked: Request | None = None  # the prompt that the last step's budget cut short
        self._decoding: dict[Request, None] = {}  # oldest first
        self._in_flight: deque[Batch] = deque()
        # Offered each request that has just got its pages. True: it adds to them, then calls `restored`.
        self.restore: Callable[[Request], bool] = lambda request: False
        self.turned_away: Request | None = None  # the first of those that wait for `reserve` to succeed

        self.starved = False  # the last `schedule` held a request back for lack of pages
        self.prompt_tokens = self.cached_tokens = self.generated_tokens = self.preemptions = 0

    @property
    def running(self) -> int:
        return self._rows - len(self._free_rows)

    @property
    def _spare_pages(self) -> int:
        return self.running // ROWS_PER_SPARE_PAGE * self.groups.total

    @property
    def has_tasks_to_watch(self) -> bool:
        """With no step to run: whether one may become due with no other news."""
        return bool(self.preparing or self._decoding)

    @property
    def waiting(self) -> int:
        with_pages = len(self._filled) + self._restoring + len(self._restored)
        return len(self._waiting) + with_pages + len(self.preparing)

    @property
    def waiting_tokens(self) -> int:
        chunked = self._chunked
        return self._waiting.tokens + (len(chunked.tokens) - chunked.computed if chunked else 0)

    def add(self, request: Request) -> None:
        """Queue a new request, or one that `reserve` gave pages to."""
        if request.task or request.adapter:
            self.preparing[request] = None
        else:
            self._queue(request)

    def _queue(self, request: Request) -> None:
        if request.pages and request.computed == len(request.tokens) - 1:
            self._filled[request] = None
        else:
            self.release(request)  # whatever a tier did bring is found in the cache again
            self._waiting.add(request, first=request.output_len > 0)  # a client watches it stand still

    def end(self, request: Request, reason: Reason | None = None, detail: str = "") -> None:
        """End a request in any state. With no reason it is an abort, of which the client is not told."""
        request.ended, request.task = True, None  # the two point at each other
        del request.client.requests[request.id]
        if self.adapters and request.adapter:
            self.after_steps(partial(self.adapters.leave, request))
        if reason:
            request.client.ended.append(Ended(request.id, reason, detail))
        if request.row != NO_ROW:
            self._vacate(request)
        elif request in self._waiting:
            self._waiting.remove(request)
        else:
            for holding in (self._filled, self._restored, self.preparing):
                if request in holding:
                    del holding[request]
                    self.release(request)

    def schedule(self) -> Step | None:
        """The next step, which the caller must launch. At most one other a stage may be unfinished."""
        step, batch = Step(), Batch()
        self.starved = False
        if self.preparing:
            self._queue_prepared()

        rows, starts, sampling = step.rows, step.starts, batch.sampling
        for request in self._due():
            position = request.computed
            if position == request.check_at and not self._may_go_on(request, step):
                continue
            request.computed = position + 1
            rows.append(request.row)
            starts.append(position)
            sampling.append(request)
        step.counts = [1] * len(rows)
        batch.decodes = len(rows)

        budget = self._step_tokens - len(rows)
        while self._filled and self._free_rows:
            request, _ = self._filled.popitem(last=False)
            self._give_row(request, step)
            budget -= self._add_chunk(request, 1, step, batch)
        if self._chunked and self.groups.windowed and not self._extend(self._chunked, step):
            budget = 0
        elif self._chunked:
            budget = _bounded(budget, self._chunked)
            budget -= self._add_chunk(self._chunked, budget, step, batch)
        while budget and self._free_rows and (admitted := self._next_prompt(budget)):
            budget = _bounded(budget, admitted)
            self._give_row(admitted, step)
            budget -= self._add_chunk(admitted, self._share(admitted, budget, batch), step, batch)

        if not rows:
            return None
        self._in_flight.append(batch)
        return step

    def finish(self, tokens: list[int]) -> Batch:
        """Take the tokens of the oldest step in flight, which has ended."""
        batch = self._in_flight.popleft()
        for request, computed in batch.chunks:
            if request.on_computed and not request.ended:
                request.on_computed(computed)
            if computed == request.max_len and not request.ended:  # it asked for no token
                self.end(request, "length")

        wasted = 0
        for request, token in zip(batch.sampling, tokens, strict=False):
            if request.ended:
                wasted += 1
                continue
            known, client = request.tokens, request.client
            known.append(token)
            client.ids.append(request.id)
            client.tokens.append(token)
            if token in request.stop_tokens or len(known) == request.max_len:
                self.end(request, request.end_reason())
        self.generated_tokens += len(batch.sampling) - wasted

        if batch.behind:
            self.pool.release(batch.behind)
        for request in batch.leaving:
            self._settle(request)
        for call in batch.then:
            call()
        return batch

    def redraw(self, request: Request) -> None:
        """Drop its token of the oldest step in flight. Its row has that token, so it must get a new one."""
        self._in_flight[0].void(request)
        if request.row != NO_ROW:
            self._vacate(request)

    def after_steps(self, call: Callable[[], None]) -> None:
        """Call this once every page that has a name now has its bytes too."""
        if self._in_flight:
            self._in_flight[-1].then.append(call)
        else:
            call()

    def preempt_all(self) -> None:
        """Take all rows, and all pages that no tier is filling. No step may be in flight."""
        for request in [*filter(None, [self._chunked]), *reversed(self._decoding)]:
            self._vacate(request)
        for holding in (self._filled, self._restored):
            while holding:
                self._settle(holding.popitem()[0])
        for request in self.preparing:
            self.release(request)

    def restored(self, request: Request) -> None:
        """Take back a request that `restore` took. It may have ended, or given up its pages, meanwhile."""
        self._restoring -= 1
        if request.pages and not request.ended and self._reached_aim(request):
            self._restored[request] = None
        else:
            self._settle(request)

    def reserve(self, request: Request, cached: list[int]) -> bool:
        """Give it pages for its tokens and the one to come, unless requests that are here need them.

        A tier fills them before it is added: `reserve`, `advance`, then `add` or `release`.
        """
        if self.starved or len(self._filled) > len(self._free_rows) or self._waiting.holds_back(request):
            return False
        return self._claim(request, cached, len(request.tokens) + 1, self._spare_pages)

    def _due(self) -> list[Request]:
        """The running requests that the next step should give a token, oldest first."""
        return list(self._decoding)

    def _queue_prepared(self) -> None:
        for request in list(self.preparing):
            try:
                if (not request.task or request.task.ready()) and self._has_adapter(request):
                    del self.preparing[request]
                    self._queue(request)
            except InvalidRequest as error:
                self.end(request, "invalid", str(error))
            except AdapterMissing as error:
                self.end(request, "refused", str(error))

    def _has_adapter(self, request: Request) -> bool:
        if not (self.adapters and request.adapter) or self.adapters.ready(request):
            return True
        if request.pages and request.slot == NO_SLOT:  # those that have the slots may be waiting for pages
            self.release(request)
        return False

    def _next_prompt(self, budget: int) -> Request | None:
        """The next request to get a row, with its pages."""
        if self._restored:
            return self._restored.popitem(last=False)[0]
        while self._waiting and not self.starved and self._restoring < len(self._free_rows):
            if self.turned_away and self._waiting.yields_to(self.turned_away):
                break
            request = self._waiting.head()
            if self._whole_prompts and len(request.tokens) > _bounded(budget, request):
                break
            if not self._claim_prompt(request, self._spare_pages):
                self.starved = True
                break
            self._waiting.admit(request)
            if self.restore(request):
                self._restoring += 1
            elif self._reached_aim(request):
                return request
            else:
                self._settle(request)
        return None

    def _give_row(self, request: Request, step: Step) -> None:
        request.row = row = self._free_rows.pop()
        known = request.tokens.tobytes(), request.prompt_len, request.computed
        generates = request.max_len > request.prompt_len
        step.admissions.append(
            Admission(row, *known, request.sampling, request.task, generates, request.media, request.slot)
        )
        self._write_tables(request, 0, step)
        if not request.started:
            request.started = True
            reused = min(request.computed, request.prompt_len)
            fetched = min(request.fetched, reused)
            request.client.reused.append((request.id, reused - fetched, fetched))
            self.prompt_tokens += request.prompt_len
            self.cached_tokens += reused - fetched

    def _share(self, request: Request, budget: int, batch: Batch) -> int:
        """A busy step's last prompt stops where a matrix tile ends. The next step has room for the rest."""
        needed, tile = len(request.tokens) - request.computed, self._tile
        total = self._step_tokens - budget + needed
        over = total % tile
        if (
            self._waiting
            or self._restored
            or batch.decodes < tile // 4
            or total < 2 * tile
            or over >= min(needed, tile * 7 // 8)
        ):
            return budget
        return min(budget, needed - over)

    def _add_chunk(self, request: Request, budget: int, step: Step, batch: Batch) -> int:
        start = request.computed
        end = min(len(request.tokens), start + budget)
        if request.media and self._sight and not self._whole_prompts:
            room = self._step_tokens * PIXELS_PER_TOKEN - batch.pixels
            end, pixels = chunk_end(request.media, start, end, room, self._sight.whole)
            batch.pixels += pixels
        step.rows.append(request.row)
        step.starts.append(start)
        step.counts.append(end - start)
        batch.chunks.append((request, end))
        batch.prompt_tokens += end - start
        # Published before they are computed, so the next prompt of this very step can share them.
        self.advance(request, end)
        if end < len(request.tokens):
            self._chunked = request
            return budget  # all of it, even if a picture moved the end: only a step's last entry stops short
        if request is self._chunked:
            self._chunked = None
        batch.sampling.append(request)
        self._decoding[request] = None
        self._set_check(request)
        if self.groups.windowed:  # its last chunk's pages are behind it
            request.check_next()
        return min(budget, end - start)

    def _set_check(self, request: Request) -> None:
        room = min(self.room(request), request.max_len - 1)
        request.check_at = max(room, request.computed)

    def _may_go_on(self, request: Request, step: Step) -> bool:
        """For a request that was preempted just now, awaits its last token or its task, or needs a page."""
        if request.row == NO_ROW or request.computed >= request.max_len - 1:
            return False
        if request.task and not request.task.may_draw():
            return False
        if self.groups.windowed:
            self._drop_behind(request)
        if request.computed < self.room(request):
            self._set_check(request)
            return True
        while self.pool.available < self.groups.total:
            self.starved = True
            if self._pages_are_coming:
                return False
            victim = self._chunked or next(reversed(self._decoding))  # the youngest: not in this step yet
            self.preemptions += 1
            self._vacate(victim)
            if victim is request:
                return False
        self._add_pages(request, 1, step)
        self._set_check(request)
        return True

    @property
    def _pages_are_coming(self) -> bool:
        return bool(self.pool.lent) or any(batch.leaving or batch.behind for batch in self._in_flight)

    def _drop_behind(self, request: Request) -> None:
        behind = self._take_behind(request)
        if self._in_flight:
            self._in_flight[-1].behind += behind
        else:
            self.pool.release(behind)

    def _extend(self, request: Request, step: Step) -> bool:
        """With window groups, a prompt gets its pages chunk by chunk. False if it cannot go on now."""
        self._drop_behind(request)
        stretches = self._lacks_for_chunk(request)
        if stretches * self.groups.total <= self.pool.available:
            self._add_pages(request, stretches, step)
            return True
        self.starved = True
        if not (self._decoding or self._pages_are_coming):  # those that have the pages may wait for it
            self.preemptions += 1
            self._vacate(request)
        return False

    def _vacate(self, request: Request) -> None:
        """Take its row now, and its pages once no step uses them."""
        self._free_rows.append(request.row)
        request.row = NO_ROW
        if request is self._chunked:
            self._chunked = None
        else:
            del self._decoding[request]
        had_last_token = request.prompt_len < len(request.tokens) == request.max_len
        if self._in_flight and not had_last_token:
            self._in_flight[-1].leaving.append(request)
        else:
            self._settle(request)
        request.check_at = request.computed  # a `schedule` under way must pass over it

    def _settle(self, request: Request) -> None:
        self.release(request)
        if request.task and request.output_len:  # its next mask may take a while
            self.add(request)
        elif not request.ended:  # preempted, and all its tokens are known by now
            self._waiting.add(request, first=True)


def _bounded(budget: int, request: Request) -> int:
    return min(budget, request.task.step_tokens) if request.task else budget
