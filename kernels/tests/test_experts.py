import pytest
import torch

from tandem_kernels import experts, routing
from tandem_kernels.experts import Grouped
from tandem_kernels.norm import Norm
from tandem_kernels.routing import Router, Rule

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # padding holds NaN

RULES = {
    "softmax": Rule(3, False, 0.7),
    "best of groups": Rule(3, True, groups=3, kept_groups=2, shared=2),
    "corrected groups": Rule(3, True, 2.5, sigmoid=True, groups=3, kept_groups=1, group_best=2, shared=1),
}
DEEPSEEK_V3 = Rule(8, True, 2.5, sigmoid=True, groups=8, kept_groups=4, group_best=2, shared=1)


def random(*shape, dtype, device, scale=1.0):
    return torch.randn(shape, dtype=dtype, device=device).mul_(scale)


def make_router(rule, count, hidden, **kind):
    bias = random(count, scale=0.3, **kind)
    bias[1], bias[2] = -50, 3  # an expert with no token, and one with nearly all
    if rule.sigmoid:
        rule = rule._replace(correction=0.1 * torch.randn(count, device=kind["device"]) - 0.3)
    norm = Norm(1 + random(hidden, scale=0.2, **kind), 1e-6)
    return Router(norm, random(count, hidden, scale=hidden**-0.5, **kind), bias, rule)


def padded_input(tokens, padding, hidden, **kind):
    x, slots = random(tokens, hidden, **kind), torch.arange(tokens + 5, device=kind["device"]).int()
    x[tokens - padding :], slots[tokens - padding :] = torch.nan, -1
    return x, slots


def make_products(count, hidden, inner, gated, **kind):
    """The clamped gate comes with biases, and with values that reach its limits."""
    clamped = gated == "clamped"
    up = random(count, 2 * inner, hidden, scale=(6 if clamped else 1) * hidden**-0.5, **kind)
    down = random(count, hidden, inner, scale=inner**-0.5, **kind)
    biases = [random(count, width, **kind) if clamped else None for width in (2 * inner, hidden)]
    return Grouped(up, biases[0], gated), Grouped(down, biases[1])


def exact_sum(x, ids, shares, up, down):
    """In fp32, an expert at a time, with no lists."""

    def product(rows, weights, expert):
        return rows @ weights.weight[expert].float().t() + (
            0 if weights.bias is None else weights.bias[expert]
        )

    total = torch.zeros_like(x, dtype=torch.float32)
    for expert in ids[ids >= 0].unique().tolist():
        token, place = (ids == expert).nonzero(as_tuple=True)
        inside = experts.activate_reference(product(x[token].float(), up, expert), up.gated)
        total[token] += product(inside, down, expert) * shares[token, place, None]
    return total


@pytest.mark.parametrize(("tokens", "padding"), [(3, 1), (9, 2)])
@pytest.mark.parametrize("rule", RULES)
def test_routing_equals_the_reference_and_padding_goes_nowhere(rule, tokens, padding, device):
    kind, real = {"dtype": torch.float32, "device": device}, tokens - padding
    router = make_router(RULES[rule], 15, 80, **kind)
    if not router.rule.shared:
        router = router._replace(tickets=torch.randperm(15 * 4, device=device).view(15, 4).int())
    x, slots = padded_input(tokens, padding, 80, **kind)
    loads = torch.ones(2, 15, dtype=torch.int64, device=device)

    got = routing.route(x, router, False, slots, loads[0])

    wanted = routing.route_reference(x, router, False, slots, loads[1])
    assert got.routes.ids.equal(wanted.routes.ids)
    assert (got.routes.ids[real:] == -1).all()
    torch.testing.assert_close(got.routes.shares[:real], wanted.routes.shares[:real])
    torch.testing.assert_close(got.x[:real], wanted.x[:real])
    assert loads[0].equal(loads[1])
    assert loads[0].sum() == 15 + 3 * real


def check_layer(tokens, padding, rule, count, hidden, inner, gated, assert_near, **kind):
    router = make_router(rule, count, hidden, **kind)
    up, down = make_products(count + rule.shared, hidden, inner, gated, **kind)
    x, slots = padded_input(tokens, padding, hidden, **kind)
    residual = random(tokens, hidden, scale=0.1, **kind)
    normed, routes, _ = routing.route(x, router, False, slots)
    exact = residual + exact_sum(normed, *routes, up, down)
    # Rounding may turn a near tie.
    agree = (
        routes.ids.sort().values == routing.route_reference(x, router, False, slots).routes.ids.sort().values
    )
    assert (~agree.all(1)).sum() <= tokens // 100

    normed, routes, pairs = routing.route(x, router, tokens > 1, slots)
    if pairs is None:
        experts.add_token(residual, normed, routes, up, down)
    else:
        results = experts.grouped(experts.grouped(normed, up, pairs), down, pairs)
        experts.combine(residual, results, *routes, True)

    assert_near(residual, exact)


@pytest.mark.parametrize(
    ("tokens", "padding", "gated"), [(1, 0, "silu"), (1, 0, "clamped"), (1, 1, "clamped"), (5, 2, "clamped")]
)
def test_a_layer_equals_the_reference_at_odd_sizes(tokens, padding, gated, dtype, device, assert_near):
    rule = Rule(2, True, 0.7, shared=1)
    check_layer(tokens, padding, rule, 5, 80, 48, gated, assert_near, dtype=dtype, device=device)


@pytest.mark.parametrize("side", [16, 64])
def test_a_rank_computes_its_own_pairs_however_many_more_than_usual(side, device, assert_near):
    kind = {"dtype": torch.float32, "device": device}
    ids = torch.rand(90, 7, device=device).topk(3).indices - 1
    ids[ids == 3] = 9  # so one of the rank's experts has no token
    up, down = make_products(3, 48, 32, "gelu", **kind)
    x, shares = random(90, 48, **kind), torch.rand(90, 3, device=device)
    own = ids.where((ids >= 2) & (ids < 5), 1) - 2
    out, tile = torch.full_like(x, torch.nan), experts.SMALL_TILE._replace(pairs=side)

    pairs, spots = routing.file_pairs(ids, 2, 3, rows=int((own >= 0).sum()), usual=1)
    results = experts.grouped(experts.grouped(x, up, pairs, tile), down, pairs, tile)
    experts.combine(out, results, spots, shares, False)

    assert_near(out, exact_sum(x, own, shares, up, down))
    assert sorted(spots[own >= 0].tolist()) == list(range(pairs.rows))


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 7, 64, 256, 700, 2000, 3000])
@pytest.mark.parametrize(
    "shape",
    [
        pytest.param((Rule(8, True), 128, 2048, 768, "silu"), id="qwen3-30b"),
        pytest.param((DEEPSEEK_V3, 256, 7168, 2048, "silu"), id="deepseek-v3"),
        pytest.param((Rule(4, True), 32, 2880, 2880, "clamped"), id="gpt-oss-20b"),
    ],
)
def test_a_layer_equals_the_reference_in_real_shapes(shape, tokens, device, assert_near):
    check_layer(tokens, tokens // 7, *shape, assert_near, dtype=torch.bfloat16, device=device)
