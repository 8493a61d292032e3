"""Records this process into one spool file."""

import contextlib
import json
import os
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from gilmon.errors import GilmonError, ignoring, pass_on_interruption, reason_of
from gilmon.record import broadcasts, faults, ranks
from gilmon.record.extension import PACKAGE, native, note, notice
from gilmon.record.heap import has_frozen_objects
from gilmon.record.ranks import RankInfo
from gilmon.spool import layout
from gilmon.spool.folder import SpoolFolder


class Child(NamedTuple):
    """What a process that records into its parent's folder has been told."""

    name: str
    refuge: Path
    manifest: str
    owner_pid: int


def limitations() -> Iterator[str]:
    """Yields a sentence for each thing that cannot be recorded on this machine."""
    capabilities = native.capabilities()
    if obstacle := capabilities["pause_obstacle"]:
        yield (
            f"The pauses of this free-threaded Python are not recorded: {obstacle}. "
            "A newer gilmon may know its layout."
        )
    if obstacle := capabilities["cpu_stack_obstacle"]:
        yield f"A holder on the CPU has no native stack: {obstacle}."
    if not capabilities["syscalls"]:
        yield (
            "A blocked holder has no native stack or system call: "
            "/proc/self/task/*/syscall is unreadable."
        )
    if not capabilities["scheduler"]:
        yield "There are no CPU or run-queue times: /proc/self/task/*/schedstat is unreadable."
    if capabilities["subinterpreters"]:
        yield "Subinterpreters that have a GIL of their own are not recorded."


def _most_bytes() -> int:
    given = os.environ.get("GILMON_MAX_SPOOL_MIB", "4096")
    if not given.isdecimal() or not 0 < int(given) < 2**40:
        raise GilmonError(f"GILMON_MAX_SPOOL_MIB must be a positive whole number, not {given!r}.")
    return int(given) << 20


def _switch_interval_ns() -> int:
    return round(sys.getswitchinterval() * 1e9)


def _rank_note(info: RankInfo) -> bytes:
    return note("rank", rank=info.rank, world_size=info.world_size, backend=info.backend)


def _limitation_notes() -> bytes:
    sentences = [*limitations(), *faults.degradations]
    return b"".join(notice("degraded", sentence) for sentence in sentences)


def preamble(
    recording: str,
    worker_name: str | None,
    rank: RankInfo | None,
    calls: bool = False,
    is_whole_program: bool = False,
    is_rolling: bool = False,
) -> bytes:
    """Returns the notes with which a spool of this process begins."""
    cwd = "/"
    with ignoring(OSError):
        cwd = os.getcwd()
    script = os.path.basename(str(next(iter(getattr(sys, "argv", [])), "")))
    capabilities = native.capabilities()
    process = note(
        "process",
        pid=os.getpid(),
        name=worker_name or script or "python",
        parent_pid=os.getppid(),
        host=os.uname().nodename,
        recording=recording,
        is_worker=worker_name is not None,
        gil_disabled=capabilities["gil_disabled"],
        records_pauses=capabilities["gil_disabled"] and not capabilities["pause_obstacle"],
        switch_interval_ns=_switch_interval_ns(),
        cwd=cwd,
        package=PACKAGE,
        python=list(sys.version_info[:3]),
        calls=calls,
        is_rolling=is_rolling,
        is_whole_program=is_whole_program or worker_name is not None,
    )
    return process + (_rank_note(rank) if rank else b"") + _limitation_notes()


def note_frozen_objects() -> None:
    if has_frozen_objects():
        native.add_notes(note("frozen"))


class NotedRank:
    """This process's rank, which is noted in the open spools as more becomes known of it."""

    def __init__(self, info: RankInfo | None, on_change: Callable[[], None] = lambda: None) -> None:
        self.info = info
        self._on_change = on_change
        self._has_stepped = False

    @contextlib.contextmanager
    def followed(self) -> Iterator[None]:
        with (
            broadcasts.joined_process_group.connected(self._note),
            broadcasts.stepped.connected(self._on_step),
        ):
            yield

    def note_backend(self) -> None:
        """Notes the rank again. Which backend does the work shows only once the program has chosen
        its device."""
        if self.info is not None:
            with faults.contained("its process group's backend"):
                self._note(ranks.from_process_group() or self.info)

    def _note(self, info: RankInfo) -> None:
        if info.world_size != 1:
            self.info = info
            self._on_change()
            native.add_lasting_notes(_rank_note(info))

    def _on_step(self, _: object) -> None:
        if not self._has_stepped and self.info is not None:
            self._has_stepped = True
            self.note_backend()


class Spooling:
    """One open spool of this process. The recorder must be running until `close`.

    The program may rename or delete the folder meanwhile, so ask `locate` before each use of it.
    """

    def __init__(
        self,
        folder: SpoolFolder,
        recording: str,
        *,
        child: Child | None = None,
        rank: RankInfo | None = None,
        calls: bool = False,
        is_whole_program: bool = False,
        rolls_at: int = 0,
    ) -> None:
        self.folder = folder
        self.rank = NotedRank(rank)
        self._pid = os.getpid()
        if child is None:
            self.refuge = folder.refuge
            owner = 0
            self.manifest = manifest = json.dumps(folder.manifest() | {"is_remade": True})
            path = folder.main
        else:
            self.refuge = child.refuge
            self.manifest = child.manifest
            owner = child.owner_pid
            # Only a plain fork may be a daemon, and carry on after its parent has gone.
            is_plain_fork = child.name == layout.PLAIN_FORK
            manifest = child.manifest if is_plain_fork else ""
            path = folder.child(self._pid, is_plain_fork)
        self.name = os.fsencode(path)
        self._file_name = path.name
        # This is false if the disk had not taken all the data at the last `locate` or `close`.
        self.has_caught_up = True
        self._is_open = True
        first_notes = preamble(
            recording, child.name if child else None, rank, calls, is_whole_program, bool(rolls_at)
        )
        limit = rolls_at or _most_bytes()
        self._wall_offset = native.wall_offset()
        try:
            refuge = os.fsencode(self.refuge)
            native.open_spool(
                self.name, first_notes, limit, bool(rolls_at), refuge, manifest.encode(), owner
            )
        except (RuntimeError, UnicodeDecodeError) as error:
            pass_on_interruption(error)
            raise GilmonError(f"cannot write {reason_of(error)}.") from error
        self._cleanup = contextlib.ExitStack()
        self._cleanup.enter_context(self.rank.followed())

    @property
    def path(self) -> Path:
        return self.folder.path / self._file_name

    def now_ns(self) -> int:
        """Returns the time on the recording's clock, which ignores changes of the wall clock."""
        return time.monotonic_ns() + self._wall_offset

    def locate(self) -> SpoolFolder:
        if self._is_open and self._pid == os.getpid():
            self._note_whereabouts(*native.locate_spool(self.name))
        return self.folder

    def close(self, **ending: object) -> None:
        self._is_open = False
        self._cleanup.close()
        if self._pid != os.getpid():
            return
        self.rank.note_backend()
        last = note(
            "stop", ticks=native.ticks(), switch_interval_ns=_switch_interval_ns(), **ending
        )
        self._note_whereabouts(*native.close_spool(self.name, _limitation_notes() + last))

    def _note_whereabouts(self, path: bytes, has_caught_up: bool) -> None:
        self.has_caught_up = has_caught_up
        # The kernel's path has no symbolic links, so the user's own is kept while it holds.
        if path and os.fsencode(os.path.realpath(self.path)) != path:
            found = Path(os.fsdecode(path))
            self.folder, self._file_name = SpoolFolder(found.parent), found.name
