from tandem_operator.kubernetes.queue import HEAD_START_S, WorkQueue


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


def test_an_urgent_key_passes_others_but_not_one_that_has_waited_long():
    queue = WorkQueue()
    queue.add("old", delay=-2 * HEAD_START_S)
    queue.add("status")
    queue.add("spec", urgent=True)
    queue.add("later", delay=3600, urgent=True)
    assert [take(queue), take(queue), take(queue)] == ["old", "spec", "status"]
