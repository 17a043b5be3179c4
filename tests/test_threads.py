"""Work beside the caller's own."""

import threading
from contextlib import ExitStack

import pytest

from caspar.threads import LEAST_BYTES, MOST_THREADS, in_background, on_all_cores


def test_a_block_ends_with_the_result_or_the_error_of_its_task():
    with in_background(lambda: 3) as task:
        pass
    assert task.result == 3
    with pytest.raises(ZeroDivisionError), in_background(lambda: 1 / 0):
        pass


def test_a_block_that_fails_cancels_its_task_and_waits_for_it():
    stop = threading.Event()
    with pytest.raises(KeyError), in_background(lambda: stop.wait(30), stop.set) as task:
        raise KeyError
    assert task.result


def test_long_tasks_leave_the_pool_free(monkeypatch):
    monkeypatch.setattr("caspar.system.cores", lambda: 2)
    stop = threading.Event()
    with ExitStack() as stack:
        tasks = [stack.enter_context(in_background(lambda: stop.wait(30), stop.set)) for _ in range(MOST_THREADS)]
        assert on_all_cores(lambda span: span.start, 2, 2 * LEAST_BYTES) == [0, 1]
        stop.set()
    assert all(task.result for task in tasks)
