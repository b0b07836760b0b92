"""Joins a replica's ranks once each has its weights and its pool: one leads, and the others follow."""

import threading
from collections.abc import Callable
from itertools import accumulate
from typing import NoReturn

from tandem.config.errors import SetupError
from tandem.models.base import Model
from tandem.parallel.crew import Crew
from tandem.parallel.pages import OwnPieces, Piece, WholePages
from tandem.protocol.status import Capacity
from tandem.runner.follower import Follower
from tandem.runner.leader import Leader, LeadingPlanner, Scoring
from tandem.runner.planner import Planner
from tandem.runner.residence import Residence
from tandem.runner.stages.pipeline import Pipeline


def lead(
    crew: Crew,
    model: Model,
    capacity: Capacity,
    residence: Residence,
    planner: Planner,
    pipeline: Callable[[Model], Pipeline],
) -> Leader:
    ranks, sharding = residence.parts.ranks, crew.sharding
    pieces = _pieces(residence)
    followers = [crew.links[rank] for rank in ranks.pages.members[1:]]
    beside, earlier = followers[: sharding.tp - 1], followers[sharding.tp - 1 :]
    leaders = [crew.links[rank] for rank in crew.leaders if rank != crew.rank and sharding.ep > 1]
    scoring = Scoring(model, ranks.tensor, beside)
    leading = LeadingPlanner(planner, ranks.tensor, earlier, beside, leaders)
    leader = Leader(capacity, residence, leading, pipeline(scoring))
    if followers:
        own = OwnPieces(residence.pool, ranks.pages)
        pages = WholePages(own, residence.page_shape, pieces, followers, residence.draft_pages)
        pages.warm_up()
        leader.pages = pages
    return leader


def follow(
    crew: Crew,
    model: Model,
    step_tokens: int,
    residence: Residence,
    planner: Planner,
    progress: Callable[[str], None],
) -> NoReturn:
    ranks = residence.parts.ranks
    _pieces(residence)
    leader, own = crew.links[ranks.pages.members[0]], OwnPieces(residence.pool, ranks.pages)
    threading.Thread(target=crew.guarded(own.serve), args=(leader,), name="pages", daemon=True).start()
    Follower(model, residence.parts, planner, step_tokens, leader).follow(progress)


def _pieces(residence: Residence) -> list[Piece]:
    """Each member's piece of a page. Every rank has to ask."""
    ranks, (_, own_layers, _, own_heads, *_) = residence.parts.ranks, residence.pool.shape
    if len(set(ranks.each(int(residence.model_fingerprint[:15], 16)))) > 1:
        raise SetupError("the worker's nodes differ in their weights or settings: give each the same")
    sharding, layers, heads = ranks.sharding, ranks.each(own_layers), residence.page_shape[2]
    firsts = [0, *accumulate(layers[sharding.rank(stage, 0, 0)] for stage in range(sharding.pp))]
    pieces = []
    for stage, _, part in map(sharding.place, ranks.pages.members):
        head = heads * part // sharding.tp
        pieces.append(Piece(slice(firsts[stage], firsts[stage + 1]), slice(head, head + own_heads)))
    return pieces
