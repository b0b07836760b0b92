"""Workers that missed a weight update, on a real router in front of scripted workers."""

from msgspec.structs import replace

from fake_worker import CAPACITY, Call, FakeWorker, eventually, run_router, text_model
from tandem.protocol.messages import Command, Reply, Submit


def test_a_worker_with_replaced_weights_gets_no_request_even_when_it_is_the_last():
    a, b = workers = [FakeWorker(name) for name in "ab"]

    def load(worker, fingerprint, origin, updated_at=0):
        worker.capacity = replace(CAPACITY, fingerprint=fingerprint, origin=origin, updated_at=updated_at)
        worker.become("ready")

    def states_become(*states):
        eventually(lambda: tuple(router.workers().get(name, {}).get("state") for name in "ab") == states)

    def all_go_to(worker):
        calls = [Call(router, prompt=[number], max_tokens=1) for number in range(4)]
        for submit in [worker.expect(Submit) for _ in calls]:
            worker.give(submit, [7], "length")
        assert [call.response.status for call in calls] == [200] * 4

    with run_router(text_model(), workers, "--worker-wait-seconds=1") as router:
        load(a, "first", "first")
        load(b, "trained", "first", 5)
        states_become("outdated", "ready")
        all_go_to(b)
        [asked] = eventually(
            lambda: [one for one in a.orders if isinstance(one, Command) and one.name == "weights.catch_up"]
        )
        assert "gets no request" not in router.log()  # it may be committing that very update
        a.send(Reply(asked.id, error="it was sent as tensors"))
        eventually(lambda: "worker a gets no request" in router.log())

        b.become("dead")
        states_become("outdated", "dead")
        refused = router.http.post("/v1/completions", json={"prompt": [1]})
        assert refused.status_code == 503 and "missed the last weight update" in refused.text
        assert router.http.get("/health").status_code == 503

        load(a, "trained", "first", 6)
        states_become("ready", "dead")
        all_go_to(a)

        load(b, "another model", "another model")
        states_become("ready", "ready")
