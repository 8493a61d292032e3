"""gilmon's own torch.profiler: it keeps to a budget and gives way to the user's."""

import contextlib
import ctypes
import functools
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any, ClassVar

import torch

from gilmon.errors import reason_of
from gilmon.formats.spool_folder import SpoolFolder
from gilmon.messages import notify
from gilmon.record import budget, interrupts, signals, torch_state
from gilmon.record.core import native, notice, own_work
from gilmon.record.patches import patched

# So many interrupts look for a place at which another window could follow.
_PATIENT_TRIES = 10
_HAND_OVER_SECONDS = 2.0
_RETRY_SECONDS = 0.02

_BUDGET_NOTICE = (
    "torch.profiler used up its budget after {seconds:.1f} s; from there on the GIL alone is "
    "recorded. To choose the window, pass `profiler=torch.profiler.profile(schedule=...)` to "
    "`gilmon.trace` and call `step()`."
)
_YIELD_NOTICE = notice(
    "profiler",
    "The program runs a torch profiler of its own, so gilmon leaves torch's events to it. For one "
    "timeline, pass that profiler to `gilmon.trace`, or `gilmon merge` the two files.",
)


class AutoProfiler:
    # torch has room for one profiler: a second one stops the first, whose export then crashes.
    running: ClassVar["AutoProfiler | None"] = None

    def __init__(self, folder: SpoolFolder) -> None:
        self._folder, self._pid, self._thread = folder, os.getpid(), threading.get_ident()
        self._profile: Any = None
        self._budget: budget.Budget | None = None
        self._busy = False
        self._is_abandoned = False
        self._has_session = True
        self._began = time.monotonic()
        self._windows = 0
        self._cleanup = ExitStack()
        self._notes = b""

    def start(self) -> None:
        """Before the recording, if torch is there by then: this can take seconds."""
        give_way()
        if AutoProfiler.running is not None or torch_state.user_has_profiler():
            self._notes = _YIELD_NOTICE
            return
        self._open_window()
        AutoProfiler.running, self._began = self, time.monotonic()
        modules = torch.autograd.profiler, getattr(torch.autograd, "profiler_legacy", None)
        for name in ("_prepare_profiler", "_enable_profiler", "_enable_profiler_legacy"):
            for module in modules:
                self._cleanup.enter_context(patched(module, name, self._giving_way))
        self._cleanup.enter_context(signals.optimizer_stepped.connected(self.step))
        self._budget = budget.Budget(self._thread, self._end_window_if_due)

    def recording_started(self) -> None:
        native.add_notes(self._notes)
        if self._profile is not None and self._budget is not None:
            self._budget.begin_window()

    def step(self) -> None:
        self._end_window_if_due(0)

    def stop(self) -> None:
        watch, self._budget = self._budget, None
        if self._pid != os.getpid():
            # A forked worker inherits the running profiler and would collect for ever. Stopping it
            # would process all the parent's events, so that waits until another needs the room.
            if self._profile is not None:
                self._abandon()
                torch.autograd._enable_record_function(False)
            return
        if watch is not None:
            watch.close()
        if self._profile is not None and threading.get_ident() != self._thread:
            self._close_from_another_thread()
        elif not torch_state.in_backward():
            self._close_window()
        if self._profile is not None:
            self._abandon()
            notify("torch.profiler cannot be stopped from here, so its events are missing.")
            threading.Thread(
                target=self._keep_trying_to_drop, name="gilmon-stop", daemon=True
            ).start()
        elif not self._is_abandoned:
            self._step_aside()

    def make_room(self) -> None:
        if not self._is_abandoned:
            self.stop()
        if self._is_abandoned and threading.get_ident() == self._thread:
            self._drop(wanted_now=True)
        elif self._is_abandoned and self._has_session:
            self._has_session = False
            torch_state.end_session()

    def _step_aside(self) -> None:
        if AutoProfiler.running is self:
            AutoProfiler.running = None
        self._cleanup.close()

    def _abandon(self) -> None:
        """It runs on, but is never exported: that would crash once another profiler has run."""
        self._profile.profiler.entered = False
        self._profile, self._is_abandoned = None, True

    def _drop(self, wanted_now: bool = False) -> None:
        """On the profiler's own thread."""
        if not self._is_abandoned or torch_state.in_backward():
            return
        # Stopping ours would also stop one that another thread has started since.
        must_wait = not wanted_now and torch_state.any_profiler_is_prepared()
        torch.autograd._enable_record_function(not must_wait)
        if not must_wait:
            self._is_abandoned = False
            self._step_aside()
            torch_state.drop_running_profiler(self._has_session)

    def _keep_trying_to_drop(self) -> None:
        tried = threading.Semaphore(0)

        def attempt() -> None:
            self._drop()
            tried.release()

        while self._is_abandoned and self._thread in sys._current_frames():
            with interrupts.requested(self._thread, attempt):
                tried.acquire(timeout=_HAND_OVER_SECONDS)
            time.sleep(_RETRY_SECONDS)

    def _giving_way(self, function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            is_our_call = self._busy and threading.get_ident() == self._thread
            if AutoProfiler.running is self and not is_our_call:
                give_way()
                native.add_notes(_YIELD_NOTICE)
                if function.__name__ == "_enable_profiler":  # Our stop undid the caller's flag.
                    torch_state.set_enabled_flag(True)
            return function(*args, **kwargs)

        return wrapper

    def _end_window_if_due(self, earlier_tries: int) -> None:
        watch = self._budget
        if watch is None or not watch.is_due or threading.get_ident() != self._thread:
            return
        if self._busy or torch_state.in_backward():
            return
        may_reopen = not torch_state.inside_an_op()
        if not may_reopen and earlier_tries < _PATIENT_TRIES:
            return
        with own_work():
            watch.end_window()
            self._close_window()
            if may_reopen and self._has_budget_left():
                self._open_window()
                watch.begin_window()
            else:
                message = _BUDGET_NOTICE.format(seconds=time.monotonic() - self._began)
                native.add_notes(notice("profiler_budget", message))
                notify(message)

    def _has_budget_left(self) -> bool:
        try:
            used = sum(path.stat().st_size for path in self._folder.torch_traces())
        except OSError:
            return False
        return used < budget.BUDGET_BYTES and self._windows < budget.MAX_WINDOWS

    @contextlib.contextmanager
    def _calling_torch(self) -> Iterator[None]:
        self._busy = True
        try:
            yield
        except Exception as error:
            notify(f"torch.profiler failed ({reason_of(error)}); its events are missing.")
        finally:
            self._busy = False

    def _open_window(self) -> None:
        with self._calling_torch():
            profile = torch.profiler.profile()
            profile.start()
            self._profile = profile
            self._windows += 1

    def _close_window(self) -> None:
        profile, self._profile = self._profile, None
        if profile is None:
            return
        with self._calling_torch():
            torch_state.end_open_regions()
            profile.__exit__(None, None, None)
            profile.export_chrome_trace(str(self._folder.next_torch_trace()))
            # The profile is in a reference cycle, and its events would stay until a collection.
            profile.profiler = None
        # Or the next window would fill the freed heap, and its growth would not show.
        with contextlib.suppress(AttributeError, OSError):
            ctypes.CDLL(None).malloc_trim(0)

    def _close_from_another_thread(self) -> None:
        closed = threading.Event()

        def close() -> None:
            if self._profile is not None and not torch_state.in_backward():
                self._close_window()
                closed.set()

        with interrupts.requested(self._thread, close):
            if not closed.wait(_HAND_OVER_SECONDS) and self._busy:
                closed.wait()


def give_way() -> None:
    """Ends gilmon's own profiler, if it runs, so that another can start."""
    if AutoProfiler.running is not None:
        with own_work():
            AutoProfiler.running.make_room()
