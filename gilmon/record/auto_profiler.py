"""gilmon's own torch.profiler: it keeps to a budget and gives way to the user's."""

import contextlib
import ctypes
import functools
import gc
import os
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, ClassVar

import torch

from gilmon.errors import reason_of
from gilmon.formats.spool_folder import SpoolFolder
from gilmon.messages import notify
from gilmon.record import interrupts, signals
from gilmon.record.core import native, notice, own_work
from gilmon.record.helper_thread import HelperThread
from gilmon.record.patches import patched

# torch does not say how much it has collected. So a window ends when the process has grown, or
# passed the GIL around, by as much as a full budget could explain. The size of its export then
# tells whether that was the profiler, or the program loading a model and worth another window.
BUDGET_BYTES = 32 << 20
_WINDOW_GROWTH_BYTES = 64 << 20
_WINDOW_GIL_EVENTS = 500_000
_MAX_WINDOWS = 50
# How long a window that is due may wait for the end of a step, a safer place than any other.
_GRACE_SECONDS = 0.1
_HAND_OVER_SECONDS = 2.0

_BUDGET_NOTICE = (
    "torch.profiler used up its budget after {seconds:.1f} s; from there on the GIL alone is "
    "recorded. To choose the window, pass `profiler=torch.profiler.profile(schedule=...)` to "
    "`gilmon.trace` and call `step()`."
)
_YIELD_NOTICE = (
    "The program runs a torch profiler of its own, so gilmon leaves torch's events to it. For one "
    "timeline, pass that profiler to `gilmon.trace`, or `gilmon merge` the two files."
)


