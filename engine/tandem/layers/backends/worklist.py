"""From a step's entries to the attention kernel's work items. Pure.

Every (token, key) pair that the token may see is in exactly one item. Long ranges are cut so that the
device's processors finish together. This runs once a step, so it works on whole arrays.
"""

from typing import NamedTuple

import numpy as np

from tandem.layers.backends.base import Entries, Ints
from tandem.layers.backends.sharing import Group

ROW, MEMBER, TOKENS, START, END, PART = range(6)
ALIGN = 64
THIN_WAVES = 2  # thin items for each processor, when there are keys enough
WIDE_SETUP_KEYS = 384  # what starting a wide item and merging its result cost, counted in keys
WIDE_CUTS = np.array([1, 2, 3, 4, 6, 8, 12, 16])


class Machine(NamedTuple):
    thin_tokens: int  # the most in an item
    wide_tokens: int
    kv_heads: int
    processors: int
    wide_programs: int  # that run side by side
    listed_at: int  # `members` counts up from 0 until here; the tokens of groups are listed from here on


class Worklist(NamedTuple):
    thin: Ints  # [items, 6]
    wide: Ints
    members: Ints  # the listed ones
    parts: Ints  # [padded + 1]


def make_worklist(
    entries: Entries, groups: list[Group], padded: int, machine: Machine, cut: bool
) -> Worklist:
    """`groups` index into `entries`. Without `cut` and groups, no token has a partial result."""
    own_start = np.zeros_like(entries.starts)
    for group in groups:
        own_start[group.members] = group.end
    own = np.zeros((len(own_start), 6), np.int32)
    own[:, ROW], own[:, MEMBER], own[:, TOKENS] = entries.rows, entries.firsts, entries.counts
    own[:, START], own[:, END] = own_start, entries.starts + entries.counts
    chunks = int(np.count_nonzero(entries.counts > machine.thin_tokens))
    wide, thin = _tiles(own[:chunks], machine.wide_tokens, causal=True), own[chunks:]

    members, shared, at = [], [], machine.listed_at
    for group in groups:
        tokens = _ranges(entries.firsts[group.members], entries.counts[group.members])
        # The others may have given up pages that the hindmost one's window still reaches.
        row = entries.rows[group.members[entries.starts[group.members].argmin()]]
        item = np.array([[row, at, len(tokens), group.start, group.end, 0]], np.int32)
        members.append(tokens)
        shared.append(_tiles(item, machine.wide_tokens, causal=False))
        at += len(tokens)

    wide_keys = _wide_keys(np.concatenate([wide, *shared]), machine) if cut and (chunks or groups) else None
    used = np.zeros(padded, np.int32)  # items that each token is in
    pieces = []
    for tokens, tiles in zip(members, shared, strict=True):
        tiles[:, PART] = used[tokens[0]]
        cut_tiles, counts = _cut(tiles, wide_keys)
        used[tokens] += counts[0]
        pieces.append(cut_tiles)

    def cut_own(items: Ints, keys: int | None) -> Ints:
        """The items' tokens follow one another."""
        if not len(items):
            return items
        items[:, PART] = used[items[:, MEMBER]]
        cut_items, counts = _cut(items, keys)
        each = np.repeat(counts, items[:, TOKENS])
        used[items[0, MEMBER] : items[0, MEMBER] + len(each)] += each
        return cut_items

    wide = np.concatenate([cut_own(wide, wide_keys), *pieces])
    thin = cut_own(thin, _thin_keys(thin, machine) if cut else None)
    parts = np.zeros(padded + 1, np.int32)
    np.cumsum(used * (used > 1), out=parts[1:])
    listed = np.concatenate(members) if members else np.zeros(0, np.int32)
    return Worklist(_longest_first(thin), _longest_first(wide), listed, parts)


def _within(counts: Ints) -> Ints:
    """0 to counts[0], then 0 to counts[1], and so on."""
    ends = np.cumsum(counts, dtype=np.int32)
    return np.arange(ends[-1], dtype=np.int32) - np.repeat(ends - counts, counts)


def _ranges(firsts: Ints, counts: Ints) -> Ints:
    return np.repeat(firsts, counts) + _within(counts)


def _tiles(items: Ints, most: int, causal: bool) -> Ints:
    """Cut items along their tokens. A causal tile ends at its own last token."""
    if not len(items):
        return items
    counts = -(-items[:, TOKENS] // most)
    tiles, skipped = np.repeat(items, counts, axis=0), _within(counts) * most
    left = tiles[:, TOKENS] - skipped
    tiles[:, MEMBER] += skipped
    tiles[:, TOKENS] = np.minimum(left, most)
    if causal:
        tiles[:, END] -= left - tiles[:, TOKENS]
    return tiles


def _cut(items: Ints, most: int | None) -> tuple[Ints, Ints]:
    """Cut items along their keys into even pieces of at most `most`. Also says how many each gave."""
    keys = items[:, END] - items[:, START]
    if most is None or keys.max() <= most:
        return items, np.ones(len(items), np.int32)
    size = _aligned(-(-keys // -(-keys // most)))
    counts = -(-keys // size)
    pieces, index, size = np.repeat(items, counts, axis=0), _within(counts), np.repeat(size, counts)
    pieces[:, START] += index * size
    pieces[:, END] = np.minimum(pieces[:, END], pieces[:, START] + size)
    pieces[:, PART] += index
    return pieces, counts


def _aligned(keys: Ints) -> Ints:
    return -(-keys // ALIGN) * ALIGN


def _thin_keys(items: Ints, machine: Machine) -> int:
    keys = int((items[:, END] - items[:, START]).sum()) * machine.kv_heads
    return (keys // (machine.processors * THIN_WAVES * ALIGN) + 1) * ALIGN


def _wide_keys(items: Ints, machine: Machine) -> int:
    """The longest piece that gives the earliest finish, by an estimate of each way to cut."""
    keys = items[:, END] - items[:, START]
    sizes = _aligned(-(-keys.max() // WIDE_CUTS))
    pieces = -(-keys // sizes[:, None])
    total = (keys.sum() + WIDE_SETUP_KEYS * pieces.sum(axis=1)) * machine.kv_heads
    longest = sizes + WIDE_SETUP_KEYS
    long_ones = (pieces * (keys > sizes[:, None] * 3 // 4)).sum(axis=1) * machine.kv_heads
    finish = np.maximum(total / machine.wide_programs, -(-long_ones // machine.wide_programs) * longest)
    return int(sizes[finish.argmin()])


def _longest_first(items: Ints) -> Ints:
    return items[np.argsort(items[:, START] - items[:, END], kind="stable")] if len(items) > 16 else items
