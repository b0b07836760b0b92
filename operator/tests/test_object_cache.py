"""Events, lists and the answers to writes reach the cache in any order."""

from itertools import permutations

import pytest

from tandem_operator.kubernetes.cache import Cache
from tandem_operator.kubernetes.objects import SERVICE


def obj(kind, name, uid, version):
    metadata = {"name": name, "namespace": "ai", "uid": uid, "resourceVersion": str(version)}
    return {"kind": kind, "metadata": metadata | {"labels": {SERVICE: "chat"}}}


def pod(uid, version, name="chat-mixed-0"):
    return obj("Pod", name, uid, version)


@pytest.fixture
def cache():
    cache = Cache()
    cache.put(obj("InferenceService", "chat", "service", 1))
    return cache


@pytest.mark.parametrize("order", list(permutations(range(4))))
def test_a_pod_that_was_replaced_under_its_name_never_comes_back(cache, order):
    news = [
        (cache.put, pod("a", 8)),
        (cache.remove, pod("a", 9)),
        (cache.put, pod("b", 10)),
        (cache.put, pod("b", 11)),
    ]
    for take, what in map(news.__getitem__, order):
        take(what)
    assert cache.look(("ai", "chat")).children == [pod("b", 11)]


def test_a_list_drops_what_was_deleted_unseen_and_keeps_what_is_newer_than_itself(cache):
    cache.put(pod("gone", 5, "a"))
    cache.put(pod("new", 12, "b"))
    cache.remove(pod("late", 11, "c"))
    cache.replace("Pod", [pod("late", 6, "c"), pod("missed", 7, "d")], version=10)
    assert cache.look(("ai", "chat")).children == [pod("new", 12, "b"), pod("missed", 7, "d")]


def test_an_object_with_our_label_and_no_owner_is_not_a_child(cache):
    cache.put(obj("Service", "theirs", "x", 3))
    assert cache.look(("ai", "chat")).children == []
    assert cache.look(("other", "chat")) is None
