"""`gilmon.trace`."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
import time
import traceback
from contextlib import ExitStack
from pathlib import Path
from types import TracebackType
from typing import TYPE_CHECKING, Any, ClassVar

from gilmon.errors import GilmonError
from gilmon.formats import layout
from gilmon.formats.paths import prepare_output, tagged
from gilmon.formats.spool_folder import SpoolFolder
from gilmon.record import calls as exact_calls
from gilmon.record import children as child_processes
from gilmon.record import ranks, signals
from gilmon.record.arguments import positive
from gilmon.record.core import native, own_work, places
from gilmon.record.engine import engine
from gilmon.record.finishing import finish
from gilmon.record.patches import when_imported
from gilmon.record.spooling import Spooling
from gilmon.report import Report, load

if TYPE_CHECKING:
    from gilmon.record.auto_profiler import AutoProfiler
    from gilmon.record.user_profiler import UserProfiler


class trace:  # noqa: N801
    """Records the GIL, and torch.profiler's events with it, into one trace.

    Use it as a context manager, or call `start()` and `stop()`.

    Args:
        path: Ends in `.json`, `.json.gz` or `.pftrace`. In a job of several ranks `trace.json`
            becomes `trace.rank3.json`.
        profiler: `"auto"` runs torch.profiler too, within a budget, unless the program has a
            profiler of its own. `None` records the GIL alone. An unstarted
            `torch.profiler.profile` is run by gilmon, with `step()` driving its schedule.
        children: Also record child Python processes, such as DataLoader workers.
        calls: Record exact Python and C calls. Slower.
        hang_after: Print a diagnosis after this many seconds of one hold that keeps a thread
            waiting or, once steps have begun, without a step.
    """

    _active: ClassVar[list[trace]] = []
    # `gilmon run` leaves room for the program's own trace.
    _is_exclusive: ClassVar[bool] = True

    def __init__(
        self,
        path: str | os.PathLike[str] = "trace.json",
        *,
        profiler: Any = "auto",
        children: bool = True,
        calls: bool = False,
        hang_after: float | None = None,
    ) -> None:
        is_profile = (
            profiler is not None and not isinstance(profiler, str) and "torch" in sys.modules
        )
        if not is_profile and profiler not in ("auto", None):
            raise GilmonError('profiler must be "auto", None or a torch.profiler.profile.')
        self._given_path, self._wanted_profiler = Path(path), profiler
        self._children, self._calls = children, calls
        self._hang_after = None if hang_after is None else positive("hang_after", hang_after)
        self._path = self._given_path
        self._profiler: AutoProfiler | UserProfiler | None = None
        self._rank: ranks.RankInfo | None = None
        self._running: ExitStack | None = None
        self._ending: dict[str, Any] = {}
        self._summary: bytes | None = None
        self._has_ended = False

    @property
    def path(self) -> Path:
        """Where the trace goes. Once it has stopped, this includes the rank."""
        return self._path

    def __enter__(self) -> trace:
        return self.start()

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        where: TracebackType | None,
    ) -> None:
        if kind is not None and not issubclass(kind, SystemExit):
            self._note_error(kind, where)
        self.stop()

    def start(self) -> trace:
        if self._running is not None or (
            self._is_exclusive and any(t._is_exclusive for t in self._active)
        ):
            raise GilmonError("a trace is already running in this process.")
        native.capabilities()  # Fails before anything is made, where there is no native core.
        self._target = prepare_output(self._given_path)
        child_processes.family.take_over()
        self._pid, self._thread = os.getpid(), threading.get_ident()
        self._rank, self._ending, self._summary = None, {}, None
        self._learn_rank(ranks.from_process_group() or ranks.from_launcher())
        self._folder = SpoolFolder.create(self._path)
        try:
            with ExitStack() as stack:
                self._begin(stack)
                self._running = stack.pop_all()
        except BaseException:
            self._folder.remove()
            raise
        return self

    def _begin(self, stack: ExitStack) -> None:
        """Set up in this order, so that the stack undoes it in the right one."""
        self._active.append(self)
        stack.callback(self._active.remove, self)
        stack.enter_context(engine.use(self.stop))
        stack.enter_context(signals.forked.connected(self._abandon))
        stack.enter_context(signals.joined_process_group.connected(self._on_process_group))
        self._spooling: Spooling | None = None
        stack.callback(self._stop_profiler)
        if self._wanted_profiler is not None:
            stack.enter_context(when_imported("torch", self._start_profiler))

        recording = os.urandom(8).hex()
        self._spooling = Spooling(self._folder.main, recording, rank=self._job(), calls=self._calls)
        stack.callback(self._close_spool, self._spooling)
        with own_work():
            if self._children:
                child_processes.note_earlier_children()
                invitation = child_processes.Invitation(self._folder, recording, self._target)
                stack.enter_context(child_processes.family.inviting(invitation))
            if self._hang_after is not None:
                stack.enter_context(engine.watchdog(self._hang_after))
            if self._profiler is not None:
                self._profiler.recording_started()
            if self._calls:
                stack.enter_context(exact_calls.recorded())

    def step(self) -> None:
        """Ends a step. The first is step 0."""
        if self._running is None:
            return
        engine.mark_step(layout.Mark.STEP)
        if self._profiler is not None:
            self._profiler.step()
        if self._calls:
            exact_calls.regain_hook()

    def stop(self) -> None:
        """Ends the recording and writes the trace. Does nothing if it is not running."""
        running, self._running = self._running, None
        if running is None:
            return
        self._whole, self._ended_ns = True, time.time_ns()
        try:
            running.close()
        finally:
            self._has_ended = True
            with own_work():
                child_processes.wait_for_children(self._folder, self._ended_ns)
                self._summary = finish(self._folder, self._path, self._whole)

    def report(self, *, victim: str | None = None, workers: bool = False) -> Report:
        """The report of the finished trace. See `gilmon.load` for the arguments."""
        self._require_ended()
        return load(self._path, victim=victim, workers=workers)

    def job_report(self, *, timeout: float = 60.0) -> Report | None:
        """The report of all ranks, on rank 0; None on the others. Every rank calls it.

        It needs no shared disk. Ranks that have not called it within `timeout` seconds are
        reported as missing.
        """
        from gilmon.loading import build_job, decode_summaries
        from gilmon.record.gathering import gather

        self._require_ended()
        info = ranks.from_process_group() or self._rank
        if self._job() is None and (info is None or info.world_size == 1):
            return self.report()
        if info is None or info.store is None:
            raise GilmonError("job_report() needs torch.distributed's process group.")
        received = gather(info, self._summary or b"", positive("timeout", timeout))
        summaries = [summary for data in received.values() for summary in decode_summaries(data)]
        return Report(build_job(summaries, [])) if summaries else None

    def _note_error(self, kind: type[BaseException], where: TracebackType | None) -> None:
        frames = places(traceback.walk_tb(where))
        tid = threading.get_native_id()
        self._ending = {"error": kind.__name__, "tid": tid, "traceback": frames[::-1][:100]}

    def _require_ended(self) -> None:
        if self._running is not None or not self._has_ended:
            raise GilmonError("there is no report until the trace has stopped.")

    def _job(self) -> ranks.RankInfo | None:
        return self._rank if self._rank is not None and self._rank.world_size != 1 else None

    def _learn_rank(self, info: ranks.RankInfo | None) -> None:
        self._rank = info or self._rank
        if job := self._job():
            self._path = tagged(self._target, f"rank{job.rank}")
        elif self._target in child_processes.family.ancestors_targets:
            self._path = tagged(self._target, f"pid{self._pid}")
        else:
            self._path = self._target

    def _on_process_group(self, info: ranks.RankInfo) -> None:
        self._learn_rank(info)
        with contextlib.suppress(OSError):
            self._folder.update(target=self._path.name)

    def _start_profiler(self) -> None:
        from gilmon.record.auto_profiler import AutoProfiler
        from gilmon.record.user_profiler import UserProfiler

        if threading.get_ident() != self._thread:
            return  # Another thread imported torch, and only that one could stop a profiler.
        with own_work():
            wanted = self._wanted_profiler
            profiler = (
                AutoProfiler(self._folder)
                if wanted == "auto"
                else UserProfiler(wanted, self._folder, lambda: self._path)
            )
            profiler.start()
            self._profiler = profiler
            if self._spooling is not None:
                profiler.recording_started()

    def _stop_profiler(self) -> None:
        profiler, self._profiler = self._profiler, None
        if profiler is not None:
            with own_work():
                profiler.stop()

    def _close_spool(self, spooling: Spooling) -> None:
        self._whole = spooling.close(**self._ending)

    def _abandon(self) -> None:
        """In the child of a fork, where this trace belongs to the parent."""
        running, self._running = self._running, None
        if running is not None:
            running.close()
