"""A router that stops with no worker passes on what it holds. Both routers are real."""

import signal

from fake_worker import Call, FakeWorker, eventually, run_router, text_model, words
from tandem.protocol.messages import Abort, Submit


def test_held_requests_are_answered_by_the_next_router_and_one_that_is_given_up_ends_there():
    gone, worker = FakeWorker("gone"), FakeWorker("next")
    with (
        run_router(text_model(), [worker]) as successor,
        run_router(
            text_model(), [gone], f"--successor=127.0.0.1:{successor.port}", "--worker-wait-seconds=3600"
        ) as leaving,
    ):
        leaving.sees(gone="ready")
        gone.become("dead")
        leaving.sees(gone="dead")
        streamed, whole = Call(leaving, stream=True, max_tokens=9), Call(leaving, prompt=[20], max_tokens=1)
        eventually(lambda: leaving.metric("waiting_requests") == 2)
        assert successor.metric("waiting_requests") == 0

        leaving.process.send_signal(signal.SIGTERM)
        short, long = sorted(
            (worker.expect(Submit), worker.expect(Submit)), key=lambda each: len(each.tokens)
        )
        worker.give(short, words(1))
        assert whole.json()["choices"][0]["text"] == " w1"
        assert len(whole.response.headers.get_all("x-request-id")) == 1
        worker.give(long, words(2))
        assert streamed.text() == " w2"

        streamed.response.close()
        streamed.connection.close()
        eventually(lambda: worker.expect(Abort).id == long.id)
        eventually(lambda: leaving.process.poll() == 0)
