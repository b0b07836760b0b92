"""Readies a model's mixtures for serving: counters of their load, a dispatch, and rebalancing."""

import logging
import sys
from collections.abc import Iterator

import torch
from prometheus_client.core import CounterMetricFamily, Metric

from tandem.layers.experts import Mixture
from tandem.layers.parts import Parts
from tandem.parallel.experts import deepep
from tandem.parallel.experts.dispatch import AllToAll, Dispatch
from tandem.parallel.experts.placement import at_home
from tandem.parallel.experts.rebalance import Rebalancer, tickets_of
from tandem.worker.metrics import PREFIX, counter

log = logging.getLogger(__name__)


class ExpertLayers:
    """What a worker sees of its experts. For a dense model it does nothing."""

    def __init__(self, parts: Parts, dispatch: Dispatch | None) -> None:
        mixtures, group = parts.mixtures, parts.ranks.experts
        # The most tokens of a step that may be captured. Stages must pad alike, even one with no experts.
        own = dispatch.graph_tokens * parts.ranks.tensor.size if dispatch else sys.maxsize
        self.graph_tokens = min(parts.ranks.each(own))
        self._layers = [str(mixture.index) for mixture in mixtures]
        count = mixtures[0].layout.experts if mixtures else 0
        self._load = torch.zeros(len(mixtures), count, dtype=torch.int64, device=parts.device)
        for mixture, load in zip(mixtures, self._load, strict=True):
            mixture.load, mixture.dispatch = load, dispatch
            if dispatch:
                tickets = tickets_of(at_home(mixture.layout), group).to(parts.device)
                mixture.router = mixture.router._replace(tickets=tickets)
        self._rebalancer = None
        if dispatch and parts.redundant_experts:
            self._rebalancer = Rebalancer(mixtures, self._load, group)

    def between_steps(self) -> None:
        """Every rank that shares experts calls it once for each of their steps, on the steps' stream."""
        if self._rebalancer:
            self._rebalancer.between_steps()

    def metrics(self) -> Iterator[Metric]:
        """For a scrape's thread, whose stream is not the steps', so that neither waits for the other."""
        if not self._layers:
            return
        text = "Tokens that were routed to each expert."
        tokens = CounterMetricFamily(f"{PREFIX}expert_tokens", text, labels=["layer", "expert"])
        for layer, counts in zip(self._layers, self._load.tolist(), strict=True):
            for expert, count in enumerate(counts):
                tokens.add_metric([layer, str(expert)], count)
        yield tokens
        if self._rebalancer:
            yield counter("expert_copies", "Experts copied into spare slots.", self._rebalancer.moves)


def start_experts(parts: Parts) -> ExpertLayers:
    """Every rank calls it, before its first step and before it measures its free memory."""
    return ExpertLayers(parts, _dispatch(parts) if parts.mixtures and parts.ranks.experts.size > 1 else None)


def _dispatch(parts: Parts) -> Dispatch:
    group, mixture = parts.ranks.experts, parts.mixtures[0]
    slots, hidden = mixture.layout.slots, mixture.shares.hidden
    if parts.device.type == "cuda":
        _compile_products(parts, mixture)
        obstacle = deepep.obstacle(group, parts.device, hidden, mixture.router.rule.chosen, parts.dtype)
        if obstacle is None:
            log.info("DeepEP dispatches tokens to experts")
            buffer = deepep.make_buffer(group, slots, hidden)
            return deepep.DeepEP(buffer, group, slots, parts.device, parts.kernels)
        log.warning("plain all-to-all serves in place of DeepEP, as %s", obstacle)
    return AllToAll(group, slots, parts.kernels)


def _compile_products(parts: Parts, mixture: Mixture) -> None:
    """Tiles follow the number of pairs that arrive, and warming up meets only a few numbers."""
    experts, slots = mixture.experts, mixture.layout.slots
    x = parts.empty(1, mixture.shares.hidden).zero_()
    values, scales = experts.to_fp8(x) if experts.to_fp8 else (x, None)
    nowhere = torch.full((1, 1), -1, dtype=torch.int32, device=parts.device)
    for doubling in range(11):
        experts(values, parts.kernels.file_pairs(nowhere, 0, slots, 16, slots << doubling)[0], scales)
