"""Placement, the cache index and admission, with no sockets."""

import asyncio
from collections import Counter
from unittest.mock import Mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tandem.cache.names import pack_keys, unpack_keys
from tandem.config.router import RouterSettings
from tandem.protocol.framing import encode
from tandem.protocol.messages import Holdings, Sampling
from tandem.protocol.status import Capacity, Load, Status
from tandem.router import admission, assign
from tandem.router.dispatcher import Dispatcher
from tandem.router.index import HALF_LIFE_SECONDS, CacheIndex
from tandem.router.link import Address, Link
from tandem.router.placement import SHORT_TOKENS, Candidate, Demand, Placement, place
from tandem.router.stream import Stream

LONG = Demand(tokens=2000, output_tokens=100)
SHORT = Demand(tokens=SHORT_TOKENS - 1, output_tokens=100)
RATE = 40_000


def worker(name, requests=0, waiting_tokens=0, stored=0, **fields):
    role = {"p": "prefill", "d": "decode", "m": "mixed"}[name[0]]
    fields = {"revision": "same", "cached": stored, "prefill_rate": RATE} | fields
    return Candidate(name, role, requests=requests, waiting_tokens=waiting_tokens, stored=stored, **fields)


@pytest.mark.parametrize(
    ("demand", "ready", "split", "expected"),
    [
        (LONG, [], "auto", None),
        (LONG, [worker("m1", 3), worker("m2", 2)], "auto", Placement("m2")),
        (LONG, [worker("m1", 3), worker("m2", 2, 50_000)], "auto", Placement("m1")),
        (LONG, [worker("m1", recent_tokens=9), worker("m2")], "auto", Placement("m2")),
        (SHORT, [worker("p"), worker("d")], "always", Placement("d", "p")),
        (LONG, [worker("p", 9, 50_000), worker("d")], "always", Placement("d", "p")),
        (LONG, [worker("p1", 1, 900), worker("p2", 3, 100), worker("d")], "always", Placement("d", "p2")),
        (LONG, [worker("p")], "always", Placement("p")),
        (LONG, [worker("d")], "always", Placement("d")),
        (LONG, [worker("p"), worker("d", 5), worker("m")], "auto", Placement("m")),
        (LONG, [worker("p"), worker("d", 5), worker("m")], "always", Placement("d", "p")),
        (LONG, [worker("p", revision="other"), worker("d")], "always", Placement("d")),
        (Demand(2000, 1), [worker("p"), worker("d")], "always", Placement("p")),
        (Demand(2000, 9, resumed=True), [worker("p"), worker("d")], "always", Placement("d")),
    ],
)
def test_placement(demand, ready, split, expected):
    assert place(demand, ready, split) == expected


@pytest.mark.parametrize(
    ("holder", "other", "expected"),
    [
        ({"requests": 2}, {}, Placement("m1")),
        ({"requests": 30}, {}, Placement("m2", peer="m1")),
        ({"waiting_tokens": 30_000}, {"fetch_rate": 10 * RATE}, Placement("m2", peer="m1")),
        ({"requests": 30}, {"fetch_rate": RATE / 2}, Placement("m2")),
        ({"requests": 30}, {"fetch_rate": 10 * RATE, "fetching_tokens": 10**6}, Placement("m2")),
        ({"requests": 30}, {"stored": 1700}, Placement("m2")),
        ({"requests": 30}, {"revision": "other"}, Placement("m2")),
        ({"draining": True}, {"requests": 30}, Placement("m2", peer="m1")),
        ({"requests": 2, "stored": 0, "cached": 1800}, {}, Placement("m1")),
        ({"requests": 30, "stored": 0, "cached": 1800}, {}, Placement("m2")),
    ],
)
def test_a_prefix_is_weighed_against_load_and_fetched_when_that_is_faster(holder, other, expected):
    assert place(LONG, [worker("m1", **{"stored": 1800} | holder), worker("m2", **other)], "auto") == expected


