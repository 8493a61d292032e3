"""A Python thread of gilmon's own. It sleeps outside the GIL until the native core wakes it."""

import math
import os
import threading
import time
from collections.abc import Callable

from gilmon.record import thread_names
from gilmon.record.extension import native

_POLL_SECONDS = 0.001
_LONG_SECONDS = 1e6


class HelperThread:
    """A thread that uses nothing of `threading`'s, because the program could find, join or wait for
    such a thread, and gevent turns them into greenlets."""

    def __init__(
        self,
        on_wakeup: Callable[[], float | None],
        on_end: Callable[[], None] = lambda: None,
        runs_users_code: bool = False,
    ) -> None:
        """`on_wakeup` may return the seconds after which it wants to run again."""
        self.channel = native.Channel(runs_users_code)
        self.tid = 0
        self.is_stopping = False
        self._has_ended = False
        self._on_wakeup = on_wakeup
        self._on_end = on_end
        self._pid = os.getpid()

    def start(self, name: str) -> None:
        self.tid = native.start_thread(name, self._run)
        thread_names.announce(self.tid, name, is_new=True)

    def _run(self) -> None:
        try:
            is_last = False
            seconds = None
            while not is_last:
                self.channel.wait(seconds or _LONG_SECONDS)
                is_last = self.is_stopping
                seconds = self._on_wakeup()
        finally:
            try:
                self._on_end()
            finally:
                self._has_ended = True

    def stop(self, timeout: float = math.inf) -> None:
        """Has the thread run `on_wakeup` once more and then `on_end`, and waits for that. It is
        safe to call this again."""
        self.is_stopping = True
        if self.tid and self._pid == os.getpid():
            self.channel.wake()
            deadline = time.monotonic() + timeout
            is_caller = threading.get_native_id() == self.tid
            while not (is_caller or self._has_ended or time.monotonic() > deadline):
                native.sleep(_POLL_SECONDS)
