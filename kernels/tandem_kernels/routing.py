"""Which experts a token goes to, and the lists from which the experts' products read.

A pair is a token and one of its experts. Pairs are filed in their experts' lists on the device, so the host
never waits for the routing. The lists' order varies from run to run, and no result depends on it.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tandem_kernels.launch import cdiv, let_next_start, overlap, power_of_two, wait_for_inputs
from tandem_kernels.norm import Norm, rms_norm_reference
from tandem_kernels.router_logits import router_logits


class Rule(NamedTuple):
    """How a token's logits become its experts and their shares. Of equals, the first is chosen."""

    chosen: int  # experts a token
    renormalise: bool  # whether the chosen experts' scores are scaled to sum to 1
    scale: float = 1.0
    sigmoid: bool = False  # scores are each logit's sigmoid, not their softmax
    correction: Tensor | None = None  # [experts], fp32: added to the scores for choosing, not for sharing
    groups: int = 1  # of neighbouring experts
    kept_groups: int = 1  # only the best groups' experts can be chosen
    group_best: int = 1  # a group is as good as the sum of so many of its experts: 1 or 2
    shared: int = 0  # experts that follow the routed ones, and take every token with a share of 1


class Router(NamedTuple):
    norm: Norm
    weight: Tensor  # [experts, hidden]
    bias: Tensor | None
    rule: Rule
    tickets: Tensor | None = None  # [experts, n], int32: token t is routed to tickets[expert, t % n] instead


class Routes(NamedTuple):
    ids: Tensor  # [tokens, chosen + shared], int32; -1 is no expert
    shares: Tensor  # the same shape, fp32


class Pairs(NamedTuple):
    """For i below lengths[e], expert e reads the row sources[e, i] and writes the row targets[e, i]."""

    sources: Tensor  # [experts, capacity], int32
    targets: Tensor
    lengths: Tensor  # [experts], int32
    rows: int  # of the result; those that no list names hold anything
    usual: int  # about how many pairs there are, which only decides speed


class Routed(NamedTuple):
    x: Tensor  # [tokens, hidden], normed
    routes: Routes
    pairs: Pairs | None  # if they were filed; `routes.ids` then holds each pair's row of the result


def route_reference(
    x: Tensor, router: Router, file: bool, slots: Tensor | None = None, load: Tensor | None = None
) -> Routed:
    """x: [tokens, hidden], before the norm. Tokens whose `slots` are negative are padding, and go nowhere.

    Each choice adds 1 to `load`: [experts], int64.
    """
    rule, tokens, count = router.rule, len(x), len(router.weight)
    x = rms_norm_reference(x, router.norm)
    logits = x.float() @ router.weight.float().t()
    if router.bias is not None:
        logits += router.bias
    scores = logits.sigmoid() if rule.sigmoid else logits.softmax(1)
    merits = logits if _by_logits(rule) else scores if rule.correction is None else scores + rule.correction
    if rule.groups > 1:
        grouped = merits.view(tokens, rule.groups, -1)
        dropped = _best_first(grouped.topk(rule.group_best).values.sum(2))[:, rule.kept_groups :]
        merits = grouped.scatter(1, dropped[..., None].expand(-1, -1, grouped.shape[2]), -torch.inf).flatten(
            1
        )
    ids = _best_first(merits)[:, : rule.chosen]
    shares = scores.gather(1, ids)
    if rule.renormalise:
        shares = shares / (shares.sum(1, keepdim=True) + 1e-20)
    shared = torch.arange(count, count + rule.shared, device=x.device).expand(tokens, -1)
    ids, shares = torch.cat([ids, shared], 1).int(), torch.cat([shares * rule.scale, shared * 0 + 1.0], 1)
    if slots is not None:
        ids[slots[:tokens] < 0] = -1
    if load is not None:
        load += ids[(ids >= 0) & (ids < count)].bincount(minlength=count)
    if (tickets := router.tickets) is not None:
        drawn = torch.arange(tokens, device=x.device)[:, None] % tickets.shape[1]
        ids = tickets[ids, drawn].masked_fill(ids < 0, -1)
    if not file:
        return Routed(x, Routes(ids, shares), None)
    pairs, spots = file_pairs_reference(ids, 0, count + rule.shared, ids.numel(), ids.numel())
    return Routed(x, Routes(spots, shares), pairs)


def _by_logits(rule: Rule) -> bool:
    """Scores have the logits' order, but round to 0 or 1 where logits still differ."""
    return rule.correction is None and (rule.groups == 1 or rule.group_best == 1)


