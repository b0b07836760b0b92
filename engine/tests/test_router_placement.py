from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tandem.router.placement import SHORT_PROMPT, Candidate, Demand, Placement, place

LONG = Demand(prompt_tokens=2000, output_tokens=100)
SHORT = Demand(prompt_tokens=SHORT_PROMPT - 1, output_tokens=100)


def worker(name, requests=0, waiting_tokens=0, fingerprint="same"):
    role = {"p": "prefill", "d": "decode", "m": "mixed"}[name[0]]
    return Candidate(name, role, requests, waiting_tokens, 512, fingerprint)


@pytest.mark.parametrize(
    ("demand", "ready", "split", "expected"),
    [
        (LONG, [], "auto", None),
        (LONG, [worker("m1", 3), worker("m2", 2)], "auto", Placement("m2")),
        (LONG, [worker("m1", 3), worker("m2", 2, 50_000)], "auto", Placement("m1")),
        (LONG, [worker("p"), worker("d")], "auto", Placement("d", "p")),
        (SHORT, [worker("p"), worker("d")], "auto", Placement("d")),
        (SHORT, [worker("p"), worker("d")], "always", Placement("d", "p")),
        (LONG, [worker("p", 9, 50_000), worker("d")], "auto", Placement("d")),
        (LONG, [worker("p", 9, 50_000), worker("d", 9, 50_000)], "auto", Placement("d", "p")),
        (LONG, [worker("p", 9, 50_000), worker("d")], "always", Placement("d", "p")),
        (LONG, [worker("p1", 1, 900), worker("p2", 3, 100), worker("d")], "always", Placement("d", "p2")),
        (LONG, [worker("p")], "always", Placement("p")),
        (LONG, [worker("d")], "always", Placement("d")),
        (LONG, [worker("p"), worker("d", 5), worker("m")], "auto", Placement("m")),
        (LONG, [worker("p"), worker("d", 5), worker("m")], "always", Placement("d", "p")),
        (LONG, [worker("p", fingerprint="other"), worker("d")], "always", Placement("d")),
        (Demand(2000, 1), [worker("p"), worker("d")], "always", Placement("p")),
        (Demand(2000, 9, resumed=True), [worker("p"), worker("d")], "always", Placement("d")),
    ],
)
def test_placement(demand, ready, split, expected):
    assert place(demand, ready, split) == expected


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
