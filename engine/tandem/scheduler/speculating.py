"""The scheduler of a worker that speculates. Drafts take what streams and prompts have left of a step.

The device alone knows a step's drafts, and how many it accepts. So `computed` counts them all until the step
has ended, and the starts of the next step are upper bounds. Pages are published only as far as the tokens
that the host knows, so none holds a rejected draft.
"""

from tandem.protocol.status import Capacity
from tandem.scheduler.batch import Batch
from tandem.scheduler.draft_length import (
    FIRST_CHANCE,
    FIRST_RESCUE,
    PROBE_STEPS,
    PROBE_STREAMS,
    choose_drafts,
    learned,
    leaves_pay,
    probe_is_due,
)
from tandem.scheduler.request import Request
from tandem.scheduler.scheduler import Scheduler
from tandem.scheduler.step import Step

STREAM_RATE, WORKER_RATE = 0.2, 0.02  # of learning


class SpeculatingScheduler(Scheduler):
    def __init__(self, capacity: Capacity) -> None:
        super().__init__(capacity)
        assert capacity.speculation
        self._costs = costs = capacity.speculation
        # A draft may run past `max_len`, but not past the row.
        self._draft_until = capacity.max_model_len - costs.most * (1 + costs.leaves)
        self._usual_chance = FIRST_CHANCE  # for a new stream
        self._rescue = FIRST_RESCUE
        self._quiet_steps = PROBE_STEPS[1]  # since the last drafts
        self.draft_tokens = self.accepted_tokens = 0

    def schedule(self) -> Step | None:
        step = super().schedule()
        if step and not self.starved:
            self._add_drafts(step, self._in_flight[-1])
        return step

    def finish(self, tokens: list[int]) -> Batch:
        """Each accepted draft gives its stream one more token, after those of all entries."""
        batch = self._in_flight[0]
        if streams := len(batch.drafted):
            further, tokens = tokens[-streams * batch.draft :], tokens[: len(batch.sampling)]
            depth = batch.draft // (1 + batch.leaves)
            for index, entry in enumerate(batch.drafted):
                request = batch.sampling[entry]
                if not request.ended:
                    rounds = further[index::streams][: depth + bool(batch.leaves)]
                    more = [token for token in rounds if token >= 0]
                    tokens += more
                    batch.sampling += [request] * len(more)
                    self._verified(request, len(more), batch.draft)
                    self._learn(request, sum(token >= 0 for token in rounds[:depth]), depth, rounds[depth:])
        return super().finish(tokens)

    def _add_drafts(self, step: Step, batch: Batch) -> None:
        streams, tokens = batch.sampling, sum(step.counts)
        room = min(self._step_tokens - tokens, self._costs.draws - len(step.rows))
        if room <= 0:
            return
        able, chances = self._candidates(streams[: batch.decodes])
        if not able:
            return
        length, chosen = choose_drafts(chances, tokens, room, self._costs)
        entries = [able[index] for index in chosen]
        probing = min(room, len(able), PROBE_STREAMS)
        if not length and probe_is_due(self._quiet_steps, probing, tokens, self._costs):
            # Those that have just begun a page: a draft model has the least to catch up on, and they change.
            length, entries = 1, sorted(able, key=lambda entry: step.starts[entry] % self.page_size)[:probing]
        self._quiet_steps += 1
        if not length:
            return
        leaves = self._leaves([streams[entry] for entry in entries], length, tokens, room)
        length *= 1 + leaves
        for entry in entries:
            request = streams[entry]
            if self._has_room(request, length, step):
                request.computed += length
                request.check_next()
                step.counts[entry] += length
                step.drafted.append(entry)
        if step.drafted:
            step.draft = batch.draft = length
            step.leaves = batch.leaves = leaves
            batch.drafted, self._quiet_steps = step.drafted, 0

    def _leaves(self, streams: list[Request], depth: int, tokens: int, room: int) -> int:
        """A step's drafts have one shape, and the stages of a request with options follow only chains."""
        leaves = self._costs.leaves
        if not 0 < len(streams) * depth * leaves <= room - len(streams) * depth:
            return 0
        if any(request.task for request in streams):
            return 0
        return leaves * leaves_pay(list(map(self._chance, streams)), depth, tokens, self._rescue, self._costs)

    def _candidates(self, streams: list[Request]) -> tuple[list[int], list[float]]:
        """The entries that can take drafts, and their chances. Inlined, as every step pays for it."""
        able, chances, until, usual = [], [], self._draft_until, self._usual_chance
        for entry, request in enumerate(streams):
            at, task = request.computed, request.task
            if at < until and at < request.max_len - 1 and (not task or task.takes_drafts):
                able.append(entry)
                chances.append(usual if request.acceptance is None else request.acceptance)
        return able, chances

    def _chance(self, request: Request) -> float:
        return self._usual_chance if request.acceptance is None else request.acceptance

    def _has_room(self, request: Request, length: int, step: Step) -> bool:
        """A draft preempts nobody."""
        if request.computed + length > self.room(request):
            if self.pool.available < self._spare_pages + self.groups.total:
                return False
            self._add_pages(request, 1, step)
        return True

    def _verified(self, request: Request, accepted: int, length: int) -> None:
        request.computed -= length - accepted
        request.check_next()
        self.draft_tokens += length
        self.accepted_tokens += accepted

    def _learn(self, request: Request, accepted: int, depth: int, after_leaf: list[int]) -> None:
        """From the chain's accepted tokens, and for a tree the token after its leaf, or -1."""
        request.acceptance = learned(self._chance(request), accepted, depth, STREAM_RATE)
        self._usual_chance = learned(self._usual_chance, accepted, depth, WORKER_RATE)
        if accepted < depth and after_leaf:
            self._rescue = learned(self._rescue, after_leaf[0] >= 0, 1, WORKER_RATE)
        elif accepted < depth:  # or leaves that once did badly would never be tried again
            self._rescue += (FIRST_RESCUE - self._rescue) * WORKER_RATE / PROBE_STEPS[0]