def _best_first(merits: Tensor) -> Tensor:
    return merits.sort(dim=1, descending=True, stable=True).indices


def route(
    x: Tensor, router: Router, file: bool, slots: Tensor | None = None, load: Tensor | None = None
) -> Routed:
    """See `route_reference`. All tensors are contiguous."""
    norm, weight, bias, rule, tickets = router
    tokens, count, width = x.shape[0], weight.shape[0], rule.chosen + rule.shared
    routes = Routes(*(x.new_empty(tokens, width, dtype=dtype) for dtype in (torch.int32, torch.float32)))
    pairs = None
    if file:
        new, lists = routes.ids.new_empty, count + rule.shared
        pairs = Pairs(new(lists, tokens), new(lists, tokens), new(lists), tokens * width, tokens * width)
    sources, targets, lengths = pairs[:3] if pairs else (None, None, None)

    normed, logits = router_logits(x, norm, weight, bias, lengths)
    _choose[(tokens,)](
        logits, rule.correction, slots, tickets, *routes, sources, targets, lengths, load, rule.scale, count,
        1 if tickets is None else tickets.shape[1], rule.chosen, rule.shared, rule.renormalise, rule.sigmoid,
        _by_logits(rule), rule.groups, rule.kept_groups, rule.group_best, power_of_two(rule.groups),
        power_of_two(count // rule.groups), power_of_two(width), num_warps=1, **overlap(x.device),
    )  # fmt: skip
    return Routed(normed, routes, pairs)


def file_pairs_reference(ids: Tensor, first: int, count: int, rows: int, usual: int) -> tuple[Pairs, Tensor]:
    """File the pairs of ids: [tokens, width] whose experts are among the `count` from `first` on.

    They get the result's first rows, of which there are `rows`. Also returns each pair's row, or -1.
    """
    local = ids.long() - first
    token, place = ((local >= 0) & (local < count)).nonzero(as_tuple=True)
    expert, order = local[token, place].sort(stable=True)
    lengths, row = expert.bincount(minlength=count), torch.arange(len(order), device=ids.device)
    rank = row - (lengths.cumsum(0) - lengths)[expert]
    sources, targets = torch.zeros(2, count, len(ids), dtype=torch.int32, device=ids.device)
    spots = torch.full_like(ids, -1, dtype=torch.int32)
    sources[expert, rank], targets[expert, rank] = token[order].int(), row.int()
    spots[token[order], place[order]] = row.int()
    return Pairs(sources, targets, lengths.int(), rows, usual), spots


def file_pairs(ids: Tensor, first: int, count: int, rows: int, usual: int) -> tuple[Pairs, Tensor]:
    """See `file_pairs_reference`."""
    tokens, width = ids.shape
    spots = torch.empty_like(ids, dtype=torch.int32)
    sources, targets = spots.new_empty(count, tokens), spots.new_empty(count, tokens)
    lengths = spots.new_zeros(count + 1)  # and their sum
    _file[(cdiv(tokens * width, 256),)](
        ids, spots, sources, targets, lengths, tokens, first, count, width, 256
    )
    return Pairs(sources, targets, lengths[:count], rows, usual), spots


@triton.jit
def _first_best(merits: tl.tensor, index: tl.tensor) -> tl.tensor:
    """Compares floats as integers of the same order, whose maximum over a warp is one instruction."""
    bits = merits.to(tl.int32, bitcast=True)
    keys = tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)
    return tl.min(tl.where(keys == tl.max(keys), index, 1 << 30))


