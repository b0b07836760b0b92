"""A pipeline keeps a step in each stage, and its steps hold only tokens that the host knows."""

from array import array
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from fake_runner import FakeRunner, expected, prompt_of
from tandem.config.sharding import Sharding
from tandem.worker.engine import Engine


class Pipeline(FakeRunner):
    def __init__(self, stages, **sizes):
        super().__init__(**sizes)
        self.capacity = replace(self.capacity, stages=stages)
        self.in_flight = []

    def launch(self, step):
        launched = super().launch(step)
        self.in_flight.append(len(self.pending))
        return launched

    def execute(self, step, tables):
        sampled = super().execute(step, tables)
        entries = zip(step.rows, step.starts, step.counts, strict=True)
        assert array("i", step.tokens).tolist() == [
            t for row, at, n in entries for t in self._rows[row][at:][:n]
        ]
        return sampled


@pytest.mark.parametrize("stages", [2, 3])
def test_streams_take_turns_so_that_every_stage_has_a_step(stages):
    runner, prompts = Pipeline(stages), [prompt_of(3, seed) for seed in range(6)]
    assert Engine(runner).generate(prompts, 12) == [expected(prompt, 12) for prompt in prompts]
    decodes = runner.steps[1 : -2 * stages]
    assert {len(step.rows) for step in decodes} == {6 // stages}
    assert not any(set(a.rows) & set(b.rows) for a, b in pairwise(decodes))
    assert set(runner.in_flight[stages : -2 * stages]) == {stages}


def test_the_chunks_of_one_prompt_follow_each_other_through_the_stages():
    runner, prompt = Pipeline(3, step_tokens=8), prompt_of(60)
    assert Engine(runner).generate([prompt], 2) == [expected(prompt, 2)]
    assert max(runner.in_flight) >= 3


@settings(max_examples=60)
@given(
    stages=st.integers(2, 4),
    pages=st.integers(10, 24),
    step_tokens=st.integers(1, 20),
    requests=st.lists(st.tuples(st.integers(1, 24), st.integers(1, 15)), min_size=1, max_size=10),
)
def test_any_requests_get_their_tokens_in_a_cache_that_is_too_small(stages, pages, step_tokens, requests):
    engine = Engine(Pipeline(stages, pages=pages, step_tokens=step_tokens))
    prompts, counts = [prompt_of(length) for length, _ in requests], [count for _, count in requests]
    assert engine.generate(prompts, counts) == list(map(expected, prompts, counts))
    assert engine.scheduler.pool.in_use == 0


def test_ranks_of_a_tensor_group_are_neighbours_and_rank_zero_has_the_logits():
    sharding = Sharding(tp=2, pp=3, dp=2)
    assert [sharding.rank(*sharding.place(rank)) for rank in range(12)] == list(range(12))
    assert sharding.place(0) == (2, 0, 0)
    assert sharding.members(1) == [2, 3, 6, 7, 10, 11]
    assert sharding.leader(1) == 2
