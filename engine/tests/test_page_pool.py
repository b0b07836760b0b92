import random
from array import array

from tandem.cache.eviction import LeastRecentlyUsed
from tandem.cache.names import extend_names, root_name
from tandem.cache.pool import PagePool


def names_of(tokens, fingerprint="model"):
    names = []
    extend_names(names, root_name(fingerprint), array("i", tokens), 2)
    return names


def cache(pool, tokens):
    names = names_of(tokens)
    pages = pool.claim(pool.match(names), len(names))
    pool.publish(pages, names)
    pool.release(pages)
    return pages


def test_a_name_stands_for_the_model_and_the_whole_prefix():
    names = names_of([1, 2, 3, 4, 5])
    assert len(names) == 2
    assert names_of([1, 2, 3, 9])[0] == names[0]
    assert names_of([9, 2, 3, 4])[1] != names[1]
    assert not set(names) & set(names_of([1, 2, 3, 4], "another model"))


def test_names_are_the_same_however_the_tokens_arrive():
    names, tokens = [], array("i")
    for token in range(9):
        tokens.append(token)
        extend_names(names, root_name("model"), tokens, 2)
    assert names == names_of(range(9))


def test_the_least_recently_used_prefix_shrinks_from_its_end():
    pool = PagePool(4)
    first, second = cache(pool, [1, 2, 3, 4]), cache(pool, [5, 6, 7, 8])
    cache(pool, [1, 2, 3, 4])
    assert pool.allocate(1) == second[1:]
    assert pool.match(names_of([5, 6, 7, 8])) == second[:1]
    assert pool.match(names_of([1, 2, 3, 4])) == first


def test_a_claim_that_does_not_fit_holds_nothing():
    pool = PagePool(3)
    cached = cache(pool, [1, 2, 3, 4])
    assert pool.claim(cached, 4) is None
    assert pool.in_use == 0
    assert sorted(pool.claim(cached, 3)) == [0, 1, 2]


def test_a_second_copy_of_a_page_is_freed_and_the_first_stays():
    pool = PagePool(2)
    first, copy = cache(pool, [1, 2]), pool.allocate(1)
    pool.publish(copy, names_of([1, 2]))
    pool.release(copy)
    assert pool.allocate(1) == copy
    assert pool.match(names_of([1, 2])) == first


def hits(policy, requests, pages=64):
    pool, count = PagePool(pages, policy), 0
    for tokens, output_tokens in requests:
        names = names_of(tokens)
        count += len(cached := pool.match(names))
        pool.publish(held := pool.claim(cached, len(names)), names)
        pool.release(held, output_tokens)
    return count


def test_documents_that_come_back_outlast_a_flood_that_does_not():
    draw = random.Random(0)
    requests = [([draw.randrange(12) if at % 4 == 0 else 100 + at] * 8, 5) for at in range(4000)]
    assert hits(None, requests) > 2 * hits(LeastRecentlyUsed(), requests)


def test_eviction_is_no_worse_than_lru_on_conversations():
    draw, turns = random.Random(0), []
    for start in range(1500):
        at, length = start, 0
        while length == 0 or (length < 60 and draw.random() < 0.7):
            length += 2 * draw.randint(1, 4)
            turns.append((at, [start] * length, int(draw.lognormvariate(5, 1))))
            at += draw.lognormvariate(3, 0.8)
    requests = [turn[1:] for turn in sorted(turns)]
    for pages in (200, 800):
        assert hits(None, requests, pages) >= hits(LeastRecentlyUsed(), requests, pages)


def test_a_flush_forgets_held_pages_and_frees_them_only_with_their_holder():
    pool = PagePool(3)
    held = pool.claim(cache(pool, [1, 2, 3, 4])[:1], 1)
    assert pool.flush() == 2 and pool.match(names_of([1, 2])) == []
    assert not set(held) & set(pool.allocate(2)) and pool.available == 0
    pool.release(held)
    assert pool.allocate(1) == held
