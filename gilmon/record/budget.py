"""Says when torch.profiler's window is due to end.

torch does not tell how much it has collected. So a window ends when the process has grown, or
passed the GIL around, by as much as a full budget could explain. The size of its export then shows
whether that was the profiler, or the program loading its data and worth another window.
"""

import os
import threading
import time
from collections.abc import Callable

from gilmon.record import interrupts
from gilmon.record.core import native
from gilmon.record.helper_thread import HelperThread

BUDGET_BYTES = 32 << 20
MAX_WINDOWS = 50
# (growth in bytes, GIL events). Past the first, the window ends with the step, which is the safest
# place. If the second is used up too, its thread is interrupted.
_UNTIL_DUE = (48 << 20, 400_000)
_UNTIL_OVERDUE = (24 << 20, 200_000)
_RETRY_SECONDS = 0.002


class Budget:
    def __init__(self, thread: int, interrupt: Callable[[int], None]) -> None:
        """`interrupt` is run on `thread`, with the number of earlier tries, while `is_due`."""
        self.is_due = False
        self._thread, self._interrupt, self._pid = thread, interrupt, os.getpid()
        self._answered = threading.Event()
        self._watcher = HelperThread("gilmon-budget", native.GROWTH, self._on_growth)

    def begin_window(self) -> None:
        self.is_due = False
        native.watch_growth(*_UNTIL_DUE)

    def end_window(self) -> None:
        self.is_due = False
        native.watch_growth(0, 0)
        self._answered.set()

    def close(self) -> None:
        if self._pid == os.getpid():
            self._watcher.stopping = True
            self.end_window()
            self._watcher.stop()

    def _on_growth(self) -> None:
        if self._watcher.stopping:
            return
        if not self.is_due:
            self.is_due = True
            native.watch_growth(*_UNTIL_OVERDUE)
            return
        tries = 0

        def interrupt() -> None:
            try:
                self._interrupt(tries)
            finally:
                self._answered.set()

        while True:
            self._answered.clear()
            if not self.is_due or self._watcher.stopping:
                return
            with interrupts.requested(self._thread, interrupt):
                self._answered.wait()
            tries += 1
            time.sleep(_RETRY_SECONDS)