@pytest.mark.parametrize(
    ("demand", "prefill", "decode", "splits"),
    [
        (LONG, {}, {}, True),
        (LONG, {"prefill_rate": 0}, {"prefill_rate": 0}, True),
        (SHORT, {}, {"requests": 50}, False),
        (LONG, {}, {"stored": 1900, "requests": 50}, False),
        (Demand(300, 9), {}, {}, False),
        (Demand(300, 9), {"prefill_rate": 500}, {"prefill_rate": 500}, True),
        (Demand(300, 9), {}, {"requests": 50}, True),
        (LONG, {}, {"fetch_rate": RATE / 3}, False),
        (LONG, {}, {"fetch_rate": RATE * 3}, True),
        (LONG, {}, {"fetch_rate": RATE * 3, "fetching_tokens": 10**6, "requests": 50}, False),
        (LONG, {"waiting_tokens": 50_000}, {"requests": 50}, False),
        (LONG, {"waiting_tokens": 50_000}, {"waiting_tokens": 50_000}, True),
        (LONG, {"waiting_tokens": 50_000, "prefill_rate": 20 * RATE}, {}, True),
    ],
)
def test_auto_splits_by_measured_speeds(demand, prefill, decode, splits):
    placement = place(demand, [worker("p", **prefill), worker("d", **decode)], "auto")
    assert (placement.worker, placement.prefill) == ("d", "p" if splits else None)


def test_a_prefill_worker_fetches_the_earlier_turns_from_the_decode_worker():
    ready = [worker("p", stored=200), worker("d1"), worker("d2", 1, stored=1000)]
    assert place(LONG, ready, "always") == Placement("d2", "p", peer="d2")


@settings(derandomize=True, deadline=None)
@given(st.lists(st.sampled_from("pdm"), min_size=1, max_size=6), st.sampled_from(["auto", "always"]))
def test_any_fleet_takes_a_burst_and_shares_it_evenly_within_a_role(roles, split):
    ready = {f"{role}{i}": worker(f"{role}{i}") for i, role in enumerate(roles)}
    taken = Counter()
    for _ in range(60):
        name = place(LONG, list(ready.values()), split).worker
        ready[name].requests += 1
        taken[name] += 1
    for role in set(roles):
        shares = [taken[name] for name in ready if name[0] == role]
        assert max(shares) - min(shares) <= 1


def test_the_index_follows_a_workers_reports_and_the_requests_on_their_way():
    names = [bytes([number]) * 16 for number in range(5)]
    keys, index = unpack_keys(pack_keys(names)), CacheIndex()
    index.apply(Holdings(added=pack_keys(names[:4])))
    assert index.match(keys) == (4, 4)
    index.apply(Holdings(removed=pack_keys([names[2], names[4]])))
    assert index.match(keys) == (2, 2)
    index.expect(keys)
    index.expect(keys[:3])
    assert index.match(keys) == (2, 5)
    index.stop_expecting(keys)
    assert index.match(keys) == (2, 3)
    index.stop_expecting(keys[:3])
    index.apply(Holdings(reset=True, added=pack_keys(names[:1])))
    assert index.match(keys) == (1, 1)
    index.add_recent(100, now=5)
    assert index.recent(5 + HALF_LIFE_SECONDS) == 50


def test_the_bound_grows_with_the_fleet_and_the_wait_with_its_queues():
    busy = Load(waiting_tokens=8000, prefill_tokens_per_second=1000)
    assert admission.refusal(9, 10, []) is None
    assert admission.refusal(10, 10, []).retry_after == 1
    assert admission.refusal(19, 10, [busy, busy]) is None
    assert admission.refusal(20, 10, [busy, busy]).retry_after == 4
    assert admission.retry_after([Load(waiting_tokens=10**9, prefill_tokens_per_second=1)]) == 60


def test_one_worker_takes_a_large_burst_with_no_429_and_no_hashing(monkeypatch):
    monkeypatch.setattr(assign, "page_keys", lambda *_: pytest.fail("a prompt was hashed"))
    dispatcher = Dispatcher(RouterSettings())
    link = dispatcher.fleet.links["worker:1"] = Link(Address("worker", 1), dispatcher)
    link.connection_made(Mock(is_closing=lambda: False))
    capacity = Capacity("any", 9000, 512, page_size=64, pages=999, max_running=512, step_tokens=8192)
    link.data_received(
        b"HTTP/1.1 101\r\n\r\n" + encode(Status("w", 1, "mixed", "ready", Load(), "", capacity))
    )
    for _ in range(256):
        dispatcher.start(Stream(bytes(4 * 8300), 100, Sampling(), frozenset(), 0.0))
    assert len(link.legs) == 256


def test_requests_that_wait_for_the_first_worker_are_counted_and_bounded():
    async def scenario():
        dispatcher = Dispatcher(RouterSettings(max_waiting=2))
        held = [asyncio.create_task(dispatcher.limits()) for _ in range(2)]
        await asyncio.sleep(0)
        assert b"\ntandem_router_waiting_requests 2.0\n" in dispatcher.metrics.render()
        with pytest.raises(admission.Overloaded):
            await dispatcher.limits()
        assert not any(task.done() for task in held)

    asyncio.run(scenario())
