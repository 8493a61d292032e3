"""Runs a torch.profiler.profile that the user handed over, and adds the GIL to all it exports."""

import os
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch

from gilmon.errors import GilmonError, reason_of
from gilmon.messages import notify
from gilmon.record import writer_process
from gilmon.record.extension import native, own_work
from gilmon.record.faults import contained
from gilmon.record.patches import patched
from gilmon.record.torch import own_profiler
from gilmon.record.torch.cycles import Cycle, check_export

_EVENTS = "torch's events"


class GivenProfiler:
    def __init__(
        self,
        profile: Any,
        new_cycle: Callable[[], Cycle],
        now_ns: Callable[[], int],
        trace_path: Callable[[], Path],
    ) -> None:
        if not isinstance(profile, torch.profiler.profile):
            raise GilmonError('profiler must be "auto", None or a torch.profiler.profile.')
        if profile.profiler is not None:
            raise GilmonError(
                "the profiler has been started already; hand gilmon an unstarted one."
            )
        self._profile: Any = profile
        self._new_cycle = new_cycle
        self._now_ns = now_ns
        self._pid = os.getpid()
        self._trace_path = trace_path
        self._cleanup = ExitStack()
        self._recording = True
        # The latest cycle, when it began and ended, and whether torch has exported it.
        self._cycle: Cycle | None = None
        self._began_ns = self._ended_ns = 0
        self._is_exported = False
        self._export: Callable[..., None] = profile.export_chrome_trace

    def start(self) -> None:
        own_profiler.give_way()
        if own_profiler.program_has_profiler():
            raise GilmonError("another torch profiler is running, and torch crashes if they nest.")
        profile = self._profile
        with ExitStack() as stack:
            stack.enter_context(
                patched(profile, "export_chrome_trace", lambda _: self._export_with_gil, _EVENTS)
            )
            stack.enter_context(patched(profile, "on_trace_ready", self._keeping_cycle, _EVENTS))
            stack.enter_context(
                patched(profile, "_transit_action", self._as_own_work, "the profiler's pauses")
            )
            profile.__enter__()
            self._cleanup = stack.pop_all()

    def last_notes(self) -> bytes:
        return b""

    def step(self) -> None:
        self._profile.step()

    def stop(self) -> None:
        self._recording = False
        with self._cleanup:
            if self._pid == os.getpid():
                self._profile.__exit__(None, None, None)
        self._profile.export_chrome_trace = self._export_later
        if self._pid == os.getpid() and self._profile.profiler is None:
            notify(
                f"the profiler's schedule never got to an active step in {self._profile.step_num} "
                "calls of `step()`, so torch recorded nothing."
            )

    def _export_later(self, path: str, *_: object, **__: object) -> None:
        """Copies gilmon's trace to `path`, since torch exports a cycle only once, and already
        has."""
        writer_process.write("convert", source=self._trace_path(), path=os.path.abspath(path))

    def _as_own_work(self, transit: Callable[[Any, Any], None]) -> Callable[[Any, Any], None]:
        recording = (
            torch.profiler.ProfilerAction.RECORD,
            torch.profiler.ProfilerAction.RECORD_AND_SAVE,
        )

        def wrapper(previous: Any, current: Any) -> None:
            if not self._profile.action_map.get((previous, current)):
                return
            self._ended_ns = self._now_ns()
            if previous in recording and self._cycle is not None:
                self._cycle.end()
            with own_work():
                transit(previous, current)
            if current in recording:
                self._began_ns = self._now_ns()
                self._is_exported = False
                self._cycle = self._new_cycle()

        return wrapper

    def _keeping_cycle(self, handler: Callable[[Any], None] | None) -> Callable[[Any], None]:
        def on_trace_ready(profile: Any) -> None:
            if handler is not None:
                handler(profile)
            with contained(_EVENTS):
                self._torch_export()

        return on_trace_ready

    def _torch_export(self, *args: Any, **kwargs: Any) -> Path:
        self._cycle = self._cycle or self._new_cycle()
        path = self._cycle.path
        if not self._is_exported:
            self._export(str(path), *args, **kwargs)
            check_export(path)
            self._is_exported = True
        return path

    def _export_with_gil(self, path: str, *args: Any, **kwargs: Any) -> None:
        exported = self._torch_export(*args, **kwargs)
        try:
            if self._recording:
                native.flush()
            writer_process.write(
                "export_cycle",
                folder=exported.parent,
                torch_trace=exported,
                began_ns=self._began_ns,
                ended_ns=self._ended_ns,
                path=os.path.abspath(path),
            )
        except GilmonError as error:
            notify(
                f"{path} was not written ({reason_of(error)}); gilmon's own trace "
                "will have its events."
            )
