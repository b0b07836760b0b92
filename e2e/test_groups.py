"""A worker whose ranks are in two pods, as they would be on two nodes."""

import pytest
from kube import LABEL, eventually, evict, get, is_ready, name_of, poll, uids, wait_until_one_may_go
from traffic import Served, Traffic

pytestmark = pytest.mark.beside_others


def test_a_worker_of_two_pods_loses_one(request, tiny_spec):
    def replaced():
        pods = service.workers()
        assert list(map(is_ready, pods)) == [True, True] and not uids(pods) & uids([first, second])

    spec = {"engine": tiny_spec["engine"] | {"pp": 2}, "mixed": {"gpusPerNode": 1}}
    service = Served("pair", tiny_spec | spec, request.config.option.ingress)
    request.addfinalizer(service.delete)
    service.wait_until_routed()
    first, second = service.workers()
    assert second["metadata"]["labels"][f"{LABEL}/leader"] == name_of(first)
    assert service.get()["status"]["workers"] == "1/1"
    selector = poll("workerpools", "pair-mixed")["status"]["selector"]
    assert uids(get("pods", "--selector", selector)) == uids([first])

    wait_until_one_may_go("pair-workers", of=2)
    with Traffic(service, clients=1):
        evict(second)
        eventually(replaced)
