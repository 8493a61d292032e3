"""Implements `gilmon.listen`."""

import math
import struct
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import ExitStack

from gilmon.errors import GilmonError
from gilmon.messages import notify
from gilmon.record import broadcasts
from gilmon.record.extension import native
from gilmon.record.helper_thread import HelperThread
from gilmon.record.recorder import recorder

Callback = Callable[[str, int, int], object]
_EVENT_NAMES = ("wait", "acquire", "release")
_RECORD = struct.Struct("qII")
# A slow callback must not keep the program from exiting.
_EXIT_SECONDS = 1.0


class _Listener:
    current: "_Listener | None" = None

    def __init__(self, callback: Callback) -> None:
        self._callback = callback
        self._until_ns: float = float("inf")
        self._warned: set[str] = set()
        self._feeding = True
        self._thread = HelperThread(self._deliver, runs_users_code=True)
        with ExitStack() as stack:
            stack.enter_context(recorder.use(self._stop_at_exit))
            stack.enter_context(broadcasts.forked.connected(self._abandon))
            self._thread.start("gilmon-listen")
            native.start_feed(self._thread.tid, self._thread.channel)
            self._cleanup = stack.pop_all()

    def stop(self, timeout: float = math.inf) -> None:
        self._until_ns = min(self._until_ns, time.time_ns())
        if threading.get_native_id() == self._thread.tid:  # The callback removes itself.
            self._until_ns = 0
        try:
            self._thread.stop(timeout)
        finally:
            with recorder.lock:
                self._until_ns = 0
                if _Listener.current is self:
                    _Listener.current = None
                if self._feeding:
                    self._feeding = False
                    with self._cleanup:
                        native.take_feed(self._thread.tid, True)

    def _stop_at_exit(self) -> None:
        self.stop(_EXIT_SECONDS)

    def _abandon(self) -> None:
        _Listener.current = None
        self._cleanup.close()

    def _deliver(self) -> None:
        if not self._feeding:
            return
        records, dropped = native.take_feed(self._thread.tid, False)
        if dropped:
            self._warn_once("dropped", "the listener cannot keep up, and is missing events.")
        for time_ns, tid, kind in _RECORD.iter_unpack(records):
            if time_ns > self._until_ns:
                return
            try:
                self._callback(_EVENT_NAMES[kind], tid, time_ns)
            except BaseException as error:
                where = traceback.extract_tb(error.__traceback__)[-1]
                message = f"the listener raised {error!r} at {where.filename}:{where.lineno}"
                self._warn_once("raised", f"{message}; it stays, and later errors are not shown.")

    def _warn_once(self, topic: str, message: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            notify(message)


def listen(callback: Callback | None) -> None:
    """Has `callback(event, tid, time_ns)` called for each "wait", "acquire" and "release".

    The events come in order, shortly afterwards, on a thread of gilmon's whose own events are
    left out. `tid` is `threading.get_native_id()` and `time_ns` is on `time.time_ns()`'s clock.
    A new callback replaces the old one; `None` delivers what is left and removes it.
    """
    if callback is not None and not callable(callback):
        raise GilmonError(f"the listener must be callable or None, not {callback!r}.")
    while True:
        # The lock is not held here, because `stop` waits for the callback, which may call this
        # function too.
        if (current := _Listener.current) is not None:
            current.stop()
        with recorder.lock:
            if _Listener.current is None:
                _Listener.current = None if callback is None else _Listener(callback)
                return
