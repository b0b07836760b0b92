"""Scheduler, cache, tiers and leases under any order of events, in a cache that is always too small."""

import tempfile
from array import array
from collections import Counter
from concurrent.futures import Future
from pathlib import Path

from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from fake_runner import FakeRunner, expected, keys, prompt_of
from tandem.cache.names import extend_names, split_names
from tandem.protocol.messages import Peer, Source, Submit
from tandem.scheduler.request import Client
from tandem.tiers.disk import BLOCK_BYTES, DiskTier
from tandem.tiers.host import HostTier
from tandem.tiers.host_memory import HostMemory
from tandem.tiers.leases import Leases
from tandem.tiers.loans import Loans
from tandem.tiers.peer_messages import Borrow
from tandem.tiers.speed import Speed
from tandem.worker.engine import Engine
from tandem.worker.fetches import Fetches
from tandem.worker.restores import Restores

PAGE, PAGES = 2, 8
CONTEXT = PAGE * PAGES
STEMS = [prompt_of(CONTEXT, seed) for seed in range(3)]
RESTORED = Counter()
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


class Reader:
    def send(self, frame):
        pass


class ManualThread:
    """Work that runs only when the test says so, in order."""

    def __init__(self):
        self.jobs = []

    def submit(self, call, *arguments):
        self.jobs.append((future := Future(), call, arguments))
        return future

    def run_one(self):
        future, call, arguments = self.jobs.pop(0)
        future.set_result(call(*arguments))

    def shutdown(self):
        pass


class AtOnce(ManualThread):
    def submit(self, call, *arguments):
        future = super().submit(call, *arguments)
        self.run_one()
        return future


