"""Implements `gilmon.trace`."""

from __future__ import annotations

import os
import sys
import weakref
from pathlib import Path
from types import TracebackType
from typing import Any, ClassVar

from gilmon.errors import GilmonError, positive
from gilmon.messages import notify
from gilmon.paths import absolute_output, file_identity
from gilmon.record import ranks
from gilmon.record.session import Options, Session
from gilmon.report import Report, Seconds, Steps, report_of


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
        experiments: Try fixes while the program runs, and measure what they gain. This changes
            the program's timing.
    """

    # This is the latest session to start, and the object by which the program can stop it. The
    # recorder keeps a session alive while it runs; afterwards its summary and profiler are freed
    # when the program lets go of them.
    _latest: ClassVar[tuple[weakref.ref[Session], weakref.ref[trace]] | None] = None

    def __init__(
        self,
        path: str | os.PathLike[str] = "trace.json",
        *,
        profiler: Any = "auto",
        children: bool = True,
        calls: bool = False,
        hang_after: float | None = None,
        experiments: bool = False,
    ) -> None:
        is_profile = (
            profiler is not None and not isinstance(profiler, str) and "torch" in sys.modules
        )
        if not is_profile and profiler not in ("auto", None):
            raise GilmonError('profiler must be "auto", None or a torch.profiler.profile.')
        hang_after = None if hang_after is None else positive("hang_after", hang_after)
        self._options = Options(Path(path), profiler, children, calls, hang_after, experiments)
        self._session: Session | None = None
        self._is_in_with = False
        self._refused_for: Session | None = None

    @property
    def path(self) -> Path:
        """Where the trace goes. Once it has stopped, this is the file that was written."""
        return (self._session or self._options).path

    def __enter__(self) -> trace:
        self.start()
        self._is_in_with = True
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        where: TracebackType | None,
    ) -> None:
        self._is_in_with = False
        if self._session is not None:
            is_exiting = kind is not None and issubclass(kind, SystemExit)
            try:
                if kind is not None and not is_exiting:
                    self._session.note_error(kind, where)
            finally:
                self._session.stop(is_exiting)

    def start(self) -> trace:
        if trace._latest and (latest := trace._latest[0]()) and latest.is_running:
            self._make_room(latest, trace._latest[1]())
        session = Session(self._options)
        session.start()
        self._session, self._refused_for = session, None
        trace._latest = weakref.ref(session), weakref.ref(self)
        return self

    def _make_room(self, running: Session, owner: trace | None) -> None:
        """Stops the running trace if it has the same path and its object is gone, and otherwise
        raises. A notebook cell that is run again makes a new object under the old one's name."""
        is_same_path = running.target == absolute_output(self._options.path)
        if owner is None and is_same_path:
            notify(
                f"the trace to {running.path} was never stopped; it ends here, and a new one "
                "begins."
            )
            running.stop()
            return
        message = "a trace is already running in this process"
        if owner is not None and owner is not self and not owner._is_in_with and is_same_path:
            self._refused_for = running
            message += "; `stop()`, on this object too, ends it"
        raise GilmonError(f"{message}.")

    def step(self) -> None:
        """Ends a step. The first is step 0."""
        if self._session is not None:
            self._session.step()

    def stop(self) -> None:
        """Ends the recording and writes the trace. Does nothing if it is not running."""
        self._session, self._refused_for = self._refused_for or self._session, None
        if self._session is not None:
            self._session.stop()

    def report(
        self,
        *,
        victim: str | None = None,
        workers: bool = False,
        steps: Steps | None = None,
        between: Seconds | None = None,
    ) -> Report:
        """Returns the report of the finished trace. See `gilmon.load` for the arguments."""
        from gilmon.loading import build_job, decode_summaries
        from gilmon.traces.sources import Source, find_sources

        session = self._ended_session()
        choices = (victim, workers, steps, between)
        if session.kept is not None:
            # An interrupted `stop()` has not heard that the recording became a file.
            where = session.kept if session.kept.exists() else session.path
            return report_of([where], find_sources([where]), *choices)
        if session.identity == file_identity(session.path):
            # The file is given as the source, because its path also stands for the recording of a
            # job that still runs.
            return report_of(
                [self._options.path.with_name(session.path.name)], [Source(session.path)], *choices
            )
        if choices != (None, False, None, None):
            raise GilmonError(f"{session.path} has been replaced or removed since it was written.")
        return Report(build_job(decode_summaries(session.summary), []))

    def job_report(self, *, timeout: float = 60.0) -> Report | None:
        """Returns the report of all ranks on rank 0, and None on the others. Every rank calls it.

        It needs no shared disk. Ranks that have not called it within `timeout` seconds are reported
        as missing.
        """
        from gilmon.loading import build_job, decode_summaries
        from gilmon.record.gathering import gather

        session = self._ended_session()
        info = ranks.from_process_group() or session.rank
        if session.job_rank is None and (info is None or info.world_size == 1):
            return self.report()
        if info is None or info.store is None:
            raise GilmonError("job_report() needs torch.distributed's process group.")
        received = gather(info, session.summary or b"", positive("timeout", timeout))
        summaries = [summary for data in received.values() for summary in decode_summaries(data)]
        return Report(build_job(summaries, [])) if summaries else None

    def _ended_session(self) -> Session:
        if self._session is None or not self._session.has_ended:
            raise GilmonError("there is no report until the trace has stopped.")
        return self._session
