"""A Python thread of gilmon's own. It sleeps outside the GIL until the native core rings."""

import _thread
import contextlib
import os
import threading
from collections.abc import Callable
from pathlib import Path

from gilmon.record import thread_names
from gilmon.record.core import native


class HelperThread:
    """Not a threading.Thread, which the program could find, join or wait for at exit."""

    def __init__(self, name: str, channel: int, on_ring: Callable[[], None]) -> None:
        self.stopping = False
        self._channel, self._on_ring, self._pid = channel, on_ring, os.getpid()
        self._finished = threading.Event()
        started = threading.Event()
        _thread.start_new_thread(self._run, (name, started))
        started.wait()

    def _run(self, name: str, started: threading.Event) -> None:
        try:
            self.tid = threading.get_native_id()
            thread_names.announce(self.tid, name, is_new=True)
            with contextlib.suppress(OSError):
                Path(f"/proc/self/task/{self.tid}/comm").write_text(name)
            started.set()
            last = False
            while not last:
                native.wait(self._channel)
                last = self.stopping
                self._on_ring()
        finally:
            started.set()
            self._finished.set()

    def stop(self, timeout: float | None = None) -> None:
        """`on_ring` runs once more, with `stopping` set."""
        self.stopping = True
        if self._pid == os.getpid():
            native.ring(self._channel)
            if threading.get_native_id() != self.tid:
                self._finished.wait(timeout)
