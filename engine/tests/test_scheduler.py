from array import array

import msgspec
import pytest

from fake_runner import FakeRunner, expected, prompt_of
from tandem.protocol.messages import Ended, Submit
from tandem.scheduler.request import Client
from tandem.worker.engine import Engine


def add(engine, client, prompt, max_tokens, **fields):
    submit = Submit(len(client.requests), array("i", prompt).tobytes(), len(prompt), max_tokens, **fields)
    request = engine.accept(submit, client)
    engine.scheduler.add(request)
    return request


def run(engine):
    while engine.turn() or engine.in_flight:
        if len(engine.in_flight) == 1 and not engine.turn():
            engine.finish()


def test_the_next_step_is_launched_before_tokens_are_read():
    engine, client = Engine(runner := FakeRunner()), Client()
    add(engine, client, prompt_of(5), 9)
    assert engine.turn() and engine.turn()
    assert [step.starts for step in runner.steps] == [[0], [5]]
    assert client.tokens == []


def test_finished_tokens_are_read_before_another_launch():
    engine, client = Engine(runner := FakeRunner()), Client()
    add(engine, client, prompt_of(5), 9)
    engine.turn()
    runner.pending[0].ended = True
    engine.turn()
    assert len(runner.steps) == len(client.tokens) == 1


def test_no_token_is_computed_past_max_tokens():
    runner = FakeRunner()
    assert Engine(runner).generate([prompt_of(5)], 4) == [expected(prompt_of(5), 4)]
    assert sum(sum(step.counts) for step in runner.steps) == 5 + 3


def test_decodes_go_first_and_a_long_prompt_takes_the_rest():
    runner = FakeRunner(step_tokens=8)
    prompts = [prompt_of(3), prompt_of(20), prompt_of(2)]
    assert Engine(runner).generate(prompts, 6) == [expected(prompt, 6) for prompt in prompts]
    assert [step.counts for step in runner.steps[:4]] == [[3, 5], [1, 7], [1, 7], [1, 1, 2]]


def test_a_stop_token_is_sent_and_its_pages_outlive_the_wasted_entry():
    engine, client, prompt = Engine(FakeRunner()), Client(), prompt_of(5)
    first = expected(prompt, 1)
    add(engine, client, prompt, 9, stop_tokens=frozenset(first))
    for _ in range(3):
        engine.turn()
    assert client.ended == [Ended(0, "stop")]
    assert engine.scheduler.pool.in_use == 2
    engine.finish()
    assert client.tokens == first
    assert engine.scheduler.pool.in_use == 0


def test_requests_that_arrive_together_compute_and_hold_a_cold_prefix_once():
    runner, prefix = FakeRunner(step_tokens=64), prompt_of(24)
    prompts = [prefix + prompt_of(3, seed) for seed in range(4)]
    assert Engine(runner).generate(prompts, 3) == [expected(prompt, 3) for prompt in prompts]
    assert runner.steps[0].counts == [27, 3, 3, 3]
    assert len({tuple(pages[:6]) for *_, pages in runner.steps[0].pages}) == 1


def test_a_second_turn_finds_the_first_turns_output():
    engine, client, prompt = Engine(FakeRunner()), Client(), prompt_of(6)
    second = prompt + engine.generate([prompt], 11)[0] + [1, 2]
    add(engine, client, second, 2)
    run(engine)
    assert client.reused == [(0, 16, 0)]
    assert client.tokens == expected(second, 2)


def test_a_wholly_cached_prompt_still_computes_its_last_page():
    engine, prompt = Engine(FakeRunner()), prompt_of(8)
    assert engine.generate([prompt], 2) == engine.generate([prompt], 2) == [expected(prompt, 2)]
    assert engine.scheduler.cached_tokens == 4


@pytest.mark.parametrize("step_tokens", [1, 5, 64])
def test_a_cache_of_one_context_serves_many_requests_that_each_fill_it(step_tokens):
    engine = Engine(FakeRunner(pages=8, step_tokens=step_tokens))
    prompts = [prompt_of(length) for length in (1, 4, 31, 9, 2, 16)]
    assert engine.generate(prompts, 99) == [expected(prompt, 32 - len(prompt)) for prompt in prompts]
    assert (engine.scheduler.preemptions > 0) == (step_tokens > 1)
    assert engine.scheduler.pool.in_use == 0


def test_waiting_tokens_count_the_queue_and_the_rest_of_a_chunked_prompt():
    engine, client = Engine(FakeRunner(step_tokens=8)), Client()
    add(engine, client, prompt_of(20), 1)
    add(engine, client, prompt_of(7), 1)
    engine.turn()
    scheduler = engine.scheduler
    assert (scheduler.running, scheduler.waiting, scheduler.waiting_tokens) == (1, 1, 12 + 7)


@pytest.mark.parametrize(("streams", "chunks"), [(4, [28, 9]), (3, [37])], ids=["busy", "quiet"])
def test_only_a_busy_step_ends_on_a_whole_tile(streams, chunks):
    runner = FakeRunner(step_tokens=64)
    runner.capacity = msgspec.structs.replace(runner.capacity, tile_tokens=16)
    engine, client = Engine(runner), Client()
    for seed in range(streams):
        add(engine, client, prompt_of(2, seed), 9)
    engine.turn()
    late = add(engine, client, prompt_of(37), 2)
    run(engine)
    assert [count for step in runner.steps[1:] for count in step.counts if count > 1] == chunks
    assert late.tokens[37:].tolist() == expected(prompt_of(37), 2)


def order_of_starts(priorities, later):
    """One request runs at a time. Each time that one ends, one more of priority `later` arrives."""
    engine, client = Engine(FakeRunner(max_running=1)), Client()
    for id, priority in enumerate(priorities + [later] * 20):
        while id >= len(priorities) + len(client.ended):
            engine.turn() or engine.finish()
        engine.scheduler.add(engine.accept(Submit(id, bytes(4), 1, 1, priority=priority), client))
    return client.ids


def test_urgent_requests_go_first_and_equals_in_order():
    assert order_of_starts([5, -1, 0, -1], later=9)[:4] == [1, 3, 2, 0]


def test_a_steady_flow_of_urgent_requests_starves_nobody():
    order = order_of_starts([100, 100, 100, 0], later=0)
    assert [order.index(id) for id in range(3)] == [3, 7, 11]
