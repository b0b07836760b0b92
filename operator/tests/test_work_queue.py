from tandem_operator.kubernetes.queue import WorkQueue


def take(queue):
    with queue.take() as key:
        return key


def test_a_key_waits_once_and_at_its_earliest_time():
    queue = WorkQueue()
    queue.add("a", delay=3600)
    queue.add("a")
    queue.add("a")
    queue.add("a", delay=3600)
    queue.add("b")
    assert [take(queue), take(queue)] == ["a", "b"]


def test_a_key_added_while_it_is_held_comes_up_only_afterwards():
    queue = WorkQueue()
    queue.add("a")
    with queue.take():
        queue.add("a")
        queue.add("b")
        assert take(queue) == "b"
    assert take(queue) == "a"
