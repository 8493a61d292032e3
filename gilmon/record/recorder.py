"""The one recording of a process, which traces, a monitor, a listener and `arm` all share."""

import atexit
import contextlib
import gc
import os
from _thread import RLock  # gevent's locks do not keep real threads apart.
from collections.abc import Callable, Iterator
from contextlib import ExitStack

from gilmon.errors import GilmonError, ignoring, pass_on_interruption, reason_of
from gilmon.record import broadcasts, event_loops, faults, gil_return, termination, thread_names
from gilmon.record.extension import native
from gilmon.record.forks import forks
from gilmon.record.patches import when_imported


class _Recorder:
    def __init__(self) -> None:
        self.lock = RLock()
        self._users: list[Callable[[], None]] = []
        self._running = ExitStack()
        self._stops_at_exit = False
        self._hang_limits: list[float] = []
        self.has_stepped = False
        self.is_distributed = False
        self.is_terminating = False

    @contextlib.contextmanager
    def use(self, stop: Callable[[], None]) -> Iterator[None]:
        """Keeps the recording going. `stop` ends this use, should the program exit first."""
        with self.lock:
            if not self._users:
                self._start()
            self._users.append(stop)
        pid = os.getpid()
        try:
            yield
        finally:
            if pid == os.getpid():
                with self.lock:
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

    def mark_step(self, optimizer: object = None, forward_ops: int = 0) -> None:
        """Marks the end of an optimizer's step, or else of one that the program has marked."""
        try:
            self.has_stepped = True
            # Reading /proc costs microseconds, and only the comparison of ranks uses it.
            if self.is_distributed:
                native.mark_run_queue()
            optimizers_number = native.mark_step(optimizer, forward_ops)
            for callback in broadcasts.stepped.callbacks:
                callback(optimizers_number)
        except Exception as error:
            faults.contain(error, "steps")

    def _start(self) -> None:
        with ExitStack() as stack:
            stack.callback(native.stop)
            try:
                native.start()
            except RuntimeError as error:
                pass_on_interruption(error)
                raise GilmonError(f"cannot record the GIL: {reason_of(error)}.") from error
            faults.degradations.clear()
            stack.enter_context(thread_names.recorded())
            stack.enter_context(forks.watched(self._leave_in_child))
            stack.enter_context(_collections_marked())
            stack.enter_context(gil_return.watched())
            stack.enter_context(event_loops.watched())
            stack.enter_context(termination.watched(self._stop_for_sigterm))
            torch_marks = stack.enter_context(ExitStack())
            stack.enter_context(when_imported("torch", lambda: self._watch_torch(torch_marks)))
            self._running = stack.pop_all()
        if not self._stops_at_exit:
            self._stops_at_exit = True
            atexit.register(self._stop_all)

    def _watch_torch(self, until: ExitStack) -> None:
        with faults.contained("torch's steps, batches and collectives"):
            from gilmon.record.torch import marks

            until.enter_context(marks.installed(self))

    def _stop_all(self) -> None:
        with ExitStack() as stack:
            for stop in self._users:
                stack.callback(stop)

    def _stop_for_sigterm(self) -> None:
        self.is_terminating = True
        self._stop_all()

    def _leave_in_child(self) -> None:
        self.lock = RLock()
        self._users, self._hang_limits = [], []
        try:
            self._running.close()
        finally:
            broadcasts.forked.emit()


@contextlib.contextmanager
def _collections_marked() -> Iterator[None]:
    gc.callbacks.append(native.on_collection)
    try:
        yield
    finally:
        with ignoring(ValueError):
            gc.callbacks.remove(native.on_collection)


recorder = _Recorder()
