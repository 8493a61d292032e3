"""Records child processes into their parent's spool folder."""

import contextlib
import functools
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gilmon.errors import GilmonError
from gilmon.formats.spool_folder import SpoolFolder
from gilmon.record import signals
from gilmon.record.after_fork import Action, LastForkHandler
from gilmon.record.core import native, notice
from gilmon.record.engine import engine
from gilmon.record.patches import patched, when_imported
from gilmon.record.spooling import Spooling

# A child writes every 50 ms.
_CATCH_UP_SECONDS = 0.25


@dataclass(frozen=True)
class Invitation:
    folder: SpoolFolder
    recording: str
    # The path that the parent was given, which a child's own trace must not overwrite.
    target: Path


class _Family:
    def __init__(self) -> None:
        # What a child that starts now is to record into.
        self.invitations: list[Invitation] = []
        self.ancestors_targets: set[Path] = set()
        self.starting_name = ""
        self._hooks = ExitStack()
        self._as_child = ExitStack()
        self._own_spools: list[Path] = []
        self._fork_handler: LastForkHandler | None = None

    @contextlib.contextmanager
    def inviting(self, invitation: Invitation) -> Iterator[None]:
        self._fork_handler = self._fork_handler or LastForkHandler(self._before_fork)
        if not self.invitations:
            self._hooks.enter_context(when_imported("multiprocessing.process", self._wrap_start))
        self.invitations.append(invitation)
        try:
            yield
        finally:
            self.invitations.remove(invitation)
            if not self.invitations:
                self._hooks.close()

    def _wrap_start(self) -> None:
        def carrying_ticket(start: Callable[[Any], None]) -> Callable[[Any], None]:
            @functools.wraps(start)
            def wrapper(process: Any) -> None:
                self.starting_name = _describe(process)
                process._gilmon_ticket = _Ticket(tuple(self.invitations), self.starting_name)
                try:
                    start(process)
                finally:
                    del process._gilmon_ticket
                    self.starting_name = ""

            return wrapper

        base = sys.modules["multiprocessing.process"].BaseProcess
        self._hooks.enter_context(patched(base, "start", carrying_ticket))

    def _before_fork(self) -> Action | None:
        if not self.invitations or _is_about_to_exec():
            return None
        name = self.starting_name or "forked child"
        return functools.partial(self.accept, tuple(self.invitations), name)

    def _abandon(self) -> None:
        """In the child of a child, where these spools belong to its parent."""
        self._own_spools = []
        self.leave()

    def accept(self, invitations: tuple[Invitation, ...], name: str) -> None:
        self.starting_name = ""  # A forked child never returns from `start`.
        self.ancestors_targets.update(invitation.target for invitation in invitations)
        # Where it fails, the parent's trace has ended meanwhile. The child just runs.
        with contextlib.suppress(GilmonError), ExitStack() as stack:
            stack.enter_context(engine.use(self.leave))
            stack.enter_context(signals.forked.connected(self._abandon))
            for invitation in invitations:
                path = invitation.folder.child(os.getpid())
                stack.callback(Spooling(path, invitation.recording, worker_name=name).close)
                self._own_spools.append(path)
                stack.enter_context(self.inviting(invitation))
            stack.enter_context(patched(os, "_exit", self._leaving_first))
            self._as_child = stack.pop_all()

    def _leaving_first(self, exit_now: Callable[[int], None]) -> Callable[[int], None]:
        """multiprocessing ends a forked child with os._exit, which skips atexit."""

        @functools.wraps(exit_now)
        def wrapper(status: int) -> None:
            try:
                self.leave()
            finally:
                exit_now(status)

        return wrapper

    def leave(self) -> None:
        self._as_child.close()

    def take_over(self) -> None:
        """For a child that starts a trace of its own."""
        self.leave()
        while self._own_spools:
            self._own_spools.pop().unlink(missing_ok=True)


family = _Family()


@dataclass(frozen=True)
class _Ticket:
    """Travels with a spawned child's Process object, and starts its recording when unpickled."""

    invitations: tuple[Invitation, ...]
    name: str

    def __reduce__(self) -> tuple[Any, ...]:
        return _accept, (self.invitations, self.name)


def _accept(invitations: tuple[Invitation, ...], name: str) -> None:
    if invitations:
        family.accept(invitations, name)


def _is_about_to_exec() -> bool:
    """subprocess runs the fork handlers too, if it has a preexec_fn."""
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
    if count := sum(
        os.path.exists(f"/proc/{child.pid}") and child.exitcode is None for child in children
    ):
        message = (
            f"{count} child process{'es' if count > 1 else ''} (persistent DataLoader workers, for "
            "one) started before the trace and went unrecorded. Start tracing before "
            "the first epoch."
        )
        native.add_notes(notice("unrecorded_workers", message))


def wait_for_children(folder: SpoolFolder, ended_ns: int) -> None:
    """Lets the children that still run write out what happened before `ended_ns`."""
    deadline = time.monotonic() + _CATCH_UP_SECONDS
    for path in folder.children():
        status = Path("/proc", path.name.split("-")[1], "stat")
        with contextlib.suppress(OSError):
            while (
                path.stat().st_mtime_ns < ended_ns
                and b") Z" not in status.read_bytes()
                and time.monotonic() < deadline
            ):
                time.sleep(0.005)
