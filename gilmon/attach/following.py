"""Records a process and every Python process under it, as they come and go."""

import contextlib
import itertools
import os
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

from gilmon.attach import refusals
from gilmon.attach.armed import Armed, addresses_of, listening_addresses
from gilmon.attach.outside import Outside
from gilmon.attach.processes import FamilyTree, Running
from gilmon.errors import GilmonError

SCAN_SECONDS = 0.25
# A process younger than this may not have loaded Python yet.
_LOADING_SECONDS = 1.0
# A process younger than this may still be importing, and have yet to arm itself or begin its work.
_STARTING_SECONDS = 120
_MULTIPROCESSING_SERVICES = ("multiprocessing.resource_tracker", "multiprocessing.forkserver")


@dataclass(eq=False)
class Member:
    process: Running
    source: Armed | Outside
    # The nearest ancestor that is recorded.
    parent: "Member | None"
    environment: dict[str, str]
    # When the interpreter that it may have been forked from began to load its code.
    started_ns: int
    root: str
    image: str
    # The oldest spool comes first. Each stands alone, and all are written until the recording ends.
    spools: list[Path] = field(default_factory=list)
    worker_number: int | None = None
    spawn_index: int | None = None
    ended_at: float | None = None
    # These say whether the process went on after its recording had ended, and whether it did so as
    # another program.
    has_outlived_it: bool = False
    has_execed: bool = False


