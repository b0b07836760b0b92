"""Hit rates of the cache's eviction rule beside LRU's, on a trace and on generated multi-turn chat.

    python benchmarks/eviction.py mooncake_synthetic_trace.jsonl

Requests go through the real page pool one at a time, in the order of arrival, with a page for each whole
block of 512 tokens.
"""

import argparse
import math
import random
from collections.abc import Hashable, Sequence
from pathlib import Path
from typing import NamedTuple

from xxhash import xxh3_128_digest

from tandem.cache.eviction import LeastRecentlyUsed
from tandem.cache.pool import PagePool
from tandem.protocol.trace import BLOCK_TOKENS, read_trace

SIZES = (400_000, 1_100_000, 2_200_000)
# (chance of another turn, median seconds between turns)
CHATS = {"short chats": (0.5, 60), "chats": (0.75, 30), "long chats": (0.9, 15)}


class Use(NamedTuple):
    names: list[bytes]
    input_tokens: int
    output_tokens: int


def named(blocks: Sequence[Hashable]) -> list[bytes]:
    return [xxh3_128_digest(repr(block).encode()) for block in blocks]


def chat(go_on: float, pause: float, seed: int, conversations: int = 3000) -> list[Use]:
    """A conversation starts each second, on one of four system prompts. Each turn repeats all before it."""
    draw, turns, start = random.Random(seed), [], 0.0
    for conversation in range(conversations):
        at = start = start + draw.expovariate(1)
        system, blocks = draw.randrange(4), draw.randint(1, 4)
        while True:
            blocks += max(1, int(draw.lognormvariate(1, 0.7)))
            names = named([("system", system), *((conversation, block) for block in range(blocks))])
            turns.append((at, Use(names, len(names) * BLOCK_TOKENS, int(draw.lognormvariate(5, 1)))))
            if draw.random() > go_on or blocks > 128:
                break
            at += draw.lognormvariate(math.log(pause), 0.8)
    return [use for _, use in sorted(turns)]


def hit_rate(uses: list[Use], pool: PagePool) -> float:
    hits = 0
    for use in uses:
        names = use.names[: pool.size]
        cached = pool.match(names)
        pages = pool.claim(cached, len(names))
        assert pages is not None
        pool.publish(pages, names)
        pool.release(pages, use.output_tokens)
        hits += len(cached)
    return hits * BLOCK_TOKENS / sum(use.input_tokens for use in uses)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("trace", type=Path, help="A trace with `hash_ids`, in Mooncake's format.")
    parser.add_argument("--seed", type=int, default=0, help="Of the generated chats.")
    args = parser.parse_args()
    trace = [
        Use(named(row.blocks[: row.input_tokens // BLOCK_TOKENS]), row.input_tokens, row.output_tokens)
        for row in read_trace(args.trace)
    ]
    print(f"{'LRU / Tandem':14}" + "".join(f"{size:>16,}" for size in SIZES))
    for title, uses in {
        "trace": trace,
        **{name: chat(*how, args.seed) for name, how in CHATS.items()},
    }.items():
        row = f"{title:14}"
        for pages in (size // BLOCK_TOKENS for size in SIZES):
            lru, ours = hit_rate(uses, PagePool(pages, LeastRecentlyUsed())), hit_rate(uses, PagePool(pages))
            row += f"{f'{lru:.1%} / {ours:.1%}':>16}"
        print(row, flush=True)


if __name__ == "__main__":
    main()
