"""Finding the prefixes that a step's requests share. Pure.

Requests that hold the same page at the same index hold all the pages before it too, so sorted page tables
spell out the radix tree, and nothing has to be asked of the cache.
"""

from typing import NamedTuple

import numpy as np

from tandem.layers.backends.base import Ints

# A group must save this many reads of a key, to pay for its partial results and its launch.
WORTH_KEYS = 4096
SHORTEST = 256


class Group(NamedTuple):
    members: Ints  # indices into the arguments of `shared_prefixes`
    start: int  # the members share keys from `start` to `end`, and those before it are an outer group's
    end: int


def shared_prefixes(pages: Ints, rows: Ints, limits: Ints, page_size: int, align: int) -> list[Group]:
    """Nested groups, each after the one around it. Request i may share its first `limits[i]` keys.

    pages: [rows, most pages]. Every bound is a multiple of `align`.
    """
    groups: list[Group] = []
    # (requests, keys that they are known to share, keys that outer groups cover)
    pending = [(np.arange(len(rows), dtype=np.int32), 0, 0)]
    while pending:
        requests, agreed, covered = pending.pop()
        probe = max(agreed + align, covered + SHORTEST)
        requests = requests[limits[requests] >= probe]
        if len(requests) < 2:
            continue
        for members in _same(requests, pages[rows[requests], (probe - 1) // page_size]):
            limit = int(limits[members].min())
            tables = pages[rows[members], (probe - 1) // page_size : -(-limit // page_size)]
            differs = np.flatnonzero((tables != tables[0]).any(axis=0))
            if len(differs):
                limit = ((probe - 1) // page_size + int(differs[0])) * page_size
            end = limit // align * align
            worth = (len(members) - 1) * (end - covered) >= WORTH_KEYS
            if worth:
                groups.append(Group(members, covered, end))
            pending.append((members, end, end if worth else covered))
    return groups


def _same(requests: Ints, keys: Ints) -> list[Ints]:
    """The sets of two or more requests with equal keys."""
    order = np.argsort(keys, kind="stable")
    ordered = keys[order]
    repeats = ordered[1:] == ordered[:-1]
    if not repeats.any():
        return []
    edges = np.flatnonzero(np.diff(repeats, prepend=False, append=False))
    return [requests[order[first : last + 1]] for first, last in edges.reshape(-1, 2).tolist()]
