"""Scheduler, cache, leases and fetches under any order of events, in a cache that is always too small."""

from array import array

from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from fake_runner import FakeRunner, expected, keys, prompt_of
from tandem.protocol.messages import Source, Submit
from tandem.scheduler.request import Client
from tandem.tiers.leases import Leases
from tandem.worker.engine import Engine
from tandem.worker.fetches import Fetches

PAGE, PAGES = 2, 8
CONTEXT = PAGE * PAGES
STEMS = [prompt_of(CONTEXT, seed) for seed in range(3)]
picks = st.integers(0, 20)


def pick(items, index):
    items = list(items)
    return items[index % len(items)]


class ManualTier:
    def __init__(self):
        self.opened, self.reads = {}, {}

    def open(self, wanted):
        self.opened[wanted] = None

    def read(self, wanted, first, pages):
        assert wanted not in self.reads and pages
        self.reads[wanted] = first, pages

    def close(self, wanted):
        del self.opened[wanted]


class Ownership(RuleBasedStateMachine):
    @initialize(step_tokens=st.sampled_from([2, 5, 16]), rows=st.sampled_from([2, 6]))
    def start(self, step_tokens, rows):
        self.runner = FakeRunner(PAGES, PAGE, rows, step_tokens)
        self.engine, self.client, self.tier = Engine(self.runner), Client(), ManualTier()
        self.scheduler = self.engine.scheduler
        self.leases = Leases(self.scheduler)
        self.fetches = Fetches(self.scheduler, self.tier, lambda call: call())
        self.requests, self.answers, self.aborted, self.unresumed = [], [], set(), []

    @rule(
        stem=st.sampled_from(STEMS),
        length=st.integers(1, 9),
        max_tokens=st.integers(1, CONTEXT),
        stops=st.sampled_from([frozenset(), frozenset(range(10))]),
        kind=st.sampled_from(["plain", "lease", "fetch"]),
    )
    def submit(self, stem, length, max_tokens, stops, kind):
        number = len(self.requests)
        submit = Submit(number, array("i", stem[:length]).tobytes(), length, max_tokens, stop_tokens=stops)
        request = self.engine.accept(submit, self.client)
        self.requests.append(request)
        self.answers.append(expected(stem[:length], min(max_tokens, CONTEXT - length), stops))
        if kind == "fetch":
            self.fetches.start(request, Source("peer", 1, str(number)))
            self.unresumed.append(request)
            return
        if kind == "lease":
            self.leases.grant(str(number), request)
        self.scheduler.add(request)

    @rule(turns=st.integers(1, 6))
    def work(self, turns):
        for _ in range(turns):
            if not self.engine.turn() and self.engine.in_flight:
                self.engine.finish()
            self.fetches.reserve()
            self.no_page_has_two_writers()

    @precondition(lambda self: self.requests)
    @rule(index=picks)
    def abort(self, index):
        request = pick(self.requests, index)
        self.leases.abort(self.client, request.id)
        if not request.ended:
            self.aborted.add(request)
            self.scheduler.end(request)
            self.fetches.abort(request)

    @precondition(lambda self: self.tier.opened)
    @rule(index=picks, tokens=st.sampled_from([None, 2, 5, CONTEXT, CONTEXT]))
    def offer(self, index, tokens):
        wanted = pick(self.tier.opened, index)
        if tokens is None:
            self.fetches.lost(wanted, "gone")
        else:
            self.fetches.offered(wanted, tokens)
            self.fetches.reserve()

    @precondition(lambda self: self.tier.reads)
    @rule(index=picks, error=st.sampled_from([None, None, "broken"]))
    def end_read(self, index, error):
        wanted = pick(self.tier.reads, index)
        first, pages = self.tier.reads.pop(wanted)
        request = self.requests[int(wanted.source.lease)]
        content = [] if error else keys(request.tokens[: request.prompt_len])
        content += [-1] * CONTEXT
        for number, page in enumerate(pages, first):
            self.runner.memory[page] = content[number * PAGE : (number + 1) * PAGE]
        self.fetches.read_ended(wanted, error)

    @precondition(lambda self: self.unresumed)
    @rule(index=picks, with_token=st.sampled_from([True, True, False]))
    def resume(self, index, with_token):
        self.unresumed.remove(request := pick(self.unresumed, index))
        if not request.ended:
            self.fetches.resume(request, self.answers[request.id][0] if with_token else None)

    @invariant()
    def no_page_has_two_writers(self):
        by_tier = [page for _, pages in self.tier.reads.values() for page in pages]
        assert len(set(by_tier)) == len(by_tier)
        for step in self.runner.pending:
            assert len(set(step.written_pages())) == len(step.written_pages())
            assert not set(by_tier) & {page for table in step.tables for page in table}

    @invariant()
    def the_pages_in_use_are_those_that_someone_needs(self):
        leases = self.leases._by_name.values()
        held = {page for holder in [*self.requests, *leases] for page in holder.pages}
        assert len(held) == self.scheduler.pool.in_use
        assert held >= {page for step in self.runner.pending for table in step.tables for page in table}
        assert held >= {page for _, pages in self.tier.reads.values() for page in pages}
        for lease in leases:
            stored = self.runner.memory[lease.pages].ravel()[: lease.tokens]
            assert stored.tolist() == keys(lease.request.tokens[: lease.tokens])

    def teardown(self):
        if not hasattr(self, "requests"):
            return
        for _ in range(CONTEXT * CONTEXT * len(self.requests) + 1):
            self.leases.expire(-1)
            if self.unresumed:
                self.resume(0, True)
            for wanted in list(self.tier.opened):
                self.fetches.offered(wanted, CONTEXT)
            if self.tier.reads:
                self.end_read(0, None)
            self.work(1)
            if not (self.client.requests or self.engine.in_flight or self.tier.reads):
                break
        self.leases.client_left(self.client)
        for request, answer in zip(self.requests, self.answers, strict=True):
            output = request.tokens[request.prompt_len :].tolist()
            assert output == (answer[: len(output)] if request in self.aborted else answer)
        scheduler = self.scheduler
        assert (
            scheduler.pool.in_use == scheduler.running == scheduler.waiting == scheduler.waiting_tokens == 0
        )
        assert len(self.fetches) == 0
        assert scheduler.pool.allocate(PAGES) == list(range(PAGES))


TestOwnership = Ownership.TestCase
TestOwnership.settings = settings(
    max_examples=100,
    stateful_step_count=50,
    deadline=None,
    derandomize=True,
    database=None,
    phases=[Phase.generate],
)
