from array import array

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