@triton.jit
def _choose(
    logits_ptr: tl.tensor,
    correction_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    tickets_ptr: tl.tensor,
    ids_ptr: tl.tensor,
    shares_ptr: tl.tensor,
    sources_ptr: tl.tensor,
    targets_ptr: tl.tensor,
    lengths_ptr: tl.tensor,
    load_ptr: tl.tensor,
    scale: tl.tensor,
    COUNT: tl.constexpr,
    TICKETS: tl.constexpr,
    CHOSEN: tl.constexpr,
    SHARED: tl.constexpr,
    RENORMALISE: tl.constexpr,
    SIGMOID: tl.constexpr,
    BY_LOGITS: tl.constexpr,
    GROUPS: tl.constexpr,
    KEPT_GROUPS: tl.constexpr,
    GROUP_BEST: tl.constexpr,
    BLOCK_GROUPS: tl.constexpr,
    BLOCK_MEMBERS: tl.constexpr,
    BLOCK_WIDTH: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    let_next_start(OVERLAP)
    token, place = tl.program_id(0), tl.arange(0, BLOCK_WIDTH)
    group, member = tl.arange(0, BLOCK_GROUPS)[:, None], tl.arange(0, BLOCK_MEMBERS)[None, :]
    exists = (group < GROUPS) & (member < COUNT // GROUPS)
    expert = group * (COUNT // GROUPS) + member
    wait_for_inputs(OVERLAP)
    used = place < CHOSEN + SHARED
    real = used
    if slots_ptr is not None:
        real = tl.load(slots_ptr + token + 0 * place, used, other=-1) >= 0
    logits = tl.load(logits_ptr + token * COUNT + expert, exists, other=0.0)
    # Whatever its logits are, a token must choose distinct experts that exist.
    logits = tl.where(exists, tl.where(tl.abs(logits) < 1e30, logits, 0.0), -float("inf"))
    if SIGMOID:
        scores = tl.sigmoid(logits)
    else:
        scores = tl.exp(logits - tl.max(logits))
        scores /= tl.sum(scores)
    merits = logits
    if not BY_LOGITS:
        merits = scores
        if correction_ptr is not None:
            merits += tl.load(correction_ptr + expert, exists, other=0.0)
        merits = tl.where(exists, merits, -float("inf"))

    if GROUPS > 1:
        worth = tl.max(merits, 1, keep_dims=True)
        if GROUP_BEST == 2:
            best = tl.min(tl.where(merits == worth, member, BLOCK_MEMBERS), 1, keep_dims=True)
            worth += tl.max(tl.where(member == best, -float("inf"), merits), 1, keep_dims=True)
        kept = group < 0
        for _ in tl.static_range(KEPT_GROUPS):
            kept |= group == _first_best(tl.where(kept, -float("inf"), worth), group)
        merits = tl.where(kept, merits, -float("inf"))

    ids, shares = COUNT + place - CHOSEN, tl.zeros((BLOCK_WIDTH,), tl.float32)
    index = tl.where(exists, expert, COUNT)
    for turn in tl.static_range(CHOSEN):
        winner = _first_best(merits, index)
        # Scores are not negative, so they too have their bits' order.
        score = tl.max(tl.where(index == winner, scores.to(tl.int32, bitcast=True), 0))
        ids = tl.where(place == turn, winner, ids)
        shares = tl.where(place == turn, score.to(tl.float32, bitcast=True), shares)
        merits = tl.where(index == winner, -float("inf"), merits)
    if RENORMALISE:
        shares /= tl.sum(shares) + 1e-20

    if load_ptr is not None:
        tl.atomic_add(load_ptr + ids, 1, real & (place < CHOSEN), sem="relaxed")
    if tickets_ptr is not None:
        ids = tl.load(tickets_ptr + ids * TICKETS + token % TICKETS, real, other=0)
    pair = token * (CHOSEN + SHARED) + place
    tl.store(shares_ptr + pair, tl.where(place < CHOSEN, shares * scale, 1.0), used)
    if lengths_ptr is None:
        tl.store(ids_ptr + pair, tl.where(real, ids, -1), used)
    else:
        tl.store(ids_ptr + pair, tl.where(real, pair, -1), used)
        at = ids * tl.num_programs(0) + tl.atomic_add(lengths_ptr + ids, 1, real, sem="relaxed")
        tl.store(sources_ptr + at, token, real)
        tl.store(targets_ptr + at, pair, real)


@triton.jit(do_not_specialize=["tokens", "first"])
def _file(
    ids_ptr: tl.tensor,
    spots_ptr: tl.tensor,
    sources_ptr: tl.tensor,
    targets_ptr: tl.tensor,
    lengths_ptr: tl.tensor,
    tokens: tl.tensor,
    first: tl.tensor,
    COUNT: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    pair = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    expert = tl.load(ids_ptr + pair, pair < tokens * WIDTH, other=-1).to(tl.int32) - first
    here = (expert >= 0) & (expert < COUNT)
    ones = here.to(tl.int32)
    row = tl.atomic_add(lengths_ptr + COUNT, tl.sum(ones), sem="relaxed") + tl.cumsum(ones, 0) - 1
    at = expert * tokens + tl.atomic_add(lengths_ptr + expert, 1, here, sem="relaxed")
    tl.store(sources_ptr + at, pair // WIDTH, here)
    tl.store(targets_ptr + at, row, here)
    tl.store(spots_ptr + pair, tl.where(here, row, -1), pair < tokens * WIDTH)