class Follower:
    """Records the process `pid` and its descendants. `command` is the user's command line, from the
    subcommand on, which a refusal may quote."""

    def __init__(self, pid: int, folder: Path, command: list[str]) -> None:
        found = Running.find(pid)
        # `top -H` and nvidia-smi show the ids of threads.
        root = found and Running.find([pid, *found.status("Tgid")][-1])
        if root is None or root.pid == os.getpid():
            raise refusals.no_such_process(pid)
        self.root = root
        self._folder = folder
        self._command = command
        self.recording = os.urandom(8).hex()
        self.members: list[Member] = []
        self.refused: dict[Running, GilmonError] = {}
        self._tree = FamilyTree(root)
        self._latest: dict[Running, Member] = {}
        self._retry_at: dict[Running, float] = {}
        self._tried_addresses: set[tuple[Running, str]] = set()
        self._numbers = itertools.count()

    def __enter__(self) -> "Follower":
        self.scan()
        while not self.members and self.root.age_seconds < _LOADING_SECONDS:
            time.sleep(0.02)
            self.scan()
        if not self.members:
            errors = sorted(
                self.refused.values(), key=lambda e: isinstance(e, refusals.UnknownError)
            )
            raise next(iter(errors), refusals.no_such_process(self.root.pid))
        return self

    def __exit__(self, *_: object) -> None:
        # They are ended in parallel, so that the ranks' recordings end at about the same moment.
        with ThreadPoolExecutor(64) as pool:
            list(pool.map(self._end, self.active))

    @property
    def active(self) -> list[Member]:
        return [member for member in self.members if member.ended_at is None]

    @property
    def is_over(self) -> bool:
        """Whether nothing is left to record. While the root is a living shell or launcher that is
        not recorded, it may yet start another Python."""
        return not self.active and (self.root in self._latest or not self.root.is_alive)

    def describe(self) -> str:
        # A launcher is seldom armed, and is left out in the end.
        how = {m.source.is_sampled for m in self.members if m.process != self.root}
        how |= {m.source.is_sampled for m in self.members if not how or not m.source.is_sampled}
        manner = (
            "partly by sampling" if len(how) > 1 else "by sampling" if True in how else "exactly"
        )
        others = sum(member.process != self.root for member in self.members)
        descendants = f" and {others} under it" if others else ""
        return f"process {self.root.pid}{descendants} ({manner})"

    def follow(self, seconds: float, signals: list[int]) -> None:
        """Keeps scanning for `seconds`, or until the job is over or a signal has come."""
        deadline = time.monotonic() + seconds
        while not signals and not self.is_over and (left := deadline - time.monotonic()) > 0:
            time.sleep(min(SCAN_SECONDS, left))
            self.scan()

    def scan(self) -> None:
        addresses = listening_addresses()
        for member in self.active:
            if member.source.has_ended:
                self._end(member)
                self._note_why_it_ended(member)
        self._tree.update()
        for process in self._tree.parents:
            latest = self._latest.get(process)
            if latest is None:
                self._take_on(process, addresses)
            elif latest.ended_at is None:
                if latest.source.is_sampled:
                    self._look_again(latest, addresses)
            # An armed process that has only closed its socket is exiting, and is not taken on
            # again.
            elif process != self.root and (latest.source.is_sampled or latest.has_execed):
                self._take_on(process, addresses)
        self._forget_the_dead()

    def _note_why_it_ended(self, member: Member) -> None:
        process = member.process
        if not process.is_alive or not process.read("cmdline"):
            return
        member.has_execed = member.source.is_sampled or process.image != member.image
        member.has_outlived_it = True
        if member.parent and process.age_seconds < _LOADING_SECONDS:
            self.drop(member)  # It was forked only to exec.

    def _forget_the_dead(self) -> None:
        living = {*self._tree.parents, self.root}
        self._latest = {p: member for p, member in self._latest.items() if p in living}
        self._retry_at = {p: when for p, when in self._retry_at.items() if p in living}
        self._tried_addresses = {pair for pair in self._tried_addresses if pair[0] in living}

    def _take_on(self, process: Running, addresses: list[str]) -> None:
        own_addresses = addresses_of(process, addresses)
        if self._add_if_armed(process, own_addresses):
            return
        if time.monotonic() < self._retry_at.get(process, 0):
            return
        self._retry_at[process] = time.monotonic() + process.age_seconds / 2
        if self._is_multiprocessing_service(process):
            return
        try:
            self._add(process, Outside(process, self._command, is_armed=bool(own_addresses)))
        except GilmonError as error:
            is_news = process == self.root or not isinstance(error, refusals.UnknownError)
            if is_news and process.is_alive:
                self.refused[process] = error

    def _add_if_armed(self, process: Running, addresses: list[str]) -> bool:
        """Records the process through its socket, and returns whether that worked. Each address is
        tried only once, since it takes seconds to tell that one does not answer."""
        untried = [
            address for address in addresses if (process, address) not in self._tried_addresses
        ]
        if not untried or process.is_stopped:
            return False
        self._tried_addresses.update((process, address) for address in untried)
        with contextlib.suppress(GilmonError):
            self._add(process, Armed(process, untried))
            return True
        return False

    def _is_multiprocessing_service(self, process: Running) -> bool:
        """Returns whether this is multiprocessing's resource tracker or fork server. The parent is
        compared because the fork server's children have the same command line as it does."""
        parent = self._tree.parents[process]
        command = process.command
        has_service_command = any(
            name in word for word in command for name in _MULTIPROCESSING_SERVICES
        )
        return has_service_command and parent is not None and parent.command != command

    def _look_again(self, member: Member, addresses: list[str]) -> None:
        process = member.process
        if self._add_if_armed(process, addresses_of(process, addresses)):
            self._end(member)
            if process.age_seconds < _STARTING_SECONDS:
                self.drop(member, replacement=self._latest[process])
        elif process.age_seconds < _STARTING_SECONDS:
            _read_role(member)

    def _add(self, process: Running, source: Armed | Outside) -> None:
        ancestor = self._tree.parents[process]
        while ancestor is not None and ancestor not in self._latest:
            ancestor = self._tree.parents.get(ancestor)
        parent = self._latest.get(ancestor) if ancestor else None
        started_ns = parent.started_ns if parent else process.started_ns
        root = "" if process.shares("mnt") else str(process.path("root"))
        member = Member(
            process, source, parent, process.environment, started_ns, root, process.image
        )
        if isinstance(source, Outside):
            member.environment = source.environment() or member.environment
        try:
            self._begin(member)
        except GilmonError:
            source.close()
            raise
        _read_role(member)
        self.members.append(member)
        self._latest[process] = member
        self.refused.pop(process, None)

    def _begin(self, member: Member) -> None:
        spool = self._folder / f"{next(self._numbers)}.gil"
        member.source.begin(spool)
        member.spools.append(spool)

    def _end(self, member: Member) -> None:
        for spool in member.spools:
            member.source.end(spool)
        member.source.close()
        member.ended_at = time.monotonic()

    def drop(self, member: Member, replacement: Member | None = None) -> None:
        self.members.remove(member)
        for spool in member.spools:
            spool.unlink(missing_ok=True)
        for child in (other for other in self.members if replacement and other.parent is member):
            child.parent = replacement

    def renew(self, keep_seconds: float) -> None:
        """Begins new spools and deletes old ones. If it is called every `keep_seconds`, at least
        that much of the recording is kept, and at most twice as much."""
        self.refused = {p: error for p, error in self.refused.items() if p in self._tree.parents}
        for member in list(self.members):
            if member.ended_at is None:
                if member.process.is_stopped and not member.source.is_sampled:
                    continue
                with contextlib.suppress(GilmonError):
                    self._begin(member)
                for spool in member.spools[:-2]:
                    member.source.end(spool)
                    spool.unlink(missing_ok=True)
                del member.spools[:-2]
            elif time.monotonic() - member.ended_at > keep_seconds:
                self.drop(member)


def _read_role(member: Member) -> None:
    if member.worker_number is None:
        member.worker_number = member.source.argument("_worker_loop", "worker_id")
    if member.spawn_index is None and member.parent is not None:
        member.spawn_index = member.source.argument("_wrap", "i")  # torch.multiprocessing.spawn