class Ownership(RuleBasedStateMachine):
    @initialize(
        step_tokens=st.sampled_from([2, 5, 16]),
        rows=st.sampled_from([2, 6]),
        host_pages=st.sampled_from([3, 12]),
        policy=st.sampled_from(["through", "back", "selective"]),
    )
    def start(self, step_tokens, rows, host_pages, policy):
        self.runner = FakeRunner(PAGES, PAGE, rows, step_tokens)
        self.engine, self.client, self.tier = Engine(self.runner), Client(), ManualTier()
        self.scheduler = self.engine.scheduler
        self.leases = Leases(self.scheduler)
        self.fetches = Fetches(self.scheduler, self.tier, lambda call: call())
        self.requests, self.answers, self.aborted, self.unresumed = [], [], set(), []

        self.folder = tempfile.TemporaryDirectory()
        self.disk = DiskTier(Path(self.folder.name), 16 * BLOCK_BYTES, self.runner.pages)
        self.disk._last_write.result()
        self.host = HostTier(HostMemory(self.runner.pages, host_pages), policy, self.disk)
        self.host.attach(self.scheduler.pool, lambda call: call())
        self.threads = [ManualThread() for _ in range(4)]
        self.host._loaders, self.disk._loader, self.disk._writer = self.threads[:3]
        self.disk._readers = AtOnce()
        self.host._writer = self.threads[3]
        self.restores = Restores(self.scheduler, self.host, self.tier, Speed(), lambda call: call())
        self.loans, self.reader = Loans(self.scheduler, self.host), Reader()

    @rule(
        stem=st.sampled_from(STEMS),
        length=st.integers(1, 9),
        max_tokens=st.integers(1, CONTEXT),
        stops=st.sampled_from([frozenset(), frozenset(range(10))]),
        kind=st.sampled_from(["plain", "lease", "fetch", "peer"]),
        priority=st.integers(0, 1),
    )
    def submit(self, stem, length, max_tokens, stops, kind, priority):
        number = len(self.requests)
        submit = Submit(number, array("i", stem[:length]).tobytes(), length, max_tokens, stop_tokens=stops)
        submit.priority, submit.peer = priority, Peer("peer", 1) if kind == "peer" else None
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
            wanted.listener.lost(wanted, "gone")
        else:
            wanted.listener.offered(wanted, tokens)
            self.fetches.reserve()

    @precondition(lambda self: self.tier.reads)
    @rule(index=picks, error=st.sampled_from([None, None, "broken"]))
    def end_read(self, index, error):
        wanted = pick(self.tier.reads, index)
        first, pages = self.tier.reads.pop(wanted)
        if error:
            content = []
        elif wanted.names:
            known = self.contents()
            content = [key for name in split_names(wanted.names) for key in known[name]]
        else:
            request = self.requests[int(wanted.source.lease)]
            content = keys(request.tokens[: request.prompt_len])
        content += [-1] * CONTEXT
        for number, page in enumerate(pages, first):
            self.runner.memory[page] = content[number * PAGE : (number + 1) * PAGE]
        wanted.listener.read_ended(wanted, error)

    @precondition(lambda self: any(thread.jobs for thread in self.threads))
    @rule(index=picks)
    def copy(self, index):
        pick([thread for thread in self.threads if thread.jobs], index).run_one()

    @rule()
    def finish_all(self):
        """Without this, few runs would get as far as evicting a page and asking for it again."""
        for _ in range(2 * CONTEXT):
            self.work(1)
            if any(thread.jobs for thread in self.threads):
                self.copy(0)

    @precondition(lambda self: self.requests)
    @rule(index=picks)
    def lend_or_take_back(self, index):
        if len(self.loans):
            self.loans.expire(-1)
        else:
            self.loans.lend(self.reader, Borrow("loan", b"", b"".join(pick(self.requests, index).names)))

    @precondition(lambda self: len(self.requests) % 4 == 3)
    @rule()
    def flush(self):
        self.scheduler.pool.flush(), self.host.flush(), self.disk.flush()

    def contents(self):
        """What the page of each name must hold."""
        contents = {}
        for request in self.requests:
            extend_names(names := [], self.scheduler.root, request.tokens, PAGE)
            stored = keys(request.tokens)
            contents |= {name: stored[at * PAGE : (at + 1) * PAGE] for at, name in enumerate(names)}
        return contents

    @invariant()
    def every_page_with_a_name_has_its_bytes(self):
        contents, pool = self.contents(), self.scheduler.pool
        for name in self.host.pool.names():
            page = self.host.memory.page(self.host.pool.find(name))
            assert page.numpy().view("int64").tolist() == contents[name]
        coming = {page for step in self.runner.pending for page in step.written_pages()}
        for name in pool.names():
            assert pool.find(name) in coming or self.runner.memory[pool.find(name)].tolist() == contents[name]

    def loading(self):
        """The device pages that queued loads will write."""
        pages = []
        for _, call, _ in self.threads[0].jobs:
            pages += call.args[1]
        for _, _, (names, targets) in self.threads[1].jobs:
            pages += targets[: len(names)]
        return pages

    @precondition(lambda self: self.unresumed)
    @rule(index=picks, with_token=st.sampled_from([True, True, False]))
    def resume(self, index, with_token):
        self.unresumed.remove(request := pick(self.unresumed, index))
        if not request.ended:
            self.fetches.resume(request, self.answers[request.id][0] if with_token else None)

    @invariant()
    def no_page_has_two_writers(self):
        by_tier = [page for _, pages in self.tier.reads.values() for page in pages] + self.loading()
        assert len(set(by_tier)) == len(by_tier)
        for step in self.runner.pending:
            assert len(set(step.written_pages())) == len(step.written_pages())
            assert not set(by_tier) & {page for table in step.tables for page in table}

    @invariant()
    def the_pages_in_use_are_those_that_someone_needs(self):
        leases = self.leases._by_name.values()
        held = {page for holder in [*self.requests, *leases] for page in holder.pages}
        held |= {page for loan in self.loans._by_name.values() for page in loan.pages if page is not None}
        storing = {page for _, call, _ in self.threads[3].jobs for page in call.args[0]}
        pool = self.scheduler.pool
        assert len(held | storing) <= pool.in_use <= len(held) + pool.lent
        assert bool(pool.lent) == bool(storing) and not storing & set(pool._free)
        assert held >= set(self.loading())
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
            self.loans.expire(-1)
            while any(thread.jobs for thread in self.threads):
                self.copy(0)
            if self.unresumed:
                self.resume(0, True)
            for wanted in list(self.tier.opened):
                wanted.listener.offered(wanted, CONTEXT)
            if self.tier.reads:
                self.end_read(0, None)
            self.work(1)
            if not (
                self.client.requests or self.engine.in_flight or self.scheduler.waiting or self.tier.reads
            ):
                break
        self.leases.client_left(self.client)
        while any(thread.jobs for thread in self.threads):
            self.copy(0)
        for request, answer in zip(self.requests, self.answers, strict=True):
            output = request.tokens[request.prompt_len :].tolist()
            assert output == (answer[: len(output)] if request in self.aborted else answer)
        scheduler = self.scheduler
        assert (
            scheduler.pool.in_use == scheduler.running == scheduler.waiting == scheduler.waiting_tokens == 0
        )
        assert len(self.fetches) == self.host.pool.in_use == self.disk.errors == 0
        for pool in (self.host.pool, scheduler.pool):
            assert pool.allocate(pool.size) == list(range(pool.size))
        for tier in ("host", "disk", "fetched"):
            RESTORED[tier] += getattr(self.restores, f"{tier}_tokens")
        self.disk.close()
        self.folder.cleanup()


def test_no_page_has_two_writers_and_none_leaks():
    options = {"derandomize": True, "database": None, "phases": [Phase.generate], "deadline": None}
    run_state_machine_as_test(
        Ownership, settings=settings(max_examples=100, stateful_step_count=50, **options)
    )
    assert min(RESTORED[tier] for tier in ("host", "disk", "fetched")) > 0, RESTORED
