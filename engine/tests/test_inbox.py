"""The step loop's inbox loses no call and no timeout."""

import threading
from functools import partial

from tandem.worker.inbox import Inbox


def ends(work):
    (thread := threading.Thread(target=work, daemon=True)).start()
    thread.join(60)
    return not thread.is_alive()


def test_a_wait_ends_though_its_time_has_passed_before_it_began():
    inbox = Inbox()

    def poll():
        for _ in range(20_000):
            inbox.post(lambda: None)
            inbox.run()
            inbox.wait(1e-6)

    assert ends(poll)


def test_every_post_of_many_threads_wakes_the_loop_and_runs_in_its_order():
    inbox, seen = Inbox(), [[] for _ in range(4)]

    def send(mine):
        for number in range(2000):
            inbox.post(partial(mine.append, number))
            if number % 4 == 0:
                inbox.post((ran := threading.Event()).set)
                ran.wait()

    def loop():
        while sum(map(len, seen)) < 4 * 2000:
            inbox.wait(3600)
            inbox.run()

    for mine in seen:
        threading.Thread(target=send, args=(mine,), daemon=True).start()
    assert ends(loop)
    assert seen == [list(range(2000))] * 4
