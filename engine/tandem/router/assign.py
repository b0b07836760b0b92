"""From a stream to its legs: show placement the fleet as this stream sees it, and send what it decides.

With one worker there is no choice, and no token is hashed.
"""

import itertools
import secrets
from time import monotonic

from tandem.cache.names import page_keys, root_name
from tandem.config.router import RouterSettings
from tandem.protocol.messages import Peer, Source, Submit
from tandem.router.fleet import Fleet
from tandem.router.link import Link
from tandem.router.placement import Candidate, Demand, Placement, place
from tandem.router.stream import Leg, Stream, pack


class Assigner:
    def __init__(self, fleet: Fleet, settings: RouterSettings) -> None:
        self._fleet, self._split = fleet, settings.split
        self._ids = itertools.count(1)

    def takers(self, stream: Stream) -> list[Link]:
        """The ready workers that may go on with the stream."""
        return [link for link in self._fleet.ready() if _may_take(link, stream)]

    def assign(self, stream: Stream) -> bool:
        """Give a stream that has no legs to its workers. False if there is none for it."""
        takers, leaver = self.takers(stream), stream.handed_over_by
        draining = [link for link in self._fleet.draining() if stream.revision in ("", link.revision)]
        # When every worker drains at once, the stream that one has let go still has to be finished.
        last_resort = not takers and leaver is not None
        if last_resort:
            takers, draining = [link for link in draining if _may_take(link, stream)], []
        if not takers:
            return False

        tokens = stream.prompt + pack(stream.output) if stream.output else stream.prompt
        keys: dict[str, list[int]] = {}  # by revision
        offered: dict[str, Candidate] = {}
        now, choice = monotonic(), len(takers) + len(draining) > 1
        for link in takers + draining:
            if link.revision not in keys:
                root = root_name(link.fingerprint, stream.cache_salt, stream.adapter)
                keys[link.revision] = page_keys(root, tokens, link.page_size, stream.media) if choice else []
            offered[link.name] = link.candidate(keys[link.revision], now)
            offered[link.name].draining = link in draining
            if stream.adapter:
                offered[link.name].lacks_adapter = stream.adapter.digest not in link.adapters_on_device

        done = len(stream.output)
        demand = Demand(len(tokens) // 4, max(1, stream.max_tokens - done), resumed=done > 0)
        placement = place(demand, list(offered.values()), self._split)
        assert placement
        at_peer = offered[placement.peer].stored if placement.peer else 0
        if done and leaver in draining:  # it has every page, whatever it has reported so far
            placement.peer, at_peer = leaver.name, demand.tokens
        self._send(stream, tokens, placement, at_peer, last_resort)

        for leg in filter(None, (stream.prefill, stream.leg)):
            cached = offered[leg.link.name].cached
            if leg.leased:
                leg.fetching_tokens = demand.tokens - cached
            else:
                leg.fetching_tokens = max(0, offered[leg.source.name].stored - cached) if leg.source else 0
                leg.waiting_tokens, leg.saved_tokens = demand.tokens, cached + leg.fetching_tokens
            leg.keys = keys[leg.link.revision]
            leg.link.index.add_recent(demand.tokens - cached, now)
            leg.link.add(leg)
            if stream.adapter:  # ahead of the worker's report, so that a burst stays together
                leg.link.adapters_on_device.add(stream.adapter.digest)
        return True

    def _send(
        self, stream: Stream, tokens: bytes, placement: Placement, at_peer: int, last_resort: bool
    ) -> None:
        links, leg_id, results = self._fleet.links, next(self._ids), stream.results

        def submit(max_tokens: int, peer: Link | None) -> Submit:
            return Submit(
                leg_id,
                tokens,
                stream.prompt_len,
                max_tokens,
                stream.sampling,
                stream.stop_tokens,
                peer=Peer(*peer.address, at_peer) if peer else None,
                priority=stream.priority,
                cache_salt=stream.cache_salt,
                media=stream.media,
                adapter=stream.adapter,
                last_resort=last_resort,
                traced=stream.phases is not None,
                options=results.missing() if results else None,
            )

        link, peer = links[placement.worker], links[placement.peer] if placement.peer else None
        if placement.prefill is None:
            link.send(submit(stream.max_tokens, peer))
            stream.leg = Leg(leg_id, stream, link, peer)
            return
        prefill = links[placement.prefill]
        first, second = submit(1, peer), submit(stream.max_tokens, None)
        first.lease = secrets.token_hex(16)
        second.source = Source(*prefill.address, first.lease)
        second.options = results.after_prompt(stream.prompt_len) if results else None
        prefill.send(first)
        link.send(second)
        stream.prefill = Leg(leg_id, stream, prefill, peer)
        stream.leg = Leg(leg_id, stream, link, prefill, leased=True)


def _may_take(link: Link, stream: Stream) -> bool:
    if stream.adapter and not link.takes_adapters:
        return False
    return not link.outdated and link.name not in stream.refused_by and stream.revision in ("", link.revision)
