"""One trace, from its start until its file is written."""

from __future__ import annotations

import base64
import functools
import os
import sys
import threading
import time
import traceback
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from types import TracebackType
from typing import TYPE_CHECKING, Any

from gilmon.errors import ignoring, is_interruption
from gilmon.messages import notify
from gilmon.paths import prepare_output, tagged
from gilmon.record import broadcasts, call_hooks, ranks, writer_process
from gilmon.record.children import SharedRecording, family, note_earlier_children
from gilmon.record.extension import native, own_work, places
from gilmon.record.faults import contained
from gilmon.record.patches import when_imported
from gilmon.record.recorder import recorder
from gilmon.record.spooling import Spooling, note_frozen_objects
from gilmon.record.torch.cycles import Cycle
from gilmon.spool.folder import SpoolFolder
from gilmon.traces.earlier_runs import is_worth_keeping, set_aside

if TYPE_CHECKING:
    from gilmon.record.torch.given_profiler import GivenProfiler
    from gilmon.record.torch.own_profiler import OwnProfiler


@dataclass(frozen=True)
class Options:
    path: Path
    profiler: Any = "auto"
    children: bool = True
    calls: bool = False
    hang_after: float | None = None
    experiments: bool = False
    is_whole_program: bool = False


class Session:
    def __init__(self, options: Options) -> None:
        native.capabilities()  # Fails before anything is made, where there is no native core.
        self.target = self.path = prepare_output(options.path)
        self.rank: ranks.RankInfo | None = None
        # A trace that has ended has its summary and the identity that tells its file from a later
        # one, or else the folder in which its recording is kept.
        self.summary: bytes | None = None
        self.identity: list[int] | None = None
        self.kept: Path | None = None
        self._options = options
        self._pid = os.getpid()
        self._profiler: OwnProfiler | GivenProfiler | None = None
        self._spooling: Spooling | None = None
        self._running: ExitStack | None = None
        self._ending: dict[str, Any] = {}
        self._recording = os.urandom(8).hex()
        self._children = 0
        # Only the ids are kept, since an exception keeps its frames and their tensors alive.
        self._earlier_errors = set(map(id, _current_errors()))
        self._has_failed = False
        self._cleared: Path | None = None  # The path from which earlier runs have been set aside.

    @property
    def is_running(self) -> bool:
        return self._running is not None

    @property
    def has_ended(self) -> bool:
        return self.summary is not None or self.kept is not None

    @property
    def job_rank(self) -> ranks.RankInfo | None:
        return self.rank if self.rank is not None and self.rank.world_size != 1 else None

    def start(self) -> None:
        family.take_over()
        self._learn_rank(ranks.from_process_group() or ranks.from_launcher())
        self._first_folder = SpoolFolder.create(self.path)
        try:
            with ExitStack() as stack:
                self._begin(stack)
                self._running = stack.pop_all()
        except BaseException:
            self._folder().remove()
            raise

    def _folder(self) -> SpoolFolder:
        return self._spooling.locate() if self._spooling else self._first_folder

    def _share(self, spooling: Spooling) -> SharedRecording:
        self._children += 1
        folder = spooling.locate()
        return SharedRecording(
            folder, self._recording, self.target, spooling.refuge, spooling.manifest, self._pid
        )

    def _begin(self, stack: ExitStack) -> None:
        """Starts the parts of the trace, in the reverse of the order in which they must stop."""
        options = self._options
        stack.enter_context(recorder.use(self._stop_at_exit))
        stack.enter_context(broadcasts.forked.connected(self._abandon))
        stack.enter_context(broadcasts.joined_process_group.connected(self._on_process_group))
        stack.callback(self._stop_profiler)
        # Our own profiler would slow the first steps, by which the trials are chosen.
        if options.profiler is not None and not (
            options.experiments and options.profiler == "auto"
        ):
            stack.enter_context(when_imported("torch", self._start_profiler))
        self._spooling = Spooling(
            self._first_folder,
            self._recording,
            rank=self.job_rank,
            calls=options.calls,
            is_whole_program=options.is_whole_program,
        )
        stack.callback(self._close_spool, self._spooling)
        with own_work():
            if options.children:
                note_earlier_children()
                stack.enter_context(family.sharing(functools.partial(self._share, self._spooling)))
            if options.hang_after is not None:
                stack.enter_context(recorder.watchdog(options.hang_after))
            if options.calls and call_hooks.can_run_beside(options.profiler):
                stack.enter_context(call_hooks.recorded())
            stack.callback(note_frozen_objects)
            if options.experiments:
                from gilmon.record.experiments.runner import Experiments

                stack.enter_context(Experiments().running())

    def step(self) -> None:
        if self._running is not None:
            recorder.mark_step()
            if self._profiler is not None:
                self._profiler.step()
            if self._options.calls:
                call_hooks.regain_hook()  # The schedule may just have started the profiler.

    def note_error(self, kind: type[BaseException], where: TracebackType | None) -> None:
        frames = places(traceback.walk_tb(where))
        tid = threading.get_native_id()
        self._ending = {"error": kind.__name__, "tid": tid, "traceback": frames[::-1][:100]}

    def note_ending(self, error: BaseException) -> None:
        """Notes whether the exception that ends the program is a failure. Ctrl-C and a successful
        exit are not, but an exit from a signal handler is: a scheduler ends a job in that way."""
        is_success = isinstance(error, SystemExit) and error.code in (0, None)
        is_success = is_success and not is_interruption(error)
        self._has_failed |= not is_success and not isinstance(error, KeyboardInterrupt)

    def stop(self, is_exiting: bool = False) -> None:
        """Ends the recording and writes the trace. If the process `is_exiting`, a child that it
        forked carries the recording on."""
        running, self._running = self._running, None
        if running is None:
            if self._pid != os.getpid() and not self.has_ended:
                self._note_result(family.leave_recording(self._recording, self._ends_badly()))
            return
        ended_ns = time.time_ns()
        try:
            running.close()
        finally:
            self._write(ended_ns, is_exiting)

    def _ends_badly(self) -> bool:
        for error in _current_errors():
            if id(error) not in self._earlier_errors:
                self.note_ending(error)
        return self._has_failed or recorder.is_terminating

    def _write(self, ended_ns: int, is_exiting: bool) -> None:
        folder = self._folder()
        self.kept = folder.path
        with own_work():
            result = writer_process.finish(
                "finish",
                folder,
                path=self.path,
                ended_ns=ended_ns,
                is_whole=self._spooling is not None and self._spooling.has_caught_up,
                is_exiting=is_exiting,
                has_failed=self._ends_badly(),
                children=self._children,
            )
        self._note_result(result)

    def _note_result(self, result: dict[str, Any]) -> None:
        self.kept = Path(result["kept"]) if "kept" in result else None
        if "path" in result:
            self.path, self.identity = Path(result["path"]), result["identity"]
            self.summary = base64.b64decode(result["summary"])

    def _stop_at_exit(self) -> None:
        self.stop(is_exiting=True)

    def _learn_rank(self, info: ranks.RankInfo | None) -> None:
        self.rank = info or self.rank
        if job := self.job_rank:
            self.path = tagged(self.target, f"rank{job.rank}")
        elif self.target in family.ancestors_targets:
            self.path = tagged(self.target, f"pid{self._pid}")
        else:
            self.path = self.target
        if self.path != self._cleared:
            self._cleared = self.path
            for notice in set_aside(self.path, is_worth_keeping(self.path)):
                notify(notice)

    def _on_process_group(self, info: ranks.RankInfo) -> None:
        self._learn_rank(info)
        with ignoring(OSError):
            self._folder().update(target=self.path.name)

    def _start_profiler(self) -> None:
        if isinstance(self._options.profiler, str):
            with own_work(), contained("torch's events"):
                from gilmon.record.torch.own_profiler import OwnProfiler

                self._profiler = OwnProfiler(self._new_cycle)
                self._profiler.start()
        else:
            from gilmon.record.torch.given_profiler import GivenProfiler

            with own_work():
                given = GivenProfiler(
                    self._options.profiler, self._new_cycle, self._now_ns, lambda: self.path
                )
                given.start()
                self._profiler = given

    def _new_cycle(self) -> Cycle:
        return Cycle(self._folder, self._recording)

    def _now_ns(self) -> int:
        return self._spooling.now_ns() if self._spooling else 0

    def _stop_profiler(self) -> None:
        profiler, self._profiler = self._profiler, None
        if profiler is not None:
            with own_work():
                profiler.stop()

    def _close_spool(self, spooling: Spooling) -> None:
        try:
            if self._profiler is not None and self._pid == os.getpid():
                native.add_notes(self._profiler.last_notes())
        finally:
            spooling.close(**self._ending)

    def _abandon(self) -> None:
        """Drops the trace, unwritten, in the child of a fork, where it belongs to the parent."""
        running, self._running = self._running, None
        if running is not None:
            running.close()


def _current_errors() -> list[BaseException]:
    """Returns the exception that is being handled, and the last one that nobody handled."""
    errors = sys.exc_info()[1], getattr(sys, "last_value", None)
    return [error for error in errors if isinstance(error, BaseException)]
