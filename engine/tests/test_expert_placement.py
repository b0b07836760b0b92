"""Where experts are, what decides their dispatch, and the configs that are refused."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from expert_ranks import config_of
from tandem.config.errors import SetupError
from tandem.layers.parts import Parts
from tandem.models import mixtures
from tandem.parallel.experts.deepep import shape_obstacle
from tandem.parallel.experts.placement import TICKETS, Layout, at_home, balance, rank_loads
from tandem_kernels.suite import TORCH


@given(st.integers(1, 12), st.integers(2, 5), st.integers(0, 40), st.data())
def test_every_ticket_leads_to_its_expert_and_no_placement_is_worse_than_the_last(count, ranks, spare, data):
    layout = Layout.of(count, ranks, spare)
    homes, before = {slot: expert for expert, slot in enumerate(layout.home_slots())}, at_home(layout)
    for _ in range(3):
        load = data.draw(st.lists(st.sampled_from([0, 1, 30, 50, 900]), min_size=count, max_size=count))

        after = balance(layout, load, before)

        assert len(homes) == count
        assert not homes.keys() & after.copies.keys()
        held = homes | after.copies
        assert max(held) < ranks * layout.slots
        assert [[held[slot] for slot in slots] for slots in after.tickets] == [
            [e] * TICKETS for e in range(count)
        ]
        assert len({(slot // layout.slots, expert) for slot, expert in held.items()}) == len(held)
        assert max(rank_loads(layout, after, load)) <= max(rank_loads(layout, before, load))
        assert balance(layout, load, after) is after
        before = after


@pytest.mark.parametrize(("ranks", "redundant"), [(8, 16), (32, 32)])
def test_a_few_copies_take_away_most_of_a_skewed_loads_excess(ranks, redundant):
    layout = Layout.of(256, ranks, redundant)
    load = (1000 * torch.randn(256, generator=torch.Generator().manual_seed(0)).exp()).int().tolist()

    placements = at_home(layout), balance(layout, load, at_home(layout))

    before, after = (max(rank_loads(layout, each, load)) * ranks / sum(load) - 1 for each in placements)
    assert after < before / 5


def test_deepep_is_taken_only_for_what_its_kernels_cover():
    two_nodes = ["a"] * 8 + ["b"] * 8
    assert shape_obstacle(two_nodes, 7168, 8, torch.bfloat16) is None
    assert "3 ranks" in shape_obstacle(["a"] * 3, 7168, 8, torch.bfloat16)
    assert "one node" in shape_obstacle(two_nodes[4:12], 7168, 8, torch.bfloat16)
    assert "2880" in shape_obstacle(two_nodes, 2880, 4, torch.bfloat16)
    assert "float16" in shape_obstacle(two_nodes, 7168, 8, torch.float16)


@pytest.mark.parametrize(
    ("family", "changes", "cause"),
    [
        ("qwen", {"num_experts_per_tok": 9}, "can choose among 8"),
        ("deepseek", {"n_group": 3}, "8 experts cannot make"),
        ("deepseek", {"n_group": -2}, "8 experts cannot make"),
        ("deepseek", {"n_group": 4, "num_experts_per_tok": 3}, "can choose among 2"),
        ("deepseek", {"model_type": "deepseek_v2", "topk_method": "noaux_tc"}, "noaux_tc"),
        ("llama4", {"num_experts_per_tok": 2}, "2 experts a token"),
    ],
)
def test_routing_that_cannot_be_is_refused(family, changes, cause):
    config, parts = config_of(family, 8, 32, 16), Parts(torch.device("meta"), torch.float32, TORCH)
    vars(config).update(changes)
    with pytest.raises(SetupError, match=cause):
        getattr(mixtures, family)(config, "x", 0, parts.norm("norm", 32, 1e-6), parts)
