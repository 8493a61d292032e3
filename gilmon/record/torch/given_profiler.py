"""Runs a torch.profiler.profile that the user handed over, and adds the GIL to all it exports."""

import os
import time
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
from gilmon.spool.folder import SpoolFolder

_EVENTS = "torch's events"


class GivenProfiler:
    def __init__(self, profile: Any, folder: SpoolFolder, trace_path: Callable[[], Path]) -> None:
        if not isinstance(profile, torch.profiler.profile):
            raise GilmonError('profiler must be "auto", None or a torch.profiler.profile.')
        if profile.profiler is not None:
            raise GilmonError(
                "the profiler has been started already; hand gilmon an unstarted one."
            )
        self._profile: Any = profile
        self._folder, self._pid = folder, os.getpid()
        self._trace_path = trace_path
        self._cleanup = ExitStack()
        self._recording = True
        # The latest cycle: when it began and ended, and where torch's export of it lies.
        self._began_ns = self._ended_ns = 0
        self._exported: Path | None = None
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
        """torch can export a cycle only once, and we have. So this copies gilmon's trace."""
        writer_process.write("convert", source=self._trace_path(), path=os.path.abspath(path))

    def _as_own_work(self, transit: Callable[[Any, Any], None]) -> Callable[[Any, Any], None]:
        recording = (
            torch.profiler.ProfilerAction.RECORD,
            torch.profiler.ProfilerAction.RECORD_AND_SAVE,
        )

        def wrapper(previous: Any, current: Any) -> None:
            if not self._profile.action_map.get((previous, current)):
                return
            self._ended_ns = time.time_ns()
            with own_work():
                transit(previous, current)
            if current in recording:
                self._began_ns, self._exported = time.time_ns(), None

        return wrapper

    def _keeping_cycle(self, handler: Callable[[Any], None] | None) -> Callable[[Any], None]:
        def on_trace_ready(profile: Any) -> None:
            if handler is not None:
                handler(profile)
            with contained(_EVENTS):
                self._torch_export()

        return on_trace_ready

    def _torch_export(self, *args: Any, **kwargs: Any) -> Path:
        if self._exported is None:
            path = self._folder.next_torch_trace()
            self._export(str(path), *args, **kwargs)
            own_profiler.check_export(self._folder, path)
            self._exported = path
        return self._exported

    def _export_with_gil(self, path: str, *args: Any, **kwargs: Any) -> None:
        exported = self._torch_export(*args, **kwargs)
        try:
            if self._recording:
                native.flush()
            writer_process.write(
                "export_cycle",
                folder=self._folder.path,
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
