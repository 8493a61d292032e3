"""Records child processes into their parent's spool folder, and arms them if it is armed."""

import contextlib
import functools
import os
import pickle
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

from gilmon.errors import GilmonError, ignoring
from gilmon.record import broadcasts, writer_process
from gilmon.record.extension import native, notice
from gilmon.record.faults import contained
from gilmon.record.forks import Action, forks
from gilmon.record.patches import passed_to, patched, when_imported
from gilmon.record.recorder import recorder
from gilmon.record.spooling import Child, Spooling
from gilmon.spool import layout
from gilmon.spool.folder import SpoolFolder, is_alive

T = TypeVar("T")
# A function that a child process calls with its own name. It is pickled for a spawned child.
ChildCallback = Callable[[str], None]

_CHILDREN = "child processes"
_LAST_JOB = "finish_if_last"
# A spawned child may have another path or interpreter, and must run even if gilmon is not there.
_SET_UP_IF_ABLE = """
try:
    from gilmon.record.children import set_up_child
except (ImportError, AttributeError) as error:
    import sys
    print(f"gilmon: a child process goes unrecorded: {error}.", file=sys.stderr)
else:
    set_up_child(setup)
"""


@dataclass(frozen=True)
class SharedRecording:
    """What a child process needs in order to record into an ancestor's spool folder."""

    folder: SpoolFolder
    recording: str
    # The path that the parent was given, which a child's own trace must not overwrite.
    target: Path
    refuge: Path
    manifest: str
    owner_pid: int


class _Family:
    def __init__(self) -> None:
        # Each of these returns a recording that a child which starts now is to join.
        self._sharers: list[Callable[[], SharedRecording]] = []
        self._callbacks: list[ChildCallback] = []
        self.ancestors_targets: set[Path] = set()
        # This maps each thread to the setup of the multiprocessing.Process that it is starting.
        self._starting: dict[int, _ChildSetup] = {}
        self._hooks = ExitStack()
        self._as_child = ExitStack()
        self._joined: dict[str, tuple[SharedRecording, Spooling, ExitStack]] = {}
        self._own_spools: list[Spooling] = []
        self._is_plain_fork = False
        forks.plan_for_child = self._before_fork

    def sharing(self, share: Callable[[], SharedRecording]) -> AbstractContextManager[None]:
        return self._passing_on(self._sharers, share)

    def calling_in_children(self, callback: ChildCallback) -> AbstractContextManager[None]:
        return self._passing_on(self._callbacks, callback)

    @contextlib.contextmanager
    def _passing_on(self, items: list[T], item: T) -> Iterator[None]:
        if not self._has_plans:
            self._hooks.enter_context(when_imported("multiprocessing.process", self._wrap_start))
        items.append(item)
        try:
            yield
        finally:
            items.remove(item)
            if not self._has_plans:
                self._hooks.close()

    @property
    def _has_plans(self) -> bool:
        return bool(self._sharers or self._callbacks)

    def _setup_for(self, name: str) -> "_ChildSetup":
        return _ChildSetup(tuple(share() for share in self._sharers), tuple(self._callbacks), name)

    def _wrap_start(self) -> None:
        def carrying_setup(start: Callable[[Any], None]) -> Callable[[Any], None]:
            @functools.wraps(start)
            def wrapper(process: Any) -> None:
                try:
                    with contained(_CHILDREN):
                        if self._has_plans:
                            setup = self._setup_for(_describe(process))
                            self._starting[native.thread_ident()] = setup
                            vars(process)["_gilmon_setup"] = setup
                    start(process)
                finally:
                    vars(process).pop("_gilmon_setup", None)
                    self._starting.pop(native.thread_ident(), None)

            return wrapper

        base = sys.modules["multiprocessing.process"].BaseProcess
        self._hooks.enter_context(patched(base, "start", carrying_setup, _CHILDREN))

    def _before_fork(self) -> Action | None:
        if not self._has_plans or _is_about_to_exec():
            return None
        setup = self._starting.get(native.thread_ident()) or self._setup_for(layout.PLAIN_FORK)
        return functools.partial(self.set_up, setup.recordings, setup.callbacks, setup.name)

    def _abandon(self) -> None:
        """Forgets the spools in the forked child of a child, where they belong to its parent."""
        self._own_spools, self._joined = [], {}
        self._as_child.close()

    def set_up(
        self,
        recordings: tuple[SharedRecording, ...],
        callbacks: tuple[ChildCallback, ...],
        name: str,
    ) -> None:
        self._starting.clear()  # A forked child never returns from `start`.
        for callback in callbacks:
            with contained(_CHILDREN):
                callback(name)
        if recordings:
            self._record_for(recordings, name)

    def _record_for(self, recordings: tuple[SharedRecording, ...], name: str) -> None:
        self._is_plain_fork = name == layout.PLAIN_FORK
        self.ancestors_targets.update(shared.target for shared in recordings)
        # A GilmonError says that the parent's trace has ended meanwhile. The child just runs.
        with contained(_CHILDREN), ignoring(GilmonError), ExitStack() as stack:
            stack.enter_context(recorder.use(self.leave))
            stack.enter_context(broadcasts.forked.connected(self._abandon))
            spoolings = [
                self._join(shared, name, stack.enter_context(ExitStack())) for shared in recordings
            ]
            # multiprocessing ends a forked child with os._exit, which skips atexit.
            final_writes = [
                (spooling.name, shared.owner_pid, _final_write_command(shared))
                for shared, spooling in zip(recordings, spoolings, strict=True)
                if self._is_plain_fork
            ]
            exiting = passed_to(native.exit_recorded, final_writes)
            stack.enter_context(patched(os, "_exit", exiting, _CHILDREN))
            self._as_child = stack.pop_all()

    def _join(self, shared: SharedRecording, name: str, until: ExitStack) -> Spooling:
        child = Child(name, shared.refuge, shared.manifest, shared.owner_pid)
        # A spawned child takes a while to get here, and the folder may have been moved meanwhile.
        folder = shared.folder.as_seen_by(shared.owner_pid)
        spooling = Spooling(folder, shared.recording, child=child)
        until.callback(spooling.close)
        self._joined[shared.recording] = shared, spooling, until
        self._own_spools.append(spooling)
        until.enter_context(self.sharing(lambda: replace(shared, folder=spooling.locate())))
        return spooling

    def leave_recording(self, recording: str, has_failed: bool = False) -> Any:
        """Stops recording into an ancestor's folder. If this process is the last one in that
        recording, as a daemon is, it has the trace written and returns the writer's result."""
        if recording not in self._joined:
            return {}
        shared, spooling, until = self._joined.pop(recording)
        until.close()
        if not self._is_plain_fork or not spooling.folder.is_orphaned():
            return {}
        beside = shared.target.parent
        return writer_process.finish(
            _LAST_JOB, spooling.folder, beside=beside, pid=os.getpid(), has_failed=has_failed
        )

    def leave(self) -> None:
        with self._as_child:
            for recording in list(self._joined):
                self.leave_recording(recording)

    def take_over(self) -> None:
        """Leaves the ancestors' recordings and deletes this process's spools in them. A child does
        this when it starts a trace of its own."""
        self.leave()
        while self._own_spools:
            self._own_spools.pop().path.unlink(missing_ok=True)


