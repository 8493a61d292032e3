"""Turns the last seconds of a monitor's recording into traces, and keeps its folder small."""

import os
import shutil
import time
from collections import deque
from contextlib import ExitStack
from pathlib import Path

from gilmon.errors import GilmonError, ignoring, pass_on_interruption, reason_of
from gilmon.messages import notify
from gilmon.paths import without_rank, writing
from gilmon.record import writer_process
from gilmon.record.extension import native
from gilmon.record.incidents import Incident
from gilmon.record.spooling import Spooling
from gilmon.spool.folder import SpoolFolder

_FIRST_RETRY_SECONDS = 0.5
_LAST_RETRY_SECONDS = 60.0
_PINNED = "pinned.gil"


class _UnwrittenError(GilmonError):
    """There is no trace, but its recording has been kept."""

    def __init__(self, message: str, kept: SpoolFolder) -> None:
        super().__init__(message)
        self.kept = kept


class Dumps:
    def __init__(
        self, spooling: Spooling, keep_seconds: float, max_dumps: int, due: deque[Incident]
    ) -> None:
        self._spooling = spooling
        self._folder = spooling.folder.path.parent
        self._keep_seconds = keep_seconds
        self._max_dumps = max_dumps
        self._due = due
        # Each has the length of its stall.
        self._written: list[tuple[float, Path | SpoolFolder]] = []
        # It waits this long after a failure.
        self._retry_seconds = 0.0

    def look(self, is_last: bool) -> float | None:
        """Writes the dumps that are due, and returns the seconds after which to look again. A dump
        that fails stays due."""
        while self._due:
            if (early := self._due[0].until - time.time()) > 0 and not is_last:
                return min(early, self._keep_seconds)
            try:
                self._dump_a_stall(self._due[0])
            except Exception as error:
                if not self._retry_seconds:
                    notify(f"{reason_of(error)}. The monitor will try that dump again.")
                    self._pin()
                doubled = max(2 * self._retry_seconds, _FIRST_RETRY_SECONDS)
                self._retry_seconds = min(doubled, _LAST_RETRY_SECONDS)
                return self._retry_seconds
            self._due.popleft()
            self._retry_seconds = 0
            for part in _parts_of(self._spooling.folder.path / _PINNED):
                with ignoring(OSError):
                    part.unlink()
            self._remove_the_least()
        return None

    def _remove_the_least(self) -> None:
        """The newest stays too, since the user has just been told of it."""
        while len(self._written) > max(self._max_dumps, 1):
            self._written.remove(least := min(self._written[:-1], key=lambda dump: dump[0]))
            with ignoring(OSError):
                if isinstance(least[1], Path):
                    least[1].unlink()
                else:
                    least[1].remove()

    def keep_if_due(self) -> bool:
        """Keeps a stopped monitor's recording if a dump is still due, since it is then the only
        copy of that stall. Returns whether it was kept."""
        if not self._due:
            return False
        folder = self._spooling.folder
        if (folder.path / _PINNED).exists():
            for link, part in zip(
                _parts_of(folder.path / _PINNED), _parts_of(folder.main), strict=True
            ):
                with ignoring(OSError):
                    if link.exists():
                        link.replace(part)
                    else:
                        part.unlink()
        notify(f"a stall could not be dumped; see `gilmon report {folder.kept().path}`.")
        return True

    def _pin(self) -> None:
        """Makes hard links to the spool, so that the stall does not roll out of it before the dump
        succeeds. Links need no disk space and no descriptor."""
        folder = self._spooling.folder
        for part, link in zip(
            _parts_of(folder.main), _parts_of(folder.path / _PINNED), strict=True
        ):
            with ignoring(OSError):
                os.link(part, link)

    def _dump_a_stall(self, incident: Incident) -> None:
        rank = self._spooling.rank.info
        whose = f"rank{rank.rank}" if rank else f"pid{os.getpid()}"
        path = self._folder / f"stall-{incident.stamp}.{whose}.json.gz"
        path = self._spooling.locate().destination(path)
        until = min(incident.until - time.time(), 0) + time.monotonic()
        try:
            self._written.append((incident.stall_seconds, self.write(path, until)))
        except _UnwrittenError as error:
            self._written.append((incident.stall_seconds, error.kept))
            notify(str(error))
            return
        if not rank or not rank.rank or incident.what.endswith(f" {rank.rank}"):
            notify(
                f"{incident.what}; see `gilmon report {path.with_name(without_rank(path.name))}`."
            )

    def write(self, path: Path, stall_seen_at: float | None = None) -> Path:
        native.flush()
        rolling = self._spooling.locate()
        if not self._spooling.has_caught_up:
            raise GilmonError(f"cannot write {path}: the disk is not taking the recording.")
        until = stall_seen_at or time.monotonic()
        source = rolling.main
        if stall_seen_at and (rolling.path / _PINNED).exists():
            source = rolling.path / _PINNED
        window = [int((until - self._keep_seconds) * 1e9), int(until * 1e9)]
        with writing(path):
            snapshot = SpoolFolder.create(rolling.path / "snapshot", wanted_ns=window)
            try:
                _copy_spool(source, snapshot.main)
                _convert(snapshot, path)
            finally:
                snapshot.remove()
        return path


def _convert(snapshot: SpoolFolder, path: Path) -> None:
    try:
        writer_process.write("convert", source=snapshot.path, path=path)
    except GilmonError as error:
        pass_on_interruption(error)
        kept = snapshot.kept_for(path)
        if kept.path.parent != path.parent:
            kept.remove()
            raise
        message = f"{error} Its recording is in {kept.path}; `gilmon report` reads that folder."
        raise _UnwrittenError(message, kept) from error


def _parts_of(spool: Path) -> tuple[Path, Path]:
    return spool, Path(f"{spool}.old")


def _copy_spool(source: Path, target: Path) -> None:
    """Copies both files of a rolling spool, which the writer may be rotating meanwhile."""
    with ExitStack() as stack:
        files = []
        for name in _parts_of(source):
            with ignoring(FileNotFoundError):
                files.append(stack.enter_context(open(name, "rb")))
        if len(files) == 2 and os.path.sameopenfile(files[0].fileno(), files[1].fileno()):
            files.pop()
        for file, name in zip(files, _parts_of(target), strict=False):
            with open(name, "wb") as copy:
                shutil.copyfileobj(file, copy)


def clear_killed_monitors(folder: Path, rank: int | None, most: int) -> None:
    """Removes the recordings of this rank's killed monitors, except the latest `most`. Of the older
    ones, the one that ran longest stays too, because a job that keeps failing at its start would
    otherwise push it out."""
    ends: dict[SpoolFolder, int] = {}
    with ignoring(OSError):
        for spool in SpoolFolder.all_in(folder, "monitor-"):
            with ignoring(OSError, ValueError):  # Another process has just cleared it away.
                if spool.manifest().get("rank") == rank and spool.is_abandoned():
                    ends[spool] = spool.modified_ns
    older = sorted(ends, key=ends.__getitem__)[: -max(most, 1)]
    for spool in sorted(older, key=lambda spool: ends[spool] - spool.began_ns)[:-1]:
        spool.remove()
