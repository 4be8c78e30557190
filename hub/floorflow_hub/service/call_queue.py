"""Runs other threads' calls on the main loop, which alone writes to the databases."""

import os
import sqlite3
import weakref
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any

from floorflow_common.errors import InputError
from floorflow_hub.core.errors import ServiceUnavailableError, make_write_error

CALL_TIMEOUT_SECONDS = 50.0
RESTART_MESSAGE = "the hub is restarting"


class CallQueue:
    """A FIFO of calls from any thread. `wakeup_fd` is readable while calls are pending."""

    def __init__(self) -> None:
        self._pending_calls: SimpleQueue[tuple[Callable[[], Any], Future[Any]]] = SimpleQueue()
        self._is_closed = False
        self.wakeup_fd = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        weakref.finalize(self, os.close, self.wakeup_fd)

    def submit_call[T](self, function: Callable[[], T]) -> Future[T]:
        """Queue a call of `function`, and return the future of its result."""
        future: Future[T] = Future()
        self._pending_calls.put((function, future))
        os.eventfd_write(self.wakeup_fd, 1)
        if self._is_closed:
            self.close()
        return future

    def submit_and_wait[T](self, function: Callable[[], T]) -> T:
        """Run `function` on the main loop, and return its result.

        If it has not started within CALL_TIMEOUT_SECONDS, it never runs, and this raises
        ServiceUnavailableError. A call that has started is awaited however long it takes.
        """
        future = self.submit_call(function)
        wait([future], CALL_TIMEOUT_SECONDS)
        if future.cancel():  # Fails if the call is running or has finished.
            raise ServiceUnavailableError("the hub is too busy to answer; see its log")
        return future.result()

    def run_pending_calls(self) -> None:
        """Run the calls that are queued now. Later ones wait, so callers cannot starve the loop."""
        with suppress(BlockingIOError):
            os.eventfd_read(self.wakeup_fd)
        for _ in range(self._pending_calls.qsize()):
            function, future = self._pending_calls.get()
            if not future.set_running_or_notify_cancel():
                continue
            try:
                future.set_result(function())
            except InputError as error:
                future.set_exception(error)
            except sqlite3.OperationalError as error:
                future.set_exception(make_write_error(error))
            except BaseException:
                future.set_exception(ServiceUnavailableError(RESTART_MESSAGE))
                raise

    def close(self) -> None:
        """Fail all pending and future calls, since the main loop has stopped."""
        self._is_closed = True
        with suppress(Empty):
            while True:
                _, future = self._pending_calls.get_nowait()
                if future.set_running_or_notify_cancel():
                    future.set_exception(ServiceUnavailableError(RESTART_MESSAGE))