def _final_write_command(shared: SharedRecording) -> "native.Command":
    return writer_process.command(_LAST_JOB, beside=shared.target.parent, pid=os.getpid())


family = _Family()


@dataclass(frozen=True)
class _ChildSetup:
    """Tells a new child what to record and call. It travels with a spawned child's Process object,
    and starts the child's recording when it is unpickled."""

    recordings: tuple[SharedRecording, ...]
    callbacks: tuple[ChildCallback, ...]
    name: str

    def __reduce__(self) -> tuple[Any, ...]:
        setup = pickle.dumps((self.recordings, self.callbacks, self.name))
        return exec, (_SET_UP_IF_ABLE, {"setup": setup})


def set_up_child(pickled: bytes) -> None:
    family.set_up(*pickle.loads(pickled))


def _is_about_to_exec() -> bool:
    """Returns whether subprocess is forking. It runs the fork handlers if it has a preexec_fn."""
    frame: Any = sys._getframe()
    while frame is not None and frame.f_globals.get("__name__", "").startswith("gilmon."):
        frame = frame.f_back
    return frame is not None and frame.f_globals.get("__name__") == "subprocess"


def _worker_id(process: Any) -> int | None:
    code = getattr(getattr(process, "_target", None), "__code__", None)
    if code is None or code.co_name != "_worker_loop":
        return None
    return dict(zip(code.co_varnames, process._args, strict=False)).get("worker_id")


def _describe(process: Any) -> str:
    number = _worker_id(process)
    return str(process.name) if number is None else f"DataLoader worker {number}"


def note_earlier_children() -> None:
    processes = sys.modules.get("multiprocessing.process")
    children = list(getattr(processes, "_children", ()))
    if count := sum(child.pid is not None and is_alive(child.pid) for child in children):
        message = (
            f"{count} child process{'es' if count > 1 else ''} (persistent DataLoader workers, for "
            "one) started before the trace and went unrecorded. Start tracing before "
            "the first epoch."
        )
        native.add_notes(notice("unrecorded_workers", message))
