"""A call that is reported as failed has no effect, and one that has started is awaited."""

import threading

import pytest

from floorflow_hub.core.errors import ServiceUnavailableError
from floorflow_hub.service import call_queue
from floorflow_hub.service.call_queue import CallQueue
from support.web import start_call


@pytest.mark.parametrize("drain_queue", [CallQueue.run_pending_calls, CallQueue.close])
def test_call_never_runs_after_timeout(monkeypatch, drain_queue):
    monkeypatch.setattr(call_queue, "CALL_TIMEOUT_SECONDS", 0)
    queue = CallQueue()
    effects = []
    with pytest.raises(ServiceUnavailableError, match="too busy"):
        queue.submit_and_wait(lambda: effects.append("applied"))
    next_call = queue.submit_call(list)
    drain_queue(queue)
    assert effects == []
    assert next_call.done()


def test_call_returns_its_result_when_timeout_expires_while_it_runs(monkeypatch):
    queue = CallQueue()
    started_event = threading.Event()
    release_event = threading.Event()

    def run_slow_call():
        """Block the main loop until the caller waits for the result without a timeout."""
        started_event.set()
        assert release_event.wait(60)
        return "applied"

    def expire_timeout_after_start(futures, _timeout):
        """Stand in for `wait`: return as a timeout does, while the call is running."""
        (future,) = futures
        get_result = future.result
        future.result = lambda: (release_event.set(), get_result())[1]
        start_call(queue.run_pending_calls)
        assert started_event.wait(60)

    monkeypatch.setattr(call_queue, "wait", expire_timeout_after_start)
    assert queue.submit_and_wait(run_slow_call) == "applied"


def test_close_fails_pending_and_later_calls():
    queue = CallQueue()
    pending_call = queue.submit_call(list)
    queue.close()
    with pytest.raises(ServiceUnavailableError, match="restarting"):
        pending_call.result()
    with pytest.raises(ServiceUnavailableError, match="restarting"):
        queue.submit_and_wait(list)
