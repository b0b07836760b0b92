"""The speculating scheduler and its choice of drafts, on a runner with no model."""

import random
from array import array
from unittest.mock import Mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from fake_runner import VOCAB, FakeRunner, expected, keys, prompt_of
from tandem.protocol.messages import Submit
from tandem.protocol.status import Speculation
from tandem.runner.speculation import costs as costs_module
from tandem.scheduler.draft_length import choose_drafts, probe_is_due
from tandem.scheduler.request import Client
from tandem.worker.engine import Engine

FREE = Speculation(3, 16, (1, 512), (1.0, 1.0), 0.0)
# Reading the weights takes as long as computing 200 tokens.
DENSE = Speculation(4, 512, (1, 512, 8192), (1.005, 3.56, 42.0), 0.01)


class DraftingRunner(FakeRunner):
    """It keeps each row's true length, and writes a wrong draft's keys into the pages as a device would."""

    def __init__(self, chance, costs=FREE, **sizes):
        super().__init__(**sizes)
        self.capacity = replace(self.capacity, speculation=costs)
        self.chance, self._random, self._computed = chance, random.Random(0), {}

    def execute(self, step, tables):
        size, first, further = self.capacity.page_size, [], {}
        assert step.draws <= self.capacity.speculation.draws
        for admission in step.admissions:
            self._rows[admission.row] = array("i", admission.tokens).tolist()
            self._computed[admission.row] = admission.computed
        texts = [list(self._rows[row]) for row in step.rows]
        for entry in step.drafted * step.draft:
            wrong = self._random.random() >= self.chance
            texts[entry].append((expected(texts[entry], 1)[0] + wrong) % VOCAB)
        for row, bound, count, table, text in zip(
            step.rows, step.starts, step.counts, tables, texts, strict=True
        ):
            start = self._computed[row]
            assert start <= bound and bound + count < self.capacity.max_model_len
            for position, key in enumerate(keys(text)[start : start + count], start):
                self.memory[table[position // size], position % size] = key
            self._computed[row] += count
        for entry, (row, table, text) in enumerate(zip(step.rows, tables, texts, strict=True)):
            known, drawn = self._rows[row], []
            while self._computed[row] >= len(known):
                known.append(int(self.memory[table].ravel()[: len(known)].sum()) % VOCAB)
                drawn.append(known[-1])
                if known != text[: len(known)]:
                    self._computed[row] = len(known) - 1
            first.append(drawn[0] if drawn else 0)
            further[entry] = drawn[1:] + [-1] * step.draft
        return first + [further[entry][depth] for depth in range(step.draft) for entry in step.drafted]


REQUEST = st.tuples(st.integers(1, 30), st.integers(1, 40), st.sets(st.integers(0, VOCAB - 1), max_size=2))


@settings(max_examples=150)
@given(
    st.lists(REQUEST, min_size=1, max_size=6),
    st.sampled_from([0.0, 0.6, 1.0]),
    st.sampled_from([10, 16, 64]),
    st.integers(0, 40),
)
def test_drafts_change_no_token_and_no_cached_page_and_leak_none(wanted, chance, pages, abort_at):
    engine, client = Engine(DraftingRunner(chance, pages=pages, max_model_len=40, step_tokens=12)), Client()
    requests = []
    for id, (length, limit, stops) in enumerate(wanted):
        tokens = array("i", prompt_of(length)).tobytes()
        requests.append(
            engine.accept(Submit(id, tokens, length, limit, stop_tokens=frozenset(stops)), client)
        )
        engine.scheduler.add(requests[-1])
    aborted = False
    while client.requests or engine.in_flight:
        if engine.launches == abort_at and not requests[0].ended:
            engine.scheduler.end(requests[0])
            aborted = True
        if not engine.turn() and engine.in_flight:
            engine.finish()

    assert engine.scheduler.pool.in_use == 0
    for id, (length, limit, stops) in enumerate(wanted):
        sent = [token for owner, token in zip(client.ids, client.tokens, strict=True) if owner == id]
        whole = expected(prompt_of(length), min(limit, 40 - length), stops)
        assert sent == (whole[: len(sent)] if aborted and not id else whole)
    turns = [[*request.tokens, 1][:38] for request in requests]
    assert engine.generate(turns, 2) == [expected(turn, 2) for turn in turns]


def test_right_drafts_save_steps_and_are_counted():
    engine = Engine(runner := DraftingRunner(1.0))
    assert engine.generate([prompt_of(5)], 41) == [expected(prompt_of(5), 41)]
    assert len(runner.steps) == 1 + 10
    assert engine.scheduler.accepted_tokens == engine.scheduler.draft_tokens == 30


def test_drafts_that_always_miss_all_but_stop_and_come_back_when_they_hit():
    engine = Engine(runner := DraftingRunner(0.0, DENSE, pages=200, page_size=8))
    engine.generate([prompt_of(5)], 400)
    assert sum(step.draft for step in runner.steps[80:]) <= 10
    runner.chance, runner.steps = 1.0, []
    engine.generate([prompt_of(6)], 400)
    assert len(runner.steps) < 32 + 400 / 4


@pytest.mark.parametrize(
    ("chances", "tokens", "room", "length", "streams"),
    [
        ([0.8], 1, 511, 4, 1),
        ([0.8], 1, 2, 2, 1),
        ([0.01], 1, 511, 0, 0),
        ([0.6] * 64, 64, 448, 2, 64),
        ([0.5] * 256, 256, 256, 0, 0),
        ([0.9] * 4, 4000, 500, 0, 0),
    ],
    ids=["alone", "little room", "misses", "some load", "full load", "beside a prompt"],
)
def test_the_length_follows_acceptance_and_load(chances, tokens, room, length, streams):
    found, chosen = choose_drafts(chances, tokens, room, DENSE)
    assert (found, len(chosen)) == (length, streams)


def test_under_load_only_streams_that_accept_get_drafts():
    assert sorted(choose_drafts([0.05, 0.9] * 32, 64, 448, DENSE)[1]) == list(range(1, 64, 2))


@settings(max_examples=300)
@given(
    st.lists(st.floats(0, 1).map(lambda chance: chance**4), min_size=1, max_size=6),
    st.integers(0, 300),
    st.integers(1, 30),
    st.lists(st.floats(0, 1), min_size=4, max_size=4),
    st.floats(0, 0.05),
    st.floats(0, 0.2),
)
def test_no_other_choice_promises_more_tokens_a_second(chances, others, room, rises, each, fixed):
    """Times may rise unevenly, as they do where a matrix tile ends."""
    seconds = tuple(np.cumsum([1, *rises]).tolist())
    costs, tokens = Speculation(4, 512, (1, 4, 16, 64, 512), seconds, each, 0, fixed), len(chances) + others

    def speed(length, some):
        gained = sum(chance**depth for chance in some for depth in range(1, length + 1))
        taken = (
            np.interp(tokens + length * len(some), costs.tokens, seconds)
            + length * each
            + fixed * (length > 0)
        )
        return (tokens + gained) / taken

    length, chosen = choose_drafts(chances, tokens, room, costs)
    ranked = sorted(chances, reverse=True)
    best = max(speed(n, ranked[:count]) for n in range(5) for count in range(7) if n * count <= room)
    assert speed(length, [chances[at] for at in chosen]) == pytest.approx(best, rel=1e-9)


@pytest.mark.parametrize(
    ("streams", "draft_seconds", "steps"),
    [(1, 0.01, 32), (1, 0.2, 82), (256, 0.01, 128)],
    ids=["cheap", "a dear drafter", "many streams"],
)
def test_the_dearer_a_probe_the_longer_the_wait_for_it(streams, draft_seconds, steps):
    costs = replace(DENSE, draft_seconds=draft_seconds)
    due = [probe_is_due(quiet, streams, streams, costs) for quiet in range(200)]
    assert due == [False] * steps + [True] * (200 - steps)


def test_under_load_a_probe_takes_a_few_streams_that_have_just_begun_a_page():
    sizes = {"pages": 900, "page_size": 16, "max_running": 64, "step_tokens": 4096}
    engine = Engine(runner := DraftingRunner(0.0, DENSE, **sizes))
    engine.generate([prompt_of(3 + n % 16, n) for n in range(64)], 180)
    probes = [step for step in runner.steps[20:] if step.drafted]
    assert len(probes) >= 2 and all(len(step.drafted) == 16 for step in probes)
    assert all(step.starts[entry] % 16 < 4 for step in probes for entry in step.drafted)
    assert len({step.rows[entry] for step in probes for entry in step.drafted}) > 16


def test_a_worker_tells_a_drafts_fixed_cost_from_that_of_each_token(monkeypatch):
    def seconds(runner, streams, draft, leaves=0):
        return 5 + 0.01 * (streams + draft) + (0.7 + 0.2 * draft if draft else 0)

    monkeypatch.setattr(costs_module, "_seconds", seconds)
    found = costs_module.measure_costs(Mock(**{"capacity.step_tokens": 64}), 4, 64, 0)
    assert (found.fixed_seconds, found.draft_seconds) == pytest.approx((0.7, 0.2))