class AutoProfiler:
    # torch has room for one profiler: a second one stops the first, whose export then crashes.
    running: ClassVar["AutoProfiler | None"] = None

    def __init__(self, folder: SpoolFolder) -> None:
        self._folder, self._pid, self._thread = folder, os.getpid(), threading.get_ident()
        self._profile: Any = None
        self._busy = False
        self._due = False
        self._settled = threading.Event()
        self._began = time.monotonic()
        self._windows = 0
        self._cleanup = ExitStack()
        self.notes = b""

    def start(self) -> None:
        """Before the recording, if torch is there by then: this takes up to seconds."""
        give_way()
        if user_has_profiler():
            self.notes = notice("profiler", _YIELD_NOTICE)
            return
        self._open_window()
        if self._profile is None:
            return
        AutoProfiler.running, self._began = self, time.monotonic()
        modules = torch.autograd.profiler, getattr(torch.autograd, "profiler_legacy", None)
        for name in ("_prepare_profiler", "_enable_profiler", "_enable_profiler_legacy"):
            for module in modules:
                self._cleanup.enter_context(patched(module, name, self._giving_way))
        self._cleanup.enter_context(signals.optimizer_stepped.connected(self.step))

    def recording_started(self) -> None:
        native.add_notes(self.notes)
        if self._profile is not None:
            native.watch_growth(_WINDOW_GROWTH_BYTES, _WINDOW_GIL_EVENTS)
            self._watcher = HelperThread("gilmon-budget", native.GROWTH, self._on_growth)
            self._cleanup.callback(self._stop_watching)

    def step(self) -> None:
        if self._due and threading.get_ident() == self._thread and self._is_safe_point():
            with own_work():
                self._close_window()
                self._next_window()
            self._due = False
            self._settled.set()

    def stop(self) -> None:
        if AutoProfiler.running is self:
            AutoProfiler.running = None
        self._due = False
        if self._pid == os.getpid():
            self._settled.set()
        try:
            if self._pid != os.getpid():
                # A forked worker inherits the running profiler, and would collect for ever.
                _discard_collection()
            elif self._profile is not None and threading.get_ident() != self._thread:
                self._close_from_another_thread()
            else:
                self._close_window()
        finally:
            self._cleanup.close()

    def _stop_watching(self) -> None:
        self._watcher.stop()
        if self._pid == os.getpid():
            native.watch_growth(0, 0)

    def _giving_way(self, function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if AutoProfiler.running is self and not (
                self._busy and threading.get_ident() == self._thread
            ):
                give_way()
                native.add_notes(notice("profiler", _YIELD_NOTICE))
                if (
                    function.__name__ == "_enable_profiler"
                ):  # Our stop has undone the caller's flag.
                    getattr(torch.autograd.profiler, "_run_on_profiler_start", lambda: None)()
            return function(*args, **kwargs)

        return wrapper

    def _is_safe_point(self) -> bool:
        # backward() restores the thread's profiler state when it returns, whatever we did to it.
        return not self._busy and torch._C._current_graph_task_id() == -1

    def _on_growth(self) -> None:
        if self._watcher.stopping or self._profile is None:
            return
        self._settled.clear()
        self._due = True
        while self._due and not self._watcher.stopping and not self._settled.wait(_GRACE_SECONDS):
            with interrupts.requested(self._thread, self.step):
                # Until the thread runs Python code again there is no point in asking twice.
                self._settled.wait(_GRACE_SECONDS * 5)

    def _open_window(self) -> None:
        self._busy = True
        try:
            profile = torch.profiler.profile()
            profile.start()
            self._profile = profile
            self._windows += 1
        except Exception as error:
            notify(f"torch.profiler did not start ({reason_of(error)}); recording the GIL alone.")
        finally:
            self._busy = False

    def _close_window(self) -> None:
        profile, self._profile = self._profile, None
        if profile is None:
            return
        self._busy = True
        try:
            profile.__exit__(None, None, None)
            profile.export_chrome_trace(str(self._folder.next_torch_trace()))
        except Exception as error:
            notify(f"torch.profiler failed ({reason_of(error)}); its events are missing.")
        finally:
            self._busy = False
        del profile
        _return_free_memory()

    def _next_window(self) -> None:
        with contextlib.suppress(OSError):
            used = sum(path.stat().st_size for path in self._folder.torch_traces())
            if used < BUDGET_BYTES and self._windows < _MAX_WINDOWS:
                self._open_window()
                native.watch_growth(_WINDOW_GROWTH_BYTES, _WINDOW_GIL_EVENTS)
                return
        message = _BUDGET_NOTICE.format(seconds=time.monotonic() - self._began)
        native.add_notes(notice("profiler_budget", message))
        notify(message)

    def _close_from_another_thread(self) -> None:
        closed = threading.Event()

        def close() -> None:
            if self._profile is not None and self._is_safe_point():
                self._close_window()
                closed.set()

        with interrupts.requested(self._thread, close):
            if not closed.wait(_HAND_OVER_SECONDS) and self._busy:
                closed.wait()
        if self._profile is not None:
            # Its thread is blocked or gone. Exporting after another profiler has run would crash.
            self._profile = None
            notify("torch.profiler could not be stopped from this thread; its events are missing.")
            if self._thread == threading.main_thread().ident:
                native.call_on_main_thread(_discard_collection)


def give_way() -> None:
    """Ends gilmon's own profiler, if it runs, so that another can start."""
    if AutoProfiler.running is not None:
        with own_work():
            AutoProfiler.running.stop()


def _discard_collection() -> None:
    with contextlib.suppress(Exception):
        if torch.autograd._profiler_enabled():
            torch.autograd._toggle_collection_dynamic(False, {torch.profiler.ProfilerActivity.CPU})


def user_has_profiler() -> bool:
    if torch.autograd._profiler_enabled() or getattr(
        torch.autograd.profiler, "_is_profiler_enabled", False
    ):
        return True
    # While a schedule warms up, torch's flags are off though its profiler is already prepared.
    kind = torch.autograd.profiler.profile
    return any(
        type(other) is kind and getattr(other, "entered", False) and other.kineto_results is None
        for other in gc.get_referrers(kind)
    )


def _return_free_memory() -> None:
    """Or the next window would fill the freed heap, and its growth would not show."""
    with contextlib.suppress(AttributeError, OSError):
        ctypes.CDLL(None).malloc_trim(0)
