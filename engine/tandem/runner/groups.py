"""Which of a model's layers share a page. See `tandem.protocol.groups`."""

from collections.abc import Sequence
from typing import NamedTuple

from tandem.config.engine import MOST_TREE_TOKENS, EngineSettings
from tandem.layers.attention import Attention
from tandem.protocol.groups import Groups

MOST_GROUPS = 8


class Grouping(NamedTuple):
    groups: Groups
    depth: int  # layers in a page; a kind's last group may leave some unused
    places: list[tuple[int, int]]  # of each layer: its group, and its place in that group's pages


def one_group(layers: int) -> Grouping:
    return Grouping(Groups(), layers, [(0, layer) for layer in range(layers)])


def group_layers(layers: Sequence[Attention], context: int, settings: EngineSettings) -> Grouping:
    """`context` is the model's own, so that workers with different limits still share pages.

    A pipeline's stages cut across the groups, and a draft model has its share in every page.
    """
    windows = [layer.softmax.window or context for layer in layers]
    full = [at for at, window in enumerate(windows) if window >= context]
    windowed = [at for at, window in enumerate(windows) if window < context]
    drafts = settings.speculate not in (None, "ngram")
    if not (windowed and settings.window_cache) or settings.pp > 1 or drafts:
        return one_group(len(layers))

    def counts(depth: int) -> tuple[int, int]:
        return -(-len(full) // depth), -(-len(windowed) // depth)

    # An unused place costs more in a full group, which has more pages. Of equals, the deepest wins.
    depths = [depth for depth in range(len(layers), 0, -1) if sum(counts(depth)) <= MOST_GROUPS]
    depth = min(depths, key=lambda depth: (2 * counts(depth)[0] + counts(depth)[1]) * depth)
    places = {layer: divmod(at, depth) for at, layer in enumerate(full)}
    places |= {layer: divmod(at, depth) for at, layer in enumerate(windowed, counts(depth)[0] * depth)}
    # Streams that share a prefix read it from the hindmost one's pages, which drafts make uncertain.
    window = max(windows[layer] for layer in windowed) + MOST_TREE_TOKENS
    return Grouping(Groups(*counts(depth), window), depth, [places[layer] for layer in range(len(layers))])
