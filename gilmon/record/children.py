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
# A function that a child calls with its own name. It is pickled for a child that is spawned.
Bequest = Callable[[str], None]

_CHILDREN = "child processes"
_LAST_JOB = "finish_if_last"
# A spawned child may have another path or interpreter, and must run even if gilmon is not there.
_ACCEPT_IF_ABLE = """
try:
    from gilmon.record.children import accept_ticket
except (ImportError, AttributeError) as error:
    import sys
    print(f"gilmon: a child process goes unrecorded: {error}.", file=sys.stderr)
else:
    accept_ticket(ticket)
"""


@dataclass(frozen=True)
class Invitation:
    folder: SpoolFolder
    recording: str
    # The path that the parent was given, which a child's own trace must not overwrite.
    target: Path
    refuge: Path
    manifest: str
    owner_pid: int


class _Family:
    def __init__(self) -> None:
        # Each says what a child that starts now is to record into.
        self._inviters: list[Callable[[], Invitation]] = []
        self._bequests: list[Bequest] = []
        self.ancestors_targets: set[Path] = set()
        # By thread, the ticket of the multiprocessing.Process that it is starting.
        self._starting: dict[int, _Ticket] = {}
        self._hooks = ExitStack()
        self._as_child = ExitStack()
        self._accepted: dict[str, tuple[Invitation, Spooling, ExitStack]] = {}
        self._own_spools: list[Spooling] = []
        self._is_plain_fork = False
        forks.plan_for_child = self._before_fork

    def inviting(self, invite: Callable[[], Invitation]) -> AbstractContextManager[None]:
        return self._passing_on(self._inviters, invite)

    def bequeathing(self, bequest: Bequest) -> AbstractContextManager[None]:
        return self._passing_on(self._bequests, bequest)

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
        return bool(self._inviters or self._bequests)

    def _ticket(self, name: str) -> "_Ticket":
        return _Ticket(tuple(invite() for invite in self._inviters), tuple(self._bequests), name)

    def _wrap_start(self) -> None:
        def carrying_ticket(start: Callable[[Any], None]) -> Callable[[Any], None]:
            @functools.wraps(start)
            def wrapper(process: Any) -> None:
                try:
                    with contained(_CHILDREN):
                        if self._has_plans:
                            ticket = self._ticket(_describe(process))
                            self._starting[native.thread_ident()] = ticket
                            vars(process)["_gilmon_ticket"] = ticket
                    start(process)
                finally:
                    vars(process).pop("_gilmon_ticket", None)
                    self._starting.pop(native.thread_ident(), None)

            return wrapper

        base = sys.modules["multiprocessing.process"].BaseProcess
        self._hooks.enter_context(patched(base, "start", carrying_ticket, _CHILDREN))

    def _before_fork(self) -> Action | None:
        if not self._has_plans or _is_about_to_exec():
            return None
        ticket = self._starting.get(native.thread_ident()) or self._ticket(layout.PLAIN_FORK)
        return functools.partial(self.accept, ticket.invitations, ticket.bequests, ticket.name)

    def _abandon(self) -> None:
        """In the child of a child, where these spools belong to its parent."""
        self._own_spools, self._accepted = [], {}
        self._as_child.close()

    def accept(
        self, invitations: tuple[Invitation, ...], bequests: tuple[Bequest, ...], name: str
    ) -> None:
        self._starting.clear()  # A forked child never returns from `start`.
        for bequest in bequests:
            with contained(_CHILDREN):
                bequest(name)
        if invitations:
            self._record_for(invitations, name)

    def _record_for(self, invitations: tuple[Invitation, ...], name: str) -> None:
        self._is_plain_fork = name == layout.PLAIN_FORK
        self.ancestors_targets.update(invitation.target for invitation in invitations)
        # A GilmonError says that the parent's trace has ended meanwhile. The child just runs.
        with contained(_CHILDREN), ignoring(GilmonError), ExitStack() as stack:
            stack.enter_context(recorder.use(self.leave))
            stack.enter_context(broadcasts.forked.connected(self._abandon))
            spoolings = [
                self._accept_one(invitation, name, stack.enter_context(ExitStack()))
                for invitation in invitations
            ]
            # multiprocessing ends a forked child with os._exit, which skips atexit.
            farewells = [
                (spooling.name, invitation.owner_pid, _farewell(invitation))
                for invitation, spooling in zip(invitations, spoolings, strict=True)
                if self._is_plain_fork
            ]
            exiting = passed_to(native.exit_recorded, farewells)
            stack.enter_context(patched(os, "_exit", exiting, _CHILDREN))
            self._as_child = stack.pop_all()

    def _accept_one(self, invitation: Invitation, name: str, until: ExitStack) -> Spooling:
        child = Child(name, invitation.refuge, invitation.manifest, invitation.owner_pid)
        # A spawned child takes a while to get here, and the folder may have been moved meanwhile.
        folder = invitation.folder.as_seen_by(invitation.owner_pid)
        spooling = Spooling(folder, invitation.recording, child=child)
        until.callback(spooling.close)
        self._accepted[invitation.recording] = invitation, spooling, until
        self._own_spools.append(spooling)
        until.enter_context(self.inviting(lambda: replace(invitation, folder=spooling.locate())))
        return spooling

    def leave_recording(self, recording: str, has_failed: bool = False) -> Any:
        """If this process is the last in it, as a daemon is, it has the trace written, and returns
        the writer's result."""
        if recording not in self._accepted:
            return {}
        invitation, spooling, until = self._accepted.pop(recording)
        until.close()
        if not self._is_plain_fork or not spooling.folder.is_orphaned():
            return {}
        beside = invitation.target.parent
        return writer_process.finish(
            _LAST_JOB, spooling.folder, beside=beside, pid=os.getpid(), has_failed=has_failed
        )

    def leave(self) -> None:
        with self._as_child:
            for recording in list(self._accepted):
                self.leave_recording(recording)

    def take_over(self) -> None:
        """For a child that starts a trace of its own."""
        self.leave()
        while self._own_spools:
            self._own_spools.pop().path.unlink(missing_ok=True)


def _farewell(invitation: Invitation) -> "native.Command":
    return writer_process.command(_LAST_JOB, beside=invitation.target.parent, pid=os.getpid())


family = _Family()


@dataclass(frozen=True)
class _Ticket:
    """Travels with a spawned child's Process object, and starts its recording when unpickled."""

    invitations: tuple[Invitation, ...]
    bequests: tuple[Bequest, ...]
    name: str

    def __reduce__(self) -> tuple[Any, ...]:
        ticket = pickle.dumps((self.invitations, self.bequests, self.name))
        return exec, (_ACCEPT_IF_ABLE, {"ticket": ticket})


def accept_ticket(ticket: bytes) -> None:
    family.accept(*pickle.loads(ticket))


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
    if count := sum(child.pid is not None and is_alive(child.pid) for child in children):
        message = (
            f"{count} child process{'es' if count > 1 else ''} (persistent DataLoader workers, for "
            "one) started before the trace and went unrecorded. Start tracing before "
            "the first epoch."
        )
        native.add_notes(notice("unrecorded_workers", message))
