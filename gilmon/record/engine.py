"""The one recording of a process, which traces, a monitor and a listener all share."""

import atexit
import contextlib
import gc
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack

from gilmon.errors import GilmonError, reason_of
from gilmon.formats import layout
from gilmon.messages import notify
from gilmon.record import fork_notes, fork_warning, signals, thread_names
from gilmon.record.core import native
from gilmon.record.patches import when_imported


class _Engine:
    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._users: list[Callable[[], None]] = []
        self._running = ExitStack()
        self._handlers_registered = False
        self._hang_limits: list[float] = []
        self.is_distributed = False

    @contextlib.contextmanager
    def use(self, stop: Callable[[], None]) -> Iterator[None]:
        """Keeps the recording going. `stop` ends this use, should the program exit first."""
        with self._lock:
            if not self._users:
                self._start()
            self._users.append(stop)
        pid = os.getpid()
        try:
            yield
        finally:
            if pid == os.getpid():
                with self._lock:
                    self._users.remove(stop)
                    if not self._users:
                        self._running.close()

    @contextlib.contextmanager
    def watchdog(self, hang_after: float) -> Iterator[None]:
        pid = os.getpid()
        self._hang_limits.append(hang_after)
        native.set_hang_after(int(min(self._hang_limits) * 1e9))
        try:
            yield
        finally:
            if pid == os.getpid():
                self._hang_limits.remove(hang_after)
                native.set_hang_after(int(min(self._hang_limits, default=0) * 1e9))

    def mark_step(self, kind: layout.Mark, value: int = 0) -> None:
        # Reading /proc costs microseconds, and only the comparison of ranks uses it.
        if self.is_distributed:
            native.mark_run_queue()
        native.mark(kind, value)

    def _start(self) -> None:
        with ExitStack() as stack:
            try:
                native.start()
            except RuntimeError as error:
                raise GilmonError(f"cannot record the GIL: {reason_of(error)}.") from error
            stack.callback(native.stop)
            stack.enter_context(thread_names.recorded())
            stack.enter_context(fork_warning.silenced())
            stack.enter_context(fork_notes.recorded())  # Second, so that it times the former too.
            stack.enter_context(_collections_marked())
            stack.enter_context(when_imported("torch", lambda: self._watch_torch(stack)))
            self._running = stack.pop_all()
        if not self._handlers_registered:
            self._handlers_registered = True
            atexit.register(self.stop_all)
            os.register_at_fork(after_in_child=self._reset_after_fork)

    def _watch_torch(self, starting: ExitStack) -> None:
        try:
            from gilmon.record import torch_marks

            (self._running if self._users else starting).enter_context(torch_marks.installed())
        except Exception as error:  # This may run inside the program's own `import torch`.
            notify(f"cannot mark this torch's steps and collectives ({reason_of(error)}).")

    def stop_all(self) -> None:
        for stop in self._users[::-1]:
            stop()

    def _reset_after_fork(self) -> None:
        self._lock = threading.RLock()
        if self._users:
            self._users, self._hang_limits = [], []
            self._running.close()
            signals.forked.emit()


@contextlib.contextmanager
def _collections_marked() -> Iterator[None]:
    gc.callbacks.append(native.on_collection)
    try:
        yield
    finally:
        with contextlib.suppress(ValueError):
            gc.callbacks.remove(native.on_collection)


engine = _Engine()
