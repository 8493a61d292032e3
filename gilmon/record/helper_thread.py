"""A Python thread of gilmon's own. It sleeps outside the GIL until the native core wakes it."""

import math
import os
import threading
import time
from collections.abc import Callable

from gilmon.record import thread_names
from gilmon.record.extension import native

_POLL_SECONDS = 0.001


class HelperThread:
    """It uses nothing of `threading`'s: the program could find, join or wait for such a thread,
    and gevent turns them into greenlets."""

    def __init__(self, name: str, channel: int, on_wakeup: Callable[[], None]) -> None:
        self._stopping = self._finished = False
        self._channel, self._on_wakeup, self._pid = channel, on_wakeup, os.getpid()
        self.tid = native.start_thread(name, self._run)
        thread_names.announce(self.tid, name, is_new=True)

    def _run(self) -> None:
        try:
            last = False
            while not last:
                native.wait(self._channel)
                last = self._stopping
                self._on_wakeup()
        finally:
            self._finished = True

    def stop(self, timeout: float = math.inf) -> None:
        """`on_wakeup` runs once more."""
        self._stopping = True
        if self._pid == os.getpid():
            native.wake(self._channel)
            deadline, is_caller = time.monotonic() + timeout, threading.get_native_id() == self.tid
            while not (is_caller or self._finished or time.monotonic() > deadline):
                native.sleep(_POLL_SECONDS)
